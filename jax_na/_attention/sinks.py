"""Sinks on top of any backend. They change only the output's divisor and the log-sum-exp."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention import parts
from jax_na._attention.results import Results
from jax_na._transform.operation import (
    WITH_EXACT_AUX,
    KernelPair,
    Operands,
    Tangent,
)

Array = jax.Array


def with_sinks(kernels: KernelPair, takes_sinks: bool) -> KernelPair:
    """Gives the sinks their gradient, and adds them to the results unless the kernels take them."""

    def for_kernels(operands: Operands) -> Operands:
        return operands if takes_sinks else without_sinks(operands)

    def forward(operands: Operands, results: Collection[str]) -> Any:
        if takes_sinks:
            return kernels.forward(operands, results)
        found = kernels.forward(without_sinks(operands), {*results, *WITH_EXACT_AUX}).widened()
        return with_sink_part(found, operands["sinks"]).rounded(operands["query"].dtype)

    def backward(operands: Operands, *given: Any) -> Operands:
        *results, wanted = given
        others: Any = *results, [name for name in wanted if name != "sinks"]
        found, sinks = kernels.backward(for_kernels(operands), *others), operands["sinks"]
        terms = sink_gradients(sinks, *results)
        return found | {"sinks": terms.reshape(len(sinks), -1, sinks.shape[1]).sum(1)}

    return KernelPair(forward, backward)


def with_sink_part(found: Results, sinks: Array) -> Results:
    """Adds the sinks to widened results that lack them."""
    alone = Results(jnp.zeros_like(found.out), for_each_query(sinks, found.lse))
    return parts.with_part(found, alone.widened())


def sink_gradients(
    sinks: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None
) -> Array:
    """Returns the gradient of each query's own sink."""
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    # Fused with the sum over the queries, XLA reads both arrays six times as slowly.
    delta = jax.lax.optimization_barrier(delta)
    terms = sink_weights(sinks, lse) * (-delta if d_lse is None else d_lse - delta)
    return jnp.where(lse == -jnp.inf, 0, terms)


def sink_weights(sinks: Array, lse: Array) -> Array:
    return parts.weight_of(for_each_query(sinks, lse), lse)


def with_sinks_tangent(kernel: Tangent) -> Tangent:
    def tangent(
        operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        t_out, t_lse = kernel(operands, out, lse, without_sinks(tangents))
        if "sinks" not in tangents:
            return t_out, t_lse
        change = sink_weights(operands["sinks"], lse) * for_each_query(tangents["sinks"], lse)
        whole = t_out.astype(jnp.float32) - change[..., None] * out.astype(jnp.float32)
        return whole.astype(out.dtype), t_lse + change

    return tangent


def without_sinks(operands: Operands) -> Operands:
    return {name: x for name, x in operands.items() if name != "sinks"}


def for_each_query(sinks: Array, lse: Array) -> Array:
    """Spreads [copies, heads or 1] over the shape of the log-sum-exp."""
    copies, heads = len(sinks), lse.shape[-1]
    each = jnp.broadcast_to(sinks[:, None], (copies, lse.size // (copies * heads), heads))
    return each.reshape(lse.shape)
