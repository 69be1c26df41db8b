"""Dense attention as the shared transformations see it."""

import dataclasses
import functools

import jax

from jax_na._core.masks import Band
from jax_na._core.operation import KernelPair, Labels, Operands, Operation
from jax_na._core.scale import with_positive_scale
from jax_na._cudnn import route as cudnn
from jax_na._dense import decomposed, local
from jax_na._neighborhood import fused
from jax_na._neighborhood.kernels import Machine

Array = jax.Array

_PER_PAIR: Labels = ("batch", "heads", None, None)
_LABELS: dict[str, Labels] = {
    "query": ("batch", None, "heads", None),
    "key": ("batch", None, "kv_heads", None),
    "value": ("batch", None, "kv_heads", None),
    "bias": _PER_PAIR,
    "mask": _PER_PAIR,
    "keep": _PER_PAIR,
    "query_lengths": ("batch",),
    "key_lengths": ("batch",),
    "keep_rate": (),
    "scale": (),
}


@dataclasses.dataclass(frozen=True)
class Dense(Operation):
    band: Band
    machine: Machine

    broadcasts = ("bias", "mask")

    def labels(self, name: str) -> Labels:
        return _LABELS[name]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return decomposed.attend(*self.without_scale(operands), self.band, self.precision)

    def kernels(self, platform: str, operands: Operands) -> KernelPair | str:
        if self.route == "fused":
            axes = local.as_axes(self.band, operands["query"].shape[1])
            return fused.kernels(platform, operands, self.scale, axes, self.machine)
        if platform != "cuda":
            return "cuDNN needs an NVIDIA GPU"
        kernels_for = functools.partial(cudnn.kernels, band=self.band)
        reason = cudnn.why_too_large(self.without_scale(operands)[0], self.band)
        return reason or with_positive_scale(kernels_for, self.scale, operands["query"].shape[-1])
