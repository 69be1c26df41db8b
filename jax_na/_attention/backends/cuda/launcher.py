"""Launches each pass on the patch kernels or on the box kernels, whichever are faster.

Both families exchange the same arrays. The rpb's gradient comes from the query pass of the patch
kernels, or from the key pass of the box kernels.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.box.call import BoxCall
from jax_na._attention.backends.cuda.choice import box_sums_rpb, prefers_box
from jax_na._attention.backends.cuda.patch import ranges
from jax_na._attention.backends.cuda.patch.call import PatchCall
from jax_na._attention.backends.cuda.patch.plan import Plan, make_plan
from jax_na._attention.backends.cuda.patch.problem import Element, Pass, Problem
from jax_na._attention.backends.cuda.patch.tiling import choose_tiling
from jax_na._attention.native.launcher import Given, Launcher, Unfused
from jax_na._attention.results import Results
from jax_na._attention.softmax import in_base_2
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import kernel_dim
from jax_na._runtime.custom_call import pad_head_size
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands

Array = jax.Array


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
        if not self._prefers_box(Pass.FORWARD):
            return self._on_patches(Pass.FORWARD).forward(results)
        found = self._on_boxes(Pass.FORWARD).forward(results)
        return found.with_vectors(lambda x: self._narrowed(x, "value"))

    def tangent(self, found: Results, tangents: Operands) -> tuple[Array, Array]:
        """`tangents` has those of all vectors, by the names of `Inputs`, and perhaps the rpb's."""
        if self._prefers_box(Pass.TANGENT):
            t_out, t_lse = self._on_boxes(Pass.TANGENT).tangent(*self._widened((found, tangents)))
        else:
            t_out, t_lse = self._on_patches(Pass.TANGENT).tangent(found, tangents)
        return self._narrowed(t_out, "value"), t_lse

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        wanted = set(wanted) - ({"rpb"} if "rpb" in wanted and self.box_sums_rpb else set())
        kind = Pass.RPB_GRADIENT if "rpb" in wanted else Pass.QUERY_GRADIENT
        has_mean_keys = self.problem(kind).mean_channels > 0
        # Without a remainder, the box kernels would have to repeat the forward pass.
        may_take_boxes = given.remainder is not None or not has_mean_keys
        if kind is Pass.QUERY_GRADIENT and may_take_boxes and self._prefers_box(kind):
            given = self._widened(self.with_remainder(given))
            found, statistics = self._on_boxes(kind).query_pass(given, wanted)
            return found | {"query": self._narrowed(found["query"], "query")}, statistics
        given = given if has_mean_keys else self.with_remainder(given)
        return self._on_patches(kind, "query_gradient").query_pass(given, wanted)

    def key_pass(
        self, d_out: Array, statistics: Array, wanted: Collection[str], d_query: Array | None = None
    ) -> Operands:
        kind = Pass.KEY_GRADIENT
        if "rpb" not in wanted and not self._prefers_box(kind):
            return self._on_patches(kind).key_pass(d_out, statistics, d_query)
        d_out, d_query = self._widened((d_out, d_query))
        found = self._on_boxes(kind).key_pass(d_out, statistics, d_query, "rpb" in wanted)
        return found | {name: self._narrowed(found[name], name) for name in ("key", "value")}

    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        kind = Pass.KEY_GRADIENT if which is Unfused.SUM_FOR_KEYS else Pass.FORWARD
        return self._on_patches(kind, which.name.lower()).unfused(which, keep_empty_slots)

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
        dim, dtype = max(inputs.query.shape[2], inputs.value.shape[2]), inputs.query.dtype
        return Problem(
            kind=kind,
            axes=self.axes,
            batch=self.batch_of_copy,
            heads=self.heads.heads,
            kv_heads=self.heads.kv_heads,
            kernel_dim=kernel_dim(dim, dtype.itemsize),
            has_rpb=inputs.rpb is not None,
            card=self.card,
            copies=len(inputs.scale),
            element=Element(element_type(dtype, self.machine.exact_float32)),
            hides_keys=self.hides_keys,
            has_slots=inputs.slots is not None,
            is_capped=bool(self.score.soft_cap),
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

    def _on_patches(self, kind: Pass, name: str | None = None) -> PatchCall:
        return PatchCall(name or kind.name.lower(), self, self.problem(kind), self.plan(kind))

    def _on_boxes(self, kind: Pass) -> BoxCall:
        inputs = self._widened(self.inputs)._replace(rpb=jax.tree.map(in_base_2, self.inputs.rpb))
        widened = dataclasses.replace(self, inputs=inputs)
        return BoxCall(kind.name.lower(), widened, self.problem(kind))

    def _widened(self, arrays: Any) -> Any:
        """Pads the vectors in a tree to the head size of the box kernels."""
        dim, dtype = self.problem(Pass.FORWARD).kernel_dim, self.inputs.query.dtype
        return jax.tree.map(lambda x: pad_head_size(x, dim) if x.dtype == dtype else x, arrays)

    def _narrowed(self, x: Array, like: str) -> Array:
        return x[..., : getattr(self.inputs, like).shape[2]]
