"""Launches the patch kernels."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.arguments import PassCall
from jax_na._attention.backends.cuda.patch import (
    counts,
    edges,
    kernels,
    records,
    sweep_counts,
)
from jax_na._attention.backends.cuda.patch.courses import courses_of
from jax_na._attention.backends.cuda.patch.plan import Plan
from jax_na._attention.backends.cuda.patch.problem import FEW_ADDITIONAL_KEYS, Problem
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.backends.cuda.records import Inputs, KeyGradientArrays, TangentArrays
from jax_na._attention.native.launcher import ADDITIONAL, Given, Launcher, Unfused, sum_over
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._runtime.cuda.records import Record, TensorMap
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import UNIT, Divisor, ForwardArrays, Vectors
from jax_na._transform.operation import Operands, among

Array = jax.Array
Shape = jax.ShapeDtypeStruct


class PatchCall(PassCall):
    family = "patch"
    problem: Problem

    def __init__(self, name: str, launcher: Launcher, problem: Problem, plan: Plan) -> None:
        work = (sweep_counts if plan.tiling.sweeps else counts).count(problem, plan.tiling)
        super().__init__(
            name, launcher, problem, 16 * 16 * work.steps / work.tokens * launcher.queries
        )
        assert plan.record.stencils or not problem.bakes_slots
        self.plan = plan
        slots = self.given.slots
        self.slot = "void" if slots is None else element_type(slots.dtype)
        self.prelude = kernels.prelude(problem, plan, self.slot)

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        problem, additional = self.problem, self._terms_of_additional(wanted)
        of_pairs = set(wanted) - ({"slots"} if problem.bakes_slots else set())
        arrays = self.query_gradient_arrays(given, of_pairs, problem.mean_channels, additional)
        if problem.kind is Pass.RPB_GRADIENT:
            rows = self.query_rows * (self.plan.record.most_slabs > 1)
            parked = self.call.workspace(Shape((rows, problem.parked_words), jnp.float32))
            sums = self.exact_sums(self.rpb_entries) if "rpb" in wanted else None
            baked = self.launcher.flat_gradient("slots", set(wanted) - of_pairs)
            parts = self.call.write(Shape((self.plan.parts, baked.size), jnp.float32), zeroed=True)
            self.launch(
                self.inputs(given),
                arrays,
                records.RpbGradientArrays(sums, parked, parts, baked.size),
            )
        else:
            self.launch(self.inputs(given), arrays)
            sums = parts = None
        d_query, statistics, summaries, d_slots, terms, *_ = self.run()
        d_slots = self.result(parts).sum(0).astype(baked.dtype) if parts else d_slots
        named = {ROW_SUMS: summaries, "slots": d_slots} | (
            {"rpb": self.result(sums)} if sums else {}
        )
        found = among(named, wanted) | {"query": d_query}
        return found | (self._sum_additional(terms) if additional else {}), statistics

    def key_pass(
        self, given: Given, statistics: Array, d_query: Array | None, _: Collection[str]
    ) -> Operands:
        self.launch(self.inputs(given), self.key_gradient_arrays(given.d_out, statistics, d_query))
        return dict(zip(("key", "value"), self.call.run(), strict=True))

    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        """The result takes the place of an input. The key stands in for the value."""
        like = getattr(self.given, which.value)
        result = self.call.write(like, start=like if keep_empty_slots else None)
        written = {"value": result} if which is Unfused.SUM_FOR_KEYS else {}
        inputs = self.inputs(None, **written, **{which.value: result})
        prelude = self.prelude.plus(
            kWritesSlots=which is Unfused.PRODUCTS,
            kKeepsSlots=keep_empty_slots,
            kStagesSlots=self.problem.stages_slots,
        )
        self._launch_jobs(prelude.kernel("attention/patch/unfused"), self._schedule(inputs), inputs)
        return self.call.run()[0]

    def launch(self, inputs: Inputs, arrays: Record, *more: Record) -> None:
        schedule = self._schedule(inputs)
        columns = [inputs.key, inputs.value]
        if isinstance(arrays, TangentArrays):
            columns += [arrays.given.key, arrays.given.value]
            if schedule.stencils and arrays.given.rpb:  # they fill the workspace's second half
                second = dataclasses.replace(
                    schedule, stencils=schedule.stencils + 2 * self.plan.stencil_floats
                )
                self._write_stencils(second, dataclasses.replace(inputs, rpb=arrays.given.rpb))
        if isinstance(arrays, KeyGradientArrays):
            columns = [inputs.query, arrays.d_out, Vectors(arrays.statistics, 1, 1)]
        elif self.plan.tiling.uses_tma and self.problem.has_dropout:
            columns.append(self._codes_as_vectors())
        if self.plan.tiling.uses_tma:
            schedule = self._with_tensor_maps(schedule, columns)
        is_bare = isinstance(arrays, ForwardArrays) and not (arrays.lse or arrays.remainder.data)
        prelude = self.prelude.plus(kGivesOnlyOutput=is_bare)
        kernel = prelude.kernel(f"attention/patch/{self.problem.kind.name.lower()}")
        self._launch_jobs(kernel, schedule, inputs, arrays, *more)

    def _launch_jobs(self, kernel: Any, *arguments: Record) -> None:
        """One block for each job, head and copy. Heads vary fastest, as they share cache lines."""
        problem, plan = self.problem, self.plan
        blocks = plan.record.jobs * problem.row_heads // problem.copies, problem.copies
        threads = 32 * (plan.tiling.warps + plan.tiling.producer)
        self.call.launch(
            kernel, blocks, *arguments, threads=threads, shared_bytes=plan.shared_bytes
        )

    def _schedule(self, inputs: Inputs) -> records.Schedule:
        """Also launches the kernel that writes the stencils, if the plan has any."""
        stencils = self.call.workspace(Shape((self.plan.stencil_floats,), jnp.float32))
        words = self.call.read(self.plan.words, jnp.int32)
        of_items: Any = None, None, 0, 0
        if tables := self.launcher.item_windows(self.problem.rows_are_keys):
            given = self.problem, self.plan.tiling, tables
            both = edges.windows_in_halos(*given), edges.tile_states(*given)
            of_items = *(self.call.read(x, jnp.int32) for x in both), *(x.shape[1] for x in both)
        schedule = records.Schedule(self.plan.record, words, stencils, *of_items)
        if stencils:
            self._write_stencils(schedule, inputs)
        return schedule

    def _write_stencils(self, schedule: records.Schedule, inputs: Inputs) -> None:
        heads, copies = (
            (inputs.heads, inputs.copies) if self.problem.heads_have_stencils else (1, 1)
        )
        kernel = kernels.stencil_kernel(self.problem, self.slot)
        self.call.launch(kernel, (schedule.plan.stencils * heads, copies), schedule, inputs)

    def _codes_as_vectors(self) -> Vectors:
        """Repeats each key's code, because TMA copies no less than a unit."""
        assert self.given.key_codes is not None
        codes = jnp.tile(self.given.key_codes.reshape(-1, 1, 1), UNIT // 4)
        return self.call.read_vectors(codes, codes)

    def _with_tensor_maps(
        self, schedule: records.Schedule, columns: Sequence[Vectors]
    ) -> records.RingSchedule:
        """The gap after a vector lies past the end of the channels, so TMA fills it with zeros."""
        tiling, axes = self.plan.tiling, schedule.plan.axis[::-1]
        box, sources = [tiling.buffer_lines if x.is_swept else x.slab for x in axes], []
        for n, (data, token_units, head_units) in enumerate(vars(x).values() for x in columns):
            is_tails = (n, len(columns)) == (2, 3)
            pitch = UNIT if is_tails else self.problem.slab_pitch(True)
            tensor_map = TensorMap(
                data,
                (UNIT // 2 * head_units, 2**31, *(x.period // x.column_step for x in axes)),
                (UNIT * head_units, *(UNIT * token_units * x.column_step for x in axes)),
                (pitch // 2, 1, *box),
            )
            head_step = self.queries * self.problem.rows_are_keys if is_tails else 1
            sources.append(records.SlabSource(tensor_map, token_units // head_units, head_step))
        ring = records.RingSchedule(
            **vars(schedule),
            copied_cells=math.prod(box),
            period=[Divisor.of(x.period) for x in schedule.plan.axis],
            column_step=[Divisor.of(x.column_step) for x in schedule.plan.axis],
            sources=sources,
        )
        return records.SweepSchedule(**vars(ring), sweep=self._sweep()) if tiling.sweeps else ring

    def _sweep(self) -> records.Sweep:
        problem, tiling = self.problem, self.plan.tiling
        members = courses_of(problem, tiling)[0].member_buffers
        return records.Sweep(
            log_lines=tiling.buffer_lines.bit_length() - 1,
            line_cells=tiling.cell_steps(problem)[problem.first_axis],
            slab_lines=tiling.slab[problem.first_axis],
            buffers=Divisor.of(tiling.buffers),
            ring_lines=Divisor.of(tiling.buffers * tiling.buffer_lines),
            member_buffers=Divisor.of(members) if members else None,
            listed_visits=tiling.kinds * tiling.warps,
        )

    def _terms_of_additional(self, wanted: Collection[str]) -> Shape | None:
        """Returns the type of `QueryGradientArrays.d_additional`, or None if a key pass gives
        those.
        """
        problem, (heads, kv_heads) = self.problem, self.heads[:2]
        count, suits = problem.additional_keys, self.dtype.itemsize == 2 and not problem.sized_axes
        if not set(ADDITIONAL) & set(wanted) or count > FEW_ADDITIONAL_KEYS or not suits:
            return None
        patches = self.plan.record.tiles * math.prod(self.plan.tiling.patches)
        each = kv_heads, heads // kv_heads, 2, count, problem.kernel_dim
        return Shape((self.launcher.batch, patches, *each), self.dtype)

    def _sum_additional(self, terms: Array) -> Operands:
        both = sum_over((1, 3), terms).transpose(2, 0, 3, 1, 4)
        value, key = both.reshape(2, -1, *both.shape[3:])
        return {
            "additional_key": key[..., : self.given.key.shape[2]],
            "additional_value": value[..., : self.given.value.shape[2]],
        }
