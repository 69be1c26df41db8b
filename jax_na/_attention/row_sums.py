"""Corrects the query's gradient of a call whose kernels each see only a part of the keys.

csrc/attention/row_sums.cuh explains the correction, which a kernel that sees all keys makes itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_na._attention.sinks import for_each_query, sink_gradients, sink_weights
from jax_na._transform.operation import KernelPair, Operands

Array = jax.Array

# A backward that is asked for this gives a `RowSums` under it, and corrects nothing.
ROW_SUMS = "row_sums"
SUMMARY_WORDS = 4  # of `struct RowSummary`
_HEAVY_SINK = 0.99  # `kHeavySink`


class RowSums(NamedTuple):
    """For each query and head. csrc/attention/row_summary.h describes the fields."""

    total: Array
    saturation: Array
    weight: Array
    key: Array  # the vector of the heaviest key

    @classmethod
    def of(cls, summaries: Array, keys: Array) -> Self:
        """Reads a kernel's int32 `[..., heads, 4]`, whose tokens are those of `keys`."""
        numbers = jax.lax.bitcast_convert_type(summaries[..., :-1], jnp.float32)
        (kv_heads, dim), heads = keys.shape[-2:], summaries.shape[-2]
        kv_head = jax.lax.broadcasted_iota(jnp.int32, summaries.shape[:-1], summaries.ndim - 2)
        index = summaries[..., -1] * kv_heads + kv_head // (heads // kv_heads)
        total, saturation, weight = jnp.unstack(numbers, axis=-1)
        return cls(total, saturation, weight, keys.reshape(-1, dim).take(index, 0, mode="clip"))

    @classmethod
    def of_no_keys(cls, query: Array) -> Self:
        zeros = jnp.zeros(query.shape[:-1], jnp.float32)
        return cls(zeros, zeros, zeros, jnp.zeros(query.shape, query.dtype))

    def merged(self, other: Self) -> Self:
        """Returns the sums over the keys of both."""
        is_heavier = other.weight > self.weight
        return type(self)(
            self.total + other.total,
            self.saturation + other.saturation,
            jnp.maximum(self.weight, other.weight),
            jnp.where(is_heavier[..., None], other.key, self.key),
        )

    def excess(
        self, sinks: Array | None, out: Array, lse: Array, d_out: Array, d_lse: Array | None
    ) -> Array:
        """Returns by how much the gradients of a query's logits add up to more than they should."""
        total = self.total if d_lse is None else self.total - d_lse
        if sinks is not None:
            total += sink_gradients(sinks, out, lse, d_out, d_lse)
            total = jnp.where(sink_weights(sinks, lse) > _HEAVY_SINK, 0, total)
        return jnp.where(self.weight > 0, total, 0)

    def corrected(self, d_query: Array, excess: Array, scale: Array) -> Array:
        """Returns the query's gradient in float32. `scale` has an entry for each copy."""
        scales = for_each_query(scale[:, None], excess)
        factor = (scales * excess * (1 - self.saturation))[..., None]
        key = jnp.where(self.weight[..., None] > 0, self.key, 0).astype(jnp.float32)
        return d_query.astype(jnp.float32) - factor * key


def with_corrected_query(kernels: KernelPair, scale: float | None) -> KernelPair:
    """Wraps a backward that adds up parts. With a `scale` of None, that is an operand."""

    def backward(operands: Operands, *given: Any) -> Operands:
        *results, wanted = given
        if "query" not in wanted:
            return kernels.backward(operands, *given)
        asked: Sequence[Any] = [*results, [*wanted, ROW_SUMS]]
        found = dict(kernels.backward(operands, *asked))
        sums: Any = found.pop(ROW_SUMS)
        excess = sums.excess(operands.get("sinks"), *results)
        scales = operands["scale"] if scale is None else jnp.full(1, scale, jnp.float32)
        d_query = sums.corrected(found["query"], excess, scales)
        return found | {"query": d_query.astype(operands["query"].dtype)}

    return KernelPair(kernels.forward, backward)
