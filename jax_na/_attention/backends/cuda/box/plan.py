"""Writes the record of csrc/attention/box/plan.h."""

import math

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.box import rpb
from jax_na._attention.backends.cuda.box.order import AS_THEY_LIE, Order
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
    order: Order = AS_THEY_LIE,
) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
    """The bytes of `struct Plan`, and each row's window."""
    shapes = choose_shapes(axes, rows_are_keys, has_rpb)
    if shapes.pairs == math.inf:
        raise ValueError(f"every box would straddle the seam of a circular axis of {axes}.")
    rpb_record = np.zeros(rpb.RECORD_WORDS, np.int32)
    if has_rpb:
        rpb_record = rpb.record(axes, shapes.tile, shapes.box, rows_are_keys)
    record, tables, first = [], [], 0
    piece = pieces(axes, shapes.box)
    for axis, *extents in zip(axes, shapes.tile, shapes.box, piece, strict=True):
        rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
        period = columns // axis.dilation if wraps(axis) else _NO_PERIOD
        record += [rows, columns, axis.dilation, period, *extents, first]
        tables.append(window_table(axis, rows_are_keys))
        first += rows
    words = [*rpb_record, *record, batch * copies, batch, math.prod(shapes.box // piece), *order]
    return np.array(words, np.int32), np.concatenate(tables)
