"""Attention over lists, in plain jnp: each query is a batch item with its gathered keys.

The queries go through in rematerialized chunks, so that only one chunk's keys are ever gathered.
"""

import functools

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.backends.decomposed import band
from jax_na._attention.functions import ordered
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.lists import Lists
from jax_na._attention.score import PARAMETERS, Score
from jax_na._transform.operation import Operands, among

Array = jax.Array

# One chunk's keys and values may take so many times the bytes of all, plus so many bytes.
_CHUNK_KEYS, _CHUNK_BYTES = 2, 16 << 20


@functools.partial(jax.jit, static_argnames=("lists", "score"))
def attend(operands: Operands, lists: Lists, score: Score) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    query, neighbors, keys = operands["query"], lists.neighbors(operands), operands["key"].shape[1]
    (batch, queries, heads, _), length = query.shape, neighbors.shape[2]
    # Widened here rather than in the loop, so that their gradients add up in full precision.
    of_keys = {name: operands[name].astype(compute_dtype(query)) for name in ("key", "value")}
    of_keys = {
        n: jax.lax.collapse(x, 0, 2) for n, x in (of_keys | among(operands, ["key_seeds"])).items()
    }
    is_listed = jnp.broadcast_to((neighbors >= 0) & (neighbors < keys), (batch, queries, length))
    first_keys = keys * jnp.arange(batch, dtype=jnp.int32)[:, None, None]
    own = {name: x[:, :, None] for name, x in among(operands, ("query", "query_seeds")).items()}
    own |= {"key_mask": is_listed, "tokens": first_keys + neighbors.clip(0, keys - 1)}
    if (bias := operands.get("slot_bias")) is not None:
        bias = jnp.broadcast_to(bias.astype(compute_dtype(bias)), (batch, queries, heads, length))
        own["bias"] = bias[:, :, :, None]
    own = {name: jax.lax.collapse(x, 0, 2) for name, x in own.items()}

    def attend_to_chunk(own: Operands) -> tuple[Array, Array]:
        near = {name: ordered.take(x, own["tokens"]) for name, x in of_keys.items()}
        given = {name: x for name, x in own.items() if name != "tokens"}
        return band.attend(given | near | among(operands, PARAMETERS), Band(), score)  # type: ignore[no-any-return]

    rows, of_key = (
        batch * queries,
        sum(x.size // len(x) * x.dtype.itemsize for x in of_keys.values()),
    )
    most = (
        rows
        if is_symbolic(rows)
        else max((_CHUNK_KEYS * batch * keys + _CHUNK_BYTES // of_key) // length, 1)
    )
    if is_symbolic(rows) or rows <= most:
        out, lse = attend_to_chunk(own)
    else:
        chunks = -(-rows // most)

        def in_chunks(x: Array) -> Array:
            x = jnp.pad(x, [(0, -rows % chunks)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(chunks, -1, *x.shape[1:])

        found = jax.lax.map(
            jax.checkpoint(attend_to_chunk, prevent_cse=False), jax.tree.map(in_chunks, own)
        )
        out, lse = (jax.lax.collapse(x, 0, 2)[:rows] for x in found)
    return out.reshape(batch, queries, heads, -1), lse.reshape(batch, queries, heads)
