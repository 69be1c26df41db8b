"""Launches the box kernels. Query, key and value have the kernel's head size."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.arguments import PassCall
from jax_na._attention.backends.cuda.box import plan as box
from jax_na._attention.backends.cuda.box import records
from jax_na._attention.backends.cuda.box.order import Order, choose_order
from jax_na._attention.backends.cuda.patch.problem import Pass
from jax_na._attention.backends.cuda.records import (
    ATTENTION,
    Inputs,
    KeyGradientArrays,
    QueryGradientArrays,
    Ranges,
    TangentArrays,
)
from jax_na._attention.native.launcher import Given
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._runtime.cuda.records import Address, Record, TensorMap
from jax_na._runtime.cuda.source import Kernel
from jax_na._runtime.cuda.vectors import PANEL_CHANNELS, Divisor, Vectors
from jax_na._transform.operation import Operands

Array = jax.Array

_MOST_TURNS = 8  # tiles for one block; more would gain little
_BOX = ATTENTION.plus(
    records.Schedule,
    records.Maps,
    records.KeyPassArrays,
    kTileRows=records.TILE_ROWS,
    kKeysInBox=records.KEYS_IN_BOX,
    kQueriesInBox=records.QUERIES_IN_BOX,
    kMaxShifts=records.MOST_SHIFTS,
    kNoBlock=records.NO_BLOCK,
    kMostTurns=_MOST_TURNS,
)


class _Extent(NamedTuple):
    """One axis of an array, as a launch reads it."""

    length: int
    copied: int  # tokens in one copy
    dilation: int = 1
    groups: range = range(1)


class BoxCall(PassCall):
    family = "box"

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        self.launch(self.inputs(), self.query_gradient_arrays(given, wanted))
        d_query, statistics, summaries, *_ = self.call.run()
        return {"query": d_query} | (
            {ROW_SUMS: summaries} if ROW_SUMS in wanted else {}
        ), statistics

    def key_pass(
        self, d_out: Array, statistics: Array, d_query: Array | None, sums_rpb: bool
    ) -> Operands:
        arrays = self.key_gradient_arrays(d_out, statistics, d_query)
        with self.summing_rpb() if sums_rpb else contextlib.nullcontext() as sums:
            self.launch(self.inputs(), records.KeyPassArrays(**vars(arrays), rpb_sums=sums))
        return dict(zip(("key", "value", "rpb"), self.call.run(), strict=False))

    def launch(self, inputs: Inputs, arrays: Record) -> None:
        """TMA must know where a dilation group ends, so groups of each size get a launch."""
        problem, order = self.problem, choose_order(self.problem)
        settings = problem.rows_are_keys, problem.has_rpb, problem.batch, problem.copies
        plan, windows = box.make_plan(problem.axes, *settings, order.is_reversed)
        address, kernel = self.call.read(windows, jnp.int32), self._kernel()
        for groups in itertools.product(*map(_groups_by_size, plan.axis)):
            schedule, blocks = self._schedule(plan, address, inputs.ranges, groups, order)
            maps = self._maps(schedule, groups, inputs, arrays)
            self.call.launch(kernel, blocks, schedule, inputs, arrays, maps)

    @property
    def _most_turns(self) -> int:
        """Keys near a border are seen by more or fewer queries, so shares of them are uneven.

        The tangent pass of a wide head has no registers for a loop over tiles.
        """
        problem = self.problem
        is_full = problem.kind is Pass.TANGENT and problem.kernel_dim > PANEL_CHANNELS
        return 1 if problem.rows_are_keys or is_full else _MOST_TURNS

    def _kernel(self) -> Kernel:
        problem = self.problem
        return _BOX.plus(
            Element=problem.element.value,
            kDim=problem.kernel_dim,
            kRpb=problem.has_rpb,
            kCapped=problem.is_capped,
            kTurns=self._most_turns,
        ).kernel(f"attention/box/{problem.kind.name.lower()}")

    def _schedule(
        self,
        plan: records.Plan,
        windows: Address | None,
        ranges: Ranges,
        groups: Sequence[range],
        order: Order,
    ) -> tuple[records.Schedule, int]:
        """Returns the schedule and the number of blocks.

        Tiles differ in their boxes, so no block takes more than a quarter of a processor's share,
        and the last blocks take one tile each.
        """
        problem, processors = self.problem, self.problem.card.processors
        along, heads = [], problem.row_heads // problem.copies
        for axis, own in zip(plan.axis, groups, strict=True):
            rows = len(range(own.start, axis.rows, axis.dilation))
            counts = Divisor.of(len(own)), Divisor.of(-(-rows // axis.tile))
            along.append(records.Groups(own.start, rows, *counts))
        tiles = heads * plan.batch * math.prod(x.count.by * x.tiles.by for x in along)
        rounds = tiles // processors
        turns = min(max(rounds // 4, 1), self._most_turns)
        long_blocks = max(rounds - max(turns // 2, order.single_rounds), 0) // turns * processors
        box_columns = math.prod(axis.box for axis in plan.axis)
        schedule = records.Schedule(
            plan,
            windows=windows,
            ranges=ranges,
            groups=along,
            tile=[Divisor.of(axis.tile) for axis in plan.axis],
            box=[Divisor.of(axis.box) for axis in plan.axis],
            heads_together=Divisor.of(order.heads_together),
            sets_of_heads=Divisor.of(heads // order.heads_together),
            tile_rows=math.prod(axis.tile for axis in plan.axis),
            box_columns=box_columns,
            additional_boxes=-(-problem.additional_keys // box_columns),
            processors=Divisor.of(processors),
            long_blocks=long_blocks,
            turns=turns,
        )
        return schedule, tiles - long_blocks * (turns - 1)

    def _maps(
        self, schedule: records.Schedule, groups: Sequence[range], inputs: Inputs, arrays: Record
    ) -> records.Maps:
        rows, columns = [inputs.query], [inputs.key, inputs.value]
        additional = [inputs.additional.key, inputs.additional.value]
        heads = inputs.heads, inputs.kv_heads
        if isinstance(arrays, QueryGradientArrays):
            rows.append(arrays.d_out)
        elif isinstance(arrays, TangentArrays):
            rows.append(arrays.given.query)
            columns += [arrays.given.key, arrays.given.value]
            additional += [arrays.given.additional.key, arrays.given.additional.value]
        elif isinstance(arrays, KeyGradientArrays):
            rows, columns, heads = columns, [inputs.query, arrays.d_out], heads[::-1]
        axes, batch = [*zip(schedule.plan.axis, groups, strict=True)], schedule.plan.batch
        of_rows = [_Extent(x.rows, x.tile, x.dilation, own) for x, own in axes]
        of_columns = [_Extent(x.columns, x.piece, x.dilation, own) for x, own in axes]
        count = self.problem.additional_keys
        line = [_Extent(1, 1), _Extent(1, 1), _Extent(count, schedule.box_columns)]
        return records.Maps(
            [_tensor_map(x, heads[0], batch, of_rows) for x in rows],
            [_tensor_map(x, heads[1], batch, of_columns) for x in columns],
            [_tensor_map(x, heads[1], batch, line) for x in additional if count],
            [8 * x.token_units for x in rows],
            [8 * x.token_units for x in columns],
        )


def _groups_by_size(axis: records.AxisPlan) -> Iterator[range]:
    """The longer dilation groups and then the shorter ones, if there are any."""
    longer = max(axis.rows % axis.dilation, axis.columns % axis.dilation)
    return filter(None, (range(longer), range(longer, axis.dilation)))


def _tensor_map(array: Vectors, heads: int, batch: int, axes: Sequence[_Extent]) -> TensorMap:
    """Describes the launch's dilation groups of [batch, *grid, heads * dim].

    A step along the grid stays in the group, and the channel's coordinate selects the group.
    """
    assert array.data
    channels, step = 8 * heads * array.head_units, 8 * array.token_units
    sizes, strides = [], []
    for axis in reversed(axes):
        channels += axis.groups[-1] * step
        sizes.append(len(range(axis.groups.start, axis.length, axis.dilation)))
        strides.append(2 * step * axis.dilation)
        step *= axis.length
    copied = PANEL_CHANNELS, *(axis.copied for axis in reversed(axes)), 1
    return TensorMap(array.data, (channels, *sizes, batch), (*strides, 2 * step), copied, 128)
