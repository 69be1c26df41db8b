"""Sends a call to the first route that accepts it, or to the one that the caller named."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

Implementation = Literal["fused", "cudnn", "xla"]
# Returns the reason why a route cannot take the call, or None if it can.
WhyNot = Callable[[], str | None]


@dataclasses.dataclass(frozen=True)
class Decision:
    """The route of one attention call."""

    operation: str
    arguments: str
    dtype: Any  # of the first argument
    route: Implementation
    named: bool  # by the caller, so no other route may stand in
    refusals: Mapping[Implementation, str]  # of the faster routes
    is_helper: bool = False  # a step around attention, which has no `implementation` of its own


class _Log:
    """Hashed by identity, so that functions which jit has already traced are traced again."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []


_log = jax.make_user_context(default_value=None)
_default = jax.make_user_context(default_value=None)
_trial = jax.make_user_context(default_value=None)
_jitter = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def use_implementation(implementation: Implementation | None) -> Iterator[None]:
    """Makes `implementation` the default of every attention call that is traced inside.

    It is as strict as the argument: a call that the route cannot take raises. None restores the
    automatic choice. The setting belongs to the thread and is part of jit's cache key.
    """
    check_implementation(implementation)
    with _default(implementation):
        yield


@contextlib.contextmanager
def try_route(route: Implementation, jitter: bool = False) -> Iterator[None]:
    """Sends every call that `route` accepts there, and the rest to "xla", whatever they name."""
    with _trial(route), _jitter(jitter):
        yield


def is_trial() -> bool:
    return _trial.value is not None


def is_automatic(implementation: Implementation | None) -> bool:
    """Whether nothing asks for a route: neither this argument, nor a default, nor a trial."""
    return not (implementation or _default.value or _trial.value)


def jittered(operands: dict[str, jax.Array], names: Sequence[str]) -> dict[str, jax.Array]:
    """In a trial with jitter, moves a quarter of the named arrays' entries by one rounding.

    That shows how far off a model gets through the rounding that any route does.
    """
    if not _jitter.value:
        return operands
    moved = dict(operands)
    for seed, name in enumerate(names):
        if (x := operands.get(name)) is None:
            continue
        draw = jax.random.randint(jax.random.key(seed), x.shape, 0, 8)
        sign = (draw == 0).astype(x.dtype) - (draw == 1).astype(x.dtype)
        moved[name] = x + x * sign * float(jnp.finfo(x.dtype).eps)
    return moved


@contextlib.contextmanager
def record_decisions() -> Iterator[list[Decision]]:
    log = _Log()
    with _log(log):
        yield log.decisions


def check_implementation(implementation: object) -> None:
    names = get_args(Implementation)
    if implementation is not None and implementation not in names:
        raise ValueError(f"implementation is {implementation!r}; use None or one of {names}.")


def choose_route(
    operation: str,
    x: jax.Array,
    details: str,
    routes: Mapping[Implementation, WhyNot],
    implementation: Implementation | None,
) -> Decision:
    """`routes` lists the operation's routes, fastest first. The last one accepts every call."""
    check_implementation(implementation)
    implementation = implementation or _default.value
    if _trial.value:
        implementation = None
        routes = {name: routes[name] for name in (_trial.value, "xla") if name in routes}
    if implementation is not None and implementation not in routes:
        raise NotImplementedError(
            f"{operation} has no {implementation!r} route; use None or one of {tuple(routes)}."
        )
    refusals: dict[Implementation, str] = {}
    for route in [implementation] if implementation else routes:
        reason = routes[route]()
        if reason is None:
            return _record(operation, x, details, route, implementation is not None, refusals)
        refusals[route] = reason
    raise NotImplementedError(
        f"{operation} cannot use implementation={route!r}: {reason}. "
        "implementation=None picks a route that works."
    )


def helper_takes_kernel(operation: str, x: jax.Array, details: str, why_not: WhyNot) -> bool:
    """Whether a helper uses its kernel: it does wherever it can, unless the default is "xla"."""
    if (_trial.value or _default.value) == "xla":
        _record(operation, x, details, "xla", not _trial.value, {}, True)
        return False
    reason = why_not()
    refusals = {"fused": reason} if reason else {}
    _record(operation, x, details, "xla" if reason else "fused", False, refusals, True)
    return not reason


def describe_arguments(x: jax.Array, details: str) -> str:
    return f"{x.dtype}[{','.join(map(str, x.shape))}] {details}".rstrip()


def _record(operation: str, x: jax.Array, details: str, *fields: Any) -> Decision:
    decision = Decision(operation, describe_arguments(x, details), x.dtype, *fields)
    if _log.value is not None:
        _log.value.decisions.append(decision)
    return decision
