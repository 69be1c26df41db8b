"""Paged attention in plain jnp. A few queries at a time gather just the keys that they can see."""

import functools

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import parts
from jax_na._attention.backends.decomposed import band
from jax_na._attention.backends.decomposed.isolation import with_nan_where_spoiled
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.pages import SCALES, Pages, Runs, places
from jax_na._attention.patterns.sequence import SIDES
from jax_na._attention.results import Results
from jax_na._attention.score import Score
from jax_na._attention.sinks import with_sink_part
from jax_na._runtime.custom_call import varying_like
from jax_na._transform.operation import Operands, among

Array = jax.Array

_KEYS = 256  # at a time
_MOST_QUERIES, _INVARIANT_QUERIES = 128, 4


@functools.partial(jax.jit, static_argnames=("pages", "score"))
def attend(operands: Operands, pages: Pages, score: Score) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    query = operands["query"]
    (batch, queries), runs = query.shape[:2], Runs.of(operands, query.shape[1])
    total, sequences = batch * queries, len(runs.first)
    whole = parts.of_no_keys(
        (total, query.shape[2]), pages.out_size(operands), compute_dtype(query)
    )
    size = min(-(-total // sequences), _MOST_QUERIES)
    size = _INVARIANT_QUERIES if pages.is_batch_invariant else size
    ends = jnp.cumsum(-(-runs.tokens // size), dtype=jnp.int32)

    def of_chunk(chunk: Array) -> tuple[Array, Results]:
        sequence = (ends[:-1] <= chunk).sum(dtype=jnp.int32)
        own = Runs(*(x[sequence] for x in runs))
        skipped = (chunk - ends[sequence] - -own.tokens // size) * size
        own = Runs(
            own.first + skipped, (own.tokens - skipped).clip(0, size), own.position + skipped
        )
        row = jnp.arange(size, dtype=jnp.int32)
        tokens = jnp.where(row < own.tokens, own.first + row, total)
        return tokens, _attend_to_chunk(operands, pages, score, sequence, own, tokens)

    most = total // size + sequences if "first_queries" in operands else batch * -(-queries // size)
    tokens, found = jax.lax.map(of_chunk, jnp.arange(most, dtype=jnp.int32))
    whole = jax.tree.map(lambda x, own: x.at[tokens].set(own, mode="drop"), whole, found)
    if "sinks" in operands:
        whole = with_sink_part(whole, operands["sinks"].astype(jnp.float32)[None])
    out = whole.out.reshape(*query.shape[:-1], -1).astype(query.dtype)
    return out, whole.lse.reshape(query.shape[:-1])


def _attend_to_chunk(
    operands: Operands, pages: Pages, score: Score, sequence: Array, run: Runs, tokens: Array
) -> Results:
    """`tokens` counts the chunk's queries over the whole batch."""
    query, table = operands["query"], jax.lax.collapse(operands["page_table"], 0, 2)
    dtype, (item, row) = compute_dtype(query), jnp.divmod(tokens, query.shape[1])
    left, right = pages.sides(operands, sequence)
    capacity = table.shape[1] * operands["key"].shape[1]
    end = jnp.minimum(run.position + run.tokens + right, jnp.where(run.tokens > 0, capacity, 0))

    def stored(name: str, scales: tuple[str, ...], key: Array) -> Array:
        # XLA widens what it gathers from on a CPU, and would do so before the loop, for all pages.
        pool, key = jax.lax.optimization_barrier((operands.get(name, operands["key"]), key))
        x = pool.at[places(pool, table, sequence, key)].get(mode="fill", fill_value=0)[None]
        factors = (x.astype(dtype).reshape(1, 1, -1, 1) for x in among(operands, scales).values())
        return functools.reduce(jnp.multiply, factors, x.astype(dtype))

    def with_keys(block: Array, whole: Results) -> Results:
        key = block * _KEYS + jnp.arange(_KEYS, dtype=jnp.int32)
        indices = {"query": (item[0], row), "key": (item[0], key), "head": (item[0],)}
        own = {
            name: x.at[indices[OWNERS.get(name, "query")]].get(mode="clip")[None]
            for name, x in among(operands, {"query", *OWNERS}).items()
        }
        own["query"], own["key"] = own["query"].astype(dtype), stored("key", SCALES[0], key)
        own["value"] = stored("value", SCALES[1], key)[..., : pages.out_size(operands)]
        lead = run.position - key[0]
        bounds = {SIDES[0]: left - lead, SIDES[1]: right + lead, "key_lengths": end - key[0]}
        own |= {name: x[None] for name, x in bounds.items()} | among(operands, ["scale"])
        found = with_nan_where_spoiled(own["query"], *band.attend(own, Band(), score))
        return parts.with_part(whole, Results(*(x[0] for x in found)).widened())

    start = parts.of_no_keys((len(tokens), query.shape[2]), pages.out_size(operands), dtype)
    blocks = jnp.maximum(run.position - left, 0) // _KEYS, -(-end // _KEYS)
    return Results(*jax.lax.fori_loop(*blocks, with_keys, varying_like(operands, start)))
