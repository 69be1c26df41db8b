"""The decomposed route: dense attention on rematerialized chunks of rows."""

import functools
from typing import Any

import jax

from jax_na._core.masks import Band
from jax_na._core.operation import Operands
from jax_na._core.softmax import compute_dtype
from jax_na._dense import decomposed as dense
from jax_na._triangle import rows

Array = jax.Array


@functools.partial(jax.jit, static_argnames="precision")
def attend(operands: Operands, scale: Any, precision: Any) -> tuple[Array, Array]:
    """The output and the log-sum-exp."""
    query = operands["query"]
    dtype = compute_dtype(query)
    chunks = rows.chunk_count(query, dtype.itemsize)

    def attend_to_rows(bias: Array, own: Operands) -> tuple[Array, Array]:
        masks = {"mask": own["mask"][:, None, None]} if "mask" in own else {}
        out, lse = dense.attend(own | masks | {"bias": bias}, scale, Band(), precision)
        return rows.mean_in_empty_rows(own.get("mask"), own["value"], out), lse

    def attend_to_item(own: Operands) -> tuple[Array, Array]:
        # Widened before the loop, so that its gradient adds up in full precision.
        step = functools.partial(attend_to_rows, own.pop("bias").astype(dtype))
        if chunks == 1:
            return step(own)
        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        out, lse = jax.lax.map(jax.checkpoint(step, prevent_cse=False), split)
        return rows.from_chunks(out, query.shape[1]), rows.from_chunks(lse, query.shape[1])

    return jax.vmap(attend_to_item)(operands)
