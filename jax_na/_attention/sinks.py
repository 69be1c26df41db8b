"""Sinks on top of any backend. They change only the output's divisor and the log-sum-exp."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._attention import parts
from jax_na._attention.softmax import LOWEST_LIVE_LSE
from jax_na._transform.operation import KernelPair, Operands, Tangent

Array = jax.Array


def with_sinks(kernels: KernelPair, forward_adds_them: bool) -> KernelPair:
    """Any backward is right as it is, once the output and the log-sum-exp include the sinks."""

    def forward(operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        if forward_adds_them:
            return kernels.forward(operands, with_lse)
        out, of_keys = kernels.forward(_without_sinks(operands), True)
        assert of_keys is not None
        lse = jnp.logaddexp(of_keys, for_each_query(operands["sinks"], of_keys))
        return parts.weighted(out, parts.weight_of(of_keys, lse)).astype(out.dtype), lse

    def backward(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        others = [name for name in wanted if name != "sinks"]
        found = kernels.backward(_without_sinks(operands), out, lse, d_out, d_lse, others)
        sinks = operands["sinks"]
        delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
        # Fused with the sum over the queries, XLA reads both arrays six times as slowly.
        delta = jax.lax.optimization_barrier(delta)
        weights = jnp.exp(for_each_query(sinks, lse) - lse)
        terms = weights * (-delta if d_lse is None else d_lse - delta)
        terms = jnp.where(lse < LOWEST_LIVE_LSE, 0, terms)
        return found | {"sinks": terms.reshape(len(sinks), -1, sinks.shape[1]).sum(1)}

    return KernelPair(forward, backward)


def with_sinks_tangent(kernel: Tangent) -> Tangent:
    def tangent(
        operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        t_out, t_lse = kernel(_without_sinks(operands), out, lse, _without_sinks(tangents))
        if "sinks" not in tangents:
            return t_out, t_lse
        sinks, t_sinks = (for_each_query(x["sinks"], lse) for x in (operands, tangents))
        change = jnp.where(lse < LOWEST_LIVE_LSE, 0, jnp.exp(sinks - lse) * t_sinks)
        whole = t_out.astype(jnp.float32) - change[..., None] * out.astype(jnp.float32)
        return whole.astype(out.dtype), t_lse + change

    return tangent


def _without_sinks(operands: Operands) -> Operands:
    return {name: x for name, x in operands.items() if name != "sinks"}


def for_each_query(sinks: Array, lse: Array) -> Array:
    """Spreads [copies, heads] over the shape of the log-sum-exp."""
    copies, heads = sinks.shape
    each = jnp.broadcast_to(sinks[:, None], (copies, lse.size // sinks.size, heads))
    return each.reshape(lse.shape)
