"""Keeps a NaN or an infinity from the queries that do not see it.

A weight of zero does not cancel such an entry in a matrix product. So it becomes zero, and its
token is marked as spoiled. A visible pair with such a token gets the logit `SPOILED`, which shows
in the query's log-sum-exp, and that query's results become NaN at the end.
"""

import jax
import jax.numpy as jnp

from jax_na._attention.score import SPOILED
from jax_na._transform.operation import Operands

Array = jax.Array

_MARKS = {
    "spoiled_queries": ("query",),
    "spoiled_keys": ("key", "value"),
    "spoiled_additional": ("additional_keys", "additional_values"),
}


def quarantined(operands: Operands) -> Operands:
    """Returns finite vectors, and their marks, each [batch, *tokens, heads]."""
    found = dict(operands)
    for mark, names in _MARKS.items():
        for name in filter(operands.__contains__, names):
            is_finite = jnp.isfinite(operands[name])
            found[name] = jnp.where(is_finite, operands[name], 0)
            found[mark] = found.get(mark, False) | ~is_finite.all(-1)
    return found


def with_nan_where_spoiled(query: Array, out: Array, lse: Array) -> tuple[Array, Array]:
    """The NaN depends on the query, so that the query's gradient shows it too."""
    is_spoiled = lse == SPOILED
    nan = jnp.where(is_spoiled, jnp.nan, 0).astype(lse.dtype) * query.sum(-1, lse.dtype)
    out = jnp.where(is_spoiled[..., None], nan[..., None].astype(out.dtype), out)
    return out, jnp.where(is_spoiled, nan, lse)
