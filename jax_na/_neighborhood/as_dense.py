"""The cuDNN route, for windows that are dense attention in disguise.

Those are windows that cover the whole grid, and causal windows in one dimension.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core import device
from jax_na._core.masks import Band
from jax_na._core.operation import KernelPair, Operands, shapes_of
from jax_na._core.scale import with_positive_scale
from jax_na._core.symbolic import why_symbolic
from jax_na._cudnn import route as cudnn
from jax_na._neighborhood.window import Axis

Array = jax.Array

# On fewer tokens than this, cuDNN's tiles of 128 are mostly padding.
_FEWEST_TOKENS = 192


def _band(operands: Operands, axes: Sequence[Axis]) -> Band | None:
    axes = [x for x in axes if x.length > 1]
    if operands.keys() & {"key_mask", "mask", "bias", "query_seeds"}:
        return None
    if any(x.boundary != "shift" for x in axes):
        return None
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
        return (
            "cuDNN takes only a window that covers the grid, or a plain causal one in 1D, with no "
            "other boundary, mask, bias or dropout"
        )
    shapes = jax.eval_shape(lambda operands: _dense_operands(operands, axes), shapes_of(operands))
    return cudnn.why_not(shapes, band) or device.why_not_on_gpu(*operands.values())


def beats_fused(operands: Operands, axes: Sequence[Axis]) -> bool:
    """A table does not: cuDNN would need it spread over all pairs."""
    band = _band(operands, axes)
    if band is None or "rpb" in operands:
        return False
    tokens = math.prod(x.length for x in axes)
    return tokens >= _FEWEST_TOKENS and not cudnn.loses_to_fused(band, tokens, True)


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
        table = operands["rpb"].reshape(
            -1, operands["query"].shape[-2], math.prod(x.table_size for x in axes)
        )
        coordinates = np.indices([x.length for x in axes]).reshape(3, -1)
        place = np.ravel_multi_index(coordinates, [2 * x.length - 1 for x in axes])
        entry = (
            jnp.subtract(np.expand_dims(place, 0), np.expand_dims(place, 1)) + table.shape[2] // 2
        )
        bias = jnp.take(table.astype(jnp.float32), entry, axis=2, mode="clip")
        bias = jnp.pad(bias, [(0, 0)] * 3 + [(0, dense["key"].shape[1] - tokens)])
        dense["bias"] = bias if len(bias) == 1 else jnp.repeat(bias, batch // len(bias), 0)
    return dense


def kernels(operands: Operands, scale: float | None, axes: Sequence[Axis]) -> KernelPair | str:
    band = _band(operands, axes)
    assert band is not None
    reason = why_symbolic(operands) or cudnn.why_too_large(
        jax.eval_shape(functools.partial(_dense_operands, axes=axes), shapes_of(operands)), band
    )
    kernels_for = functools.partial(_kernels, band, axes)
    return reason or with_positive_scale(kernels_for, scale, operands["query"].shape[-1])


def _kernels(band: Band, axes: Sequence[Axis], scale: float) -> KernelPair:
    dense, to_dense = cudnn.kernels(scale, band), functools.partial(_dense_operands, axes=axes)

    def forward(operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        out, lse = dense.forward(to_dense(operands), with_lse)
        rows = operands["query"].shape[:-1]
        return out.reshape(*rows, -1), None if lse is None else lse.reshape(rows)

    def backward(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        arrays, pull_back = jax.vjp(to_dense, operands)
        rows = arrays["query"].shape[:-1]
        out, d_out = (x.reshape(*rows, -1) for x in (out, d_out))
        d_lse = None if d_lse is None else d_lse.reshape(rows)
        with_bias = ["bias"] * ("rpb" in wanted)
        found = dense.backward(arrays, out, lse.reshape(rows), d_out, d_lse, with_bias)
        return dict(pull_back({n: found.get(n, jnp.zeros_like(x)) for n, x in arrays.items()})[0])

    return KernelPair(forward, backward)
