"""Checks the arguments of the functions on a paged cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import float_array, integer_array, is_traced
from jax_na._arrays.offsets import checked_offsets
from jax_na._arrays.symbolic import check_known
from jax_na._attention.patterns.band import FAR
from jax_na._attention.patterns.pages import SMALLEST_PAGE
from jax_na._ops.dense_arguments import in_int32
from jax_na._transform.operation import Operands

Array = jax.Array


def checked_tokens(name: str, value: Any) -> Array:
    x = float_array(name, value)
    if x.ndim != 4:
        raise ValueError(
            f"{name} has shape {x.shape}; it must be [batch, new tokens, heads, dim], or "
            "[1, total, heads, dim] with cu_seqlens."
        )
    check_known(name, x.shape, 0)
    return x


def checked_pool(name: str, value: Any) -> Array:
    pool = float_array(name, value)
    check_known(name, pool.shape, 0)
    if pool.ndim != 4 or not pool.size:
        raise ValueError(
            f"{name} has shape {pool.shape}; it must be [pages, page_size, kv_heads, dim], and not "
            "empty."
        )
    if pool.shape[1] < SMALLEST_PAGE or pool.shape[1].bit_count() > 1:
        raise ValueError(
            f"{name} has shape {pool.shape}, so its pages hold {pool.shape[1]} tokens; that must "
            f"be a power of two from {SMALLEST_PAGE} on."
        )
    if pool.dtype.itemsize == 1 and pool.dtype != jnp.float8_e4m3fn:
        raise TypeError(f"{name} has dtype {pool.dtype}; an 8-bit cache must be float8_e4m3fn.")
    return pool


def checked_scale(name: str, scale: Any, kv_heads: int) -> Array:
    """Returns a float32 scalar, or an array [kv_heads]."""
    is_number = isinstance(scale, int | float) and not isinstance(scale, bool)
    x = jnp.float32(scale) if is_number else float_array(name, scale).astype(jnp.float32)
    if not is_traced(scale) and not (np.isfinite(known := np.float32(scale)) & (known > 0)).all():
        raise ValueError(f"{name} is {known}; each entry must be finite and positive.")
    return broadcast_checked(name, x, "a scalar or [kv_heads]", (kv_heads,)) if x.ndim else x


def sequences(
    tokens: Array, pool: Array, page_table: Any, lengths: Any, cu_seqlens: Any
) -> Operands:
    """Returns the operands "page_table", "key_lengths" and perhaps "first_queries"."""
    batch, new = tokens.shape[:2]
    offsets = checked_offsets(cu_seqlens, batch, new)
    count = batch if offsets is None else len(offsets) - 1
    table, given = integer_array("page_table", page_table), integer_array("lengths", lengths)
    if table.ndim != 2 or len(table) != count or not table.shape[1]:
        raise ValueError(
            f"page_table has shape {table.shape}; it must be [sequences, most_pages], here "
            f"[{count}, at least 1]."
        )
    check_known("page_table", table.shape, 0)
    given = broadcast_checked("lengths", given, "[sequences]", (count,))
    most = table.shape[1] * pool.shape[1]
    if most > FAR or count * most >= 2**31:
        raise ValueError(
            f"page_table has shape {table.shape}, for {most} tokens of each sequence; the limits "
            "are 2^29 for one, and 2^31 for all."
        )
    if not is_traced(lengths) and not all(0 <= n <= most for n in np.ravel(lengths)):
        raise ValueError(
            f"lengths is {np.asarray(lengths)}; each must be from 0 to the {most} tokens that a "
            "row of page_table holds."
        )
    table, given = (x if x.dtype == jnp.int32 else in_int32(x) for x in (table, given))
    if offsets is None:
        return {"page_table": table[:, None], "key_lengths": given[:, None]}
    return {"page_table": table[None], "key_lengths": given[None], "first_queries": offsets[None]}


def check_pages_in_use(
    tokens: Array, pool: Array, page_table: Any, lengths: Any, cu_seqlens: Any, before: Any
) -> None:
    """Checks a known table for the new tokens, and for `before` earlier ones or else all."""
    if is_traced([page_table, lengths, cu_seqlens, before]):
        return
    table, (pages, size) = np.asarray(page_table), pool.shape[:2]
    end = np.asarray(lengths, np.int64).reshape(-1, 1)
    new = tokens.shape[1] if cu_seqlens is None else np.diff(np.int64(cu_seqlens))[:, None]
    start, first = (
        end - new - (FAR if before is None else int(before)),
        size * np.arange(table.shape[1]),
    )
    is_wrong = (first < end) & (first + size > start) & (new > 0) & ((table < 0) | (table >= pages))
    for sequence, entry in np.argwhere(is_wrong):
        raise ValueError(
            f"page_table[{sequence}, {entry}] is {table[sequence, entry]}, and this call uses that "
            f"entry; the pool has the pages 0 to {pages - 1}."
        )
