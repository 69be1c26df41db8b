"""The pattern of triangle attention, and its rules for rows whose keys are all masked."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention.patterns.pattern import Pattern
from jax_na._transform.operation import Labels, Operands

Array = jax.Array

# One chunk's pairs may take so many times the query's bytes, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 2, 32 << 20
_MOST_ROWS = 65535  # cuDNN's largest batch


@dataclasses.dataclass(frozen=True)
class Rows(Pattern):
    """The query is [batch, rows, tokens, heads, dim], and sees all the keys of its own row.

    The log-sum-exp is only a residual here, so no backend takes a gradient for it.
    """

    @property
    def token_labels(self) -> Labels:
        return "rows", None

    def describe(self, operands: Operands) -> list[str]:
        return ["bias"] + ["mask"] * ("key_mask" in operands)


def chunk_count(query: Array, bytes_of_a_pair: int) -> int:
    """Returns how many chunks keep the pairs small. `query` is [..., rows, tokens, heads, dim]."""
    rows, tokens, _, dim = query.shape[-4:]
    row_bytes = query.size // (rows * dim) * tokens * bytes_of_a_pair
    fit = (_CHUNK_QUERIES * query.nbytes + _CHUNK_BYTES) // max(row_bytes, 1)
    return -(-rows // min(max(fit, 1), _MOST_ROWS))


def to_chunks(x: Array, chunks: int) -> Array:
    """Turns [rows, ...] into [chunks, rows of a chunk, ...], padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(chunks, -1, *x.shape[1:])


def from_chunks(x: Array, rows: int) -> Array:
    return jax.lax.collapse(x, 0, 2)[:rows]


def mean_in_empty_rows(mask: Array | None, source: Array, otherwise: Array) -> Array:
    """Returns the mean of `source` [..., tokens, heads, dim] in wholly masked rows."""
    if mask is None:
        return otherwise
    mean = source.mean(-3, compute_dtype(source), keepdims=True).astype(otherwise.dtype)
    return jnp.where(mask.any(-1)[..., None, None, None], otherwise, mean)


def bias_without_padding(bias: Array, mask: Array | None) -> Array:
    """The bias of a key that every row masks may hold anything."""
    return bias if mask is None else jnp.where(mask.any(1)[:, None, None, None], bias, 0)
