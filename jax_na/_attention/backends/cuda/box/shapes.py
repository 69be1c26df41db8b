"""Chooses the extents of tiles and boxes that visit the fewest pairs."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.box import rpb
from jax_na._attention.backends.cuda.box.records import KEYS_IN_BOX, QUERIES_IN_BOX, TILE_ROWS
from jax_na._attention.patterns.axes import AnyAxis, Groups, Indices, RangeAxis, row_windows, wraps

_START_OF_A_TILE = 2.6  # in boxes: filling the pipeline and writing the results
_WITH_SPARE_TOKENS = 1.03  # a factor on the cost: a box with spare columns never skips its mask


@dataclasses.dataclass(frozen=True)
class Shapes:
    tile: tuple[int, ...]
    box: tuple[int, ...]
    tiles: int  # in one batch item
    # That one head of one batch item costs, masked ones and starts of tiles included. They are
    # infinite if some box would have to straddle a seam.
    pairs: float


@functools.lru_cache(maxsize=256)
def choose_shapes(axes: tuple[AnyAxis, ...], rows_are_keys: bool, has_rpb: bool) -> Shapes:
    columns = QUERIES_IN_BOX if rows_are_keys else KEYS_IN_BOX
    if isinstance(line := axes[2], RangeAxis):
        rows = line.key_length if rows_are_keys else line.length
        return Shapes(
            (1, 1, line.run), (1, 1, columns), -(-rows // line.run), line.length * line.keys
        )
    may_spare = not has_rpb and not any(map(wraps, axes))
    tiles, boxes = (_extents(axes, tokens, may_spare) for tokens in (TILE_ROWS, columns))
    starts, visits = _count(axes, rows_are_keys, tiles, boxes)
    if rows_are_keys and not has_rpb:
        visits = _without_unneeded(axes, tiles, boxes, visits)
    pairs = TILE_ROWS * columns * (visits + _START_OF_A_TILE * starts[:, None])
    pairs[(tiles.prod(1) < TILE_ROWS)[:, None] | (boxes.prod(1) < columns)] *= _WITH_SPARE_TOKENS

    shifts = np.ones_like(pairs)
    if has_rpb:
        shifts = np.array(
            [[rpb.count_shifts(t, b) or 0 for b in boxes.tolist()] for t in tiles.tolist()]
        )
        pairs[shifts == 0] = math.inf
    # Ties go to the fewest rpb entries, then to the longest lines of memory.
    tied = np.argwhere(pairs == pairs.min())
    t, b = min(tied.tolist(), key=lambda at: (shifts[at[0], at[1]], at[1], at[0]))
    tile, box = tuple(tiles[t].tolist()), tuple(boxes[b].tolist())
    return Shapes(tile, box, int(starts[t]), float(pairs[t, b]))


def pieces(axes: tuple[AnyAxis, ...], boxes: npt.ArrayLike) -> Indices:
    """No copy may straddle a seam, so a box comes in halves if its outermost axis has one."""
    extents = np.asarray(boxes)
    is_outermost = (extents > 1) & (np.cumprod(extents, -1) == extents)
    return np.asarray(extents >> (is_outermost & [wraps(axis) for axis in axes]))


def _extents(axes: tuple[AnyAxis, ...], tokens: int, may_spare: bool) -> Indices:
    """[shape, axis]: those that fill all the tokens, or with `may_spare` three quarters."""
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
    """For each tile shape the number of tiles, and for each box shape too that of their boxes."""
    starts, visits = np.ones(len(tiles)), np.ones((len(tiles), len(boxes)))
    for axis, tile, box, piece in zip(axes, tiles.T, boxes.T, pieces(axes, boxes).T, strict=True):
        groups = row_windows(axis, rows_are_keys)[0]  # the longest, which the others follow
        extents, of_tile = np.unique(tile, return_inverse=True)
        along = [_boxes_along(groups, extent, box, piece) for extent in extents]
        starts *= axis.dilation * -(-len(groups.start) // tile)
        visits *= axis.dilation * np.array(along)[of_tile]
    return starts, visits


def _boxes_along(groups: Groups, tile: int, box: Indices, piece: Indices) -> Any:
    """Over all tiles, as `Tile` in geometry.cuh places them."""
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
    """A box that only one warpgroup needs, as `OwnBoxes` finds, costs about three quarters."""
    split = next((a for a, axis in enumerate(axes) if axis.length > 1), 2)
    halves = tiles.copy()
    halves[:, split] = -(-tiles[:, split] // 2)
    divides = (tiles.prod(1) == TILE_ROWS)[:, None] & (boxes[:, split] < tiles[:, split, None])
    needed = np.minimum(_count(axes, True, halves, boxes)[1] / 2, visits)
    return np.where(divides, (visits + needed) / 2, visits)
