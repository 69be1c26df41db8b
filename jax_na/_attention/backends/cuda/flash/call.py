"""Launches the flash kernels."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.arguments import PassCall
from jax_na._attention.backends.cuda.flash import blocks, kernels, records, schedule, sources
from jax_na._attention.backends.cuda.flash.functions import FunctionTerms
from jax_na._attention.backends.cuda.flash.plan import Plan
from jax_na._attention.backends.cuda.flash.terms import Terms
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import (
    ExactSums,
    Inputs,
    KeyGradientArrays,
    TangentArrays,
)
from jax_na._attention.native.launcher import Given, Launcher
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._runtime.cuda.records import Record
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import COMMON, ForwardArrays
from jax_na._runtime.custom_call import round_up
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct


class FlashCall(PassCall):
    family = "flash"

    def __init__(self, launcher: Launcher, problem: Problem, plan: Plan) -> None:
        pairs = plan.extents.visits * plan.block.rows * plan.block.columns
        super().__init__(problem.kind.name.lower(), launcher, problem, pairs)
        self.plan = plan
        self.tangents: Operands = {}
        self.rpb_sums: ExactSums | None = None
        self.d_bias: records.BiasGradient | None = None
        self.query_sums: records.QuerySums | None = None
        self.functions = FunctionTerms(self.call, problem, launcher.values, self.tangents)

    @property
    def channel_step(self) -> int:
        is_whole = sources.needs_whole_heads(self.problem)
        return self.problem.kernel_dim if is_whole else super().channel_step

    def tangent(self, found: Results, tangents: Operands) -> list[Array]:
        self.tangents |= tangents
        return super().tangent(found, tangents)

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        inputs, arrays = self.inputs(given), self.query_gradient_arrays(given, wanted)
        self.functions.start_sums(self.exact_sums)
        self.launch(inputs, arrays)
        d_query, statistics, summaries, *_ = self.run()
        reported = {ROW_SUMS: summaries} if ROW_SUMS in wanted else {}
        return {"query": d_query} | reported | self.functions.gradients(self.result), statistics

    def key_pass(
        self, given: Given, statistics: Array, d_query: Array | None, wanted: Collection[str]
    ) -> Operands:
        inputs = self.inputs(given)
        arrays = self.key_gradient_arrays(given.d_out, statistics, d_query)
        gives_both = blocks.gives_both_gradients(self.problem, self.plan.block)
        if not gives_both:
            self.launch(inputs, arrays, kWantsKeys=False, kWantsValues=True, kRowArrays=1)
        self.rpb_sums = self.exact_sums(self.rpb_entries) if "rpb" in wanted else None
        self.d_bias = self._bias_gradient() if "bias" in wanted else None
        self.functions.start_sums(self.exact_sums)
        self.launch(inputs, arrays, kWantsKeys=True, kWantsValues=gives_both)
        found = dict(zip(("key", "value"), self.run(), strict=False))
        found |= {"rpb": self.result(self.rpb_sums)} if self.rpb_sums else {}
        if self.d_bias and self.d_bias.data:
            found["bias"] = self.result(self.d_bias.data)[..., : self.problem.bias[3]]
        return found | self.functions.gradients(self.result)

    def _bias_gradient(self) -> records.BiasGradient:
        """The kernel leaves out the boxes in which no pair is visible."""
        problem, (*rows, keys) = self.problem, self.problem.bias
        like = Shape((*rows, round_up(keys, 8)), self.launcher.pairs["bias"].dtype)
        has_masks = problem.hides_keys or problem.has_pair_masks or bool(problem.functions.masks)
        skips = has_masks or schedule.has_windows(problem) or problem.has_ranges
        return records.BiasGradient(self.call.write(like, zeroed=skips), *like.shape[2:])

    def bias_pass(self, given: Given, statistics: Array) -> Array:
        """XLA adds up the parts, and the block of a token axis that shares the bias."""
        bias, call = self.launcher.pairs["bias"], self.call
        matrix, parts = self._terms().bias_matrix([bias]), self.plan.parts * self.plan.block.items
        is_final = parts == 1 and 1 not in bias.shape[2:]
        shape = parts, *bias.shape[:2], matrix.queries, matrix.keys
        sums = Shape(shape, bias.dtype if is_final else jnp.float32)
        arrays = records.BiasGradientArrays(
            matrix, *self.backward_sources(given.d_out, statistics), call.write(sums), len(bias)
        )
        types = {"BiasEntry": element_type(bias.dtype), "BiasSum": element_type(sums.dtype)}
        self.launch(self.inputs(given), arrays, **types)
        (found,) = call.run()
        found = found if matrix.shares_keys else found[..., : bias.shape[3]]
        return sum_to((1, *bias.shape), found)[0].astype(bias.dtype)

    def launch(self, inputs: Inputs, arrays: Record, **constants: Any) -> None:
        problem, terms = self.problem, self._terms()
        listed, occupancy = [*terms, *self.functions], terms.occupancy()
        block, of_items = self.plan.block, self.launcher.item_windows(problem.rows_are_keys)
        windows = jnp.concatenate(of_items, 1) if of_items else schedule.windows(problem)
        table = self.call.read(windows, jnp.int32)
        constants |= {
            "kMasks": terms.masks_pairs,
            "kHasOccupancy": occupancy is not None,
            "kAlignsBoxes": problem.has_pair_arrays or occupancy is not None or block.forms_dq,
            "kSpares": [*map(math.prod, self.plan.extents[:2])] != [block.rows, block.columns],
            "kIsPersistent": schedule.is_persistent(problem, self.plan),
            "kBackwards": block.forms_dq
            or (problem.kind is Pass.FORWARD and schedule.goes_backwards(problem)),
            "kFindsHeavyKeys": bool(getattr(arrays, "heavy_keys", None)),
        }
        for own, count in schedule.schedules(problem, self.plan, table, occupancy):
            own = dataclasses.replace(own, query_sums=self.query_sums)
            read = sources.describe(problem, own, inputs, arrays, block.columns)
            whole = kernels.call_record(read, listed, arrays, own, inputs)
            prelude = kernels.prelude(problem, block, type(whole), constants)
            self.call.launch(kernels.pass_kernel(problem, prelude, listed), count, whole)
        if self.launcher.averages_empty_rows and problem.hides_keys:
            self._average_empty_rows(inputs, arrays)

    def _terms(self) -> Terms:
        return Terms(
            self.call,
            self.launcher,
            self.problem,
            self.plan,
            self.tangents,
            self.rpb_sums,
            self.d_bias,
        )

    def _average_empty_rows(self, inputs: Inputs, arrays: Record) -> None:
        if isinstance(arrays, ForwardArrays):
            ends = inputs.value, arrays.out
        elif isinstance(arrays, TangentArrays):
            ends = arrays.given.value, arrays.t_out
        elif isinstance(arrays, KeyGradientArrays):
            ends = arrays.d_out, arrays.d_value
        else:
            return
        kernel = COMMON.plus(Element=element_type(self.dtype)).kernel("attention/flash/empty_rows")
        sizes = self.launcher.queries, inputs.heads
        count = self.launcher.batch * inputs.heads
        self.call.launch(kernel, count, inputs.score.key_codes, *sizes, *ends)
