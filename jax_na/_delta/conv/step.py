"""The convolution's decoding step as one kernel, which updates the pool in place."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax

from jax_na._arrays.symbolic import why_symbolic
from jax_na._delta.conv import cuda, decomposed
from jax_na._delta.pool import Paging, in_pool
from jax_na._runtime.device import Card
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, among

Array = jax.Array

# The batch is 1, until vmap's axes are folded into it.
_LABELS: dict[str, Labels] = {
    "x": ("batch", None, None, "channels"),  # sequences and their tokens
    "pool": ("batch", None, None, "channels"),
    "weight": ("batch", "channels", None),
    "bias": ("batch", "channels"),
    "slots": ("batch", None, None),
    "initial_slots": ("batch", None),
}


@dataclasses.dataclass(frozen=True)
class ConvolutionStep(Operation):
    """The bias is float32, and the other floats have one dtype."""

    card: Card | str
    activates: bool
    forks: bool  # a sequence may start from a slot that another one overwrites

    like: ClassVar[Mapping[str, str]] = {"out": "x", "aux": "pool"}
    aux_has_last_axis = True

    def labels(self, name: str) -> Labels:
        return _LABELS[name]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return jax.vmap(self._one_item)(operands)

    def _one_item(self, item: Operands) -> tuple[Array, Array]:
        pool, filters = item["pool"], among(item, ("weight", "bias"))
        paging = Paging(in_pool(item["initial_slots"], pool), in_pool(item["slots"], pool))
        convolve = functools.partial(
            decomposed.outputs, offsets=None, reach=None, activates=self.activates
        )
        return decomposed.step(convolve, item["x"], filters, pool, paging)

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda":
            return "the kernel needs an NVIDIA GPU"
        reason = cuda.why_not(operands["x"], operands["weight"].shape[-1]) or why_symbolic(operands)
        return reason or KernelPair(self._forward, self.reference_backward)

    def _forward(self, operands: Operands, _results: Any) -> list[Array]:
        assert isinstance(self.card, Card)
        return cuda.step(self.card, operands, self.activates, self.forks)
