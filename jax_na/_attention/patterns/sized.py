"""The windows of batch items that have lengths of their own, which are known only at run time.

Every backend reads the same tables. The operand "grid_lengths" counts positions of the whole axes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.patterns import slots
from jax_na._attention.patterns.axes import (
    AnyAxis,
    Axis,
    FineAxis,
    ShardAxis,
    spans,
    window_table,
    wraps,
)

Array = jax.Array


def is_sized(axis: AnyAxis) -> bool:
    return isinstance(axis, Axis | ShardAxis | FineAxis) and axis.whole.is_sized


def at_full_length(axis: Any) -> Any:
    """Returns the same tokens, with the windows of an item that fills the array."""
    if not is_sized(axis):
        return axis
    if isinstance(axis, Axis):
        return dataclasses.replace(axis, is_sized=False)
    inner = "whole" if isinstance(axis, ShardAxis) else "coarse"
    return dataclasses.replace(axis, **{inner: at_full_length(getattr(axis, inner))})


def window_tables(axes: Sequence[AnyAxis], lengths: Array, rows_are_keys: bool) -> list[Array]:
    """Returns, for each of the three axes, a `window_table` for each batch item.

    The rows outside an item have one empty window, which lies after all the others.
    """
    tables = []
    for a, axis in enumerate(axes, -len(axes)):
        if is_sized(axis):
            of_item = functools.partial(_of_keys if rows_are_keys else _of_queries, axis)
            tables.append(jax.vmap(of_item)(lengths[:, a]).astype(jnp.int32))
        else:
            table = window_table(axis, rows_are_keys)
            tables.append(jnp.broadcast_to(table, (len(lengths), *table.shape)))
    return tables


def _of_queries(axis: Any, length: Array) -> Array:
    if isinstance(axis, FineAxis):
        return _of_queries(axis.coarse, length).repeat(axis.ratio, 0)
    whole, (member, size) = axis.whole, slots.members(axis, length)
    own, group = jnp.divmod(jnp.arange(axis.length), axis.dilation)
    to_own = own - member + (axis.before if isinstance(axis, ShardAxis) else 0)
    start, end = whole.window_of(member, size, jnp)
    last = size + whole.kernel_size * wraps(whole) + to_own
    last = last.clip(0, _count(axis.key_length, group, axis.dilation))
    return jnp.stack([jnp.where(member < size, x + to_own, last) for x in (start, end)], 1)


def _of_keys(axis: Any, length: Array) -> Array:
    """Searches the queries' windows, among the queries that see a key at any length."""
    coarse, ratio = (axis.coarse, axis.ratio) if isinstance(axis, FineAxis) else (axis, 1)
    first = coarse.first if isinstance(coarse, ShardAxis) else 0
    key, group = jnp.divmod(jnp.arange(axis.key_length), axis.dilation)
    inside = _count(ratio * (length - first).clip(0, coarse.length), group, axis.dilation)
    limits = jnp.minimum(window_table(axis, True), inside[:, None])
    count, last = jnp.broadcast_to(limits[:, :1], limits.shape), limits[:, 1:]
    # A key's queries follow those whose windows have ended, up to the last whose has begun.
    bounds = _of_queries(axis, length)[:, ::-1]
    for power in reversed(range(spans(axis, True, 1).widest.bit_length())):
        more = count + (1 << power)
        bound = jnp.take_along_axis(bounds, (more - 1) * axis.dilation + group[:, None], 0, "clip")
        count = jnp.where((more <= last) & (bound <= key[:, None]), more, count)
    return count


def _count(positions: Any, group: Array, dilation: int) -> Array:
    """Returns how many of the first positions belong to each group."""
    return jnp.asarray((positions - 1 - group) // dilation + 1)
