"""The L2 norm of queries and keys."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_na._arrays.checks import float_array
from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._delta.batch_invariant import NORM_EPSILON, normalized, widened
from jax_na._delta.records import NAMESPACE
from jax_na._runtime import device, router
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address, Record, Uint32, pointer
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import COMMON, UNIT
from jax_na._runtime.limits import why_not_vectors
from jax_na._transform.automatic import axes_of
from jax_na._transform.execution import execute
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, no_aux

Array = jax.Array

_THREADS = 256


class Norm(Record, namespace=NAMESPACE):
    rows: Uint32
    units: Uint32  # of 16 bytes in a row
    epsilon: float
    x: Annotated[Address | None, pointer("const uint4")]


def l2norm(x: ArrayLike, *, eps: float = NORM_EPSILON) -> Array:
    """`x / sqrt(sum(x ** 2) + eps)` along the last axis, computed in float32."""
    array = float_array("x", x)
    if array.ndim == 0:
        raise ValueError("x is a scalar; l2norm needs an axis to normalize along.")
    check_known("x", array.shape, array.ndim - 1)
    _check_epsilon(eps)
    if array.size == 0:
        return array

    def why_not() -> str | None:
        if isinstance(eps, jax.Array) or axes_of(array)[-1]:
            return "eps is a JAX array, or the last axis is sharded"
        return device.why_no_kernels(array) or _why_not(array)

    if not router.helper_takes_kernel("l2norm", array, "", why_not):
        return _decomposed(array, eps)
    operation = _Norm("fused", False, device.kernel_card(), float(eps), array.ndim)
    return execute(operation, {"x": array[None]}, False)[0][0]


def _check_epsilon(eps: Any) -> None:
    is_number = isinstance(eps, numbers.Real | np.ndarray | np.generic | jax.Array)
    if not is_number or np.ndim(eps):
        raise TypeError(f"eps is {eps!r}; pass a number.")
    if not isinstance(eps, jax.core.Tracer) and not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite and at least 0.")


@jax.jit
def _decomposed(x: Array, eps: float) -> Array:
    return normalized(widened(x, compute_dtype(x)), eps).astype(x.dtype)


def _why_not(x: Array) -> str | None:
    if x.shape[-1] % 8:
        return f"the last axis has size {x.shape[-1]}, and the kernel takes multiples of 8"
    return why_not_vectors("x", x)


@dataclasses.dataclass(frozen=True)
class _Norm(Operation):
    card: device.Card | str
    eps: float
    rank: int  # without the batch

    like: ClassVar[Mapping[str, str]] = {"out": "x", "aux": "x"}

    def labels(self, name: str) -> Labels:
        return ("batch", *(f"rows{axis}" for axis in range(self.rank - 1)), None)

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return no_aux(_decomposed(operands["x"], self.eps))

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda":
            return "the kernel needs an NVIDIA GPU"
        return _why_not(operands["x"]) or KernelPair(
            lambda given, _: no_aux(self._call(given["x"], None)),
            lambda given, _y, _aux, d_y, *_: {"x": self._call(given["x"], d_y)},
        )

    def _call(self, x: Array, d_y: Array | None) -> Array:
        assert isinstance(self.card, device.Card)
        call, rows = Call("jax_na_norm", self.card), x.size // x.shape[-1]
        units = x.shape[-1] * x.dtype.itemsize // UNIT
        log_lanes = min((units - 1).bit_length(), 5)  # that share a row
        kernel = COMMON.plus(
            Norm, Element=element_type(x.dtype), kBackward=d_y is not None, kThreads=_THREADS
        ).kernel("delta/norm")
        norm = Norm(rows, units, self.eps, call.read(x, x.dtype))
        arrays = call.read(d_y, x.dtype, x.size), call.write(x)
        call.launch(kernel, -(-rows // (_THREADS >> log_lanes)), norm, log_lanes, *arrays)
        return call.run()[0]
