"""Attention over a band, in plain jnp.

Long sequences go through in rematerialized chunks of queries, so that memory does not grow with
the product of the lengths. A chunk leaves out the blocks of keys that a function or a list hides.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention import dropout
from jax_na._attention.backends.decomposed import sparse
from jax_na._attention.backends.decomposed.isolation import quarantined
from jax_na._attention.backends.decomposed.products import Products
from jax_na._attention.functions import ordered
from jax_na._attention.functions.names import ORIGINS, OWNERS, QUERY_VALUES
from jax_na._attention.patterns.band import (
    BAND_TERMS,
    PAIR_TERMS,
    PER_PAIR,
    Band,
    Keys,
    visible,
    without_padding,
)
from jax_na._attention.score import Pairs, Score
from jax_na._transform.operation import Operands, among

Array = jax.Array

# One chunk's logits may take so many times the query's bytes, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 2, 32 << 20
_OF_QUERIES = {"query", "query_seeds", "spoiled_queries", *QUERY_VALUES}


def _products(query: Array, key: Array, score: Score) -> Array:
    """Returns [batch, heads, queries, keys]."""
    (batch, queries, heads, dim), dtype = query.shape, compute_dtype(query)
    grouped = query.astype(dtype).reshape(batch, queries, key.shape[2], -1, dim)
    products = Products(query, score.precision)
    found = products.of_vectors("bqhgd,bkhd->bhgqk", grouped, key.astype(dtype))
    return found.reshape(batch, heads, queries, -1)


def _spoiled(operands: Operands, of_keys: Array) -> Array:
    of_queries = operands["spoiled_queries"].swapaxes(1, 2)
    of_keys = of_keys.repeat(of_queries.shape[1] // of_keys.shape[2], 2).swapaxes(1, 2)
    return of_queries[..., None] | of_keys[:, :, None]


def _diagonals(operands: Operands, positions: Array, keys: Keys) -> Array:
    """Returns each pair's entry of the rpb."""
    rpb, (first_query, first_key) = operands["rpb"], (operands.get(n, [0])[0] for n in ORIGINS)
    index = keys.positions - positions[None, None, :, None] + (first_key - first_query)
    index = jnp.clip(index + rpb.shape[1] // 2, 0, rpb.shape[1] - 1)
    if index.shape[1] == 1:
        return jnp.moveaxis(ordered.take(rpb.T, index[:, 0]), 3, 1)
    return jax.vmap(ordered.take, (0, 1), 1)(rpb, index)


def _softmax(
    operands: Operands, positions: Array, keys: Keys, band: Band, score: Score
) -> tuple[list[Array], Array]:
    """Returns the weights [batch, heads, queries, keys], then any additional keys', and the log-
    sum-exp.
    """
    biases = [keys.of_pairs(operands["bias"])] if "bias" in operands else []
    biases += [_diagonals(operands, positions, keys)] if "rpb" in operands else []
    values = {}
    for name, x in among(operands, OWNERS).items():
        x = keys.of_tokens(x) if OWNERS[name] == "key" else x
        x = x[:, :, None] if OWNERS[name] == "head" else x.swapaxes(1, 2)
        values[name] = jnp.expand_dims(x, 2 if OWNERS[name] == "key" else 3)
    products = _products(operands["query"], keys.of_tokens(operands["key"]), score)
    marks = operands.get("spoiled_keys")
    spoiled = None if marks is None else _spoiled(operands, keys.of_tokens(marks))
    sets = [Pairs(products, biases, visible(operands, band, positions, keys), spoiled, values)]
    if "additional_keys" in operands:
        products = _products(operands["query"], operands["additional_keys"], score)
        shown = operands.get("additional_key_mask")
        shown = None if shown is None else shown[:, None, None]
        sets.append(Pairs(products, (), shown, _spoiled(operands, operands["spoiled_additional"])))
    return score.softmax(operands, sets)


def _attend_to_rows(
    operands: Operands, positions: Array, keys: Keys, band: Band, score: Score
) -> tuple[Array, Array]:
    each, lse = _softmax(operands, positions, keys, band, score)
    parts, products = [], Products(operands["query"], score.precision)
    for weights, names in zip(
        each, [("value", "key_seeds"), ("additional_values", "additional_seeds")], strict=False
    ):
        own = keys if names[0] == "value" else Keys.all(weights.shape[3])
        if "keep" in operands:
            kept = dropout.kept_factor(score.dropout_rate)
            weights = jnp.where(own.of_pairs(operands["keep"]), weights * kept, 0)
        elif score.dropout_rate:
            of_queries = operands["query_seeds"].swapaxes(1, 2)[..., None]
            of_keys = own.of_pairs(operands[names[1]][:, None, None])
            weights = dropout.drop(weights, of_queries, of_keys, score.dropout_rate)
        batch, heads, queries, count = weights.shape
        value = own.of_tokens(operands[names[0]]).astype(weights.dtype)
        grouped = weights.reshape(batch, value.shape[2], -1, queries, count)
        out = products.weighted("bhgqk,bkhd->bhgqd", grouped, value)
        parts.append(out.reshape(batch, heads, queries, value.shape[3]))
    out = sum(parts[1:], parts[0]).swapaxes(1, 2).astype(operands["query"].dtype)
    return out, lse[..., 0].swapaxes(1, 2).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("band", "score"))
def attend(operands: Operands, band: Band, score: Score) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp. Dropout follows `keep`, or else the seeds."""
    if not band.is_full or operands.keys() & (BAND_TERMS | PAIR_TERMS) or score.functions.arguments:
        operands = quarantined(without_padding(operands, band))
    query, keys = operands["query"], Keys.all(operands["key"].shape[1])
    batch, queries, heads, _ = query.shape
    row_bytes = batch * heads * operands["key"].shape[1] * compute_dtype(query).itemsize
    budget = _CHUNK_QUERIES * query.size * query.dtype.itemsize + _CHUNK_BYTES
    most_rows = queries if is_symbolic(budget, row_bytes) else max(budget // row_bytes, 1)
    attend_to_rows = functools.partial(_attend_to_rows, band=band, score=score)
    if plan := sparse.choose_plan(operands, score.functions, most_rows):
        own = functools.partial(plan.attend, attend_to_rows)
        out, lse = _in_chunks(own, plan.prepared(operands), plan.in_chunks, plan.chunks(operands))
        return plan.from_chunks(out), plan.from_chunks(lse)
    if is_symbolic(most_rows) or queries <= most_rows:
        return attend_to_rows(operands, jnp.arange(queries), keys)
    chunks = -(-queries // most_rows)
    rows = -(-queries // chunks)

    def in_runs(x: Array, axis: int) -> Array:
        """Spare queries repeat the last, since a function may make NaN of anything else."""
        spare = [(0, (chunks * rows - queries) * (i == axis)) for i in range(x.ndim)]
        x = jnp.pad(x, spare, "edge") if chunks * rows > queries else x
        return jnp.moveaxis(x.reshape(*x.shape[:axis], chunks, rows, *x.shape[axis + 1 :]), axis, 0)

    run = jax.checkpoint(lambda own, at: attend_to_rows(own, at, keys), prevent_cse=False)
    results = _in_chunks(run, operands, in_runs, in_runs(jnp.arange(queries), 0))
    out, lse = (jax.lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3)[:, :queries] for x in results)
    return out, lse


def _in_chunks(
    function: Callable[[Operands, Any], Any],
    operands: Operands,
    split: Callable[[Array, int], Array],
    places: Any,
) -> Any:
    """Maps function(a chunk's operands, its entry of `places`). split(x, axis) cuts the queries."""
    own = {n: split(x, 2) for n, x in operands.items() if n in PER_PAIR and x.shape[2] > 1}
    own |= {name: split(x, 1) for name, x in among(operands, _OF_QUERIES).items()}
    # Widened here rather than in the loop, so that their gradients add up in full precision.
    shared = {
        name: x.astype(compute_dtype(x)) if x.dtype.itemsize == 2 and _is_float(x) else x
        for name, x in operands.items()
        if name not in own
    }
    return jax.lax.map(lambda chunk: function(shared | chunk[0], chunk[1]), (own, places))


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def attention_weights(operands: Operands, band: Band, score: Score) -> Array:
    """Returns [batch, heads, queries, keys], before dropout and before any rounding to 16 bits."""
    positions, keys = jnp.arange(operands["query"].shape[1]), Keys.all(operands["key"].shape[1])
    return _softmax(without_padding(operands, band), positions, keys, band, score)[0][0]
