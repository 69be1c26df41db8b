"""The fused CUDA route.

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
from jax_na._core.kernel_pair import KernelPair, Operands
from jax_na._neighborhood.kernels import Kernels
from jax_na._neighborhood.patch.problem import KERNEL_DIMS
from jax_na._neighborhood.window import AnyAxis, Axis, DenseAxis

Array = jax.Array
# (operands, scale, axes, precision) -> out, lse
Reference = Callable[[Operands, Array, Any, Any], tuple[Array, Array]]


def why_not(operands: Operands) -> str | None:
    card = device.kernel_card()
    if isinstance(card, str):
        return card
    query, value = operands["query"], operands["value"]
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 or bfloat16, and the inputs are {query.dtype}"
    for name, x in (("query", query), ("value", value)):
        if not 1 <= x.shape[-1] <= KERNEL_DIMS[-1]:
            return (
                f"{name}'s head size is {x.shape[-1]}, and the kernels take 1 to {KERNEL_DIMS[-1]}"
            )
    out_size = math.prod(query.shape[:-1]) * value.shape[-1]
    for name, x in operands.items():
        vectors = x.size if name == "rpb" else math.prod(x.shape[:-1])
        if vectors >= 2**31 or max(x.size, out_size) + 7 * vectors >= 2**35:
            return f"{name} has shape {x.shape}; the kernels index 2^31 vectors or 64 GiB at most"
    return device.why_not_on_gpu(*operands.values())


def attend(
    operands: Operands,
    scale: float | Array,
    axes: tuple[AnyAxis, ...],
    precision: Any,
    with_lse: bool,
    fallback: Reference | None,
) -> tuple[Array, Array | None]:
    """`fallback` runs if the call turns out to be compiled for another platform."""
    static = axes, precision, with_lse, fallback, device.kernel_card()
    if isinstance(scale, float):
        return _attend(operands, scale, None, *static)
    return _attend(operands, None, scale, *static)


@functools.partial(jax.jit, static_argnums=range(3, 8))
def _attend(
    operands: Operands,
    constant_scale: Array | None,
    varying_scale: Array | None,
    axes: tuple[AnyAxis, ...],
    precision: Any,
    with_lse: bool,
    fallback: Reference | None,
    card: device.Card,
) -> tuple[Array, Array | None]:
    operands = dict(operands)
    scale = constant_scale
    if varying_scale is not None:
        operands["query"], scale = _move_scale_gradient(operands["query"], varying_scale)
    operands["scale"] = jax.lax.stop_gradient(jnp.asarray(scale, jnp.float32))
    if "rpb" in operands:
        operands["rpb"] = operands["rpb"].astype(jnp.float32)

    def elsewhere(operands: Operands) -> tuple[Array, Array]:
        assert fallback is not None
        arrays = {name: x for name, x in operands.items() if name != "scale"}
        return fallback(arrays, operands["scale"], axes, precision)

    pair = KernelPair(
        functools.partial(_forward, axes, card),
        functools.partial(_backward, axes, card),
        elsewhere if fallback else None,
    )
    return pair(operands, with_lse)


def _move_scale_gradient(query: Array, scale: Array) -> tuple[Array, Array]:
    """The kernels take a constant scale. The query takes the rest, which is exactly 1 or 0."""
    scale = scale.astype(jnp.float32)
    constant = jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))
    rest = jnp.where(scale == 0, scale, 1 + (scale - constant) / constant)
    return (query.astype(jnp.float32) * rest).astype(query.dtype), constant


def _flatten(x: Array) -> Array:
    """[batch, ..., heads, dim] to [tokens, heads, dim], with rows of whole 16-byte units."""
    return pad_head_size(x.reshape(-1, *x.shape[-2:]), x.shape[-1])


def _restore(x: Array, shape: Sequence[int]) -> Array:
    return x[..., : shape[-1]].reshape(shape)


def _window_kernels(axes: tuple[AnyAxis, ...], card: device.Card, operands: Operands) -> Kernels:
    query, key, value = (_flatten(operands[name]) for name in ("query", "key", "value"))
    return Kernels(axes, card, query, key, value, operands.get("rpb"), operands["scale"])


def _additional_kernels(window: Kernels, operands: Operands, copies: int = 1) -> Kernels:
    """Each of `copies` copies of the additional keys serves an equal share of the queries."""
    key, value = (
        _flatten(jnp.repeat(operands[name], copies, axis=1))
        for name in ("additional_keys", "additional_values")
    )
    queries = math.prod(x.length for x in window.axes)
    axes = Axis(), Axis(), DenseAxis(queries, operands["additional_keys"].shape[1], copies)
    return dataclasses.replace(window, axes=axes, key=key, value=value, table=None)


def _forward(
    axes: tuple[AnyAxis, ...], card: device.Card, operands: Operands, with_lse: bool
) -> tuple[Array, Array | None]:
    window = _window_kernels(axes, card, operands)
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
    axes: tuple[AnyAxis, ...],
    card: device.Card,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    window = _window_kernels(axes, card, operands)
    rows = window.query.shape[:2]
    d_out = _flatten(d_out)
    given = _flatten(out), lse.reshape(rows), d_out, None if d_lse is None else d_lse.reshape(rows)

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
    # A few keys against every query would occupy few multiprocessors, so the queries are split.
    batch, keys, kv_heads, _ = operands["additional_keys"].shape
    warps = batch * kv_heads * -(-keys // 16)
    queries = len(d_out) // batch
    copies = max(min(16 * window.card.processors // warps, queries // 256), 1)
    parts = _additional_kernels(window, operands, copies).key_gradient(d_out, statistics, False)[:2]
    return [
        x.reshape(-1, copies, *x.shape[1:]).sum(1, dtype=jnp.float32).astype(x.dtype) for x in parts
    ]
