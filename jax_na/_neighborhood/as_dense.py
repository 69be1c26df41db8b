"""The cuDNN route, for windows that are dense attention in disguise.

Those are windows that cover the whole grid, and causal windows in one dimension.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core import device
from jax_na._core.kernel_pair import Operands
from jax_na._dense import cudnn, decomposed, local
from jax_na._dense.masks import Band
from jax_na._neighborhood.window import Axis

Array = jax.Array

# On fewer tokens than this, cuDNN's tiles of 128 are mostly padding.
_FEWEST_TOKENS = 192


def _band(operands: Operands, axes: Sequence[Axis]) -> Band | None:
    axes = [x for x in axes if x.length > 1]
    if all(x.kernel_size == x.length and not x.is_causal for x in axes):
        return Band()
    (x, *others) = axes
    slides = x.dilation == 1 and (x.stride == 1 or x.kernel_size == x.length)
    if others or not (x.is_causal and slides) or "additional_keys" in operands:
        return None
    return Band.of((x.kernel_size - 1, 0), True, x.length, x.length)


def why_not(operands: Operands, axes: Sequence[Axis]) -> str | None:
    capability, band = device.capability(), _band(operands, axes)
    if isinstance(capability, str):
        return capability
    if band is None:
        return "cuDNN takes only a window that covers the grid, or a plain causal one in 1D"
    shapes = jax.eval_shape(lambda operands: _dense_operands(operands, axes), operands)
    return cudnn.why_not(shapes, band) or device.why_not_on_gpu(*operands.values())


def beats_fused(operands: Operands, axes: Sequence[Axis]) -> bool:
    """A table does not: cuDNN would need it spread over all pairs."""
    band = _band(operands, axes)
    if band is None or "rpb" in operands:
        return False
    tokens = math.prod(x.length for x in axes)
    return tokens >= _FEWEST_TOKENS and not local.beats_cudnn(band, tokens, True)


def _dense_operands(operands: Operands, axes: Sequence[Axis]) -> Operands:
    batch, tokens = len(operands["query"]), math.prod(x.length for x in axes)
    dense = {
        name: operands[name].reshape(batch, tokens, *operands[name].shape[-2:])
        for name in ("query", "key", "value")
    }
    if "additional_keys" in operands:
        for name in ("key", "value"):
            dense[name] = jnp.concatenate([dense[name], operands[f"additional_{name}s"]], 1)
    if "rpb" in operands:
        table = operands["rpb"].astype(jnp.float32).reshape(len(operands["rpb"]), -1)
        coordinates = np.indices([x.length for x in axes]).reshape(3, -1)
        place = np.ravel_multi_index(coordinates, [2 * x.length - 1 for x in axes])
        entry = jnp.subtract(place, np.expand_dims(place, 1)) + table.shape[1] // 2
        bias = jnp.take(table, entry, axis=1, mode="clip")
        dense["bias"] = jnp.pad(bias, [(0, 0), (0, 0), (0, dense["key"].shape[1] - tokens)])[None]
    return dense


def attend(
    operands: Operands,
    scale: float | Array,
    axes: Sequence[Axis],
    precision: Any,
    with_lse: bool,
    named: bool,
) -> tuple[Array, Array | None]:
    band = _band(operands, axes)
    assert band is not None
    fallback = None if named else decomposed.attend
    out, lse = cudnn.attend(
        _dense_operands(operands, axes), scale, band, precision, with_lse, fallback
    )
    rows = operands["query"].shape[:-1]
    return out.reshape(*rows, -1), None if lse is None else lse.reshape(rows)
