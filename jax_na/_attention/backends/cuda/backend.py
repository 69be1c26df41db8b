"""The limits of the patch and flash kernels, and what brings a call within them."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash import functions
from jax_na._attention.backends.cuda.flash.plan import choose_plan
from jax_na._attention.backends.cuda.flash.sources import can_reach_groups
from jax_na._attention.backends.cuda.flash.step import StepCall
from jax_na._attention.backends.cuda.launcher import BACKWARD_PASSES, CudaLauncher
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.wide_values import first_slice, in_slices, tangent_in_slices
from jax_na._attention.float16 import with_amplified_cotangents
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.functions.remains import ARGUMENTS
from jax_na._attention.native import few_queries
from jax_na._attention.native.backend import NativeBackend, restore
from jax_na._attention.patterns.band import LENGTHS, PER_PAIR, Band
from jax_na._attention.patterns.sequence import SIDES
from jax_na._attention.patterns.window import PER_SLOT, Window
from jax_na._attention.results import Results
from jax_na._attention.score import PARAMETERS, VECTORS
from jax_na._runtime.cuda.vectors import WIDEST_SUMS
from jax_na._runtime.custom_call import pad_head_size
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._transform.operation import KernelPair, Operands, among, shapes_of
from jax_na._transform.packing import PACKED

Array = jax.Array

_VECTORS = (*VECTORS, "additional_keys", "additional_values")
_OF_A_STEP = {*VECTORS, *LENGTHS, *SIDES, "key_mask", "scale", "sinks"}
_MOST_COPIES = 65535
_WIDEST_HEAD = 2 * WIDEST_SUMS
_WIDEST_VALUE = 1024  # each slice of it is a launch


class Cuda(NativeBackend):
    launcher_type = CudaLauncher
    terms = NativeBackend.terms | PER_PAIR | set(ARGUMENTS.values())

    @property
    def tiles_at_once(self) -> int:
        assert isinstance(self.machine.card, Card)
        return self.machine.card.processors

    def why_no_tangent(self, operands: Operands, varied: Sequence[str]) -> str | None:
        if others := set(varied) - {*_VECTORS, "rpb", "bias", "sinks", *OWNERS}:
            return f"the kernels take no tangent of the {min(others).removeprefix('slot_')}"
        return self._why_not(operands) or self._why_no_plan(operands, [Pass.TANGENT], varied)

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        passes = [Pass.QUERY_GRADIENT, Pass.KEY_GRADIENT] if wanted else [Pass.FORWARD]
        passes += [Pass.BIAS_GRADIENT] * ("bias" in wanted)
        return self._why_not(operands) or self._why_no_plan(operands, passes, wanted)

    def _why_no_plan(
        self, operands: Operands, passes: Sequence[Pass], varied: Sequence[str]
    ) -> str | None:
        """Every card has the shared memory for the patch kernels, and for vectors of 256 bytes."""
        query, value = operands["query"], operands["value"]
        is_narrow = max(query.shape[-1], value.shape[-1]) * query.dtype.itemsize <= 256
        blocks, arguments = self.score.functions.blocks, self.score.functions.arguments
        is_widest = query.shape[-1] > WIDEST_SUMS
        suits_patches = isinstance(self.pattern, Window) and not is_widest
        always_fits = (is_narrow or suits_patches) and not arguments
        if always_fits or 0 in (query.size, value.size):
            return None
        if arguments and operands.keys() & PER_SLOT:
            return f"the kernels take no mask or bias for each slot beside this {arguments[0]}"
        if is_widest and operands.keys() & PER_SLOT:
            return f"the kernels take a mask or bias for each slot on heads of up to {WIDEST_SUMS}"
        if is_widest and Pass.TANGENT in passes:
            return f"the kernels take tangents on heads of up to {WIDEST_SUMS}"
        if blocks and not blocks.has_whole_planes(operands):
            return "the mesh does not divide the grid's first axis"
        problems: list[Problem] = []

        def describe(operands: Operands) -> None:
            problems.extend(
                map(self.launcher(first_slice(operands)).varying(varied).problem, passes)
            )

        jax.eval_shape(describe, shapes_of(operands))
        for problem in problems if arguments else ():
            if reason := functions.why_not(problem, operands):
                return reason
            if not (can_reach_groups(problem) and choose_plan(problem)):
                return f"no tile of the flash kernels suits this call with its {arguments[0]}"
        if is_widest and not all(map(can_reach_groups, problems)):
            return "the flash kernels cannot reach all dilation groups of a grid this large"
        if all(not problem.needs_flash or choose_plan(problem) for problem in problems):
            return None
        return f"this card lacks the shared memory for such a call on {query.dtype} heads this wide"

    def _why_not(self, operands: Operands) -> str | None:
        if isinstance(self.machine.card, str):
            return self.machine.card
        query, value = operands["query"], operands["value"]
        if reason := super().why_not(operands, ()) or why_not_dtype(query):
            return reason
        for name, x, most in (("query", query, _WIDEST_HEAD), ("value", value, _WIDEST_VALUE)):
            if not 1 <= x.shape[-1] <= most:
                return f"{name}'s head size is {x.shape[-1]}, and the kernels take 1 to {most}"
        widest = max(query.shape[-1], value.shape[-1])
        for name, x in among(operands, ("query", "key", "additional_keys", PACKED)).items():
            if reason := why_too_large(name, x.shape, widest, query.dtype.itemsize):
                return reason
        for name, x in among(operands, PARAMETERS).items():
            if x.size >= 2**31 or x.shape[0] > _MOST_COPIES:
                return (
                    f"{name} has shape {x.shape}; the kernels take {_MOST_COPIES} of them, and "
                    "2^31 entries, at most"
                )
        return None

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        return Results(*self._in_slices(operands).forward(operands, results))

    def _forward_of_slice(self, operands: Operands, results: Collection[str]) -> Results:
        has_few_queries = isinstance(self.pattern, Band) and few_queries.are_few(operands)
        if has_few_queries and operands.keys() <= _OF_A_STEP and not self.score.functions.arguments:
            assert isinstance(self.pattern, Band)
            padded = {
                name: pad_head_size(x, x.shape[-1]) for name, x in among(operands, VECTORS).items()
            }
            step = StepCall(self.pattern, self.score, self.machine, operands | padded)
            if step.is_decoding and step.plan():
                dim = operands["value"].shape[-1]
                return step.forward(results).with_vectors(lambda x: x[..., :dim])
        return super().forward(operands, results)

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        return self._in_slices(operands).backward(operands, *given)

    def tangent(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        missing = (name for name in _VECTORS if name in operands and name not in tangents)
        tangents = tangents | {name: jnp.zeros_like(operands[name]) for name in missing}
        return tangent_in_slices(self._tangent_of_slice, operands, out, lse, tangents)

    def launcher(self, operands: Operands, with_ranges: bool = False) -> CudaLauncher:
        launcher = super().launcher(operands, with_ranges)
        assert isinstance(launcher, CudaLauncher)
        return launcher

    def sums_shared_slots(self, operands: Operands) -> bool:
        return (
            isinstance(self.pattern, Window)
            and self.launcher(operands).baking(*BACKWARD_PASSES).bakes_slots
        )

    def flatten(self, x: Array) -> Array:
        """Pads a head to whole units, unless the patch kernels may take its last half of one."""
        x = super().flatten(x)
        may_stay = isinstance(self.pattern, Window) and x.dtype.itemsize == 2
        return x if may_stay and x.shape[2] % 4 == 0 else pad_head_size(x, x.shape[2])

    def _in_slices(self, operands: Operands) -> KernelPair:
        return in_slices(KernelPair(self._forward_of_slice, self._backward_of_slice), operands)

    def _tangent_of_slice(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        flat = self.flat_vectors(tangents, operands.get("additional_key_mask"))
        flat |= among(tangents, ("rpb", "bias")) | among(tangents, OWNERS)
        launcher = self.launcher(operands).varying(tangents)
        t_out, t_lse = launcher.tangent(self.flat_results(operands, out, lse), flat)
        return restore(t_out, out.shape), t_lse.reshape(lse.shape)

    def _backward_of_slice(self, operands: Operands, *given: Any) -> Operands:
        # The flash kernels round the logits' gradients before they sum them into the rpb's.
        narrowed = ["rpb"] if "rpb" in operands and self.launcher(operands).flash_sums_rpb else []
        return with_amplified_cotangents(super().backward, narrowed)(operands, *given)
