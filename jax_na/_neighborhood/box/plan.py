"""Chooses the shapes of tiles and boxes, and writes the record of csrc/neighborhood/box/plan.h."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import numpy.typing as npt

from jax_na._neighborhood.window import AnyAxis, Groups, row_windows

HEAD_SIZES = (64, 128)
MOST_BLOCKS = 65535  # along the launch's axes for heads and for the batch

_LOG_TILE = 7
_LOG_KEYS_IN_BOX, _LOG_QUERIES_IN_BOX = 7, 6
_START_OF_A_TILE = 3 * 128  # in columns: filling the pipeline and writing the results


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Extents, as powers of two along each axis."""

    log_tile: tuple[int, ...]
    log_box: tuple[int, ...]
    pairs: int  # that one head of one batch item costs, masked ones and starts of tiles included


@functools.lru_cache(maxsize=256)
def choose_shapes(axes: tuple[AnyAxis, ...], rows_are_keys: bool) -> Shapes:
    """Those that visit the fewest boxes. Ties go to the longest lines of memory."""
    windows = [_windows(axis, rows_are_keys) for axis in axes]
    log_columns = _LOG_QUERIES_IN_BOX if rows_are_keys else _LOG_KEYS_IN_BOX
    visited = [_boxes_visited(groups) for groups in windows]

    def rate(log_tile: tuple[int, ...], log_box: tuple[int, ...]) -> Shapes:
        tiles = math.prod(-(-len(w.start) >> t) for w, t in zip(windows, log_tile, strict=True))
        boxes = math.prod(v[t][b] for v, t, b in zip(visited, log_tile, log_box, strict=True))
        return Shapes(
            log_tile, log_box, (boxes << log_columns) + tiles * _START_OF_A_TILE << _LOG_TILE
        )

    options = itertools.starmap(rate, itertools.product(_splits(_LOG_TILE), _splits(log_columns)))
    return min(options, key=lambda shapes: (shapes.pairs, shapes.log_box, shapes.log_tile))


def make_plan(
    axes: tuple[AnyAxis, ...], rows_are_keys: bool, batch: int
) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
    """The bytes of `struct Plan`, and each row's window."""
    shapes = choose_shapes(axes, rows_are_keys)
    windows = [_windows(axis, rows_are_keys) for axis in axes]
    rows = [len(groups.start) for groups in windows]
    columns = [groups.keys for groups in windows]
    record = np.column_stack(
        [rows, columns, shapes.log_tile, shapes.log_box, np.cumsum(rows) - rows]
    )
    bounds = np.concatenate([np.stack([groups.start, groups.end], 1) for groups in windows])
    return np.append(record, batch).astype(np.int32), bounds.astype(np.int32)


def _windows(axis: AnyAxis, rows_are_keys: bool) -> Groups:
    (groups,) = row_windows(axis, rows_are_keys)  # there is no dilation
    return groups


def _splits(total: int) -> list[tuple[int, ...]]:
    return [s for s in itertools.product(range(total + 1), repeat=3) if sum(s) == total]


def _boxes_visited(groups: Groups) -> list[list[int]]:
    """[log of the tile's extent][log of the box's], summed over an axis's tiles."""
    table = []
    for log_tile in range(_LOG_TILE + 1):
        first = np.arange(0, len(groups.start), 1 << log_tile)
        last = np.minimum(first + (1 << log_tile), len(groups.start)) - 1
        width = groups.end[last] - groups.start[first]
        table.append([int(-(-width >> log_box).sum()) for log_box in range(_LOG_KEYS_IN_BOX + 1)])
    return table
