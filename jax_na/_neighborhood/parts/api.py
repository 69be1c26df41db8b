"""The public functions for working on attention weights directly."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._core import router
from jax_na._core.arguments import float_array, promoted_dtype, scale_or_default
from jax_na._core.execution import execute
from jax_na._core.operation import Operands
from jax_na._core.router import Implementation
from jax_na._core.softmax import compute_dtype
from jax_na._core.symbolic import check_known, with_known_batch
from jax_na._neighborhood import arguments, slots
from jax_na._neighborhood.arguments import BoolPerAxis, BoundaryPerAxis, IntPerAxis
from jax_na._neighborhood.choice import present_machine
from jax_na._neighborhood.operation import describe
from jax_na._neighborhood.parts.operation import Apply, Logits, Unfused
from jax_na._neighborhood.window import Axis, three_axes

Array = jax.Array


def neighborhood_logits(
    query: ArrayLike,
    key: ArrayLike,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: BoolPerAxis = False,
    scale: ArrayLike | None = None,
    *,
    rpb: ArrayLike | None = None,
    boundary: BoundaryPerAxis = "shift",
    implementation: Implementation | None = None,
) -> Array:
    """Each query's logits `[batch, *grid, heads, *kernel_size]`; `-inf` in slots with no key.

    The arguments are those of `neighborhood_attention`. The result has the inputs' dtype.
    """
    operands = arguments.attention_operands(query, key, key, None, None, None)
    query, key = operands["query"], operands["key"]
    *rows, dim = query.shape
    axes = arguments.window_axes(rows[1:-1], kernel_size, stride, dilation, is_causal, boundary)
    table = None if rpb is None else arguments.position_table(rpb, rows[-1], axes)
    scale = scale_or_default(scale, dim)
    if not isinstance(scale, float):
        wide = compute_dtype(query)
        query, scale = (query.astype(wide) * scale.astype(wide)).astype(query.dtype), 1.0
    flat = _route("neighborhood_logits", Logits, query, key, axes, scale, implementation)
    logits = flat.reshape(*rows, *(x.kernel_size for x in axes))
    if table is None:
        return logits
    wide = compute_dtype(logits)
    return (logits.astype(wide) + _table_by_slot(table.astype(wide), axes)).astype(logits.dtype)


def neighborhood_apply(
    weights: ArrayLike,
    value: ArrayLike,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: BoolPerAxis = False,
    *,
    boundary: BoundaryPerAxis = "shift",
    implementation: Implementation | None = None,
) -> Array:
    """Each query's sum of the values in its window, `[batch, *grid, heads, value_dim]`.

    `weights` is `[batch, *grid, heads, *kernel_size]`, and its slots with no key are ignored. The
    other arguments are those of `neighborhood_attention`.
    """
    weights, value = float_array("weights", weights), float_array("value", value)
    if not 4 <= value.ndim <= 6:
        raise ValueError(
            f"value has shape {value.shape}; it must be [batch, *grid, heads, dim] with 1 to 3 "
            "grid axes."
        )
    check_known("value", value.shape)
    *tokens, kv_heads, _ = value.shape
    axes = arguments.window_axes(tokens[1:], kernel_size, stride, dilation, is_causal, boundary)
    window = tuple(x.kernel_size for x in axes)
    heads = weights.shape[len(tokens)] if weights.ndim > len(tokens) else kv_heads
    if weights.shape != (*tokens, heads, *window) or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"weights has shape {weights.shape}; it must be [batch, *grid, heads, *kernel_size], "
            f"here {(*tokens, kv_heads, *window)} or with a multiple of value's {kv_heads} heads."
        )
    dtype = promoted_dtype(weights, value)
    flat = weights.reshape(*tokens, heads, math.prod(window)).astype(dtype)
    return _route("neighborhood_apply", Apply, flat, value.astype(dtype), axes, 1.0, implementation)


def neighbor_indices(
    grid: Sequence[int] | int,
    kernel_size: IntPerAxis,
    stride: IntPerAxis = 1,
    dilation: IntPerAxis = 1,
    is_causal: BoolPerAxis = False,
    *,
    boundary: BoundaryPerAxis = "shift",
) -> Array:
    """int32 `[*grid, *kernel_size]`: each slot's key as a row-major index, or -1 if it has none."""
    lengths: Any = grid
    rank = len(lengths) if jnp.shape(jnp.asarray(lengths)) else 1
    if not 1 <= rank <= 3:
        raise ValueError(f"grid is {grid!r}; pass the lengths of 1 to 3 axes.")
    lengths = arguments.positive_integers("grid", grid, rank)
    if math.prod(lengths) >= 2**31:
        raise ValueError(f"grid is {grid!r}; int32 indices reach fewer than 2^31 tokens.")
    axes = arguments.window_axes(lengths, kernel_size, stride, dilation, is_causal, boundary)
    positions, holds = _keys_by_slot(axes)
    index = jnp.ravel_multi_index(positions, lengths, mode="clip")
    return jnp.where(holds, index, -1).astype(jnp.int32)


def _keys_by_slot(axes: Sequence[Axis]) -> tuple[list[Array], Array]:
    """Broadcastable to [*grid, *kernel_size]: the key's position on each axis, and if it exists."""
    found = [slots.key_in_slot(x, jnp.arange(x.kernel_size)[:, None]) for x in axes]
    positions, holds = (slots.spread(arrays) for arrays in zip(*found, strict=True))
    return positions, jnp.stack(jnp.broadcast_arrays(*holds)).all(0)


def _table_by_slot(table: Array, axes: Sequence[Axis]) -> Array:
    """[1, *grid, heads, *kernel_size], with zeros in the empty slots."""
    rank = len(axes)
    for a, x in reversed(list(enumerate(axes))):
        entry = jnp.arange(x.kernel_size)[None] - slots.own_slot(x)[:, None] + x.table_origin
        table = jnp.take(table, jnp.clip(entry, 0, x.table_size - 1), axis=1 + a, mode="clip")
    table = table.transpose(*range(1, 2 * rank, 2), 0, *range(2, 2 * rank + 1, 2))
    return jnp.where(jnp.expand_dims(_keys_by_slot(axes)[1], rank), table, 0)[None]


def _route(
    name: str,
    kind: type[Unfused],
    query: Array,
    key: Array,
    window: tuple[Axis, ...],
    scale: float,
    implementation: Implementation | None,
) -> Array:
    axes = three_axes(window)

    def run(operands: Operands) -> Array:
        query, operands = operands["query"], router.jittered(operands)
        routes: dict[Implementation, router.WhyNot] = {
            "fused": lambda: kind.why_not(operands, axes),
            "xla": lambda: None,
        }
        decision = router.choose_route(name, query, describe(window, {}), routes, implementation)
        machine = present_machine("highest")
        operation = kind(decision.route, decision.named, scale, None, axes, len(window), machine)
        if query.size == 0 or key.size == 0:
            return jnp.zeros((*query.shape[:-1], operation.out_size(operands)), query.dtype)
        return execute(operation, operands, False)[0]

    out: Array = with_known_batch(run, {"query": query, "key": key})
    return out
