"""The plan that the box kernels follow. docs/kernels.md defines the terms."""

from collections.abc import Sequence
from typing import Annotated

from jax_na._attention.backends.cuda.records import ExactSums, KeyGradientArrays, Ranges
from jax_na._runtime.cuda.records import (
    Address,
    Length,
    Record,
    TensorMap,
    Uint8,
    Uint32,
    pointer,
)
from jax_na._runtime.cuda.vectors import Divisor

_NAMESPACE = "jax_na::attention::box"

# Tiles and boxes may have fewer tokens than these, except with an rpb or a circular axis. The key
# pass has smaller boxes, because its registers hold two gradients.
TILE_ROWS, KEYS_IN_BOX, QUERIES_IN_BOX = 128, 128, 64
MOST_SHIFTS = 64
NO_BLOCK = TILE_ROWS // 8 * QUERIES_IN_BOX // 8


class AxisPlan(Record, namespace=_NAMESPACE):
    rows: int  # lengths
    columns: int
    dilation: int
    period: int  # columns of a dilation group on a circular axis; else more than there are
    tile: int  # extents
    box: int
    piece: int  # of a box; only its outermost axis may be halved
    first_window: int  # of this axis, in Schedule.windows


class RpbPlan(Record, namespace=_NAMESPACE, alignment=8):
    """In the terms of csrc/attention/box/rpb.cuh.

    A warp's upper line of rows has the shift warp_shift + run_shift + i against line i of a run of
    four lines of columns, and its lower line has one more.
    """

    # In the key pass: the blocks with each shift, and then NO_BLOCK.
    blocks: Annotated[Sequence[Uint8], Length(MOST_SHIFTS, 8)]
    entry: Annotated[Sequence[int], Length(MOST_SHIFTS)]  # each shift's term of the rpb index
    warp_shift: Annotated[Sequence[int], Length(TILE_ROWS // 16)]
    run_shift: Annotated[Sequence[int], Length(KEYS_IN_BOX // 32)]
    shifts: int
    step: Annotated[Sequence[int], Length(3)]  # change of the rpb index from one column to the next
    origin: int  # rpb index of the first row and the first column
    size: int  # for each head


class Plan(Record, namespace=_NAMESPACE):
    rpb: RpbPlan | None
    axis: Annotated[Sequence[AxisPlan], Length(3)]
    batch: int
    batch_of_copy: int
    pieces: int  # of a box: 1 or 2
    is_reversed: int  # see `Order`


class Groups(Record, namespace=_NAMESPACE):
    """The dilation groups that one launch covers along an axis. They are all of one size."""

    first: int
    rows: int
    count: Divisor
    tiles: Divisor  # of each


class Schedule(Record, namespace=_NAMESPACE):
    plan: Plan
    # Each row's first column and end in its dilation group, axis after axis.
    windows: Annotated[Address | None, pointer("const int2")]
    ranges: Ranges  # if there are any, they replace the last axis's windows
    groups: Annotated[Sequence[Groups], Length(3)]
    tile: Annotated[Sequence[Divisor], Length(3)]
    box: Annotated[Sequence[Divisor], Length(3)]
    heads_together: Divisor
    sets_of_heads: Divisor
    tile_rows: int
    box_columns: int
    additional_boxes: int
    processors: Divisor  # that many blocks take neighbouring tiles
    long_blocks: Uint32  # the first so many blocks take `turns` tiles each, and the others one
    turns: Uint32


class Maps(Record, namespace=_NAMESPACE):
    """The arrays that rows and columns come from: for example (query, d_out) and (key, value).

    The tangent pass has four arrays of columns.
    """

    rows: Annotated[Sequence[TensorMap], Length(2)]
    columns: Annotated[Sequence[TensorMap], Length(4)]
    additional: Annotated[Sequence[TensorMap], Length(4)]
    row_channels: Annotated[Sequence[int], Length(2)]  # from one token to the next
    column_channels: Annotated[Sequence[int], Length(4)]


class KeyPassArrays(KeyGradientArrays, namespace=_NAMESPACE):
    rpb_sums: ExactSums | None  # without counters if the rpb is not differentiated
