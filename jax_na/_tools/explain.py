"""Reports the routes that a function's attention calls take."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_na._runtime import cards, device
from jax_na._runtime.cuda.launch import without_compiling
from jax_na._runtime.router import Decision, Implementation, describe_arguments, record_decisions
from jax_na._tools.passes import Pass, passes_in
from jax_na._transform.derivatives import tangents_in
from jax_na._transform.folding import find_kernels
from jax_na._transform.operation import Direction


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The attention calls of a function, in the order of tracing. Prints as a table."""

    calls: tuple[Decision, ...]
    helpers: tuple[Decision, ...] = ()  # convolutions and norms, which the table lists last
    # The forward-mode tangents of calls on a kernel route. They have routes of their own.
    tangents: tuple[Decision, ...] = ()
    passes: tuple[Pass, ...] = ()  # of the calls that are not on "xla"

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        if not (listed := self.calls + self.tangents + self.helpers):
            return "No jax_na attention calls."
        rows = [("#", "operation", "arguments", "route", "why no faster route")]
        for number, call in enumerate(listed, 1):
            refusals = _by_reason(call.refusals)
            if call.route == "cudnn":
                refusals = "; ".join(filter(None, [refusals, "under grad or jvp it leaves cudnn"]))
            note = "this one was named" if call.named else refusals
            rows.append((str(number), call.operation, call.arguments, call.route, note))
        passes = [("arguments", "direction", "kernels", "copies", "visible")]
        for each in self.passes:
            share = "" if each.visible_share is None else f"{each.visible_share:.0%}"
            kernels = ", ".join(each.kernels) or ": ".join(filter(None, ["xla", each.refusal]))
            passes.append((each.arguments, each.direction, kernels, ", ".join(each.copies), share))
        return "\n\n".join(format_table(table) for table in (rows, passes) if len(table) > 1)


def _by_reason(refusals: Mapping[Implementation, str]) -> str:
    reasons = dict.fromkeys(refusals.values())
    routes = (", ".join(route for route in refusals if refusals[route] == why) for why in reasons)
    return "; ".join(f"{names}: {why}" for names, why in zip(routes, reasons, strict=True))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def explain(
    fn: Callable[..., Any], /, *args: Any, card: str | None = None, **kwargs: Any
) -> Explanation:
    """Traces `fn(*args, **kwargs)`, without running it, and lists its attention calls.

    Each call shows its route and why each faster route refused it. A call inside a loop body, or
    inside a jitted function that is called again with the same shapes, is listed once.
    The tangents that `jax.jvp` takes of them follow, as `tangents`. Then `passes` gives the kernels
    of each direction, the arrays that they need copied, and the visible share of their pairs.
    `jax.ShapeDtypeStruct` can stand in for an array; arguments that are not arrays stay as given.
    `card` asks about a GPU that need not be present, such as "A100" or "H100".
    """
    if card is not None:
        with device.assume_card(cards.named(card)):
            return explain(fn, *args, **kwargs)
    arrays, call = split_arrays(fn, args, kwargs)

    def trace(arrays: dict[str, Any]) -> None:
        call(arrays)  # whose result need not be made of arrays

    with record_decisions() as decisions, without_compiling():
        program = jax.make_jaxpr(trace)(arrays)
    calls = tuple(decision for decision in decisions if not decision.is_helper)
    helpers = tuple(decision for decision in decisions if decision.is_helper)
    tangents = dict.fromkeys(
        (direction, tuple(types.items())) for direction, types in tangents_in(program.jaxpr)
    )
    routes = tuple(_route_of_tangent(direction, dict(types)) for direction, types in tangents)
    return Explanation(calls, helpers, routes, passes_in(program.jaxpr))


def _route_of_tangent(direction: Direction, types: Mapping[str, Any]) -> Decision:
    kernel = find_kernels("cpu" if device.expects_cpu() else "cuda", direction, types)
    refusals: dict[Implementation, str] = {"fused": kernel} if isinstance(kernel, str) else {}
    varied = ", ".join(direction.tangents(dict(types)))
    arguments = describe_arguments(types[direction.lead], f"of {varied}")
    route: Any = "xla" if refusals else direction.operation.tangent_route
    return Decision("tangent", arguments, types[direction.lead].dtype, route, False, refusals)


def split_arrays(
    fn: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """Returns the arrays of a call by name, and the call as a function of them.

    Those inside `fn` count too, so an nnx module is rebuilt for each call and never changed.
    """
    leaves, structure = jax.tree.flatten_with_path({"args": args, "fn": fn, "kwargs": kwargs})
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {
        n: leaf for n, (_, leaf) in zip(names, leaves, strict=True) if isinstance(leaf, kinds)
    }

    def call(arrays: dict[str, Any]) -> Any:
        given = [arrays.get(n, leaf) for n, (_, leaf) in zip(names, leaves, strict=True)]
        parts = jax.tree.unflatten(structure, given)
        return parts["fn"](*parts["args"], **parts["kwargs"])

    return arrays, call
