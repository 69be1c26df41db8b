"""The part of the NeighborhoodAttention layer that nnx and linen share. Imports no Flax."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.checks import float_array
from jax_na._arrays.dtypes import apply_norm
from jax_na._arrays.symbolic import check_known
from jax_na._layers.neighborhood_cache import Cache, Stream
from jax_na._layers.neighborhood_first import attend_beside_first
from jax_na._layers.neighborhood_masks import Masks, padding, prepared, resized
from jax_na._layers.query_key_norm import Norm, on_projection
from jax_na._ops.grid_arguments import (
    checked_token_mask,
    positive_integers,
)
from jax_na._ops.neighborhood import neighborhood_attention, packed_neighborhood_attention
from jax_na._ops.neighborhood_arguments import unpack
from jax_na._ops.rope import checked_angles, rotated
from jax_na._ops.score_arguments import checked_rate

Array = jax.Array
QkTransform = Callable[..., tuple[Array, Array]]

default_kernel_init = jax.nn.initializers.lecun_normal()
default_rpb_init = jax.nn.initializers.truncated_normal(0.02)


def projection_sizes(
    num_heads: int, num_kv_heads: int | None, qkv_features: int
) -> tuple[int, int, int]:
    """Returns query heads, key and value heads, and the size of each."""
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    if num_heads < 1 or qkv_features < 1 or qkv_features % num_heads:
        raise ValueError(
            f"num_heads is {num_heads}, which does not divide {qkv_features} features; change it, "
            "or set qkv_features to a multiple of it."
        )
    if kv_heads < 1 or num_heads % kv_heads:
        raise ValueError(f"num_kv_heads is {kv_heads}; it must divide num_heads, {num_heads}.")
    return num_heads, kv_heads, qkv_features // num_heads


def fused_features(sizes: tuple[int, int, int]) -> int:
    heads, kv_heads, dim = sizes
    return (heads + 2 * kv_heads) * dim


def context_projection(features: int, sizes: tuple[int, int, int]) -> tuple[int, int]:
    """Returns the inputs and outputs of a context's projection, which gives keys, then values."""
    if features < 1:
        raise ValueError(f"context_features is {features}; it must be at least 1, or None.")
    _, kv_heads, dim = sizes
    return features, 2 * kv_heads * dim


def check_dropout_rates(after_projection: float, of_weights: float) -> None:
    checked_rate("dropout_rate", after_projection)
    checked_rate("attention_dropout_rate", of_weights)


def rank_of_window(*window: Any) -> int | None:
    """Returns the number of grid axes, if some argument has a value for each."""
    return next((len(value) for value in window if np.ndim(value) == 1), None)


def rank_of_input(x: Array, expected: int | None) -> int:
    check_known("the input", x.shape)
    rank = x.ndim - 2
    if rank not in ((1, 2, 3) if expected is None else (expected,)):
        raise ValueError(
            f"the input has shape {x.shape}; this layer takes [batch, *grid, features] with "
            f"{expected or '1 to 3'} grid axes."
        )
    return rank


def norm_centers(normalize_qk: Any) -> bool:
    """Whether the option asks for layer norms, and not for RMS norms."""
    if isinstance(normalize_qk, str) and normalize_qk != "rms":
        raise ValueError(f"normalize_qk is {normalize_qk!r}; pass False, True or 'rms'.")
    return not isinstance(normalize_qk, str)


def rpb_shape(num_heads: int, kernel_size: Any, rank: int) -> tuple[int, ...]:
    return (num_heads, *(2 * k - 1 for k in positive_integers("kernel_size", kernel_size, rank)))


class Learned(NamedTuple):
    """What a layer has learned, as functions and arrays."""

    sizes: tuple[int, int, int]
    qkv: Callable[[Array], Array]
    out: Callable[[Array], Array]
    context_kv: Callable[[Array], Array] | None
    query_ln: Callable[[Array], Array] | None
    key_ln: Callable[[Array], Array] | None
    norms: Sequence[Norm] | None  # what those two do, unless the user has replaced them
    rpb: Array | None
    sinks: Array | None


def context_arguments(
    layer: Any, learned: Learned, x: Array, context: Any, context_mask: Any
) -> dict[str, Any]:
    """Returns the additional keys, values and mask for `neighborhood_attention`."""
    if context is None:
        if context_mask is not None:
            raise ValueError("context_mask is given, but there is no context.")
        return {}
    context, features = float_array("context", context), layer.context_features or x.shape[-1]
    if context.ndim != 3 or context.shape[::2] != (x.shape[0], features):
        raise ValueError(
            f"context has shape {context.shape}; beside an input of shape {x.shape} it must be "
            f"({x.shape[0]}, n, {features}). For another last axis, set context_features."
        )
    tokens, (_, kv_heads, dim) = context.shape[:2], learned.sizes
    if context_mask is not None:
        context_mask = checked_token_mask("context_mask", context_mask, "[batch, n]", tokens)
        context = jnp.where(context_mask[..., None], context, 0)  # for the projection's gradient
    projected = (learned.context_kv or learned.qkv)(context)[..., -2 * kv_heads * dim :]
    keys, values = jnp.split(projected.reshape(*tokens, 2 * kv_heads, dim), 2, axis=-2)
    return {
        "additional_keys": apply_norm(learned.key_ln, keys),
        "additional_values": values,
        "additional_key_mask": context_mask,
    }


def empty_cache(layer: Any, sizes: tuple[int, int, int], shape: Sequence[int], dtype: Any) -> Cache:
    """`shape` is that of the longest input, or of what a rolling cache holds."""
    batch, *grid, _ = shape
    stream = Stream.of(layer, len(grid))
    if stream.rolls:
        stream.check_step(None, stream.block, grid[0])
    padded = map(sum, zip(grid, padding(layer, grid, True), strict=True))
    return Cache.empty((batch, *padded), sizes, dtype)


def _transformed(
    layer: Any, learned: Learned, qkv: Array, angles: Array | None, **position: Any
) -> tuple[Array, Array, Array]:
    (query, _), key, value = unpack(qkv, learned.sizes[1])
    query, key = apply_norm(learned.query_ln, query), apply_norm(learned.key_ln, key)
    if angles is not None:
        query, key = (rotated(x, angles, layer.interleaved) for x in (query, key))
    if layer.qk_transform is None:
        return query, key, value
    if position:
        parameters = inspect.signature(layer.qk_transform).parameters.values()
        if not any(x.name == "offset" or x.kind is x.VAR_KEYWORD for x in parameters):
            raise TypeError(
                "qk_transform takes no argument named offset, through which a decoding layer "
                "tells it where the tokens lie; write it as `lambda query, key, offset=0: ...`."
            )
    found = layer.qk_transform(query, key, **position)
    shapes = jax.tree.map(jnp.shape, found)
    if not isinstance(found, tuple | list) or tuple(shapes) != (query.shape, key.shape):
        raise ValueError(
            f"qk_transform gave {shapes}; it must give a query and a key of the shapes that it "
            f"took, {query.shape} and {key.shape}."
        )
    return found[0], found[1], value


def _still_packed(layer: Any, learned: Learned, qkv: Array, angles: Array | None) -> Array | None:
    """Returns the normed and rotated vectors as one array, or None if that would cost more."""
    if layer.qk_transform is not None or learned.norms is None:
        return None
    if not learned.norms and angles is None:
        return qkv
    if layer.implementation == "xla":
        return None
    return on_projection(qkv, learned.sizes[1], learned.norms, angles, layer.interleaved)


def attend(
    layer: Any,
    learned: Learned,
    x: Array,
    masks: Masks,
    angles: Any,
    additional: dict[str, Any],
    dropout_rng: Array | None,
    cache: Cache | None,
) -> tuple[Array, Cache | None]:
    """Returns the layer's output before the last dropout, and the next cache if there is one.

    `additional` is from `context_arguments`.
    """
    (heads, kv_heads, dim), (batch, *grid, _) = learned.sizes, x.shape
    if angles is not None:
        angles = checked_angles(angles, (batch, *grid, heads if heads == kv_heads else 1, dim))
        angles = resized(angles, -len(grid) - 2, grid, padding(layer, grid, bool(cache)), 0)
    x, masks, inside = prepared(layer, x, masks, cache.cache_index if cache else None)
    qkv = learned.qkv(x).reshape(*x.shape[:-1], heads + 2 * kv_heads, dim)
    options = _options(layer, learned, dropout_rng)
    if cache or layer.keep_first:
        out, cache = _in_a_stream(layer, learned, qkv, angles, masks, additional, options, cache)
    elif (packed := _still_packed(layer, learned, qkv, angles)) is None:
        vectors = _transformed(layer, learned, qkv, angles)
        out = neighborhood_attention(*vectors, **options, **masks._asdict(), **additional)
    else:
        options |= masks._asdict() | additional
        out = packed_neighborhood_attention(packed, num_kv_heads=kv_heads, **options)
    y = learned.out(out[(slice(None), *map(slice, grid))].reshape(batch, *grid, heads * dim))
    return y if inside is None else jnp.where(inside[..., None], y, 0), cache


def _options(layer: Any, learned: Learned, dropout_rng: Array | None) -> dict[str, Any]:
    """Returns those arguments of `neighborhood_attention` that the layer itself has."""
    window = "kernel_size", "stride", "dilation", "is_causal", "boundary", "block_offset"
    others = "scale", "logits_soft_cap", "precision", "implementation"
    return {name: getattr(layer, name) for name in (*window, *others)} | {
        "rpb": learned.rpb,
        "sinks": learned.sinks,
        "dropout_rate": 0.0 if dropout_rng is None else layer.attention_dropout_rate,
        "dropout_rng": dropout_rng,
    }


def _in_a_stream(
    layer: Any,
    learned: Learned,
    qkv: Array,
    angles: Array | None,
    masks: Masks,
    additional: dict[str, Any],
    options: dict[str, Any],
    cache: Cache | None,
) -> tuple[Array, Cache | None]:
    stream, others = Stream.of(layer, qkv.ndim - 3), [0] * (qkv.ndim - 4)
    index: Any = cache.cache_index if cache else 0
    position = {"offset": (index, *others)} if cache else {}
    query, key, value = _transformed(layer, learned, qkv, angles, **position)
    offset, fits = 0, None
    if cache:
        cache, fits = cache.extended(key, value, masks.key_mask, stream)
        (key, value), masks = cache[:2], masks._replace(key_mask=cache.cached_mask)
        offset = stream.query_offset(index, query.shape[1])
    attention = functools.partial(neighborhood_attention, **options, query_offset=(offset, *others))
    if stream.kept:
        sizes = stream.kept, stream.block
        out = attend_beside_first(attention, (query, key, value), masks, additional, *sizes, index)
    else:
        out = attention(query, key, value, **masks._asdict(), **additional)
    return out if fits is None else jnp.where(fits, out.astype(qkv.dtype), jnp.nan), cache
