"""Reports the routes that a function's attention calls take."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_na._core.router import Decision, record_decisions


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The attention calls of a function, in the order of tracing. Prints as a table."""

    calls: tuple[Decision, ...]

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        if not self.calls:
            return "No jax_na attention calls."
        rows = [("#", "operation", "arguments", "route", "why no faster route")]
        for number, call in enumerate(self.calls, 1):
            refusals = "; ".join(f"{route}: {why}" for route, why in call.refusals.items())
            note = "this one was named" if call.named else refusals
            rows.append((str(number), call.operation, call.arguments, call.route, note))
        return format_table(rows)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)`, without running it, and lists its attention calls.

    Each call shows its route and why each faster route refused it. A call inside a loop body, or
    inside a jitted function that is called again with the same shapes, is listed once.
    `jax.ShapeDtypeStruct` can stand in for an array; arguments that are not arrays stay as given.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> None:
        given = [traced.get(place, leaf) for place, leaf in enumerate(leaves)]
        positional, named = jax.tree.unflatten(structure, given)
        fn(*positional, **named)

    with record_decisions() as decisions:
        jax.eval_shape(call, arrays)
    return Explanation(tuple(decisions))
