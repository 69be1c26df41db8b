"""The public functions for working on attention weights directly."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import broadcast_if_shared, broadcast_together
from jax_na._arrays.checks import check_on_a_grid, float_array, scale_or_default
from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._attention.patterns import slots
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.patterns.window import Window
from jax_na._attention.unfused.operation import Apply, Logits
from jax_na._ops import neighborhood_arguments as arguments
from jax_na._ops.grid_arguments import attention_operands, checked_grid
from jax_na._ops.neighborhood_arguments import BoundaryPerAxis, CausalityPerAxis, IntPerAxis
from jax_na._runtime.router import Implementation

Array = jax.Array


def neighborhood_logits(
    query: ArrayLike,
    key: ArrayLike,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: CausalityPerAxis = False,
    scale: ArrayLike | None = None,
    *,
    rpb: ArrayLike | None = None,
    boundary: BoundaryPerAxis = "shift",
    block_offset: IntPerAxis = 0,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each query's logits `[batch, *grid, heads, *kernel_size]`; `-inf` in slots with no
    key.

    The arguments are those of `neighborhood_attention`. The result has the inputs' dtype.
    """
    operands = attention_operands(query, key, key, None, None, None, None)
    query, key = operands["query"], operands["key"]
    *rows, dim = query.shape
    axes = arguments.window_axes(
        rows[1:-1], kernel_size, stride, dilation, is_causal, boundary, block_offset
    )
    terms = None if rpb is None else arguments.checked_rpb(rpb, rows[-1], axes)
    scale = scale_or_default(scale, dim)
    if not isinstance(scale, float):
        wide = compute_dtype(query)
        query, scale = (query.astype(wide) * scale.astype(wide)).astype(query.dtype), 1.0
    flat = Logits.call("neighborhood_logits", Window.of(axes), scale, query, key, implementation)
    logits = flat.reshape(*rows, *(x.kernel_size for x in axes))
    if terms is None:
        return logits
    wide = compute_dtype(logits)
    return (logits.astype(wide) + _rpb_by_slot(terms.astype(wide), axes)).astype(logits.dtype)


def neighborhood_apply(
    weights: ArrayLike,
    value: ArrayLike,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: CausalityPerAxis = False,
    *,
    boundary: BoundaryPerAxis = "shift",
    block_offset: IntPerAxis = 0,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each query's sum of the values in its window, `[batch, *grid, heads, value_dim]`.

    `weights` is `[batch, *grid, heads, *kernel_size]`, and its slots with no key are ignored. The
    other arguments are those of `neighborhood_attention`.
    """
    weights, value = float_array("weights", weights), float_array("value", value)
    check_on_a_grid("value", value.shape)
    check_known("value", value.shape)
    weights, value = broadcast_together({"weights": weights, "value": value}, 0).values()
    *tokens, kv_heads, _ = value.shape
    axes = arguments.window_axes(
        tokens[1:], kernel_size, stride, dilation, is_causal, boundary, block_offset
    )
    window = tuple(x.kernel_size for x in axes)
    weights = broadcast_if_shared(weights, (*tokens, kv_heads, *window), [len(tokens)])
    heads = weights.shape[len(tokens)] if weights.ndim > len(tokens) else kv_heads
    if weights.shape != (*tokens, heads, *window) or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"weights has shape {weights.shape}; it must be [batch, *grid, heads, *kernel_size], "
            f"here {(*tokens, kv_heads, *window)} or with a multiple of value's {kv_heads} heads."
        )
    dtype = promoted_dtype(weights, value)
    flat = weights.reshape(*tokens, heads, math.prod(window)).astype(dtype)
    given = flat, value.astype(dtype)
    return Apply.call("neighborhood_apply", Window.of(axes), 1.0, *given, implementation)


def neighbor_indices(
    grid: Sequence[int] | int,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: CausalityPerAxis = False,
    *,
    boundary: BoundaryPerAxis = "shift",
    block_offset: IntPerAxis = 0,
) -> Array:
    """Returns int32 `[*grid, *kernel_size]`: each slot's key as a row-major index, or -1 if it has
    none.
    """
    lengths = checked_grid(grid, 1)
    if math.prod(lengths) >= 2**31:
        raise ValueError(f"grid is {grid!r}; int32 indices reach fewer than 2^31 tokens.")
    axes = arguments.window_axes(
        lengths, kernel_size, stride, dilation, is_causal, boundary, block_offset
    )
    positions, holds = _keys_by_slot(axes)
    index = jnp.ravel_multi_index(positions, lengths, mode="clip")
    return jnp.where(holds, index, -1).astype(jnp.int32)


def _keys_by_slot(axes: Sequence[Axis]) -> tuple[list[Array], Array]:
    """Returns each slot's key as a position on each axis, and whether it exists.

    All broadcast to [*grid, *kernel_size].
    """
    found = [slots.key_in_slot(x, jnp.arange(x.kernel_size)[:, None]) for x in axes]
    positions, holds = (slots.spread(arrays) for arrays in zip(*found, strict=True))
    return positions, jnp.stack(jnp.broadcast_arrays(*holds)).all(0)


def _rpb_by_slot(rpb: Array, axes: Sequence[Axis]) -> Array:
    """Returns the rpb as [1, *grid, heads, *kernel_size], with zeros in the empty slots."""
    rank = len(axes)
    for a, x in reversed(list(enumerate(axes))):
        entry = jnp.arange(x.kernel_size)[None] - slots.own_slot(x)[:, None] + x.rpb_origin
        rpb = jnp.take(rpb, jnp.clip(entry, 0, x.rpb_size - 1), axis=1 + a, mode="clip")
    rpb = rpb.transpose(*range(1, 2 * rank, 2), 0, *range(2, 2 * rank + 1, 2))
    return jnp.where(jnp.expand_dims(_keys_by_slot(axes)[1], rank), rpb, 0)[None]
