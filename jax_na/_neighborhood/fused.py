"""The fused route, on a GPU or a CPU.

Additional keys go through the kernels in a second launch, as one window that every query
shares. The two results merge by their log-sum-exps; the backward needs only the merged ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._core import device
from jax_na._core.arguments import pad_head_size
from jax_na._core.float16 import with_amplified_cotangents
from jax_na._core.folding import sum_to
from jax_na._core.operation import KernelPair, Operands
from jax_na._core.scale import with_scale_gradient
from jax_na._core.symbolic import why_symbolic
from jax_na._neighborhood import cpu, cuda, slots, wide_values
from jax_na._neighborhood.kernels import Kernels, Machine, Pairs
from jax_na._neighborhood.window import AnyAxis, Axis, DenseAxis

Array = jax.Array
Prepare = Callable[[Operands], Kernels]


def why_not(operands: Operands) -> str | None:
    """On the platform that the call is expected to run on."""
    if device.expects_cpu(*operands.values()):
        return cpu.why_not(operands)
    return cuda.why_not(operands, device.kernel_card())


def family_for(platform: str, operands: Operands, machine: Machine) -> type[Kernels] | str:
    """Or why the platform's kernels cannot take the call."""
    if reason := why_symbolic(operands):
        return reason
    if platform == "cpu":
        return cpu.why_not(operands) or cpu.CpuKernels
    if platform == "cuda":
        return cuda.why_not(operands, machine.card) or cuda.CudaKernels
    return "the kernels need a CPU or an NVIDIA GPU"


def kernels(
    platform: str,
    operands: Operands,
    scale: float | None,
    axes: tuple[AnyAxis, ...],
    machine: Machine,
    dropout_rate: float = 0.0,
) -> KernelPair | str:
    family = family_for(platform, operands, machine)
    if isinstance(family, str):
        return family

    def prepare(operands: Operands) -> Kernels:
        vectors = (flatten(operands[n], family.head_size_step) for n in ("query", "key", "value"))
        query, key, value = vectors
        table = operands.get("rpb")
        copies = 1 if table is None else len(table)
        scales = operands["scale"] if scale is None else jnp.full(copies, scale, jnp.float32)
        pairs = _pairs(operands, axes, dropout_rate)
        return family(axes, machine, query, key, value, table, scales, pairs=pairs)

    def backward(operands: Operands, *given: Any) -> Operands:
        run = functools.partial(_backward, prepare)
        # The box kernels round the logits' gradients before they sum them into the table's.
        narrowed = ["rpb"] if "rpb" in operands and prepare(operands).sums_table_by_keys else []
        return with_amplified_cotangents(run, narrowed)(operands, *given)

    pair = KernelPair(functools.partial(_forward, prepare), backward)
    if platform == "cuda":
        pair = wide_values.in_slices(pair, operands, cuda.widest_value(operands["query"].shape[-1]))
    return with_scale_gradient(pair)


def _pairs(operands: Operands, axes: Sequence[Any], dropout_rate: float) -> Pairs:
    codes = operands.get("key_seeds")
    if "key_mask" in operands:
        codes = jnp.where(operands["key_mask"], jnp.uint32(1) if codes is None else codes, 0)
    terms = operands.get("bias", operands.get("mask"))
    rows = operands["query"].shape[:-1]
    origins = None if terms is None else slots.slot_origins(terms, rows, axes)
    return Pairs(codes, operands.get("query_seeds"), origins, terms, dropout_rate)


def flatten(x: Array, step: int) -> Array:
    """[batch, ..., heads, dim] to [tokens, heads, dim], with dim padded to a multiple of `step`."""
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return pad_head_size(x, x.shape[-1]) if step > 1 else x


def restore(x: Array, shape: Sequence[int]) -> Array:
    return x[..., : shape[-1]].reshape(shape)


def _additional_kernels(window: Kernels, operands: Operands, shares: int = 1) -> Kernels:
    """The additional keys are repeated, once for each equal share of the queries."""
    key, value = (
        flatten(jnp.repeat(operands[name], shares, axis=1), window.head_size_step)
        for name in ("additional_keys", "additional_values")
    )
    queries = math.prod(x.length for x in window.axes)
    axes = Axis(), Axis(), DenseAxis(queries, operands["additional_keys"].shape[1], shares)
    pairs = window.pairs._replace(key_codes=None, slot_origins=None, slots=None)
    if "additional_seeds" in operands:
        pairs = pairs._replace(key_codes=jnp.repeat(operands["additional_seeds"], shares, axis=1))
    return dataclasses.replace(window, axes=axes, key=key, value=value, table=None, pairs=pairs)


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
    out = restore(out, (*rows, operands["value"].shape[-1]))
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
    bias = operands.get("bias")
    if bias is not None and "bias" in wanted:
        rank = lse.ndim - 2
        operands = operands | {"bias": jnp.broadcast_to(bias, (*lse.shape, *bias.shape[-rank:]))}
    window = prepare(operands)
    rows = window.query.shape[:2]
    out, d_out = (flatten(x, window.head_size_step) for x in (out, d_out))
    given = out, lse.reshape(rows), d_out, None if d_lse is None else d_lse.reshape(rows)

    flat: Operands = {}
    by_keys = "rpb" in wanted and window.sums_table_by_keys
    by_queries = "rpb" in wanted and not by_keys
    flat["query"], statistics, d_bias, d_table = window.query_gradient(
        *given, by_queries, "bias" in wanted
    )
    if "key" in wanted or "value" in wanted or by_keys:
        flat["key"], flat["value"], from_keys = window.key_gradient(d_out, statistics, by_keys)
        d_table = from_keys if by_keys else d_table
    if "additional_keys" in operands:
        d_query, statistics, *_ = _additional_kernels(window, operands).query_gradient(*given)
        flat["query"] += d_query
    if "additional_keys" in wanted or "additional_values" in wanted:
        flat["additional_keys"], flat["additional_values"] = _additional_gradients(
            window, operands, d_out, statistics
        )
    gradients = {name: restore(x, operands[name].shape) for name, x in flat.items()}
    if d_table is not None:
        gradients["rpb"] = d_table.reshape(operands["rpb"].shape)
    if bias is not None and "bias" in wanted:
        gradients["bias"] = sum_to(bias.shape, d_bias.reshape(operands["bias"].shape))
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
