"""Attention over a band, in plain jnp.

Long sequences go through in rematerialized chunks of queries, so that memory does not grow with
the product of the lengths.
"""

import functools

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention import dropout
from jax_na._attention.backends.decomposed.isolation import quarantined
from jax_na._attention.patterns.band import (
    BAND_TERMS,
    PAIR_TERMS,
    PER_PAIR,
    Band,
    visible,
    without_padding,
)
from jax_na._attention.score import Pairs, Score
from jax_na._transform.operation import Operands

Array = jax.Array

# One chunk's logits may take so many times the query's bytes, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 2, 32 << 20


def _softmax(operands: Operands, positions: Array, band: Band, score: Score) -> tuple[Array, Array]:
    """The weights [batch, heads, queries, keys], and the log-sum-exp."""
    query, key = operands["query"], operands["key"]
    batch, queries, heads, dim = query.shape
    dtype = compute_dtype(query)
    grouped = query.astype(dtype).reshape(batch, queries, key.shape[2], -1, dim)
    products = jnp.einsum(
        "bqhgd,bkhd->bhgqk", grouped, key.astype(dtype), precision=score.precision
    )
    biases = [operands["bias"]] if "bias" in operands else []
    spoiled = None
    if "spoiled_keys" in operands:
        of_keys = operands["spoiled_keys"].repeat(heads // key.shape[2], 2).swapaxes(1, 2)
        spoiled = operands["spoiled_queries"].swapaxes(1, 2)[..., None] | of_keys[:, :, None]
    products = products.reshape(batch, heads, queries, -1)
    pairs = Pairs(products, biases, visible(operands, band, positions), spoiled)
    (weights,), lse = score.softmax(operands, [pairs])
    return weights, lse


def _attend_to_rows(
    operands: Operands, positions: Array, band: Band, score: Score
) -> tuple[Array, Array]:
    weights, lse = _softmax(operands, positions, band, score)
    if "keep" in operands:
        weights = jnp.where(operands["keep"], weights * dropout.kept_factor(score.dropout_rate), 0)
    elif score.dropout_rate:
        of_queries = operands["query_seeds"].swapaxes(1, 2)[..., None]
        of_keys = operands["key_seeds"][:, None, None]
        weights = dropout.drop(weights, of_queries, of_keys, score.dropout_rate)
    batch, heads, queries, keys = weights.shape
    value = operands["value"].astype(weights.dtype)
    grouped = weights.reshape(batch, value.shape[2], -1, queries, keys)
    out = jnp.einsum("bhgqk,bkhd->bhgqd", grouped, value, precision=score.precision)
    out = out.reshape(batch, heads, queries, value.shape[3])
    out = out.swapaxes(1, 2).astype(operands["query"].dtype)
    return out, lse[..., 0].swapaxes(1, 2).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("band", "score"))
def attend(operands: Operands, band: Band, score: Score) -> tuple[Array, Array]:
    """The output and the log-sum-exp. Dropout follows `keep`, or else the seeds."""
    if not band.is_full or operands.keys() & (BAND_TERMS | PAIR_TERMS):
        operands = quarantined(without_padding(operands, band))
    query = operands["query"]
    batch, queries, heads, _ = query.shape
    dtype = compute_dtype(query)
    row_bytes = batch * heads * operands["key"].shape[1] * dtype.itemsize
    budget = _CHUNK_QUERIES * query.size * query.dtype.itemsize + _CHUNK_BYTES
    chunks = 1 if is_symbolic(budget, row_bytes) else -(-queries // max(budget // row_bytes, 1))
    if chunks == 1:
        return _attend_to_rows(operands, jnp.arange(queries), band, score)
    rows = -(-queries // chunks)

    def in_chunks(x: Array, axis: int) -> Array:
        x = jnp.pad(x, [(0, (chunks * rows - queries) * (i == axis)) for i in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:axis], chunks, rows, *x.shape[axis + 1 :]), axis, 0)

    split = {n: in_chunks(x, 2) for n, x in operands.items() if n in PER_PAIR and x.shape[2] > 1}
    split |= {
        n: in_chunks(operands[n], 1)
        for n in ("query", "query_seeds", "spoiled_queries")
        if n in operands
    }
    # Widened here rather than in the loop, so that their gradients add up in full precision.
    shared = {
        name: x.astype(dtype) if name in ("key", "value", "bias") else x
        for name, x in operands.items()
        if name not in split
    }

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend_to_chunk(chunk: tuple[Operands, Array]) -> tuple[Array, Array]:
        return _attend_to_rows(shared | chunk[0], chunk[1], band, score)

    results = jax.lax.map(attend_to_chunk, (split, jnp.arange(chunks * rows).reshape(chunks, rows)))
    out, lse = (jax.lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3)[:, :queries] for x in results)
    return out, lse


def attention_weights(operands: Operands, band: Band, score: Score) -> Array:
    """[batch, heads, queries, keys], before dropout and before any rounding to 16 bits."""
    positions = jnp.arange(operands["query"].shape[1])
    return _softmax(without_padding(operands, band), positions, band, score)[0]
