"""Launches each pass on the patch kernels or on the box kernels, whichever are faster.

Both families exchange the same arrays. The rpb's gradient comes from the query pass of the patch
kernels, or from the key pass of the box kernels.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.box import plan as box
from jax_na._attention.backends.cuda.box.order import choose_order
from jax_na._attention.backends.cuda.choice import box_sums_rpb, prefers_box
from jax_na._attention.backends.cuda.patch import ranges
from jax_na._attention.backends.cuda.patch.plan import Plan, make_plan
from jax_na._attention.backends.cuda.patch.problem import (
    FEW_ADDITIONAL_KEYS,
    KERNEL_DIMS,
    Element,
    Pass,
    Problem,
)
from jax_na._attention.backends.cuda.patch.tiling import choose_tiling
from jax_na._attention.native.launcher import ADDITIONAL, Given, Launcher, Reuse, Unfused, sum_over
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._attention.softmax import in_base_2
from jax_na._runtime.custom_call import or_empty, pad_head_size
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_COUNTER_WORDS = 2 * 17  # for each entry of the rpb: kExactSumBins counters of 64 bits


class CudaLauncher(Launcher):
    @property
    def card(self) -> Card:
        assert isinstance(self.machine.card, Card)
        return self.machine.card

    @property
    def patches_at_once(self) -> int:
        return 32 * self.card.processors

    @property
    def clears_padding(self) -> bool:
        return self.inputs.ranges is None or self._prefers_box(Pass.FORWARD)

    @property
    def box_sums_rpb(self) -> bool:
        """Whether the box kernels give the rpb's gradient. They then take the key pass."""
        passes = self.problem(Pass.QUERY_GRADIENT), self.problem(Pass.KEY_GRADIENT)
        return box_sums_rpb(*passes, self.machine.forced)

    def forward(self, results: Collection[str]) -> Results:
        call = self._call_box if self._prefers_box(Pass.FORWARD) else self._call_patch
        return Results(*call("forward", Pass.FORWARD, self.forward_results(results)))

    def tangent(self, found: Results, tangents: Operands) -> tuple[Array, Array]:
        """`tangents` has those of all vectors, by the names of `Inputs`, and perhaps the rpb's."""
        given = (
            *map(tangents.get, ("query", "key", "value", "rpb", *ADDITIONAL)),
            found.out,
            found.remainder,
            found.lse,
        )
        call = self._call_box if self._prefers_box(Pass.TANGENT) else self._call_patch
        t_out, t_lse = call("tangent", Pass.TANGENT, self.forward_results(["aux"])[:2], *given)
        return t_out, t_lse

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        query = self.inputs.query
        tokens, heads = len(query), self.heads.heads
        wanted = set(wanted) - ({"rpb"} if "rpb" in wanted and self.box_sums_rpb else set())
        kind = Pass.RPB_GRADIENT if "rpb" in wanted else Pass.QUERY_GRADIENT
        problem = self.problem(kind)
        # Without a remainder, the box kernels would have to repeat the forward pass.
        may_take_boxes = given.remainder is not None or not problem.mean_channels
        on_boxes = kind is Pass.QUERY_GRADIENT and may_take_boxes and self._prefers_box(kind)
        mean_channels = 0 if on_boxes else problem.mean_channels
        given = given if mean_channels else self.with_remainder(given)
        results = [
            Shape(query.shape, query.dtype),
            Shape((heads, tokens, 4), jnp.float32),
            self.summaries(wanted, mean_channels),
            self.flat_gradient("slots", wanted),
        ]
        if on_boxes:
            call = self._call_box
        else:
            parks = "rpb" in wanted and self.plan(kind).record.most_slabs > 1
            parked = Shape((tokens * parks, heads, problem.parked_words), jnp.float32)
            results += [*self._rpb_sums(wanted), parked, self._terms_of_additional(kind, wanted)]
            call = self._call_patch
        d_query, statistics, *more = call("query_gradient", kind, results, *given)
        named = zip((ROW_SUMS, "slots", "rpb"), more, strict=False)
        found = {name: x for name, x in named if name in wanted}
        if more[-1].ndim > 1:
            found |= self._sum_additional(more[-1])
        return found | {"query": d_query}, statistics

    def key_pass(
        self, d_out: Array, statistics: Array, wanted: Collection[str], d_query: Array | None = None
    ) -> Operands:
        call, results = self._call_patch, self.key_pass_results()
        if "rpb" in wanted or self._prefers_box(Pass.KEY_GRADIENT):
            call, results = self._call_box, results + self._rpb_sums(wanted)
        given, reuse = (d_out, statistics, d_query), self.key_pass_reuse
        found = call("key_gradient", Pass.KEY_GRADIENT, results, *given, reuse=reuse)
        return dict(zip(["key", "value"] + ["rpb"] * ("rpb" in wanted), found, strict=False))

    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        plan = self.plan(Pass.KEY_GRADIENT if which is Unfused.SUM_FOR_KEYS else Pass.FORWARD)
        stencils = [Shape((plan.stencil_floats,), jnp.float32)]
        given = self.inputs, which, keep_empty_slots
        return self.call_unfused("patch", (plan.attribute, plan.words), stencils, *given)

    def of_additional_keys(self, shares: int = 1) -> Self:
        alone = super().of_additional_keys(shares)
        inputs = alone.inputs
        if self.inputs.slots is None or inputs.query_seeds is not None:
            return alone
        # Slots change the form of the statistics as dropout does, here at a rate of zero.
        seeds = jnp.zeros((len(inputs.query), self.heads.heads), jnp.uint32)
        codes = (
            jnp.ones(len(inputs.key), jnp.uint32) if inputs.key_codes is None else inputs.key_codes
        )
        return dataclasses.replace(
            alone, inputs=inputs._replace(key_codes=codes, query_seeds=seeds)
        )

    def problem(self, kind: Pass) -> Problem:
        inputs = self.inputs
        dim, value_dim = inputs.query.shape[2], inputs.value.shape[2]
        element = Element[inputs.query.dtype.name.upper()]
        if element is Element.FLOAT32 and not self.machine.exact_float32:
            element = Element.TF32
        return Problem(
            kind=kind,
            axes=self.axes,
            batch=self.batch_of_copy,
            heads=self.heads.heads,
            kv_heads=self.heads.kv_heads,
            kernel_dim=min(size for size in KERNEL_DIMS if size >= max(dim, value_dim)),
            has_rpb=inputs.rpb is not None,
            card=self.card,
            copies=len(inputs.scale),
            element=element,
            has_key_codes=inputs.key_codes is not None,
            has_slots=inputs.slots is not None,
            is_linear=self.score.is_linear,
            other_heads=inputs.query.shape[1] - self.heads.heads,
            has_segments=inputs.column_segments is not None,
            has_dropout=inputs.query_seeds is not None,
            additional_keys=0 if kind is Pass.KEY_GRADIENT else self.additional_keys,
        )

    def plan(self, kind: Pass) -> Plan:
        problem = self.problem(kind)
        if self.inputs.ranges is not None:
            return ranges.plan_for(problem, self.inputs.ranges)
        return make_plan(problem, choose_tiling(problem))

    def _prefers_box(self, kind: Pass) -> bool:
        return prefers_box(self.problem(kind), self.machine.forced)

    def _rpb_sums(self, wanted: Collection[str]) -> list[Shape]:
        """The rpb's gradient and its workspace."""
        d_rpb = self.flat_gradient("rpb", wanted)
        return [d_rpb, Shape((_COUNTER_WORDS * d_rpb.size,), jnp.uint32)]

    def _terms_of_additional(self, kind: Pass, wanted: Collection[str]) -> Shape:
        """`d_additional` of csrc/attention/params.h. It is empty if a key pass gives those."""
        dtype, count = self.inputs.query.dtype, self.additional_keys
        heads, kv_heads = self.heads[:2]
        if not set(ADDITIONAL) & set(wanted) or count > FEW_ADDITIONAL_KEYS or dtype.itemsize != 2:
            return Shape((0,), jnp.float32)
        plan = self.plan(kind)
        patches = plan.record.tiles * math.prod(axis.patches for axis in plan.axes)
        each = kv_heads, heads // kv_heads, 2, count, plan.record.kernel_dim
        return Shape((self.batch, patches, *each), dtype)

    def _sum_additional(self, terms: Array) -> Operands:
        both = sum_over((1, 3), terms).transpose(2, 0, 3, 1, 4)
        value, key = both.reshape(2, -1, *both.shape[3:])
        return {
            "additional_key": key[..., : self.inputs.key.shape[2]],
            "additional_value": value[..., : self.inputs.value.shape[2]],
        }

    def _call_patch(
        self,
        name: str,
        kind: Pass,
        results: Sequence[Shape],
        *more: Array | None,
        reuse: Reuse = None,
    ) -> list[Array]:
        plan = self.plan(kind)
        results = [Shape((plan.stencil_floats,), jnp.float32), *results]
        reuse = reuse and (reuse[0], reuse[1] + 1)
        found = self.call(
            f"patch_{name}", (plan.attribute, plan.words), results, self.inputs, *more, reuse=reuse
        )
        return found[1:]

    def _call_box(
        self,
        name: str,
        kind: Pass,
        results: Sequence[Shape],
        *more: Array | None,
        reuse: Reuse = None,
    ) -> list[Array]:
        """These kernels take only the head sizes that they are compiled for; others are padded."""
        problem, dtype = self.problem(kind), self.inputs.query.dtype
        dim = problem.kernel_dim
        settings = self.axes, problem.rows_are_keys, problem.has_rpb, problem.batch, problem.copies
        plan = box.make_plan(*settings, choose_order(problem))
        inputs = self.inputs._replace(rpb=in_base_2(or_empty(self.inputs.rpb)))
        padded = jax.tree.map(
            lambda x: pad_head_size(x, dim) if x.dtype == dtype else x, (inputs, *more)
        )
        wide = [Shape((*x.shape[:2], dim), dtype) if x.dtype == dtype else x for x in results]
        found = self.call(f"box_{name}", plan, wide, *padded, reuse=reuse)
        return [x[..., : like.shape[-1]] for x, like in zip(found, results, strict=True)]
