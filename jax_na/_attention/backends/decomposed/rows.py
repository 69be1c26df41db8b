"""Attention within rows, in plain jnp: dense attention on rematerialized chunks of rows."""

import functools

import jax

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention.backends.decomposed import band as dense
from jax_na._attention.patterns import rows
from jax_na._attention.patterns.band import Band
from jax_na._attention.score import PARAMETERS, Score
from jax_na._transform.operation import Operands

Array = jax.Array


@functools.partial(jax.jit, static_argnames=("pattern", "score"))
def attend(operands: Operands, pattern: rows.Rows, score: Score) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    query = operands["query"]
    dtype = compute_dtype(query)
    chunks = rows.chunk_count(query, dtype.itemsize)
    shared = {name: x for name, x in operands.items() if name in PARAMETERS}

    def attend_to_rows(bias: Array, own: Operands) -> tuple[Array, Array]:
        out, lse = dense.attend(own | shared | {"bias": bias}, Band(), score)
        return rows.mean_in_empty_rows(own.get("key_mask"), own["value"], out), lse

    def attend_to_item(own: Operands) -> tuple[Array, Array]:
        # Widened before the loop, so that its gradient adds up in full precision.
        step = functools.partial(attend_to_rows, own.pop("bias").astype(dtype))
        if chunks == 1:
            return step(own)
        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        out, lse = jax.lax.map(jax.checkpoint(step, prevent_cse=False), split)
        return rows.from_chunks(out, query.shape[1]), rows.from_chunks(lse, query.shape[1])

    return jax.vmap(attend_to_item)({n: x for n, x in operands.items() if n not in shared})
