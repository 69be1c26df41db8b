"""Runs of an axis's queries with their halos of keys, and how a shard borrows its halo."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.patterns.axes import Axis, Indices, ShardAxis, wraps
from jax_na._transform.shards import borrow

Array = jax.Array


def with_one_halo(whole: Axis, firsts: Iterable[int], length: int) -> list[ShardAxis]:
    """Returns runs of queries from these positions, with the least halo that serves them all."""
    bare = [ShardAxis(whole, first, length, 0, 0) for first in firsts]
    groups = [g for shard in bare for g in shard.groups()]
    before = max(0, *(-int(g.start[0]) for g in groups))
    after = max(0, *(int(g.end[-1]) - g.keys for g in groups))
    return [dataclasses.replace(shard, before=before, after=after) for shard in bare]


def key_positions(run: ShardAxis) -> Indices:
    """Returns where each of its keys lies on the whole axis, counted from its first query."""
    member, group = np.divmod(np.arange(run.key_length), run.dilation)
    return (member - run.before) * run.whole.dilation + group


@functools.lru_cache(maxsize=64)
def shard_axes(whole: Axis, count: int) -> tuple[ShardAxis, ...]:
    """Returns an axis for each shard.

    Unless the axis is sized, shards with equal windows share one.
    """
    length = whole.length // count
    shards = with_one_halo(whole, range(0, whole.length, length), length)
    if whole.is_sized:
        return tuple(shards)
    alike: dict[bytes, ShardAxis] = {}
    return tuple(alike.setdefault(shard.signature(), shard) for shard in shards)


def with_halo(x: Array, axis: int, whole: Axis, mesh_axes: tuple[Any, ...]) -> Array:
    """Returns this shard's tokens between its neighbours'.

    Past an end that does not wrap are zeros.
    """
    count = jax.lax.axis_size(mesh_axes)
    shard = shard_axes(whole, count)[0]
    hops, places = np.divmod(key_positions(shard), shard.length)
    breaks = np.flatnonzero((np.diff(hops) != 0) | (np.diff(places) != 1)) + 1
    pieces = []
    for begin, end in itertools.pairwise([0, *breaks, len(hops)]):
        hop, first = int(hops[begin]), int(places[begin])
        piece = jax.lax.slice_in_dim(x, first, first + end - begin, axis=axis)
        pieces.append(borrow(piece, hop, mesh_axes, wraps(whole)))
    return jnp.concatenate(pieces, axis)
