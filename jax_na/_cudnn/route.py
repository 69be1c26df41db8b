"""The cuDNN route: brings any dense call into a form on which cuDNN is right.

XLA refuses what cuDNN cannot take only while compiling, and some inputs give wrong results without
a word. So the limits live here, and so do the ways around them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._core import device
from jax_na._core.arguments import pad_head_size
from jax_na._core.masks import LOWEST_LIVE_LSE, Band, has_lengths, visible
from jax_na._core.operation import KernelPair, Operands
from jax_na._cudnn.fmha import Fmha

Array = jax.Array

_MOST_BLOCKS = 65535  # cuDNN gives batch and heads an axis of its launch grid each
_MOST_BIAS_ENTRIES = 2**31 - 1
# cuDNN skips the keys outside a causal window, in tiles of 128. Narrower windows waste them;
# bench/dense.py shows where the two routes cross.
WIDEST_CAUSAL_WINDOW = 96


def why_not(operands: Operands, band: Band) -> str | None:
    """Reads only shapes, dtypes and devices."""
    capability = device.capability()
    if isinstance(capability, str):
        return capability
    query, key, value = operands["query"], operands["key"], operands["value"]
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN takes float16 or bfloat16, and the inputs are {query.dtype}"
    limit, dim = 256 if capability == (9, 0) else 128, max(query.shape[3], value.shape[3])
    if dim > limit:
        return f"the head size is {dim}, and cuDNN takes at most {limit} on this card"
    if "keep" in operands:
        return "cuDNN's dropout cannot take a random key"
    if key.shape[1] == 1:
        return "cuDNN has no backward for a single key"
    return why_too_large(operands, band) or device.why_not_on_gpu(*operands.values())


def why_too_large(operands: Operands, band: Band) -> str | None:
    query = operands["query"]
    if max(query.shape[0], query.shape[2]) > _MOST_BLOCKS:
        return (
            f"query has shape {query.shape}, and cuDNN takes a batch and heads up to {_MOST_BLOCKS}"
        )
    if (shape := _bias_shape(operands, band)) and math.prod(shape) > _MOST_BIAS_ENTRIES:
        return f"bias, mask and window would make one array of shape {shape}, 2^31 entries or more"
    return None


def has_native_band(operands: Operands, band: Band) -> bool:
    """Whether cuDNN skips the keys outside `band`, rather than reading it from a bias."""
    if band.left is None:
        return band.right in (None, 0)
    alone = operands.keys() == {"query", "key", "value"}
    return alone and band.right == 0 and operands["query"].shape[1] <= operands["key"].shape[1]


def loses_to_fused(band: Band, length: int, cudnn_skips_keys: bool) -> bool:
    if band.left is None or band.right is None:
        return False
    width = band.left + band.right + 1
    return width <= min(length // 2, WIDEST_CAUSAL_WINDOW if cudnn_skips_keys else length)


def _bias_shape(operands: Operands, band: Band) -> tuple[int, ...] | None:
    shapes = [operands[name].shape for name in ("bias", "mask") if name in operands]
    if not shapes and has_native_band(operands, band):
        return None
    # cuDNN's gradients are wrong if the bias broadcasts over queries or keys.
    return jnp.broadcast_shapes(
        *shapes, (1, 1, operands["query"].shape[1], operands["key"].shape[1])
    )


def _problem(operands: Operands, scale: float, band: Band, always_lengths: bool = False) -> Fmha:
    query, key, value = operands["query"], operands["key"], operands["value"]
    (batch, queries), keys = query.shape[:2], key.shape[1]
    native = has_native_band(operands, band)

    bias = None
    if shape := _bias_shape(operands, band):
        bias = operands.get("bias", jnp.zeros((), query.dtype))
        # A large finite value in place of -inf would give a hidden row a bogus gradient.
        masking: Operands = {name: operands[name] for name in ("key", "mask") if name in operands}
        seen = visible(masking, Band() if native else band, jnp.arange(queries))
        bias = jnp.broadcast_to(bias if seen is None else jnp.where(seen, bias, -jnp.inf), shape)

    lengths: tuple[Array, ...] = ()
    if always_lengths or has_lengths(operands):
        # At least 1, or cuDNN leaves results unwritten. `_within_lengths` restores the meaning.
        lengths = tuple(
            jnp.broadcast_to(jnp.clip(operands.get(name, size), 1, size), batch).astype(jnp.int32)
            for name, size in (("query_lengths", queries), ("key_lengths", keys))
        )
    dim = max(query.shape[3], value.shape[3])
    query, key, value = (pad_head_size(x, dim) for x in (query, key, value))
    window = band.left + 1 if native and band.left is not None else 0
    return Fmha(query, key, value, bias, lengths, scale, band.right == 0, window)


def _within_lengths(operands: Operands, name: str, x: Array, fill: float = 0) -> Array:
    """`x` [batch, queries or keys, ...], with `fill` for tokens that the lengths leave out."""
    if not has_lengths(operands):
        return x
    own, other = "query_lengths", "key_lengths"
    if name != "query":
        own, other = other, own
    length = jnp.where(operands.get(other, 1) > 0, operands.get(own, x.shape[1]), 0)
    inside = jnp.arange(x.shape[1]) < length[:, None]
    return jnp.where(jnp.expand_dims(inside, range(2, x.ndim)), x, fill)


def _forward(
    scale: float, band: Band, operands: Operands, with_lse: bool
) -> tuple[Array, Array | None]:
    out, lse = _problem(operands, scale, band).forward(with_lse)
    out = _within_lengths(operands, "query", out[..., : operands["value"].shape[3]])
    if lse is None:
        return out, None
    return out, _within_lengths(operands, "query", lse.swapaxes(1, 2), -jnp.inf)


def _backward(
    scale: float,
    band: Band,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    # At these sizes cuDNN forgets to mask the end of its last tile, and very negative logits then
    # give NaN. With lengths it masks.
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    problem = _problem(operands, scale, band, always_lengths=keys % 128 == 64 or queries == 1)
    out, d_out = (pad_head_size(x, problem.value.shape[3]) for x in (out, d_out))
    lse = lse.swapaxes(1, 2)
    if problem.bias is not None or has_lengths(operands):
        lse = jnp.where(lse < LOWEST_LIVE_LSE, -LOWEST_LIVE_LSE, lse)  # which zeroes the weights
    names = ["query", "key", "value"] + ["bias"] * ("bias" in wanted)
    gradients = dict(zip(names, problem.backward(out, lse, d_out, "bias" in wanted), strict=True))

    if d_lse is not None:
        # cuDNN has no input for d_lse, whose effect on the logits is weights * d_lse. A second
        # pass gets that as weights * (d_out . value - d_out . out) from made-up arrays.
        high = d_lse.astype(out.dtype)
        terms = jnp.stack([high, (d_lse - high).astype(out.dtype)], -1)
        ones = dataclasses.replace(problem, value=jnp.ones_like(problem.value))
        more = ones.backward(
            jnp.zeros_like(out), lse, pad_head_size(terms, out.shape[3]), "bias" in wanted
        )
        for name, gradient in zip(names, more, strict=True):
            if name != "value":
                gradients[name] = gradients[name].astype(jnp.float32) + gradient

    for name, gradient in gradients.items():
        like = operands[name]
        if name == "bias":
            repeated = [i for i in range(4) if like.shape[i] != gradient.shape[i]]
            gradient = gradient.sum(repeated, jnp.float32, keepdims=True)
        else:
            gradient = _within_lengths(operands, name, gradient)
        gradients[name] = gradient[..., : like.shape[3]].astype(like.dtype)
    return gradients


def kernels(scale: float | None, band: Band) -> KernelPair:
    """For a scale from `as_positive_scale`."""
    assert scale is not None
    return KernelPair(
        functools.partial(_forward, scale, band), functools.partial(_backward, scale, band)
    )
