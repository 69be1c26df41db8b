"""Chooses the shapes of tiles and boxes, and writes the record of csrc/attention/box/plan.h."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.box import rpb
from jax_na._attention.patterns.axes import AnyAxis, Indices, row_windows, window_table, wraps

MOST_BLOCKS = 65535  # along the launch's axes for heads and for the batch
IMPOSSIBLE = 2**62  # boxes, where some box would have to straddle a seam

_NO_PERIOD = 2**30
_LOG_TILE = 7
_LOG_KEYS_IN_BOX, _LOG_QUERIES_IN_BOX = 7, 6
KEYS_IN_BOX = 1 << _LOG_KEYS_IN_BOX
_START_OF_A_TILE = 3 * 128  # in columns: filling the pipeline and writing the results


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Extents, as powers of two along each axis."""

    log_tile: tuple[int, ...]
    log_box: tuple[int, ...]
    pairs: int  # that one head of one batch item costs, masked ones and starts of tiles included


@functools.lru_cache(maxsize=256)
def choose_shapes(axes: tuple[AnyAxis, ...], rows_are_keys: bool, has_rpb: bool) -> Shapes:
    """Those that visit the fewest boxes."""
    log_columns = _LOG_QUERIES_IN_BOX if rows_are_keys else _LOG_KEYS_IN_BOX
    counts = [_count_along(axis, rows_are_keys) for axis in axes]

    def splits(total: int) -> list[tuple[int, ...]]:
        return [s for s in itertools.product(range(total + 1), repeat=3) if sum(s) == total]

    def rate(log_tile: tuple[int, ...], log_box: tuple[int, ...]) -> Shapes:
        tiles = math.prod(c[t][0] for c, t in zip(counts, log_tile, strict=True))
        logs = zip(counts, log_tile, log_box, log_pieces(axes, log_box), strict=True)
        boxes = math.prod(c[t][1][box, piece] for c, t, box, piece in logs)
        split = next(a for a, log in enumerate(log_tile) if log)
        is_outermost = all(axis.length == 1 for axis in axes[:split])
        if (
            rows_are_keys
            and not has_rpb
            and is_outermost
            and log_box[split] < log_tile[split]
            and boxes < IMPOSSIBLE
        ):
            # A box that only one warpgroup needs, as `OwnBoxes` finds, costs about three quarters.
            pair = log_box[split], log_pieces(axes, log_box)[split]
            whole, halves = (counts[split][log_tile[split] - n][1][pair] for n in (0, 1))
            boxes = boxes * (2 * whole + min(halves, 2 * whole)) // max(4 * whole, 1)
        columns = (boxes << log_columns) + tiles * _START_OF_A_TILE
        return Shapes(log_tile, log_box, columns << _LOG_TILE)

    pairs = itertools.product(splits(_LOG_TILE), splits(log_columns))
    shifts = {pair: rpb.count_shifts(*pair) if has_rpb else 1 for pair in pairs}
    options = (rate(*pair) for pair in shifts if shifts[pair])
    # Ties go to the fewest rpb entries, then to the longest lines of memory.
    return min(
        options, key=lambda s: (s.pairs, shifts[s.log_tile, s.log_box], s.log_box, s.log_tile)
    )


def log_pieces(axes: tuple[AnyAxis, ...], log_box: tuple[int, ...]) -> list[int]:
    """No copy may straddle a seam, so a box comes in halves if its outermost axis has one."""
    outermost = next(a for a, log in enumerate(log_box) if log)
    return [log - (a == outermost and wraps(axes[a])) for a, log in enumerate(log_box)]


def can_reach_groups(axes: tuple[AnyAxis, ...], channels: int) -> bool:
    """The copy engine selects a dilation group through a 32-bit coordinate."""
    last_group = 0
    for axis in axes:
        last_group = last_group * max(axis.length, axis.key_length) + axis.dilation - 1
    return (last_group + 1) * channels < 2**31


def make_plan(
    axes: tuple[AnyAxis, ...], rows_are_keys: bool, has_rpb: bool, batch: int, copies: int = 1
) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
    """The bytes of `struct Plan`, and each row's window."""
    shapes = choose_shapes(axes, rows_are_keys, has_rpb)
    if shapes.pairs >= IMPOSSIBLE:
        raise ValueError(f"every box would straddle the seam of a circular axis of {axes}.")
    rpb_record = np.zeros(rpb.RECORD_WORDS, np.int32)
    if has_rpb:
        rpb_record = rpb.record(axes, shapes.log_tile, shapes.log_box, rows_are_keys)
    record, tables, first = [], [], 0
    logs = shapes.log_tile, shapes.log_box, log_pieces(axes, shapes.log_box)
    for axis, *own_logs in zip(axes, *logs, strict=True):
        rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
        period = columns // axis.dilation if wraps(axis) else _NO_PERIOD
        record += [rows, columns, axis.dilation, period, *own_logs, first]
        tables.append(window_table(axis, rows_are_keys))
        first += rows
    pieces = 1 + sum(shapes.log_box) - sum(logs[-1])
    words = [*rpb_record, *record, batch * copies, batch, pieces, 0]
    return np.array(words, np.int32), np.concatenate(tables)


def _count_along(axis: AnyAxis, rows_are_keys: bool) -> list[tuple[int, dict[Any, int]]]:
    """For each log of the tile's extent: tiles, and their boxes by logs of box and piece."""
    groups = row_windows(axis, rows_are_keys)[0]  # the longest, which the others follow
    logs = [
        (n, n - half)
        for n in range(_LOG_KEYS_IN_BOX + 1)
        for half in range(1 + (n > 0 and wraps(axis)))
    ]
    counts = []
    for log_tile in range(_LOG_TILE + 1):
        first = np.arange(0, len(groups.start), 1 << log_tile)
        last = np.minimum(first + (1 << log_tile), len(groups.start)) - 1
        start, end = groups.start[first], groups.end[last]
        boxes = {
            pair: _count_boxes(start, end, groups.keys, *pair) * axis.dilation for pair in logs
        }
        counts.append((len(first) * axis.dilation, boxes))
    return counts


def _count_boxes(start: Indices, end: Indices, keys: int, log_box: int, log_piece: int) -> int:
    """Over all tiles, as `Tile` in geometry.cuh places them."""
    below, above, whole = start < 0, end > keys, -1 << log_piece
    if keys & ~whole and (below & above).any():
        return IMPOSSIBLE
    origin = np.where(below, start & whole, np.where(above, keys + (start - keys & whole), start))
    return int(-(origin - end >> log_box).sum())
