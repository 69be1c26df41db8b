"""Window slots: slot `j` along an axis is the window's first key plus `j`.

These are formulas in `jnp` and not tables, so a long axis adds no constant to the program.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.axes import AnyAxis, Axis, ShardAxis, WindowAxis
from jax_na._transform.operation import Operands

Array = jax.Array


def terms_of(operands: Operands) -> Array | None:
    """The call's bias or mask for each slot. It has at most one of them."""
    return operands.get("slot_bias", operands.get("slot_mask"))


def slot_steps(axes: Sequence[AnyAxis]) -> list[int]:
    """The change of a flat slot from one key to the next, along each axis."""
    sizes = [(x.rpb_size + 1) // 2 for x in axes]
    return [math.prod(sizes[a + 1 :]) for a in range(len(axes))]


def _members(axis: WindowAxis) -> tuple[Array, Array]:
    """Each query's index in its dilation group, and that group's size."""
    whole = axis.whole
    position = jnp.arange(axis.length) + (axis.first if isinstance(axis, ShardAxis) else 0)
    member, group = jnp.divmod(position, whole.dilation)
    return member, (whole.length - 1 - group) // whole.dilation + 1


def own_slot(axis: WindowAxis) -> Array:
    """[length]: the slot in which each query finds its own token."""
    member, size = _members(axis)
    first: Array = axis.whole.first_key(member, size, jnp)
    return member - first


def own_slots(axes: Sequence[WindowAxis]) -> Array:
    """The same over a grid, as flat slots."""
    along = jnp.meshgrid(*map(own_slot, axes), indexing="ij", sparse=True)
    return jnp.asarray(sum(x * step for x, step in zip(along, slot_steps(axes), strict=True)))


def key_in_slot(axis: WindowAxis, slot: Any) -> tuple[Array, Array]:
    """[..., length]: each query's key as a position, and whether the slot holds one."""
    slot, *rest = jnp.atleast_1d(slot), own_slot(axis), *_members(axis), jnp.arange(axis.length)
    own, member, size, position = (jnp.expand_dims(x, range(slot.ndim - 1)) for x in rest)
    whole, offset = axis.whole, slot - own
    holds = (offset <= 0) if whole.is_causal else jnp.ones_like(offset, bool)
    if whole.boundary == "truncate":
        holds = (member + offset >= 0) & (member + offset < size)
    before = 0 if isinstance(axis, Axis) else axis.before
    return (position + (before + offset) * axis.dilation) % axis.key_length, holds


def has_empty_slots(axes: Sequence[WindowAxis]) -> bool:
    return any(x.whole.is_causal or x.whole.boundary == "truncate" for x in axes)


def spread(per_axis: Sequence[Array]) -> list[Array]:
    """Arrays [kernel_size, length], one for each axis, broadcastable to [*grid, *kernel_size]."""
    rank = len(per_axis)
    return [
        jnp.expand_dims(x.T, [i for i in range(2 * rank) if i % rank != a])
        for a, x in enumerate(per_axis)
    ]


def row_numbers(slots: Array, rank: int) -> Array:
    """Numbers the windows of an array that ends in `rank` axes of slots."""
    rows = slots.shape[:-rank]
    return jnp.arange(math.prod(rows), dtype=jnp.uint32).reshape(rows)


def slot_origins(slots: Array, rows: Sequence[int], axes: Sequence[WindowAxis]) -> Array:
    """uint32 `rows`, which is [batch, *grid, heads]: each query's own entry of the flat `slots`."""
    rank = len(rows) - 2
    own = own_slots(axes[-rank:]).astype(jnp.uint32)[None, ..., None]
    first = row_numbers(slots, rank) * jnp.uint32(math.prod(slots.shape[-rank:]))
    return jnp.broadcast_to(first + own, rows)
