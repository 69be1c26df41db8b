"""Shortens a causal or truncated window that is far longer than its axis, so that it costs less."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.axes import Axis
from jax_na._attention.patterns.window import PER_SLOT
from jax_na._transform.operation import Operands, among

Array = jax.Array

_LONGEST_MOVE = 2**30  # which is further than any traced offset


def shortened(axis: Axis, operands: Operands, moving_queries: int | None = None) -> Axis:
    """Returns an axis on which the queries see the same keys.

    `moving_queries` counts the queries if their offset is traced. Those may lie past the last key,
    and `moved_back` then gives their offset on the new axis.
    """
    members = max(1, -(-axis.length // axis.dilation))
    if moving_queries is not None:
        size = members + -(-moving_queries // axis.dilation) + 1
    elif axis.is_causal:
        size = members
    else:
        size = 2 * members - 1
    # A truncated window's slots count from its own start.
    must_stay = not axis.is_causal and (among(operands, PER_SLOT) or axis.block_offset)
    if axis.is_causal == "block" or (moving_queries and axis.stride > 1):
        size += axis.stride + (axis.kernel_size - size) % axis.stride  # it loses whole blocks
        short = dataclasses.replace(axis, kernel_size=size)
    else:
        short = dataclasses.replace(axis, kernel_size=size, stride=1, block_offset=0)
    return axis if must_stay or axis.kernel_size < 2 * size + 2 else short


def moved_back(first: Array, long: Axis, short: Axis) -> Array:
    """Returns how many steps queries at `first` move back, so that both windows start alike."""
    past_the_keys = first // long.dilation - -(-long.length // long.dilation)
    steps = jnp.clip(past_the_keys, 0, min(long.kernel_size - short.kernel_size, _LONGEST_MOVE))
    return steps - steps % long.stride


def with_slots_for(operands: Operands, a: int, short: Axis) -> Operands:
    """Leaves out the slots on grid axis `a` that stand for no key."""
    axis = a - (operands["query"].ndim - 3)
    return operands | {
        name: jax.lax.slice_in_dim(x, 0, min(short.kernel_size, x.shape[axis]), axis=axis)
        for name, x in among(operands, PER_SLOT).items()
    }


def rpbs_for(rpbs: Array, a: int, long: Axis, short: Axis, steps: Array) -> Array:
    """Cuts `[batch or 1, heads, ...]` on grid axis `a`, for queries that moved back by `steps`."""
    start = long.kernel_size - short.kernel_size - steps
    entries = start.reshape(-1, 1) + jnp.arange(short.rpb_size, dtype=start.dtype)[None]
    others = [axis for axis in range(1, rpbs.ndim) if axis != 2 + a]
    return jnp.take_along_axis(rpbs, jnp.expand_dims(entries, others), 2 + a)
