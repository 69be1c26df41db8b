"""Presents a local window to the neighborhood kernels."""

from typing import Any

from jax_na._core.masks import Band
from jax_na._core.operation import Operands
from jax_na._core.symbolic import why_symbolic
from jax_na._neighborhood.window import Axis, BandAxis

_ARGUMENT_NAMES = {"keep": "dropout", "query_lengths": "lengths", "key_lengths": "lengths"}


def why_not(operands: Operands, band: Band) -> str | None:
    for name in sorted(operands.keys() - {"query", "key", "value", "keep_rate"}):
        return f"the neighborhood kernels take no {_ARGUMENT_NAMES.get(name, name)}"
    if operands["query"].shape[1] != operands["key"].shape[1]:
        return "the neighborhood kernels need as many keys as queries"
    if band.may_be_empty:
        return "the neighborhood kernels take no window with a negative side"
    return why_symbolic(operands)


def as_axes(band: Band, length: int) -> tuple[Any, ...]:
    left, right = (length if side is None else side for side in (band.left, band.right))
    return Axis(), Axis(), BandAxis(length, left, right)
