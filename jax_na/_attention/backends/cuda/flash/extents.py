"""Chooses the extents of tiles and boxes that visit the fewest pairs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.flash import rpb
from jax_na._attention.backends.cuda.flash.records import GROUP_ROWS
from jax_na._attention.backends.cuda.problem import Problem
from jax_na._attention.functions.blocks import Blocks
from jax_na._attention.patterns.axes import AnyAxis, Groups, Indices, RangeAxis, row_windows, wraps

_START_OF_A_TILE = 2.6  # in boxes: filling the pipeline and writing the results
_WITH_SPARE_TOKENS = 1.03  # a factor on the cost: a box with spare columns never skips its mask


class Extents(NamedTuple):
    tile: tuple[int, ...]
    box: tuple[int, ...]
    tiles: int  # in one batch item
    visits: float  # of those tiles to boxes; infinite if some box would have to straddle a seam


@functools.lru_cache(maxsize=1024)
def choose_extents(
    axes: tuple[AnyAxis, ...],
    rows_are_keys: bool,
    has_rpb: bool,
    rows: int,
    columns: int,
    may_spare: bool,
) -> Extents:
    """Returns a tile of `rows` tokens and a box of `columns`, or with `may_spare` perhaps fewer."""
    if isinstance(line := axes[2], RangeAxis):
        own, others = (line.length, line.keys)[:: -1 if rows_are_keys else 1]
        rows = min(rows, line.run or rows)
        count = -(-own // rows)
        return Extents((1, 1, rows), (1, 1, columns), count, count * -(-others // columns))
    may_spare = may_spare and not has_rpb and not any(map(wraps, axes))
    tiles, boxes = (_extents(axes, tokens, may_spare) for tokens in (rows, columns))
    starts, visits = _count(axes, rows_are_keys, tiles, boxes)
    if rows_are_keys and not has_rpb and rows == 128:
        visits = _without_unneeded(axes, tiles, boxes, visits)
    cost = visits + _START_OF_A_TILE * starts[:, None]
    cost[(tiles.prod(1) < rows)[:, None] | (boxes.prod(1) < columns)] *= _WITH_SPARE_TOKENS

    shifts = np.ones_like(cost)
    if has_rpb:
        shifts = np.array(
            [[rpb.count_shifts(t, b) or 0 for b in boxes.tolist()] for t in tiles.tolist()]
        )
        cost[shifts == 0] = visits[shifts == 0] = math.inf
    # Ties go to the fewest rpb entries, then to the longest lines of memory.
    tied = np.argwhere(cost == cost.min())
    t, b = min(tied.tolist(), key=lambda at: (shifts[at[0], at[1]], at[1], at[0]))
    tile, box = tuple(tiles[t].tolist()), tuple(boxes[b].tolist())
    return Extents(tile, box, int(starts[t]), float(visits[t, b]))


def group_extents(tile: Sequence[int]) -> list[int]:
    """A tile's groups of rows follow each other along its outermost axis."""
    a = next((a for a, extent in enumerate(tile) if extent > 1), 2)
    return [*tile[:a], min(tile[a], GROUP_ROWS // math.prod(tile[a + 1 :])), *tile[a + 1 :]]


def extents_for_lists(problem: Problem, lists: Blocks, rows: int, columns: int) -> Extents:
    """Chooses the groups and boxes that meet the fewest blocks of block-sparse attention.

    Its visits are those of a whole tile, if a group can skip the boxes that only others need.
    """
    size = np.array([1, 1, *lists.size][-3:])
    lengths = np.array([*map(problem.lengths, range(3))]).T
    density = min(lists.listed / (-(-lengths[int(not problem.rows_are_keys)] // size)).prod(), 1)

    def met(extents: Indices, grid: Indices) -> Any:
        """Returns the blocks that each shape overlaps on average, and how many cover the grid."""
        along = np.minimum((extents + size - np.gcd(extents, size)) / size, -(-grid // size))
        return along.prod(1), (-(-grid // extents)).prod(1)

    tiles, boxes = (_extents(problem.axes, tokens, False) for tokens in (rows, columns))
    groups = np.array([*map(group_extents, tiles.tolist())])
    is_a_box = groups.prod(1) == min(rows, GROUP_ROWS)
    tiles, groups = tiles[is_a_box], groups[is_a_box]
    (of_tile, starts), (of_box, counts) = met(tiles, lengths[0]), met(boxes, lengths[1])
    of_group = met(groups, lengths[0])[0]
    # Ties go to the longest lines of memory.
    t, b = np.lexsort((of_tile, of_group * starts))[0], np.argmin(of_box * counts)
    share = 1 - (1 - density) ** (of_group[t] * of_box[b])
    visits = starts[t] * counts[b] * share
    return Extents(tuple(tiles[t].tolist()), tuple(boxes[b].tolist()), int(starts[t]), visits)


def pieces(axes: tuple[AnyAxis, ...], boxes: npt.ArrayLike) -> Indices:
    """No copy may straddle a seam, so a box comes in halves if its outermost axis has one."""
    extents = np.asarray(boxes)
    is_outermost = (extents > 1) & (np.cumprod(extents, -1) == extents)
    return np.asarray(extents >> (is_outermost & [wraps(axis) for axis in axes]))


def _extents(axes: tuple[AnyAxis, ...], tokens: int, may_spare: bool) -> Indices:
    """Returns [shape, axis]: extents that hold all the tokens, or 3/4 of them if `may_spare`."""
    least = tokens * 3 // 4 if may_spare else tokens
    planes, lines = (1 if max(x.length, x.key_length) == 1 else tokens for x in axes[:2])
    return np.array(
        [
            (a, b, c)
            for a in range(1, planes + 1)
            for b in range(1, min(lines, tokens // a) + 1)
            for c in range(-(-least // (a * b)), tokens // (a * b) + 1)
        ]
    )


def _count(
    axes: tuple[AnyAxis, ...], rows_are_keys: bool, tiles: Indices, boxes: Indices
) -> tuple[Any, Any]:
    """Returns the number of tiles of each shape, and of their boxes for each pair of shapes."""
    starts, visits = np.ones(len(tiles)), np.ones((len(tiles), len(boxes)))
    for axis, tile, box, piece in zip(axes, tiles.T, boxes.T, pieces(axes, boxes).T, strict=True):
        groups = row_windows(axis, rows_are_keys)[0]  # the longest, which the others follow
        extents, of_tile = np.unique(tile, return_inverse=True)
        along = [_boxes_along(groups, extent, box, piece) for extent in extents]
        starts *= axis.dilation * -(-len(groups.start) // tile)
        visits *= axis.dilation * np.array(along)[of_tile]
    return starts, visits


def _boxes_along(groups: Groups, tile: int, box: Indices, piece: Indices) -> Any:
    """Counts the boxes of all tiles along one axis, as `WindowWalk` in walk.cuh places them."""
    (start, end), keys = groups.of_runs(tile), groups.keys
    at_seam = (start < 0) | (end > keys)
    widths, counts = np.unique((end - start)[~at_seam], return_counts=True)
    start, end = start[at_seam, None], end[at_seam, None]
    origin = np.where(start < 0, start & -piece, keys + (start - keys & -piece))
    boxes = counts @ -(-widths[:, None] // box) - ((origin - end) // box).sum(0)
    return np.where((keys % piece > 0) & ((start < 0) & (end > keys)).any(), math.inf, boxes)


def _without_unneeded(
    axes: tuple[AnyAxis, ...], tiles: Indices, boxes: Indices, visits: Any
) -> Any:
    """Discounts the boxes that only one of two warpgroups needs to about three quarters."""
    split = next((a for a, axis in enumerate(axes) if axis.length > 1), 2)
    halves = tiles.copy()
    halves[:, split] = -(-tiles[:, split] // 2)
    divides = (tiles.prod(1) == 128)[:, None] & (boxes[:, split] < tiles[:, split, None])
    needed = np.minimum(_count(axes, True, halves, boxes)[1] / 2, visits)
    return np.where(divides, (visits + needed) / 2, visits)
