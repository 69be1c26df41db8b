"""The convolution's CUDA kernels, as the shared transformations see them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._delta import packing
from jax_na._delta.conv import decomposed
from jax_na._runtime.custom_call import call_kernel, or_empty
from jax_na._runtime.limits import why_not_dtype
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, no_aux

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_LABELS: dict[str, Labels] = {
    "x": ("batch", None, "channels"),
    "weight": ("channels", None),
    "bias": ("channels",),
    "state": ("batch", None, None, "channels"),  # for each sequence of the item
    "offsets": ("batch", None),
}


def why_not(x: Array, width: int) -> str | None:
    if width not in (2, 3, 4) or x.shape[-1] % 4:
        return (
            f"there are {width} taps and {x.shape[-1]} channels; the kernels take 2 to 4 taps and "
            "a multiple of 4 channels"
        )
    return why_not_dtype(x)


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """All floats but `x` are float32. The final state needs no kernel."""

    activates: bool

    like: ClassVar[Mapping[str, str]] = {"out": "x", "aux": "x"}

    def labels(self, name: str) -> Labels:
        return _LABELS[name]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        x, state, offsets = operands["x"], operands["state"], operands.get("offsets")
        filters = {name: operands[name] for name in ("weight", "bias")}
        given = (state[:, 0], None) if offsets is None else (state[0], offsets[0])
        return no_aux(decomposed.outputs(x, filters, *given, self.activates).astype(x.dtype))

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda":
            return "the kernels need an NVIDIA GPU"
        reason = why_not(operands["x"], operands["weight"].shape[-1])
        return reason or KernelPair(self._forward, self._backward)

    def _forward(self, operands: Operands, _with_aux: bool) -> tuple[Array, Array]:
        x = operands["x"]
        return no_aux(*self._call("jax_na_convolution", operands, [Shape(x.shape, x.dtype)]))

    def _backward(self, operands: Operands, _y: Any, _aux: Any, d_y: Array, *_: Any) -> Operands:
        x, state = operands["x"], operands["state"]
        copies, channels, width = operands["weight"].shape
        chunks = x.shape[0] * packing.chunk_count(x.shape[1], operands.get("offsets"))
        results = [Shape(a.shape, a.dtype) for a in (x, state)]
        results.append(Shape((copies, chunks // copies, width + 1, channels), jnp.float32))
        d_x, d_state, sums = self._call("jax_na_convolution_gradients", operands, results, d_y)
        totals = sums.sum(1)
        return {"x": d_x, "state": d_state, "weight": totals[:, :-1].mT, "bias": totals[:, -1]}

    def _call(
        self, target: str, operands: Operands, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        given = (operands[name] for name in ("x", "weight", "bias", "state"))
        offsets = or_empty(operands.get("offsets"), jnp.int32)
        return call_kernel(target, results, *given, offsets, *more, activates=self.activates)
