"""Plans a pass of the box kernels."""

import math

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.box import records, rpb
from jax_na._attention.backends.cuda.box.shapes import choose_shapes, pieces
from jax_na._attention.patterns.axes import AnyAxis, window_table, wraps

_NO_PERIOD = 2**30


def can_reach_groups(axes: tuple[AnyAxis, ...], channels: int) -> bool:
    """The copy engine selects a dilation group through a 32-bit coordinate."""
    last_group = 0
    for axis in axes:
        last_group = last_group * max(axis.length, axis.key_length) + axis.dilation - 1
    return (last_group + 1) * channels < 2**31


def make_plan(
    axes: tuple[AnyAxis, ...],
    rows_are_keys: bool,
    has_rpb: bool,
    batch: int,
    copies: int = 1,
    is_reversed: bool = False,
) -> tuple[records.Plan, npt.NDArray[np.int32]]:
    """Returns the plan, and each row's window."""
    shapes = choose_shapes(axes, rows_are_keys, has_rpb)
    if shapes.pairs == math.inf:
        raise ValueError(f"every box would straddle the seam of a circular axis of {axes}.")
    of_rpb = rpb.record(axes, shapes.tile, shapes.box, rows_are_keys) if has_rpb else None
    of_axes, tables, first = [], [], 0
    piece = pieces(axes, shapes.box)
    for axis, tile, box, part in zip(axes, shapes.tile, shapes.box, piece, strict=True):
        rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
        period = columns // axis.dilation if wraps(axis) else _NO_PERIOD
        of_axes.append(
            records.AxisPlan(rows, columns, axis.dilation, period, tile, box, int(part), first)
        )
        tables.append(window_table(axis, rows_are_keys))
        first += rows
    count = int(math.prod(shapes.box // piece))
    plan = records.Plan(of_rpb, of_axes, batch * copies, batch, count, is_reversed)
    return plan, np.concatenate(tables)
