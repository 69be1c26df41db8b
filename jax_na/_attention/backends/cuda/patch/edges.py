"""Sorts the tiles of items that have lengths of their own. csrc/attention/patch/edges.cuh has more.

Along each axis, a tile either has the windows that it has in an item that fills the array, or it
lies at its item's *edge*. Each tile is in a class of either kind, and one of them takes it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.backends.cuda.patch.columns import COORDINATE_WEIGHTS
from jax_na._attention.backends.cuda.patch.problem import (
    MAX_JOB_LENGTH,
    MAX_SLAB_EXTENT,
    Problem,
    Tiling,
)
from jax_na._attention.backends.cuda.patch.tiles import TileClass
from jax_na._attention.patterns.axes import Indices, spans, window_table

Array = jax.Array

_GUARD = MAX_SLAB_EXTENT + 1
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def _tile_rows(problem: Problem, tiling: Tiling, a: int) -> Indices:
    """Returns [tiles, rows]: the positions along an axis. Some may lie past its end."""
    size, dilation = tiling.patch[a] * tiling.patches[a], problem.axes[a].dilation
    count = -(-problem.lengths(a)[0] // (size * dilation))
    return np.arange(count * size * dilation).reshape(count, size, -1).mT.reshape(-1, size)


def places(problem: Problem, tiling: Tiling, a: int, first_rows: Indices) -> Indices:
    """Returns [tiles, 2]: where these tiles start in an item's windows, and in its states."""
    windows = sum(problem.lengths(b)[0] for b in range(a))
    states = sum(len(_tile_rows(problem, tiling, b)) for b in range(a))
    numbers = np.searchsorted(_tile_rows(problem, tiling, a)[:, 0], first_rows)
    return np.stack([windows + first_rows, states + numbers], 1)


def guard_bits(classes: list[list[TileClass]]) -> Indices:
    """Returns the guard bits of each class's tile states, indexed by the class along each axis."""
    along = np.ix_(*([_GUARD * tile.is_edge for tile in axis] for axis in classes))
    return np.asarray(sum(x * n for x, n in zip(along, COORDINATE_WEIGHTS, strict=True)))


def windows_in_halos(problem: Problem, tiling: Tiling, tables: Sequence[Array]) -> Array:
    """Joins the axes' windows, and counts them from the first column of their tiles at the edge."""
    found = []
    for a, (axis, table) in enumerate(zip(problem.sized_axes, tables, strict=True)):
        member, group = np.divmod(np.arange(table.shape[1]), axis.dilation)
        first_rows = (
            member - member % (tiling.patch[a] * tiling.patches[a])
        ) * axis.dilation + group
        found.append(table - window_table(axis, problem.rows_are_keys)[None, first_rows, :1])
    return jnp.concatenate(found, 1)


def tile_states(problem: Problem, tiling: Tiling, tables: Sequence[Array]) -> Array:
    """Returns int32 [batch, the tiles of each axis in turn], from the items' windows.

    A state counts a tile's rows up to the last that has a window, as a packed coordinate. The
    coordinate's guard bit says that the tile lies at the edge.
    """
    states = []
    for a, (axis, table) in enumerate(zip(problem.axes, tables, strict=True)):
        count, size = _tile_rows(problem, tiling, a).shape
        differs = (table != window_table(axis, problem.rows_are_keys)[None]).any(2)
        flags = jnp.stack([table[..., 0] < table[..., 1], differs])
        flags = jnp.pad(flags, [(0, 0), (0, 0), (0, count * size - table.shape[1])])
        flags = flags.reshape(2, len(table), -1, size, axis.dilation)
        rows, edge = jnp.where(
            flags, 1 + jax.lax.broadcasted_iota(jnp.int32, flags.shape, 3), 0
        ).max(3)
        states.append(
            (rows + _GUARD * jnp.sign(edge)).reshape(-1, count) * int(COORDINATE_WEIGHTS[a])
        )
    return jnp.concatenate(states, 1).astype(jnp.int32)


def edge_jobs(
    problem: Problem, tiling: Tiling, classes: list[list[TileClass]], length: int
) -> Indices:
    """Returns the jobs of the classes at an edge, sized to keep about `length` tiles at most."""
    found = []
    for numbers in np.ndindex(*map(len, classes)):
        own = [axis[n] for axis, n in zip(classes, numbers, strict=True)]
        if not any(tile.is_edge for tile in own):
            continue
        items, share = problem.batch * math.prod(len(tile.origins) for tile in own), 1.0
        for a in (a for a, tile in enumerate(own) if tile.is_edge):
            size = tiling.patch[a] * tiling.patches[a]
            reach = spans(problem.axes[a], problem.rows_are_keys, 1).widest
            share *= min((1 + reach / size) * problem.axes[a].dilation / len(own[a].origins), 1)
        count = -(-items // int(np.clip(length / 1.5 / share, 1, MAX_JOB_LENGTH)))
        # Edges lie along lines, and this stride gives each job about the same share of any line.
        strides = range(int(_GOLDEN_RATIO * items), items + 1)
        stride = next(n for n in strides if math.gcd(n, items) == 1)
        bounds = np.arange(count + 1) * items // count
        fields = *numbers, bounds[:-1] * stride % items, stride, np.diff(bounds), 0
        found.append(np.stack(np.broadcast_arrays(*fields), 1))
    return np.concatenate(found)
