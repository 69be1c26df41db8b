"""Queries that are a block of the keys' grid. Like a shard, it takes its halo of keys along."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.dtypes import broadcast
from jax_na._attention.patterns import halo
from jax_na._attention.patterns.axes import Axis, ShardAxis, wraps
from jax_na._attention.patterns.window import ON_THE_KEYS_GRID, PER_SLOT
from jax_na._transform.operation import Operands, among

Array = jax.Array


def block_axis(whole: Axis, first: int | Array, length: int) -> ShardAxis:
    """A traced block is planned as one whose windows are all full.

    Blocks that are far from both ends get equal axes, so an eager loop over them compiles once.
    """
    margin = (whole.kernel_size + whole.stride) * whole.dilation
    if not isinstance(first, int):
        first = (whole.kernel_size - 1) * whole.dilation
        whole = dataclasses.replace(whole, length=first + length)
    elif margin <= first <= whole.length - length - margin:
        first = margin + (first - margin) % (whole.stride * whole.dilation)
    return halo.with_one_halo(whole, [first], length)[0]


def cropped(operands: Operands, a: int, whole: Axis, first: int | Array, length: int) -> Operands:
    """The operands for `block_axis` on grid axis `a`. A traced `first` is a scalar or `[batch]`."""
    block, positions = block_axis(whole, first, length), key_positions(whole, first, length)
    if not isinstance(first, int):
        everywhere = jnp.ones(operands["key"].shape[:-2], bool)
        operands = {"key_mask": everywhere} | operands
        for name, terms in among(operands, PER_SLOT).items():
            operands[name] = _in_full_windows(terms, a, block, first)
    keys = among(operands, ON_THE_KEYS_GRID)
    return operands | {name: _take(x, 1 + a, positions) for name, x in keys.items()}


def key_positions(whole: Axis, first: int | Array, length: int) -> Any:
    """Where the keys of `block_axis` lie on the whole axis, as `moved` gives them."""
    positions = moved(halo.key_positions(block_axis(whole, first, length)), first)
    return positions % whole.length if wraps(whole) else positions


def moved(positions: np.ndarray, first: int | Array) -> Any:
    """Static positions stay so. Traced ones are [batch or 1, positions]."""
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


def _in_full_windows(terms: Array, a: int, block: ShardAxis, first: Array) -> Array:
    """Near the start a causal window fills its first slots, and a full one would have them last."""
    size, rank = block.whole.kernel_size, (terms.ndim - 2) // 2
    member = moved(np.arange(block.length), first) // block.whole.dilation
    slot = jnp.arange(size)[None, None] - jnp.clip(size - 1 - member, 0, size)[..., None]
    own = 0, 1 + a, 2 + rank + a
    slot = jnp.expand_dims(slot, [axis for axis in range(terms.ndim) if axis not in own])
    terms = broadcast(terms, jnp.broadcast_shapes(terms.shape, slot.shape))
    return jnp.take_along_axis(terms, jnp.where(slot < 0, size, slot), own[2], fill_value=0)
