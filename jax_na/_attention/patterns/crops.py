"""Queries that are a block of the keys' grid. Like a shard, it takes its halo of keys along."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.dtypes import broadcast
from jax_na._attention.patterns import halo
from jax_na._attention.patterns.axes import Axis, ShardAxis, wraps
from jax_na._attention.patterns.window import ON_THE_KEYS_GRID, PER_SLOT
from jax_na._runtime.custom_call import round_up
from jax_na._transform.operation import Operands, among

Array = jax.Array


class Roll(NamedTuple):
    """Keys that wrap around their array: after the first `kept`, each replaces the oldest."""

    kept: int

    def entries(self, positions: Array, room: int) -> Array:
        rolled = self.kept + (positions - self.kept) % (room - self.kept)
        return jnp.where(positions < self.kept, positions, rolled)


def block_axis(whole: Axis, first: int | Array, length: int) -> ShardAxis:
    """A traced block is planned as one whose windows are all full, from the start of a stride.

    Blocks that are far from both ends get equal axes, so an eager loop over them compiles once.
    """
    margin = (whole.kernel_size + whole.stride) * whole.dilation
    if not isinstance(first, int):
        first = round_up(whole.kernel_size - 1, whole.stride) * whole.dilation
        whole = dataclasses.replace(whole, length=first + length, block_offset=0)
    elif margin <= first <= whole.length - length - margin and not whole.is_sized:
        first = margin + (first - margin) % (whole.stride * whole.dilation)
    return halo.with_one_halo(whole, [first], length)[0]


def cropped(
    operands: Operands, a: int, whole: Axis, first: int | Array, length: int, roll: Roll | None
) -> Operands:
    """Returns the operands for `block_axis` on grid axis `a`.

    A traced `first` is a scalar or `[batch]`.
    """
    ends = operands["grid_lengths"][:, a] if whole.is_sized else None
    positions = key_positions(whole, first, length, ends)
    if roll and not isinstance(first, int):
        positions = roll.entries(positions, whole.length)
    if not isinstance(first, int):
        everywhere = jnp.ones(operands["key"].shape[:-2], bool)
        operands = {"key_mask": everywhere} | operands
        for name, terms in among(operands, PER_SLOT).items():
            operands[name] = _in_full_windows(terms, a, whole, first, length, ends)
        if ends is not None:
            block = block_axis(whole, first, length)
            ends = (ends - first + block.first).clip(0, block.whole.length)
            operands["grid_lengths"] = operands["grid_lengths"].at[:, a].set(ends)
    take = functools.partial(_take, axis=1 + a, positions=positions)
    if ends is not None and wraps(whole):
        laps = _laps(
            whole, moved(halo.key_positions(block_axis(whole, first, length)), first), ends
        )
        take = functools.partial(_take_in_laps, axis=1 + a, positions=positions, laps=laps)
    return operands | {name: take(x) for name, x in among(operands, ON_THE_KEYS_GRID).items()}


def key_positions(whole: Axis, first: int | Array, length: int, ends: Array | None) -> Any:
    """Returns where the keys of `block_axis` lie on the whole axis, as `moved` gives them.

    `ends` has each item's length, if the axis is sized.
    """
    positions = moved(halo.key_positions(block_axis(whole, first, length)), first)
    if ends is not None and wraps(whole):
        return positions[None] % _periods(whole, positions, ends)
    return positions % whole.length if wraps(whole) else positions


def _periods(whole: Axis, positions: Any, ends: Array) -> Array:
    """Returns [batch, positions]: the length at which each item's dilation group wraps."""
    last = (ends[:, None] - 1 - jnp.atleast_2d(positions) % whole.dilation) // whole.dilation
    return (jnp.maximum(last, 0) + 1) * whole.dilation


def _laps(whole: Axis, positions: np.ndarray, ends: Array) -> Array:
    return positions[None] // _periods(whole, positions, ends)


def _take_in_laps(x: Array, axis: int, positions: Array, laps: Array) -> Array:
    """A window reaches one lap back or ahead at most. Within a lap no key repeats, so the
    gradients add up in a fixed order.
    """
    back, own, ahead = (
        _take(x, axis, jnp.where(laps == n, positions, -1 - jnp.arange(laps.shape[1])[None]))
        for n in (-1, 0, 1)
    )
    laps = jnp.expand_dims(laps, [n for n in range(1, x.ndim) if n != axis])
    return jnp.where(laps < 0, back, jnp.where(laps > 0, ahead, own))


def moved(positions: np.ndarray, first: int | Array) -> Any:
    """Adds `first` to the positions. If it is traced, the result is [batch or 1, positions]."""
    if isinstance(first, int):
        return positions + first
    return first.reshape(-1, 1) + jnp.asarray(positions, jnp.int32)[None]


def _take(x: Array, axis: int, positions: Any) -> Array:
    """`positions` are as `moved` gives them. Those outside the array give zeros."""
    size, is_static = x.shape[axis], isinstance(positions, np.ndarray)
    if is_static and (np.diff(positions) == 1).all() and 0 <= positions[0] <= positions[-1] < size:
        return jax.lax.dynamic_slice_in_dim(x, int(positions[0]), len(positions), axis)

    def gather(x: Array, positions: Any, axis: int) -> Array:
        # Negative indices would count from the end.
        index = jnp.where(positions < 0, size - positions, positions)
        return jnp.take(x, index, axis, unique_indices=not is_static, fill_value=0)

    if is_static or positions.shape[0] == 1:
        return gather(x, positions.reshape(-1), axis)
    x = broadcast(x, (positions.shape[0], *x.shape[1:]))
    return jax.vmap(lambda x, own: gather(x, own, axis - 1))(x, positions)


def _in_full_windows(
    terms: Array, a: int, whole: Axis, first: Array, length: int, ends: Array | None
) -> Array:
    """Near the start a causal window fills its first slots, and a full one would have them last."""
    size, rank = whole.kernel_size, (terms.ndim - 2) // 2
    positions = moved(np.arange(length), first)
    end = whole.block_of(positions // whole.dilation) + whole.stride
    if ends is not None:
        end = jnp.minimum(end, _periods(whole, positions, ends) // whole.dilation)
    slot = jnp.arange(size)[None, None] - jnp.clip(size - end, 0, size)[..., None]
    own = 0, 1 + a, 2 + rank + a
    slot = jnp.expand_dims(slot, [axis for axis in range(terms.ndim) if axis not in own])
    terms = broadcast(terms, jnp.broadcast_shapes(terms.shape, slot.shape))
    return jnp.take_along_axis(terms, jnp.where(slot < 0, size, slot), own[2], fill_value=0)
