"""Window slots: slot `j` along an axis is the window's first key plus `j`.

These are formulas in `jnp` and not tables, so a long axis adds no constant to the program.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.axes import AnyAxis, Axis, DenseAxis, ShardAxis, WindowAxis, wraps
from jax_na._transform.operation import Operands

Array = jax.Array


def terms_of(operands: Operands) -> Array | None:
    """Returns the call's bias or mask for each slot. It has at most one of them."""
    return operands.get("slot_bias", operands.get("slot_mask"))


def slot_steps(axes: Sequence[AnyAxis]) -> list[int]:
    """Returns the change of a flat slot from one key to the next, along each axis."""
    sizes = [(x.rpb_size + 1) // 2 for x in axes]
    return [math.prod(sizes[a + 1 :]) for a in range(len(axes))]


def members(axis: WindowAxis, length: Any = None) -> tuple[Array, Array]:
    """Returns each query's index in its dilation group, and that group's size.

    Here and below, `length` is that of one item, if it has its own.
    """
    whole = axis.whole
    position = jnp.arange(axis.length) + (axis.first if isinstance(axis, ShardAxis) else 0)
    member, group = jnp.divmod(position, whole.dilation)
    return member, ((whole.length if length is None else length) - 1 - group) // whole.dilation + 1


def own_slot(axis: WindowAxis, length: Any = None) -> Array:
    """Returns [length]: the slot in which each query finds its own token."""
    member, size = members(axis, length)
    first: Array = axis.whole.first_key(member, size, jnp)
    return member - first


def own_slots(axes: Sequence[WindowAxis], lengths: Array | None) -> Array:
    """Returns `own_slot` over a grid, as flat slots [batch or 1, *grid]."""

    def of_item(lengths: Any) -> Array:
        along = jnp.meshgrid(*map(own_slot, axes, lengths), indexing="ij", sparse=True)
        return jnp.asarray(sum(x * step for x, step in zip(along, slot_steps(axes), strict=True)))

    return for_each_item(of_item, axes, lengths)


def for_each_item(
    function: Callable[[Any], Any], axes: Sequence[Any], lengths: Array | None
) -> Any:
    """Calls a function of one item's lengths, and gives its results an axis for the batch."""
    if lengths is None:
        return jax.tree.map(lambda x: x[None], function([None] * len(axes)))
    return jax.vmap(function)(lengths)


def key_in_slot(axis: WindowAxis, slot: Any, length: Any = None) -> tuple[Array, Array]:
    """Returns [..., length]: each query's key as a position, and whether the slot holds one."""
    slot = jnp.atleast_1d(slot)
    rest = own_slot(axis, length), *members(axis, length), jnp.arange(axis.length)
    own, member, size, position = (jnp.expand_dims(x, range(slot.ndim - 1)) for x in rest)
    whole, offset = axis.whole, slot - own
    key = member + offset
    holds = jnp.ones_like(key, bool) if wraps(whole) else (key >= 0) & (key < size)
    if whole.is_causal:
        holds &= key <= whole.last_visible(member)
    before = 0 if isinstance(axis, Axis) else axis.before
    if length is not None and wraps(whole):
        offset = key % jnp.maximum(size, 1) - member
    return (position + (before + offset) * axis.dilation) % axis.key_length, holds


def has_empty_slots(axes: Sequence[WindowAxis]) -> bool:
    return any(x.whole.is_causal or x.whole.boundary == "truncate" for x in axes)


def spread(per_axis: Sequence[Array]) -> list[Array]:
    """Makes arrays [kernel_size, length], one for each axis, broadcast to [*grid, *kernel_size]."""
    rank = len(per_axis)
    return [
        jnp.expand_dims(x.T, [i for i in range(2 * rank) if i % rank != a])
        for a, x in enumerate(per_axis)
    ]


def row_numbers(slots: Array, rank: int) -> Array:
    """Numbers the windows of an array that ends in `rank` axes of slots."""
    rows = slots.shape[:-rank]
    return jnp.arange(math.prod(rows), dtype=jnp.uint32).reshape(rows)


def slot_origins(
    slots: Array, rows: Sequence[int], axes: Sequence[Any], lengths: Array | None
) -> Array:
    """Returns uint32 [batch, *grid, heads]: each query's own entry of the flat `slots`."""
    rank = len(rows) - 2
    origins = row_numbers(slots, rank) * jnp.uint32(math.prod(slots.shape[-rank:]))
    if not isinstance(axes[2], DenseAxis):  # whose slots are those of a list
        origins += own_slots(axes[-rank:], lengths).astype(jnp.uint32)[..., None]
    return jnp.broadcast_to(origins, rows)
