"""Presents a local window to the neighborhood kernels, and says when they beat cuDNN."""

from typing import Any

from jax_na._core.operation import Operands
from jax_na._dense.masks import Band
from jax_na._neighborhood.window import Axis, BandAxis

# cuDNN skips the keys outside a causal window, in tiles of 128. Narrower windows waste them;
# bench/dense.py shows where the two routes cross.
WIDEST_CAUSAL_WINDOW = 96

_ARGUMENT_NAMES = {"keep": "dropout", "query_lengths": "lengths", "key_lengths": "lengths"}


def why_not(operands: Operands) -> str | None:
    for name in sorted(operands.keys() - {"query", "key", "value", "keep_rate"}):
        return f"the neighborhood kernels take no {_ARGUMENT_NAMES.get(name, name)}"
    if operands["query"].shape[1] != operands["key"].shape[1]:
        return "the neighborhood kernels need as many keys as queries"
    return None


def beats_cudnn(band: Band, length: int, cudnn_skips_keys: bool) -> bool:
    if band.left is None or band.right is None:
        return False
    width = band.left + band.right + 1
    return width <= min(length // 2, WIDEST_CAUSAL_WINDOW if cudnn_skips_keys else length)


def as_axes(band: Band, length: int) -> tuple[Any, ...]:
    left, right = (length if side is None else side for side in (band.left, band.right))
    return Axis(), Axis(), BandAxis(length, left, right)
