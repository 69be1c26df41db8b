"""The fused route, on a GPU or a CPU.

Additional keys go through the kernels in a second launch, as one window that every query
shares. The two results merge by their log-sum-exps; the backward needs only the merged ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_na._core import device
from jax_na._core.arguments import pad_head_size
from jax_na._core.operation import KernelPair, Operands
from jax_na._neighborhood import cpu, cuda
from jax_na._neighborhood.kernels import Kernels, Machine
from jax_na._neighborhood.window import AnyAxis, Axis, DenseAxis

Array = jax.Array
Prepare = Callable[[Operands], Kernels]


def why_not(operands: Operands) -> str | None:
    """On the platform that the call is expected to run on."""
    if device.expects_cpu(*operands.values()):
        return cpu.why_not(operands)
    return cuda.why_not(operands, device.kernel_card())


def kernels(
    platform: str,
    operands: Operands,
    scale: float | None,
    axes: tuple[AnyAxis, ...],
    machine: Machine,
) -> KernelPair | str:
    if platform not in ("cpu", "cuda"):
        return "the kernels need a CPU or an NVIDIA GPU"
    on_cpu = platform == "cpu"
    if reason := cpu.why_not(operands) if on_cpu else cuda.why_not(operands, machine.card):
        return reason
    family = cpu.CpuKernels if on_cpu else cuda.CudaKernels

    def prepare(operands: Operands) -> Kernels:
        vectors = (_flatten(operands[n], family.head_size_step) for n in ("query", "key", "value"))
        query, key, value = vectors
        table = operands.get("rpb")
        copies = 1 if table is None else len(table)
        scales = operands["scale"] if scale is None else jnp.full(copies, scale, jnp.float32)
        return family(axes, machine, query, key, value, table, scales)

    return KernelPair(functools.partial(_forward, prepare), functools.partial(_backward, prepare))


def absorb_scale(operands: Operands, scale: float | Array) -> tuple[Operands, float | None]:
    """The kernels give a scale no gradient, so the query takes a factor of exactly 1 or 0."""
    if isinstance(scale, float):
        return operands, scale
    scale, query = scale.astype(jnp.float32), operands["query"]
    constant = jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))
    rest = jnp.where(scale == 0, scale, 1 + (scale - constant) / constant)
    query = (query.astype(jnp.float32) * rest).astype(query.dtype)
    return operands | {"query": query, "scale": constant}, None


def _flatten(x: Array, step: int) -> Array:
    """[batch, ..., heads, dim] to [tokens, heads, dim], with dim padded to a multiple of `step`."""
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return pad_head_size(x, x.shape[-1]) if step > 1 else x


def _restore(x: Array, shape: Sequence[int]) -> Array:
    return x[..., : shape[-1]].reshape(shape)


def _additional_kernels(window: Kernels, operands: Operands, shares: int = 1) -> Kernels:
    """The additional keys are repeated, once for each equal share of the queries."""
    key, value = (
        _flatten(jnp.repeat(operands[name], shares, axis=1), window.head_size_step)
        for name in ("additional_keys", "additional_values")
    )
    queries = math.prod(x.length for x in window.axes)
    axes = Axis(), Axis(), DenseAxis(queries, operands["additional_keys"].shape[1], shares)
    return dataclasses.replace(window, axes=axes, key=key, value=value, table=None)


def _forward(prepare: Prepare, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
    window = prepare(operands)
    out, lse = window.forward(with_lse or "additional_keys" in operands)
    if "additional_keys" in operands:
        parts = [(out, lse), _additional_kernels(window, operands).forward(True)]
        lse = jnp.logaddexp(lse, parts[1][1])
        shift = jnp.where(lse == -jnp.inf, 0, lse)
        near, far = (x.astype(jnp.float32) * jnp.exp(part - shift)[..., None] for x, part in parts)
        out = (near + far).astype(out.dtype)
    rows = operands["query"].shape[:-1]
    out = _restore(out, (*rows, operands["value"].shape[-1]))
    return out, lse.reshape(rows) if with_lse else None


def _backward(
    prepare: Prepare,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    window = prepare(operands)
    rows = window.query.shape[:2]
    out, d_out = (_flatten(x, window.head_size_step) for x in (out, d_out))
    given = out, lse.reshape(rows), d_out, None if d_lse is None else d_lse.reshape(rows)

    flat: Operands = {}
    by_keys = "rpb" in wanted and window.sums_table_by_keys
    by_queries = "rpb" in wanted and not by_keys
    flat["query"], statistics, d_table = window.query_gradient(*given, by_queries)
    if "key" in wanted or "value" in wanted or by_keys:
        flat["key"], flat["value"], from_keys = window.key_gradient(d_out, statistics, by_keys)
        d_table = from_keys if by_keys else d_table
    if "additional_keys" in operands:
        flat["query"] += _additional_kernels(window, operands).query_gradient(*given, False)[0]
    if "additional_keys" in wanted or "additional_values" in wanted:
        flat["additional_keys"], flat["additional_values"] = _additional_gradients(
            window, operands, d_out, statistics
        )
    gradients = {name: _restore(x, operands[name].shape) for name, x in flat.items()}
    if d_table is not None:
        gradients["rpb"] = d_table.reshape(operands["rpb"].shape)
    return gradients


def _additional_gradients(
    window: Kernels, operands: Operands, d_out: Array, statistics: Array
) -> list[Array]:
    # A few keys against every query would leave most of the machine idle, so the queries are split.
    batch, keys, kv_heads, _ = operands["additional_keys"].shape
    patches, queries = batch * kv_heads * -(-keys // 16), len(d_out) // batch
    shares = max(min(window.patches_at_once // patches, queries // 256), 1)
    parts = _additional_kernels(window, operands, shares).key_gradient(d_out, statistics, False)[:2]
    return [
        x.reshape(-1, shares, *x.shape[1:]).sum(1, dtype=jnp.float32).astype(x.dtype) for x in parts
    ]
