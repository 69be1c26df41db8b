"""The limits of the patch and box kernels, and what brings a call within them."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.launcher import CudaLauncher
from jax_na._attention.backends.cuda.patch.problem import WIDEST_HEAD
from jax_na._attention.backends.cuda.wide_values import in_slices, tangent_in_slices
from jax_na._attention.float16 import with_amplified_cotangents
from jax_na._attention.native.backend import NativeBackend, restore
from jax_na._attention.patterns.band import Band
from jax_na._attention.results import Results
from jax_na._attention.score import PARAMETERS, VECTORS
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._transform.operation import REMAINDER, KernelPair, Operands, among
from jax_na._transform.packing import PACKED

Array = jax.Array

_VECTORS = (*VECTORS, "additional_keys", "additional_values")
_MOST_COPIES = 65535
_WIDEST_VALUE = 1024  # each slice of it is a launch


class Cuda(NativeBackend):
    launcher_type = CudaLauncher
    pads_heads = True

    @property
    def tiles_at_once(self) -> int:
        assert isinstance(self.machine.card, Card)
        return self.machine.card.processors

    def why_no_tangent(self, operands: Operands, varied: Sequence[str]) -> str | None:
        if others := set(varied) - {*_VECTORS, "rpb", "sinks"}:
            return f"the kernels take no tangent of the {min(others).removeprefix('slot_')}"
        return self.why_not(operands, varied)

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if isinstance(self.machine.card, str):
            return self.machine.card
        if isinstance(self.pattern, Band) and "key_mask" in operands:
            return self.refusal.format("mask")
        query, value = operands["query"], operands["value"]
        if reason := super().why_not(operands, wanted) or why_not_dtype(query):
            return reason
        for name, x, most in (("query", query, WIDEST_HEAD), ("value", value, _WIDEST_VALUE)):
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

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        return self._in_slices(operands).backward(operands, *given)

    def tangent(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        missing = (name for name in _VECTORS if name in operands and name not in tangents)
        tangents = tangents | {name: jnp.zeros_like(operands[name]) for name in missing}
        return tangent_in_slices(self._tangent_of_slice, operands, out, lse, tangents)

    def _in_slices(self, operands: Operands) -> KernelPair:
        return in_slices(KernelPair(super().forward, self._backward_of_slice), operands)

    def _tangent_of_slice(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        launcher = self.launcher(operands)
        assert isinstance(launcher, CudaLauncher)
        flat = self.flat_vectors(tangents, operands.get("additional_key_mask"))
        flat |= {"rpb": tangents["rpb"]} if "rpb" in tangents else {}
        given = Results(out, lse.reshape(-1, lse.shape[-1]), operands.get(REMAINDER))
        t_out, t_lse = launcher.tangent(given.with_vectors(self.flatten), flat)
        found = restore(t_out, out.shape), t_lse.reshape(lse.shape)
        t_out, t_lse = (self.cleared(launcher, operands, "query", x) for x in found)
        return t_out, t_lse

    def _backward_of_slice(self, operands: Operands, *given: Any) -> Operands:
        # The box kernels round the logits' gradients before they sum them into the rpb's.
        launcher = self.launcher(operands)
        assert isinstance(launcher, CudaLauncher)
        narrowed = ["rpb"] if "rpb" in operands and launcher.box_sums_rpb else []
        return with_amplified_cotangents(super().backward, narrowed)(operands, *given)
