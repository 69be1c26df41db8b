"""The norms and rotary positions of a layer's queries and keys, as one kernel on its projection."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._ops.rope import apply_rotation, rotation_factors
from jax_na._runtime import device, router
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address, ConstFloats, Record, Uint32, pointer
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import COMMON, UNIT
from jax_na._runtime.custom_call import next_power_of_two
from jax_na._runtime.limits import why_not_vectors
from jax_na._transform.automatic import axes_of
from jax_na._transform.execution import execute
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, no_aux

Array = jax.Array

_THREADS, _TOGETHER = 256, 4  # tokens whose loads a thread has on their way
_THREADS_THAT_SUM = 1024  # of a multiprocessor, in the backward


class Norm(NamedTuple):
    """What a layer norm or an RMS norm without a bias does to each head."""

    scale: Array
    epsilon: float
    centers: bool


class Norms(Record, namespace="jax_na::attention"):
    x: Annotated[Address | None, pointer("const uint4")]  # [copies, tokens, all heads, units]
    scales: ConstFloats  # [copies, 2, dim]
    factors: ConstFloats  # [positions, 2, rotated channels]
    tokens: Uint32
    positions: Uint32
    stripes: Uint32  # of tokens, each of which a thread goes through
    all_heads: Uint32
    heads: Uint32  # that it writes
    query_heads: Uint32
    key_heads: Uint32
    units: Uint32
    rotated_units: Uint32
    over_dim: float
    epsilon: float


def on_projection(
    qkv: Array, kv_heads: int, norms: Sequence[Norm], angles: Array | None, interleaved: bool
) -> Array | None:
    """Returns `qkv` with its queries and keys changed, or None if no kernel takes this call.

    `norms` is empty, or has those of the queries and the keys. `angles` are checked.
    """
    channels, pairs = UNIT // qkv.dtype.itemsize, 0 if angles is None else angles.shape[-1]

    def why_not() -> str | None:
        if angles is not None and angles.shape[-2] > 1:
            return "the kernel takes angles that all heads share"
        if not interleaved and pairs % channels:
            return f"the kernel takes halves of a multiple of {channels} channels"
        if any(axes_of(qkv)[-2:]) or len({norm[1:] for norm in norms}) > 1:
            return "the heads are sharded, or the two norms differ in their kind"
        return device.why_no_kernels(qkv) or _why_not(qkv)

    if qkv.size == 0 or not router.helper_takes_kernel("query and key norm", qkv, "", why_not):
        return None
    operands = {"x": qkv}
    if norms:
        operands["scales"] = jnp.stack([norm.scale.astype(jnp.float32) for norm in norms])
    if angles is not None and pairs:
        whole_units = [(0, 0)] * (qkv.ndim - 1) + [(0, -pairs % (channels // 2))]
        factors = jnp.concatenate(
            rotation_factors(jnp.pad(angles.astype(jnp.float32), whole_units), interleaved), -2
        )
        operands["factors"] = jnp.broadcast_to(
            factors, (len(factors), *qkv.shape[1:-2], *factors.shape[-2:])
        )
    settings: Any = kv_heads, qkv.ndim - 3, interleaved, *(norms[0][1:] if norms else (0, False))
    return execute(_QueryKeyNorm("fused", False, device.kernel_card(), *settings), operands, False)[
        0
    ]


def _why_not(x: Array) -> str | None:
    units, rest = divmod(x.shape[-1] * x.dtype.itemsize, UNIT)
    if rest or units > 32:
        return f"the kernel takes heads of a multiple of {UNIT} bytes, up to {32 * UNIT}"
    return why_not_vectors("qkv", x)


@dataclasses.dataclass(frozen=True)
class _QueryKeyNorm(Operation):
    card: device.Card | str
    kv_heads: int
    rank: int
    interleaved: bool
    epsilon: float
    centers: bool

    like: ClassVar[Mapping[str, str]] = {"out": "x", "aux": "x"}

    def labels(self, name: str) -> Labels:
        grid = (f"grid{axis}" for axis in range(self.rank))
        return (None, None) if name == "scales" else ("batch", *grid, None, None)

    def can_share(self, name: str) -> bool:
        return name == "factors"

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        given = operands["x"]
        x, value = jnp.split(given.astype(jnp.float32), [given.shape[-2] - self.kv_heads], -2)
        if "scales" in operands:
            if self.centers:
                x -= x.mean(-1, keepdims=True)
            x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
            scales = operands["scales"].repeat(
                np.array([x.shape[-2] - self.kv_heads, self.kv_heads]), 0
            )
            x *= jnp.expand_dims(scales, range(x.ndim - 2))
        if "factors" in operands:
            x = apply_rotation(x, jnp.split(operands["factors"], 2, -2), self.interleaved)
        return no_aux(jnp.concatenate([x, value], -2).astype(given.dtype))

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda" or "factors" in wanted:
            return "the kernel needs an NVIDIA GPU, and gives the angles no gradient"
        return _why_not(operands["x"]) or KernelPair(self._forward, self._backward)

    def _forward(self, operands: Operands, results: Collection[str]) -> tuple[Array, Array]:
        """It works in place, unless a backward pass is to read the projection."""
        in_place = "aux" not in results or "scales" not in operands
        return no_aux(self._call(operands, None, in_place)[0])

    def _backward(self, operands: Operands, _y: Any, _aux: Any, d_y: Array, *_: Any) -> Operands:
        d_x, sums = self._call(operands, d_y, True)
        parts = jnp.split(sums.sum(1), [sums.shape[2] - self.kv_heads], 1)
        return {"x": d_x, "scales": jnp.stack([x.sum(1) for x in parts], 1)}

    def _call(self, operands: Operands, d_y: Array | None, in_place: bool) -> list[Array]:
        assert isinstance(self.card, device.Card)
        call, x = Call("jax_na_query_key_norm", self.card), operands["x"]
        scales, factors, given = (
            operands.get("scales"),
            operands.get("factors"),
            x if d_y is None else d_y,
        )
        (all_heads, dim), copies = x.shape[-2:], 1 if scales is None else len(scales)
        units, heads = dim * x.dtype.itemsize // UNIT, all_heads - self.kv_heads * in_place
        tokens, lanes = math.prod(x.shape[:-2]) // copies, next_power_of_two(units)
        stripes, sums_scales = -(-tokens // _TOGETHER), d_y is not None and scales is not None
        if sums_scales:
            stripes = min(
                stripes, max(_THREADS_THAT_SUM * self.card.processors // (heads * lanes), 1)
            )
        norms = Norms(
            x=call.read(x if sums_scales else None, x.dtype),
            scales=call.read(scales, jnp.float32, 2 * copies * dim),
            factors=call.read(factors, jnp.float32),
            tokens=tokens,
            positions=1 if factors is None else math.prod(factors.shape[:-2]),
            stripes=stripes,
            all_heads=all_heads,
            heads=heads,
            query_heads=all_heads - 2 * self.kv_heads,
            key_heads=self.kv_heads,
            units=units,
            rotated_units=0 if factors is None else factors.shape[-1] * units // dim,
            over_dim=1 / dim,
            epsilon=self.epsilon,
        )
        result = call.write(x, start=given if in_place else None)
        sums = call.write(
            jax.ShapeDtypeStruct((copies, stripes * sums_scales, heads, dim), jnp.float32)
        )
        kernel = COMMON.plus(
            Norms,
            Element=element_type(x.dtype),
            kBackward=d_y is not None,
            kNormalizes=scales is not None,
            kCenters=self.centers,
            kRotates=factors is not None,
            kInterleaved=self.interleaved,
            kLanes=lanes,
            kThreads=_THREADS,
            kTogether=_TOGETHER,
        ).kernel("attention/query_key_norm")
        source = result if in_place else call.read(given, x.dtype, x.size)
        call.launch(
            kernel, (-(-stripes * heads * lanes // _THREADS), copies), norms, source, result, sums
        )
        return call.run()
