"""Cuts a grid into the blocks of queries and halos of keys that the decomposed route multiplies."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.patterns.axes import Indices, WindowAxis, wraps
from jax_na._attention.patterns.slots import slot_steps

Array = jax.Array


class Blocks(NamedTuple):
    """One axis cut into blocks of queries: [block of a group, group], flattened."""

    size: int
    halo: int
    origin: Indices  # [blocks]: the halo's first key, as an index in the group
    lead: Indices  # [blocks]: that index minus the first query's
    window: Indices  # [blocks, size, 2]: each query's first key and end, in the halo


def cut(axis: WindowAxis, size: int) -> Blocks:
    count = -(-axis.length // (axis.dilation * size))
    rows = np.arange(count * size).reshape(count, size)
    bounds = np.empty((count, axis.dilation, size, 2), np.int64)
    for groups in axis.groups():
        # Rows past the group's end repeat its last window, and are dropped from the result.
        window = np.stack([groups.start, groups.end], 1)[np.minimum(rows, len(groups.start) - 1)]
        bounds[:, groups.numbers.start : groups.numbers.stop] = window[:, None]
    origin = bounds[:, :, 0, 0]
    window = (bounds - origin[..., None, None]).reshape(-1, size, 2)
    return Blocks(size, int(window.max()), origin.ravel(), (origin - rows[:, :1]).ravel(), window)


# [batch, (block, row, group) x 3, heads, dim] to [(block, group) x 3, batch, heads, row x 3, dim]
_BLOCKED_ORDER = (1, 3, 4, 6, 7, 9, 0, 10, 2, 5, 8, 11)


def _split_grid(axes: Sequence[WindowAxis], blocks: Sequence[Blocks]) -> list[tuple[int, int, int]]:
    pairs = zip(axes, blocks, strict=True)
    return [(len(b.origin) // x.dilation, b.size, x.dilation) for x, b in pairs]


def pad_ends(x: Array, amounts: Sequence[int]) -> Array:
    return jax.lax.pad(x, np.zeros((), x.dtype), [(0, amount, 0) for amount in amounts])


def to_blocks(x: Array, axes: Sequence[WindowAxis], blocks: Sequence[Blocks]) -> Array:
    """Turns [batch, *grid, heads, dim] into [blocks, batch, heads, rows, dim]."""
    batch, *_, heads, dim = x.shape
    split = _split_grid(axes, blocks)
    padding = [math.prod(parts) - a.length for a, parts in zip(axes, split, strict=True)]
    x = x.reshape(batch, *(a.length for a in axes), heads, dim)
    x = pad_ends(x, [0, *padding, 0, 0])
    x = x.reshape(batch, *itertools.chain(*split), heads, dim).transpose(_BLOCKED_ORDER)
    return x.reshape(math.prod(x.shape[:6]), batch, heads, math.prod(x.shape[8:11]), dim)


def from_blocks(x: Array, axes: Sequence[WindowAxis], blocks: Sequence[Blocks]) -> Array:
    _, batch, heads, _, dim = x.shape
    split = _split_grid(axes, blocks)
    shape = (batch, *itertools.chain(*split), heads, dim)
    x = x.reshape([shape[i] for i in _BLOCKED_ORDER]).transpose(np.argsort(_BLOCKED_ORDER))
    x = x.reshape(batch, *map(math.prod, split), heads, dim)
    return x[:, : axes[0].length, : axes[1].length, : axes[2].length]


def _coordinates(extents: Sequence[int]) -> Indices:
    """Returns [1, 3, n]: every point of a halo, in row-major order."""
    return np.indices(extents).reshape(1, 3, -1)


def _column(values: Iterable[int]) -> Indices:
    """Returns [1, 3, 1]: a value for each axis, to stand beside arrays [blocks, 3, points]."""
    return np.array(list(values))[None, :, None]


def _flat(coordinates: Any, sizes: Sequence[int]) -> Any:
    """Turns coordinates [..., 3, n] into the row-major index [..., n]."""
    return (coordinates * _column([sizes[1] * sizes[2], sizes[2], 1])).sum(-2)


def take(x: Any, index: Array) -> Array:
    return jnp.take(x, index, axis=0, mode="clip")


class Chunk:
    """The geometry of some blocks. The three axes are stacked, which keeps the trace short."""

    def __init__(
        self, axes: Sequence[WindowAxis], blocks: Sequence[Blocks], numbers: Array
    ) -> None:
        self.axes, self.blocks = axes, blocks
        counts = np.array([len(b.origin) for b in blocks])
        along = numbers[:, None] // np.array([[counts[1] * counts[2], counts[2], 1]]) % counts[None]
        self.at = along + (np.cumsum(counts) - counts)[None]
        self.rows = _coordinates([b.size for b in blocks])
        self.keys = _coordinates([b.halo for b in blocks])

    def _look_up(self, tables: Iterable[Indices]) -> Array:
        """Returns [blocks, 3, ..., 1], from a table for each axis."""
        return take(np.concatenate(list(tables))[..., None], self.at)

    def key_tokens(self) -> Array:
        """Returns [blocks, keys].

        Keys past a group's end are masked, and repeat the halo's first.
        """
        first = self._look_up(
            b.origin * x.dilation + np.arange(len(b.origin)) % x.dilation
            for x, b in zip(self.axes, self.blocks, strict=True)
        )
        lengths = [x.key_length for x in self.axes]
        position = first + self.keys * _column(x.dilation for x in self.axes)
        if any(map(wraps, self.axes)):
            around = _column(map(wraps, self.axes))
            position = jnp.where(around, position % _column(lengths), position)
        tokens: Array = _flat(jnp.where(position < _column(lengths), position, first), lengths)
        return tokens

    def key_members(self) -> Array:
        """Returns [blocks, 3, keys]: each key's index in its dilation group."""
        return self._look_up(b.origin for b in self.blocks) + self.keys

    def visible(self) -> Array:
        """Returns bool [blocks, rows, keys]."""
        start, end = (
            self._look_up(
                b.window[:, r, side] for b, r in zip(self.blocks, self.rows[0], strict=True)
            )
            for side in (0, 1)
        )
        return ((start <= self.keys[:, :, None]) & (end > self.keys[:, :, None])).all(1)

    def slot_offsets(self) -> Array:
        """Returns [blocks, rows, keys]: a pair's flat slot, counted from the query's own."""
        middle = _column(x.rpb_origin - x.rpb_size // 2 for x in self.axes)
        steps = _column(slot_steps(self.axes))
        keys = ((self._look_up(b.lead for b in self.blocks) + middle + self.keys) * steps).sum(1)
        return keys[:, None] - (self.rows * steps).sum(1)[..., None]

    def bias(self, rpb: Array) -> Array:
        """Returns [blocks, heads, rows, keys], from the flat rpb [entries, heads].

        Two gathers, because the second is the same for every block: its gradient adds whole rows
        of blocks and heads, where a single gather's would add one score at a time.
        """
        sizes = [x.rpb_size for x in self.axes]
        reach = _column(b.size - 1 for b in self.blocks)
        diagonals = [b.halo + b.size - 1 for b in self.blocks]
        offset = _coordinates(diagonals) - reach + _column(x.rpb_origin for x in self.axes)
        entry = jnp.clip(self._look_up(b.lead for b in self.blocks) + offset, 0, _column(sizes) - 1)
        nearby = take(rpb, _flat(entry, sizes).T)
        pairs = jnp.subtract(_flat(self.keys + reach, diagonals), _flat(self.rows, diagonals).T)
        return take(nearby, pairs).transpose(2, 3, 0, 1)
