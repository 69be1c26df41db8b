"""Corrects the query's gradient of a call whose kernels each see only a part of the keys.

csrc/attention/row_sums.cuh explains the correction, which a kernel that sees all keys makes itself.
"""

import math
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
    """For each query and head, in float32. The sums of several parts add up, field by field.

    csrc/attention/row_summary.h describes the first three. `key` is the heaviest key times its
    weight. From a kernel that finds mean keys it is that mean, and the weight is 0.
    """

    total: Array
    saturation: Array
    weight: Array
    key: Array

    @classmethod
    def of(cls, summaries: Array, keys: Array, rows: Sequence[int]) -> Self:
        """Reads a kernel's words for rows `[..., heads]`. Their tokens are those of `keys`."""
        (kv_heads, dim), words = keys.shape[-2:], math.prod(rows) * SUMMARY_WORDS
        summaries, means = jnp.split(summaries.ravel(), [words])
        summaries = summaries.reshape(*rows, SUMMARY_WORDS)
        total, saturation, weight = jnp.unstack(summaries[..., :-1].view(jnp.float32), axis=-1)
        if means.size:
            return cls(
                total, saturation, weight, means.view(jnp.float32).reshape(*rows, -1)[..., :dim]
            )
        kv_head = jax.lax.broadcasted_iota(jnp.int32, rows, len(rows) - 1) // (rows[-1] // kv_heads)
        key = keys.reshape(-1, dim).take(summaries[..., -1] * kv_heads + kv_head, 0, mode="clip")
        key = jnp.where(weight[..., None] > 0, weight[..., None] * key.astype(jnp.float32), 0)
        return cls(total, saturation, weight, key)

    @classmethod
    def of_no_keys(cls, query: Array) -> Self:
        zeros = jnp.zeros(query.shape[:-1], jnp.float32)
        return cls(zeros, zeros, zeros, jnp.zeros(query.shape, jnp.float32))

    def excess(
        self, sinks: Array | None, out: Array, lse: Array, d_out: Array, d_lse: Array | None
    ) -> Array:
        """Returns by how much the gradients of a query's logits add up to more than they should."""
        total = self.total if d_lse is None else self.total - d_lse
        if sinks is not None:
            total += sink_gradients(sinks, out, lse, d_out, d_lse)
            total = jnp.where(sink_weights(sinks, lse) > _HEAVY_SINK, 0, total)
        return _finite(total)

    def corrected(self, d_query: Array, excess: Array, scale: Array) -> Array:
        """Returns the query's gradient in float32. `scale` has a row for each copy."""
        factor = (
            for_each_query(scale.reshape(len(scale), -1), excess) * excess * (1 - self.saturation)
        )
        factor /= jnp.where(self.weight > 0, self.weight, 1)
        return d_query.astype(jnp.float32) - _finite(factor[..., None] * self.key)


def _finite(x: Array) -> Array:
    """A query that is padding may hold anything."""
    return jnp.where(jnp.isfinite(x), x, 0)


def with_corrected_query(kernels: KernelPair, scale: float | None) -> KernelPair:
    """Wraps a backward that adds up parts. With a `scale` of None, that is an operand."""

    def backward(operands: Operands, *given: Any) -> Operands:
        *results, wanted = given
        # Even without the query's gradient, a part must not take its own sum for an error.
        asked: Sequence[Any] = [*results, [*wanted, ROW_SUMS]]
        found = dict(kernels.backward(operands, *asked))
        sums: Any = found.pop(ROW_SUMS)
        if "query" not in wanted:
            return found
        excess = sums.excess(operands.get("sinks"), *results)
        scales = operands["scale"] if scale is None else jnp.full(1, scale, jnp.float32)
        d_query = sums.corrected(found["query"], excess, scales)
        return found | {"query": d_query.astype(operands["query"].dtype)}

    return KernelPair(kernels.forward, backward)
