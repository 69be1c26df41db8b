"""The public functions on a paged cache."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.checks import check_heads
from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import function_terms, paged
from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.band import FAR
from jax_na._attention.patterns.pages import SCALES, Pages, Runs, places
from jax_na._attention.patterns.sequence import SIDES
from jax_na._ops import paged_arguments as arguments
from jax_na._ops.dense_arguments import window_sides
from jax_na._ops.function_arguments import MaskMod, ScoreMod, checked_mask, checked_score_function
from jax_na._ops.score_arguments import checked_score
from jax_na._runtime.custom_call import varying_like
from jax_na._runtime.router import Implementation
from jax_na._transform.automatic import axes_of, call_partitioned
from jax_na._transform.operation import Operands

Array = jax.Array


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_dim: int | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike] | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    batch_invariant: bool = False,
    precision: jax.lax.PrecisionLike = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Causal attention from each sequence's newest tokens to its keys, which lie in pages.

    Call `write_pages` with the new keys and values first. There is no gradient.

    Args:
      query: `[batch, new tokens, heads, dim]`, or `[1, total, heads, dim]` with `cu_seqlens`.
      key_pages: `[pages, page_size, kv_heads, dim]`, in the query's dtype or `float8_e4m3fn`. The
        page size is a power of two from 16 on. Unused entries may hold anything.
      value_pages: Likewise, or None if the values are the keys' first `value_dim` channels.
      page_table: Integers `[sequences, most_pages]`. Sequences may share pages. Entries past a
        sequence's length or before its window may hold anything. A traced page that is not in the
        pool reads as zeros.
      lengths: `[sequences]`: each one's tokens, of which the new ones are the last. A query that
        would lie before a sequence's start is padding and gets zeros, so 0 marks an unused row.
      cu_seqlens: `[sequences + 1]`: where each one's new tokens start, and where the last ones end.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
      key_scale: A scalar or `[kv_heads]` that multiplies the stored keys.
      value_scale: The same for the values. Without `value_pages`, it is `key_scale` by default.
      value_dim: Only without `value_pages`.
      local_window_size: As in `dot_product_attention`, like the next four. The functions' `b` is
        the sequence, and `q` and `k` are positions in it.
      mask_mod: Hides more pairs than causality does, as a tree of drafts needs.
      score_mod: Replaces the logits.
      logits_soft_cap: Bounds each scaled product.
      sinks: `[heads]`.
      batch_invariant: Makes a sequence's bits independent of its batch and its pages. A long
        sequence then no longer spreads over the card.
      precision: As in `jnp.dot`.
      return_lse: Also return the float32 log-sum-exp `[*query.shape[:3]]`.
      implementation: "fused", "xla", or None for the fastest that accepts the call.

    Returns:
      `[*query.shape[:3], value_dim]`, and the log-sum-exp if asked for.

    Raises:
      ValueError, TypeError: An argument is wrong, or a known table or length leaves the pool.
      NotImplementedError: The named implementation cannot take this call, or it is differentiated.
    """
    operands = _vectors(query, key_pages, value_pages, value_dim)
    given = operands["query"], operands["key"], page_table, lengths, cu_seqlens
    operands |= arguments.sequences(*given)
    sides = window_sides(local_window_size, is_causal=True)
    arguments.check_pages_in_use(*given, sides[0])
    static = []
    for name, side in zip(SIDES, sides, strict=True):
        if isinstance(side, jax.Array):
            operands[name], side = (
                jnp.full_like(operands["key_lengths"], side.clip(-FAR, FAR)),
                None,
            )
        static.append(None if side is None else min(max(side, -FAR), FAR))
    value_scale = key_scale if value_pages is None and value_scale is None else value_scale
    for names, own in zip(SCALES, (key_scale, value_scale), strict=True):
        if own is not None:
            own = arguments.checked_scale(names[0], own, operands["key"].shape[2])
            operands[names[own.ndim]] = own
    functions, values = _functions(operands, mask_mod, score_mod)
    score, operands = checked_score(
        operands | values,
        scale,
        precision,
        soft_cap=logits_soft_cap,
        sinks=sinks,
        functions=functions,
    )
    pages = Pages(static[0], static[1], value_dim, bool(batch_invariant))
    results = paged.attend(pages, score, operands, bool(return_lse), implementation)
    return results if return_lse else results[0]


def write_pages(
    pages: ArrayLike,
    tokens: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """Returns the pages with each sequence's new keys or values as its last tokens.

    Under `jit`, a donated pool is written in place. Padding is not written, nor is a token whose
    traced length or page leaves the pool.

    Args:
      pages: `[pages, page_size, kv_heads, dim]`.
      tokens: `[batch, new tokens, kv_heads, dim]`, or `[1, total, kv_heads, dim]`.
      page_table: As in `paged_attention`, like the next two.
      lengths: They include the new tokens.
      cu_seqlens: For a packed row.
      scale: A scalar or `[kv_heads]` that divides the tokens. What then lies outside the range of
        the pages' dtype becomes its largest number.

    Raises:
      ValueError, TypeError: An argument is wrong, or a known table or length leaves the pool.
    """
    pool, new = arguments.checked_pool("pages", pages), arguments.checked_tokens("tokens", tokens)
    if new.shape[2:] != pool.shape[2:]:
        raise ValueError(
            f"tokens has shape {new.shape} and pages has shape {pool.shape}; their heads and head "
            "sizes must be equal."
        )
    operands = arguments.sequences(new, pool, page_table, lengths, cu_seqlens)
    arguments.check_pages_in_use(new, pool, page_table, lengths, cu_seqlens, 0)
    divisor = None if scale is None else arguments.checked_scale("scale", scale, pool.shape[2])
    (written,) = call_partitioned(_written, [axes_of(pool)], pool, new, divisor, operands)
    return jnp.asarray(written)


def _written(pool: Array, new: Array, scale: Array | None, operands: Operands) -> tuple[Array]:
    flat, table = jax.lax.collapse(new, 0, 2), jax.lax.collapse(operands["page_table"], 0, 2)
    if scale is not None or flat.dtype != pool.dtype:
        flat, most = flat.astype(compute_dtype(flat)), float(jnp.finfo(pool.dtype).max)
        flat = flat if scale is None else flat / scale.reshape(1, -1, 1).astype(flat.dtype)
        flat = flat.clip(-most, most).astype(pool.dtype)
    index = places(pool, table, *Runs.of(operands, new.shape[1]).of_tokens(len(flat)))
    return (jax.lax.platform_dependent(pool, flat, *index, cpu=_in_turn, default=_scattered),)


def _scattered(pool: Array, tokens: Array, page: Array, place: Array) -> Array:
    # Without the promise of unique places, XLA writes each element atomically, five times slower.
    return pool.at[page, place].set(tokens, mode="drop", unique_indices=True)


def _in_turn(pool: Array, tokens: Array, page: Array, place: Array) -> Array:
    """Writes token by token, because a CPU's scatter would widen a whole float8 pool first."""

    is_kept = page < len(pool)
    (kept,) = jnp.nonzero(is_kept, size=len(page))

    def write(number: Array, pool: Array) -> Array:
        own, zero = kept[number], jnp.int32(0)
        start = page[own], place[own], zero, zero
        return jax.lax.dynamic_update_slice(pool, tokens[own][None, None], start)

    start = varying_like([tokens, page], pool)
    return jnp.asarray(jax.lax.fori_loop(0, is_kept.sum(), write, start) if len(page) else start)


def _vectors(query: Any, key_pages: Any, value_pages: Any, value_dim: Any) -> Operands:
    query, key = (
        arguments.checked_tokens("query", query),
        arguments.checked_pool("key_pages", key_pages),
    )
    if query.dtype.itemsize == 1 or key.dtype not in (query.dtype, jnp.float8_e4m3fn):
        raise TypeError(
            f"query has dtype {query.dtype} and key_pages has {key.dtype}; the query must have 16 "
            "bits or more, and the pages its dtype or float8_e4m3fn."
        )
    if value_pages is None:
        check_heads(query.shape, key.shape, key.shape)
        if not isinstance(value_dim, numbers.Integral) or not 1 <= int(value_dim) <= key.shape[3]:
            raise ValueError(
                f"value_pages is None and value_dim is {value_dim!r}; pass how many of the keys' "
                f"{key.shape[3]} channels are the values."
            )
        return {"query": query, "key": key}
    if value_dim is not None:
        raise ValueError("value_pages and value_dim are both given; pass one of them.")
    value = arguments.checked_pool("value_pages", value_pages)
    if (value.shape[:2], value.dtype) != (key.shape[:2], key.dtype):
        raise ValueError(
            f"value_pages is {value.dtype}{list(value.shape)} and key_pages is "
            f"{key.dtype}{list(key.shape)}; their dtypes, pages and page sizes must be equal."
        )
    check_heads(query.shape, key.shape, value.shape)
    return {"query": query, "key": key, "value": value}


def _functions(operands: Operands, mask_mod: Any, score_mod: Any) -> tuple[Functions, Operands]:
    query, keys = operands["query"], operands["page_table"].shape[2] * operands["key"].shape[1]
    batch, queries, heads, _ = query.shape
    mask, score = checked_mask(mask_mod), checked_score_function(score_mod, compute_dtype(query))
    if not (mask or score) or not query.size:
        return Functions(), {}
    runs, items = Runs.of(operands, queries), None
    offset = runs.position
    if "first_queries" in operands:
        offset, items = runs.position - runs.first, runs.of_tokens(queries)[0]
    domain = function_terms.domain_of(batch, heads, [(queries,), (keys,)])
    mask, score = (x and function_terms.placed(x, domain, [offset], items) for x in (mask, score))
    like = {"query": query, "key": query}  # in how the mesh splits the batch and the heads
    return function_terms.for_pairs(like, domain, mask, score)
