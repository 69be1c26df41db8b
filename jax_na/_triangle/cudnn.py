"""The cuDNN route: dense attention with a shared bias, one batch item at a time.

Merging the key mask into the bias would give every row a bias of its own, so the mask rides in one
more channel of the query and the key. The bias's gradient takes a workspace for every pair, so the
backward goes through chunks of rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._core.masks import Band
from jax_na._core.operation import KernelPair, Operands
from jax_na._cudnn import route as dense
from jax_na._triangle import rows

Array = jax.Array

_FACTOR = 2.0**15  # float16 holds it, and its square hides a key
_VECTORS = ("query", "key", "value")


def why_not(operands: Operands) -> str | None:
    def one_row(operands: Operands) -> Operands:
        own = {name: x[0, :1] for name, x in operands.items()}
        return _dense_operands(own, own["bias"])

    if operands["query"].size == 0:
        return "the query is empty"
    return dense.why_not(jax.eval_shape(one_row, operands), Band())


def kernels(scale: float) -> KernelPair:
    pair = dense.kernels(scale, Band())
    return KernelPair(functools.partial(_forward, pair), functools.partial(_backward, pair))


def _dense_operands(own: Operands, bias: Array) -> Operands:
    found = {name: own[name] for name in _VECTORS}
    found["bias"] = bias if bias.dtype == own["query"].dtype else bias.astype(jnp.float32)
    if "mask" in own:
        # An empty row hides nothing, because its result is replaced.
        hides = ~own["mask"] & own["mask"].any(-1, keepdims=True)
        channels = {"query": _FACTOR, "key": jnp.where(hides, -_FACTOR, 0)[..., None, None]}
        for name, channel in channels.items():
            x = found[name]
            extra = jnp.broadcast_to(jnp.asarray(channel, x.dtype), (*x.shape[:-1], 1))
            found[name] = jnp.concatenate([x, extra], -1)
    return found


def _forward(pair: KernelPair, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
    def of_item(own: Operands) -> Any:
        bias, chunks = own.pop("bias"), rows.chunk_count(own["query"], 0)
        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        found = jax.lax.map(lambda x: pair.forward(_dense_operands(x, bias), with_lse), split)
        return jax.tree.map(lambda x: rows.from_chunks(x, len(own["query"])), found)

    out, lse = jax.lax.map(of_item, operands)
    return rows.mean_in_empty_rows(operands.get("mask"), operands["value"], out), lse


def _backward(
    pair: KernelPair,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    _d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    def of_item(own: Operands) -> Operands:
        bias, chunks = own.pop("bias"), rows.chunk_count(own["query"], 2 * ("bias" in wanted))

        def add_chunk(d_bias: Array, x: Operands) -> tuple[Array, Operands]:
            given = x["out"], x["lse"], x["d_out"], None
            found = pair.backward(_dense_operands(x, bias.astype(jnp.float32)), *given, wanted)
            vectors = {name: found[name][..., : x[name].shape[-1]] for name in _VECTORS}
            return d_bias + found.get("bias", 0), vectors

        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        d_bias, found = jax.lax.scan(add_chunk, jnp.zeros_like(bias, jnp.float32), split)
        found = {name: rows.from_chunks(x, len(own["query"])) for name, x in found.items()}
        return found | {"bias": d_bias.astype(bias.dtype)}

    mask = operands.get("mask")
    live = d_out if mask is None else jnp.where(mask.any(-1)[..., None, None, None], d_out, 0)
    found = jax.lax.map(of_item, operands | {"out": out, "lse": lse, "d_out": live})
    return dict(found, value=rows.mean_in_empty_rows(mask, d_out, found["value"]))
