"""Triangle attention as the shared transformations see it."""

import dataclasses

import jax

from jax_na._core.device import Card
from jax_na._core.operation import KernelPair, Labels, Operands, Operation
from jax_na._triangle import cuda, cudnn, decomposed

_LABELS: dict[str, Labels] = {
    "query": ("batch", "rows", None, "heads", None),
    "key": ("batch", "rows", None, "kv_heads", None),
    "value": ("batch", "rows", None, "kv_heads", None),
    "bias": ("batch", None, "heads", None, None),
    "mask": ("batch", "rows", None),
    "scale": (),
}


@dataclasses.dataclass(frozen=True)
class Triangle(Operation):
    """Its log-sum-exp is only a residual, so the kernels take no gradient for it."""

    card: Card | str
    exact_float32: bool

    def labels(self, name: str) -> Labels:
        return _LABELS[name]

    def reference(self, operands: Operands) -> tuple[jax.Array, jax.Array]:
        return decomposed.attend(*self.without_scale(operands), self.precision)

    def kernels(self, platform: str, operands: Operands) -> KernelPair | str:
        assert self.scale is not None
        if platform != "cuda":
            return "the kernels need an NVIDIA GPU"
        if self.route == "cudnn":
            return cudnn.kernels(self.scale)
        if reason := cuda.why_not(operands, self.card):
            return reason
        assert isinstance(self.card, Card)
        launcher = cuda.Launcher(self.scale, self.card, self.exact_float32)
        return KernelPair(launcher.forward, launcher.backward)
