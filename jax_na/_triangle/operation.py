"""Triangle attention as the shared transformations see it."""

import dataclasses

import jax

from jax_na._core.device import Card
from jax_na._core.operation import KernelPair, Labels, Operands, Operation
from jax_na._core.scale import with_positive_scale
from jax_na._core.symbolic import why_symbolic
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
        if platform != "cuda":
            return "the kernels need an NVIDIA GPU"
        reason = (
            why_symbolic(operands) if self.route == "cudnn" else cuda.why_not(operands, self.card)
        )
        return reason or with_positive_scale(self._kernels, self.scale, operands["query"].shape[-1])

    def _kernels(self, scale: float) -> KernelPair:
        if self.route == "cudnn":
            return cudnn.kernels(scale)
        assert isinstance(self.card, Card)
        launcher = cuda.Launcher(scale, self.card, self.exact_float32)
        return KernelPair(launcher.forward, launcher.backward)
