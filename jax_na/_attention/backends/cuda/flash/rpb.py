"""Plans the rpb of the flash kernels, in the terms of csrc/attention/terms/rpb.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from jax_na._attention.backends.cuda.flash.records import NAMESPACE
from jax_na._attention.backends.cuda.problem import Problem
from jax_na._attention.backends.cuda.records import ExactSums
from jax_na._runtime.cuda.records import ConstFloats, ConstInts, Length, Record, Uint8

MOST_SHIFTS = 64
NO_SQUARE = 128  # a tile of 128 rows and a box of 64 columns have so many
_LOG_LINE = 3


class RpbPlan(Record, namespace=NAMESPACE, alignment=8):
    """A strip's upper line has the shift strip_shift + run_shift + i + 1 against line i of a run of
    four lines of columns, and its lower line has one less.
    """

    # Where the gradient is summed: the squares with each shift, and then NO_SQUARE.
    squares: Annotated[Sequence[Uint8], Length(MOST_SHIFTS, 8)]
    entry: Annotated[Sequence[int], Length(MOST_SHIFTS)]  # each shift's term of the rpb index
    strip_shift: Annotated[Sequence[int], Length(16)]
    run_shift: Annotated[Sequence[int], Length(4)]
    shifts: int
    step: Annotated[Sequence[int], Length(3)]  # change of the rpb index from one column to the next
    origin: int  # rpb index of the first row and the first column
    size: int  # for each head
    arrays: Annotated[Sequence[ConstFloats], Length(2)] = ()  # the rpb, and perhaps its tangent
    sums: ExactSums | None = None
    lead: ConstInts = (
        None  # on a shard of a sequence: its first key's position less its first query's
    )


def _in_lines(extents: Sequence[int]) -> list[int]:
    return [extents[0], extents[1], extents[2] >> _LOG_LINE]


def count_shifts(tile_extents: Sequence[int], box_extents: Sequence[int]) -> int | None:
    """Returns the number of shifts, or None if the kernels cannot read an rpb with these shapes.

    They need two lines of rows and four lines of columns that follow each other along one axis.
    """
    tile, box = _in_lines(tile_extents), _in_lines(box_extents)
    if not (tile[2] and box[2]):
        return None
    along = max(a for a in range(3) if tile[a] * box[a] > 1)
    shifts = math.prod(t + b - 1 for t, b in zip(tile, box, strict=True))
    return shifts if tile[along] >= 2 and box[along] >= 4 and shifts <= MOST_SHIFTS else None


def record(
    problem: Problem, tile_extents: Sequence[int], box_extents: Sequence[int], sums_squares: bool
) -> RpbPlan:
    tile, box = np.array(_in_lines(tile_extents)), np.array(_in_lines(box_extents))
    extents, reach = (tile + box - 1).tolist(), tile[:, None] - 1
    rows, columns = (np.indices(tuple(lines)).reshape(3, -1) for lines in (tile, box))
    weights = np.array([extents[1] * extents[2], extents[2], 1])
    of_row, of_column = weights @ (reach - rows), weights @ columns

    squares = np.full((MOST_SHIFTS, 8), NO_SQUARE, np.uint8)
    if sums_squares:
        row, column = np.indices((len(of_row), len(of_column)))
        squares[of_row[row] + of_column[column], column] = 8 * row + column

    sizes, origins = problem.rpb_sizes, problem.rpb_origins
    strides = np.array([sizes[1] * sizes[2], sizes[2], 1])
    steps = -strides if problem.rows_are_keys else strides
    entries = (steps << [0, 0, _LOG_LINE]) @ (np.indices(extents).reshape(3, -1) - reach)
    return RpbPlan(
        squares=squares.ravel().tolist(),
        entry=entries.tolist(),
        strip_shift=of_row[1::2].tolist(),
        run_shift=np.resize(of_column[::4], 4).tolist(),
        shifts=len(entries),
        step=steps.tolist(),
        origin=int(strides @ origins),
        size=math.prod(sizes),
    )
