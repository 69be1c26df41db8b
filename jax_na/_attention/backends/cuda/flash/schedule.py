"""The tile scheduler's plan: numbers a pass's tiles, and assigns them to thread blocks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.flash import blocks, records
from jax_na._attention.backends.cuda.flash.extents import pieces
from jax_na._attention.backends.cuda.flash.plan import Plan, batch_run, bias_blocks, count_summands
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.patterns.axes import BandAxis, DenseAxis, window_table, wraps
from jax_na._runtime.cuda.records import Address
from jax_na._runtime.cuda.vectors import Divisor

_NO_PERIOD = 2**30
_MOST_TILES = 8  # for a block, unless its tiles are short or all alike; more would gain little
_HEADS_FORMING_DQ = 4
_ROUNDS = 4  # of tiles in a set of heads: enough for the short ones to even out the long ones
_CACHED_COLUMNS, _CACHED_BIAS = 32 << 20, 12 << 20  # bytes that a set of heads may bring to L2


def has_windows(problem: Problem) -> bool:
    """Whether a table gives the rows' windows. Otherwise they have ranges, or see every column."""
    return not (isinstance(problem.axes[2], DenseAxis) and blocks.is_line(problem))


def windows(problem: Problem) -> npt.NDArray[np.int32] | None:
    if not has_windows(problem):
        return None
    return np.concatenate([window_table(axis, problem.rows_are_keys) for axis in problem.axes])


def goes_backwards(problem: Problem) -> bool:
    """Whether a forward takes its boxes from the line's end. walk.cuh has the reason."""
    functions = problem.functions
    return blocks.is_line(problem) and bool(functions.score or functions.in_rpb)


def is_persistent(problem: Problem, plan: Plan) -> bool:
    """Whether a block takes several tiles.

    That needs tiles of even work, which rules out a grid's key pass and items with lengths of their
    own.
    """
    is_uneven = problem.sized_axes or (problem.rows_are_keys and not blocks.is_line(problem))
    is_plain = plan.block.slices == 1 and not plan.block.forms_dq
    return blocks.uses_wgmma(problem) and not is_uneven and is_plain


def heads_forming_dq(problem: Problem) -> int:
    """Returns how many heads share the card, since one head's tiles add to dQ one after another."""
    most = _HEADS_FORMING_DQ * (1 + is_causal(problem))
    return max(n for n in range(1, most + 1) if problem.kv_heads % n == 0)


def schedules(
    problem: Problem, plan: Plan, table: Address | None, occupancy: records.Occupancy | None
) -> Iterator[tuple[records.Schedule, int]]:
    """Yields a schedule and its number of blocks for each launch."""
    block, extents, processors = plan.block, plan.extents, problem.card.processors
    batch, heads = problem.batch * problem.copies, problem.row_heads // problem.copies
    run = batch_run(problem) if problem.bias or block.items > 1 else 1
    parts, boxes, summands, sizes = -(-run // block.items), 1, None, None
    if problem.kind is Pass.BIAS_GRADIENT:
        (heads, sizes, boxes), sharing = bias_blocks(problem, block)
        count, parts = count_summands(problem, block), plan.parts
        fields: Any = *map(Divisor.of, (boxes, *sharing[::-1])), count, -(-count // parts)
        summands = records.Summands(*fields)
    for axes in itertools.product(*(_axis_plans(problem, plan, a, sizes) for a in range(3))):
        of_head = boxes * math.prod(x.groups.by * x.tiles.by for x in axes)
        tiles, together = batch // run * parts * heads * of_head, _together(problem, heads, of_head)
        together = heads_forming_dq(problem) if block.forms_dq else together
        each, long_blocks = _long_blocks(problem, plan, tiles)
        schedule = records.Schedule(
            axes,
            windows=table,
            windows_of_item=sum(problem.lengths(a)[0] for a in range(3)),
            occupancy=occupancy,
            summands=summands,
            tile_rows=math.prod(extents.tile),
            box_columns=math.prod(extents.box),
            pieces=math.prod(x.box.by // x.piece for x in axes),
            members=Divisor.of(problem.heads // problem.kv_heads),
            batch_of_copy=Divisor.of(problem.batch),
            run=Divisor.of(run),
            heads_together=Divisor.of(together),
            parts_of_run=Divisor.of(parts),
            sets_of_heads=Divisor.of(heads // together),
            is_reversed=is_causal(problem) and not problem.rows_are_keys,
            tiles=tiles,
            processors=Divisor.of(processors),
            long_blocks=long_blocks,
            tiles_of_block=each,
        )
        yield schedule, max(tiles - long_blocks * (each - 1), long_blocks)


def _axis_plans(
    problem: Problem, plan: Plan, a: int, tiles: int | None
) -> Sequence[records.AxisPlan]:
    """Returns a plan for the longer dilation groups, and one for any shorter ones."""
    axis, (rows, columns), (tile, box) = problem.axes[a], problem.lengths(a), plan.extents[:2]
    longer = max(rows % axis.dilation, columns % axis.dilation)

    def of_groups(groups: range) -> records.AxisPlan:
        own = len(range(groups.start, rows, axis.dilation))
        counts = tile[a], box[a], len(groups), tiles if tiles and a == 2 else -(-own // tile[a])
        return records.AxisPlan(
            rows,
            columns,
            axis.dilation,
            columns // axis.dilation if wraps(axis) else _NO_PERIOD,
            pieces(problem.axes, box)[a],
            sum(problem.lengths(earlier)[0] for earlier in range(a)),
            groups.start,
            own,
            *map(Divisor.of, counts),
        )

    return [of_groups(x) for x in (range(longer), range(longer, axis.dilation)) if x]


def is_causal(problem: Problem) -> bool:
    """Whether the tiles' work may grow along the line. They then go from long to short."""
    axis = problem.axes[2]
    is_causal = isinstance(axis, BandAxis) and axis.right < axis.length <= 2 * axis.left
    return (
        is_causal or problem.has_ranges or problem.has_pair_masks or bool(problem.functions.blocks)
    )


def _together(problem: Problem, heads: int, tiles_of_head: int) -> int:
    """Returns how many heads run side by side.

    They share cache lines, but each brings its own columns and bias to L2.
    """
    most = problem.card.processors / tiles_of_head
    if problem.functions.list:  # whose tiles take any of their head's columns
        return 1
    if is_causal(problem):
        columns = 2 * problem.vector_bytes * problem.lengths()[1]
        columns *= problem.heads if problem.rows_are_keys else problem.kv_heads
        most = min(_ROUNDS * most, _CACHED_COLUMNS * heads / columns)
    elif not blocks.is_line(problem):
        return 1
    if problem.bias:
        most = min(most, _CACHED_BIAS / (math.prod(problem.bias[2:]) * problem.bias_bytes))
    return max(n for n in range(1, max(min(int(most), heads), 1) + 1) if heads % n == 0)


def _long_blocks(problem: Problem, plan: Plan, tiles: int) -> tuple[int, int]:
    """Returns how many tiles a long block takes, and the number of such blocks.

    Where tiles differ in their boxes, no block takes more than a quarter of a multiprocessor's
    share, and the last blocks take one tile each.
    """
    processors, boxes = problem.card.processors, plan.extents.visits / plan.extents.tiles
    if not is_persistent(problem, plan) or tiles <= processors:
        return 1, 0
    if not (has_windows(problem) or is_causal(problem)) or boxes <= 2:
        return -(-tiles // processors), processors
    rounds = tiles // processors
    each = min(max(rounds // 4, 1), _MOST_TILES)
    single = max(each // 2, _ROUNDS * is_causal(problem))
    return each, max(rounds - single, 0) // each * processors
