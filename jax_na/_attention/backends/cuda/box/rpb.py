"""Sorts a tile's and a box's lines by shift."""

import math
from collections.abc import Sequence

import numpy as np

from jax_na._attention.backends.cuda.box.records import MOST_SHIFTS, NO_BLOCK, RpbPlan
from jax_na._attention.patterns.axes import AnyAxis

_LOG_LINE = 3


def _in_lines(extents: Sequence[int]) -> list[int]:
    return [extents[0], extents[1], extents[2] >> _LOG_LINE]


def count_shifts(tile_extents: Sequence[int], box_extents: Sequence[int]) -> int | None:
    """None if the kernels cannot read an rpb with these shapes.

    They need two lines of rows and four lines of columns that follow each other along one axis.
    """
    tile, box = _in_lines(tile_extents), _in_lines(box_extents)
    if not (tile[2] and box[2]):
        return None
    along = max(a for a in range(3) if tile[a] * box[a] > 1)
    shifts = math.prod(t + b - 1 for t, b in zip(tile, box, strict=True))
    return shifts if tile[along] >= 2 and box[along] >= 4 and shifts <= MOST_SHIFTS else None


def record(
    axes: Sequence[AnyAxis],
    tile_extents: Sequence[int],
    box_extents: Sequence[int],
    rows_are_keys: bool,
) -> RpbPlan:
    tile, box = np.array(_in_lines(tile_extents)), np.array(_in_lines(box_extents))
    extents, reach = (tile + box - 1).tolist(), tile[:, None] - 1
    rows, columns = (np.indices(tuple(lines)).reshape(3, -1) for lines in (tile, box))
    weights = np.array([extents[1] * extents[2], extents[2], 1])
    of_row, of_column = weights @ (reach - rows), weights @ columns

    blocks = np.full((MOST_SHIFTS, 8), NO_BLOCK, np.uint8)
    if rows_are_keys:
        row, column = np.indices((len(of_row), len(of_column)))
        blocks[of_row[row] + of_column[column], column] = 8 * row + column

    sizes = [x.rpb_size for x in axes]
    strides = np.array([sizes[1] * sizes[2], sizes[2], 1])
    steps = -strides if rows_are_keys else strides
    entries = (steps << [0, 0, _LOG_LINE]) @ (np.indices(extents).reshape(3, -1) - reach)
    return RpbPlan(
        blocks=blocks.ravel().tolist(),
        entry=entries.tolist(),
        warp_shift=of_row[1::2].tolist(),
        run_shift=np.resize(of_column[::4], 4).tolist(),
        shifts=len(entries),
        step=steps.tolist(),
        origin=int(strides @ [x.rpb_origin for x in axes]),
        size=math.prod(sizes),
    )
