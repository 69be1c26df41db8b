"""Measures each route's error on a function's outputs and gradients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._runtime.router import Implementation, try_route
from jax_na._tools.explain import explain, format_table, split_arrays

# A route may be so many times as far off as rounding alone makes "xla", plus so many roundings.
_TIMES_XLA, _ROUNDINGS = 3, 2
_ROWS_SHOWN = 6  # of each route


class Error(NamedTuple):
    """One array on one route. Errors are relative to the reference."""

    route: Implementation
    array: str
    overall: float  # in norm
    worst: float  # the largest of any element, over the reference's largest element
    ok: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table of each route's largest errors."""

    errors: tuple[Error, ...]
    calls: Mapping[Implementation, int]  # that each route took
    refusals: Mapping[Implementation, str]  # of the routes that took none

    @property
    def ok(self) -> bool:
        return all(error.ok for error in self.errors)

    def __repr__(self) -> str:
        if not self.calls:
            return "No jax_na attention calls."
        rows = [("route", "calls", "array", "overall error", "worst element", "")]
        notes = [f"{route} took no call: {why}." for route, why in self.refusals.items()]
        for route, calls in self.calls.items():
            errors = [error for error in self.errors if error.route == route]
            if len(errors) > _ROWS_SHOWN:
                errors.sort(key=lambda e: (e.ok, not e.array.startswith("output"), -e.overall))
                notes.append(f"{route}: {len(errors) - _ROWS_SHOWN} more arrays are in .errors.")
            for _, array, overall, worst, ok in errors[:_ROWS_SHOWN]:
                verdict = "ok" if ok else "WRONG"
                rows.append((route, str(calls), array, f"{overall:.1e}", f"{worst:.1e}", verdict))
        return "\n".join([format_table(rows), *notes])


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)` on each route, and compares it with "xla" in float32.

    Each route takes every call that it accepts, whatever the call names, and "xla" takes the rest.
    The gradients are those of every float array among the arguments, and in `fn` if it is an nnx
    module, for a fixed random cotangent. An array is marked wrong if it is several times further
    off than rounding explains, or has NaN or infinities in other places.
    """
    arrays, call = split_arrays(fn, args, kwargs)
    floats = {name: x for name, x in arrays.items() if _is_float(x)}
    others = {name: x for name, x in arrays.items() if name not in floats}

    calls: dict[Implementation, int] = {}
    refusals: dict[Implementation, str] = {}
    for route in get_args(Implementation):
        with try_route(route):
            explanation = explain(fn, *args, **kwargs)
        # Helpers take their kernels beside any route but "xla", so they count only on their own.
        decisions = explanation.calls or explanation.helpers
        if not decisions:
            return Comparison((), {}, {})
        if taken := [decision for decision in decisions if decision.route == route]:
            calls[route] = len(taken)
        else:
            refusals[route] = decisions[0].refusals.get(route, "there is no such route")

    with try_route("xla"):
        types = jax.eval_shape(functools.partial(_outputs, call), floats, others)
    # Every dtype holds bfloat16's values. JAX's generator would be compiled again for each run.
    draw = np.random.default_rng(0).standard_normal
    cotangents = {name: draw(x.shape, np.float32).astype(jnp.bfloat16) for name, x in types.items()}

    def run(route: Implementation, floats: dict[str, Any], jitter: bool = False) -> dict[str, Any]:
        with try_route(route, jitter):
            evaluate = jax.jit(functools.partial(_evaluate, call))
            return dict(jax.device_get(evaluate(floats, others, cotangents)))

    wide = {n: x if x.dtype.itemsize >= 4 else x.astype(jnp.float32) for n, x in floats.items()}
    with jax.default_matmul_precision("highest"):
        reference = run("xla", wide)
    found = {route: run(route, floats) for route in calls}
    baselines = found["xla"], run("xla", floats, jitter=True)
    rounding = max(float(jnp.finfo(decision.dtype).eps) for decision in decisions)

    errors = []
    for route, results in found.items():
        for name in sorted(reference, key=lambda name: not name.startswith("output")):
            own, *usual = (_errors(x[name], reference[name]) for x in (results, *baselines))
            ok = (
                np.isfinite(own).all()
                and (own <= _TIMES_XLA * np.max(usual, 0) + _ROUNDINGS * rounding).all()
            )
            errors.append(Error(route, name, float(own[0]), float(own[1]), bool(ok)))
    return Comparison(tuple(errors), calls, refusals)


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and bool(jnp.issubdtype(x.dtype, jnp.floating))


def _outputs(call: Callable[..., Any], floats: dict[str, Any], others: dict[str, Any]) -> Any:
    leaves = jax.tree.leaves_with_path({"output": call(floats | others)})
    named = ((jax.tree_util.keystr(p, simple=True, separator="."), x) for p, x in leaves)
    return {name: x for name, x in named if _is_float(x)}


def _evaluate(call: Callable[..., Any], floats: Any, others: Any, cotangents: Any) -> Any:
    results, pull_back = jax.vjp(functools.partial(_outputs, call, others=others), floats)
    (gradients,) = pull_back(
        {name: cotangents[name].astype(x.dtype) for name, x in results.items()}
    )
    return results | {f"gradient of {name}": x for name, x in gradients.items()}


def _errors(found: Any, expected: Any) -> Any:
    """Returns the overall and the worst error, or infinity if the NaNs and infinities differ."""
    found, expected = (np.asarray(x).astype(np.float64).ravel() for x in (found, expected))
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.full(2, np.inf)
    found, expected = found[finite], expected[finite]
    if not np.isfinite(found).all():
        return np.full(2, np.inf)
    off, size = (
        np.array([np.linalg.norm(x), np.abs(x).max(initial=0)])
        for x in (found - expected, expected)
    )
    return off / np.where(size > 0, size, 1)
