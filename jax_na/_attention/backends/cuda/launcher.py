"""Launches each pass on the patch kernels or on the flash kernels, whichever are faster.

Both families exchange the same arrays. The rpb's gradient comes from the query pass of the patch
kernels, or from the key pass of the flash kernels.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.choice import flash_plan, flash_sums_rpb
from jax_na._attention.backends.cuda.flash import one_pass
from jax_na._attention.backends.cuda.flash.call import FlashCall
from jax_na._attention.backends.cuda.flash.plan import Plan, has_own_bias
from jax_na._attention.backends.cuda.flash.sources import narrower_value
from jax_na._attention.backends.cuda.patch.call import PatchCall
from jax_na._attention.backends.cuda.patch.plan import make_plan
from jax_na._attention.backends.cuda.patch.problem import Problem
from jax_na._attention.backends.cuda.patch.tiling import choose_tiling, estimated_time
from jax_na._attention.backends.cuda.problem import Element, Pass
from jax_na._attention.native.launcher import ADDITIONAL, Given, Launcher, Unfused
from jax_na._attention.patterns.sized import at_full_length
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._attention.score import VECTORS
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import kernel_dim
from jax_na._runtime.device import Card
from jax_na._transform.operation import HINT, Operands, among

Array = jax.Array


_LEAST_SHARING_ITEMS = 4
BACKWARD_PASSES = Pass.QUERY_GRADIENT, Pass.RPB_GRADIENT, Pass.KEY_GRADIENT


@dataclasses.dataclass(frozen=True)
class CudaLauncher(Launcher):
    bakes_slots: bool = dataclasses.field(default=False, kw_only=True)

    def baking(self, *passes: Pass) -> Self:
        """Returns the same call with shared slots in these passes' stencils, if they fit there."""
        slots, baked = self.inputs.slots, dataclasses.replace(self, bakes_slots=True)
        is_shared = slots is not None and len(slots) == 1 and self.batch >= _LEAST_SHARING_ITEMS
        if not is_shared or self.lengths is not None or len(self.inputs.scale) > 1:
            return self
        return baked if all(estimated_time(baked.problem(x)) < math.inf for x in passes) else self

    @property
    def card(self) -> Card:
        assert isinstance(self.machine.card, Card)
        return self.machine.card

    @property
    def patches_at_once(self) -> int:
        return 32 * self.card.processors

    @property
    def flash_sums_rpb(self) -> bool:
        """Whether the flash kernels give the rpb's gradient. They then take the key pass."""
        passes = self.problem(Pass.QUERY_GRADIENT), self.problem(Pass.KEY_GRADIENT)
        return flash_sums_rpb(*passes, self.machine.forced)

    def forward(self, results: Collection[str]) -> Results:
        plan = self._flash_plan(Pass.FORWARD)
        if not (plan and one_pass.suits(self.problem(Pass.QUERY_GRADIENT))):
            results = set(results) - {HINT}
        call = (
            self._on_flash(Pass.FORWARD, plan)
            if plan
            else self.baking(Pass.FORWARD)._on_patches(Pass.FORWARD)
        )
        found = call.forward(results)
        return found.with_vectors(self._narrowing("value"))

    def tangent(self, found: Results, tangents: Operands) -> tuple[Array, Array]:
        """`tangents` has those of all vectors, by the names of `Inputs`, and any of the biases."""
        plan = self._flash_plan(Pass.TANGENT)
        call = self._on_flash(Pass.TANGENT, plan) if plan else self._on_patches(Pass.TANGENT)
        found, vectors = call.padded((found, among(tangents, (*VECTORS, *ADDITIONAL))))
        t_out, t_lse = call.tangent(found, tangents | vectors)
        return self._narrowing("value")(t_out), t_lse

    def backward(self, given: Given, wanted: Collection[str]) -> Operands:
        is_whole = "query" in wanted and {"key", "value"} & set(wanted) and ROW_SUMS not in wanted
        if self.heavy_keys is not None and is_whole and self._flash_plan(Pass.FORWARD):
            problem, is_forced = self.problem(Pass.QUERY_GRADIENT), self.machine.forces_one_pass
            if plan := one_pass.choose_one_pass(problem, is_forced):
                call = self._on_flash(Pass.KEY_GRADIENT, plan, one_pass.OnePassCall)
                return self._narrowed(call.backward(call.padded(given), self.heavy_keys))
        return Launcher.backward(self.baking(*BACKWARD_PASSES), given, wanted)

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        wanted = set(wanted) - ({"rpb"} if "rpb" in wanted and self.flash_sums_rpb else set())
        sums_steps = "rpb" in wanted or (self.bakes_slots and "slots" in wanted)
        kind = Pass.RPB_GRADIENT if sums_steps else Pass.QUERY_GRADIENT
        problem = self.problem(kind)
        has_mean_keys = problem.mean_channels > 0 and not problem.needs_flash
        # Without a remainder, the flash kernels would have to repeat the forward pass.
        may_take_flash = given.remainder is not None or not has_mean_keys
        if kind is Pass.RPB_GRADIENT or not (may_take_flash and (plan := self._flash_plan(kind))):
            given = given if has_mean_keys else self.with_remainder(given)
            on_patches = self._on_patches(kind, "query_gradient")
            found, statistics = on_patches.query_pass(on_patches.padded(given), wanted)
            return self._narrowed(found), statistics
        call = self._on_flash(kind, plan)
        given = call.padded(self.with_remainder(given))
        found, statistics = call.query_pass(given, wanted)
        if "bias" in wanted and not has_own_bias(problem):
            of_bias = self._flash_plan(Pass.BIAS_GRADIENT)
            assert of_bias
            found["bias"] = self._on_flash(Pass.BIAS_GRADIENT, of_bias).bias_pass(given, statistics)
        return self._narrowed(found), statistics

    def key_pass(
        self, given: Given, statistics: Array, wanted: Collection[str], d_query: Array | None = None
    ) -> Operands:
        kind, sums_rpb = Pass.KEY_GRADIENT, "rpb" in wanted
        forced = "flash" if sums_rpb else self.machine.forced
        plan = flash_plan(self.problem(kind), forced, sums_rpb)
        call = self._on_flash(kind, plan) if plan else self._on_patches(kind)
        given, d_query = call.padded((given, d_query))
        return self._narrowed(call.key_pass(given, statistics, d_query, wanted))

    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        kind = Pass.KEY_GRADIENT if which is Unfused.SUM_FOR_KEYS else Pass.FORWARD
        slots = self.inputs.slots
        assert slots is not None
        own_bytes = slots.size * slots.dtype.itemsize // math.prod(self.inputs.query.shape[:2])
        call = self._on_patches(kind, which.name.lower(), own_bytes)
        return call.unfused(which, keep_empty_slots)

    def of_additional_keys(self, shares: int = 1) -> Self:
        alone = dataclasses.replace(super().of_additional_keys(shares), bakes_slots=False)
        inputs = alone.inputs
        if self.inputs.slots is None or self.bakes_slots or inputs.query_seeds is not None:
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
        inputs, bias, functions = self.inputs, self.pairs.get("bias"), self.score.functions
        dim, dtype = max(inputs.query.shape[2], inputs.value.shape[2]), inputs.query.dtype
        problem = Problem(
            kind=kind,
            axes=tuple(map(at_full_length, self.axes)),
            sized_axes=() if self.lengths is None else self.axes,
            batch=self.batch_of_copy,
            heads=self.heads.heads,
            kv_heads=self.heads.kv_heads,
            kernel_dim=kernel_dim(dim, dtype.itemsize),
            has_rpb=inputs.rpb is not None,
            card=self.card,
            copies=len(inputs.scale),
            element=Element(element_type(dtype, self.machine.exact_float32)),
            hides_keys=self.hides_keys,
            has_slots=inputs.slots is not None and not self.bakes_slots,
            bakes_slots=self.bakes_slots,
            is_capped=bool(self.score.soft_cap),
            other_heads=inputs.query.shape[1] - self.heads.heads,
            has_dropout=inputs.query_seeds is not None,
            additional_keys=0 if kind is Pass.KEY_GRADIENT else self.additional_keys,
            bias=() if bias is None else bias.shape,
            bias_bytes=0 if bias is None else bias.dtype.itemsize,
            has_pair_masks=bool(self.pairs.keys() - {"bias"} or self.squares),
            has_squares=bool(self.squares),
            functions=functions,
            varied=self.varied,
            diagonals=inputs.rpb.shape[-1] if inputs.rpb is not None and functions.in_rpb else 0,
        )
        value_dim = narrower_value(problem, inputs.value.shape[2])
        return dataclasses.replace(problem, narrower_value=value_dim)

    def _flash_plan(self, kind: Pass) -> Plan | None:
        return flash_plan(self.problem(kind), self.machine.forced)

    def _on_patches(
        self, kind: Pass, name: str | None = None, unfused_slot_bytes: int = 0
    ) -> PatchCall:
        problem, vectors = (
            dataclasses.replace(self.problem(kind), unfused_slot_bytes=unfused_slot_bytes),
            self.inputs[:3],
        )
        if kind is not Pass.TANGENT and problem.mean_channels and not self.additional_keys:
            halves = any(x.shape[2] % 8 for x in vectors) and all(x.size < 2**34 for x in vectors)
            problem = dataclasses.replace(problem, has_half_units=halves)
        plan = make_plan(problem, choose_tiling(problem))
        return PatchCall(name or kind.name.lower(), self, problem, plan)

    def _on_flash(self, kind: Pass, plan: Plan, family: Any = FlashCall) -> Any:
        return family(self, self.problem(kind), plan)

    def _narrowing(self, like: str) -> Callable[[Array], Array]:
        return lambda x: x[..., : getattr(self.inputs, like).shape[2]]

    def _narrowed(self, gradients: Operands) -> Operands:
        vectors = among(gradients, (*VECTORS, *ADDITIONAL))
        return gradients | {name: self._narrowing(name)(x) for name, x in vectors.items()}
