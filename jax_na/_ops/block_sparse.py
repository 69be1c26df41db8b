"""The public block-sparse attention function."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.checks import clipped_to_int32, integer_array
from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import dropout, engine, function_terms
from jax_na._attention.functions.blocks import EMPTY, FULL, Blocks
from jax_na._attention.functions.names import KEY_VALUES, QUERY_VALUES
from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.band import Band
from jax_na._ops import grid_arguments as arguments
from jax_na._ops.function_arguments import MaskMod, ScoreMod, checked_mask, checked_score_function
from jax_na._ops.score_arguments import checked_rate, checked_score
from jax_na._runtime.router import Implementation
from jax_na._transform import automatic
from jax_na._transform.operation import Operands

Array = jax.Array

_ON_A_GRID = {"query", "key", "value", "key_mask", *QUERY_VALUES, *KEY_VALUES}


def block_sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    block_size: int | Sequence[int],
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    key_mask: ArrayLike | None = None,
    additional_keys: ArrayLike | None = None,
    additional_values: ArrayLike | None = None,
    additional_key_mask: ArrayLike | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Attention from each block of queries to the blocks of keys that its list names.

    A query with no visible key gets output 0 and log-sum-exp `-inf`.

    Args:
      query: `[batch, *grid, heads, dim]`, with 1 to 3 grid axes.
      key: `[batch, *key_grid, kv_heads, dim]`, where `kv_heads` divides `heads`.
      value: `[batch, *key_grid, kv_heads, value_dim]`.
      block_indices: Integers `[batch, heads, query_blocks, n]`, in any order, which may be traced.
        `heads` may also be `kv_heads`. A negative or too large entry is no block, and a repeated
        one counts once.
      block_size: One integer, or one for each axis. Blocks are numbered row by row, and those at a
        border may be partial. Blocks of 64 tokens, or a multiple of that, waste no work.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
      is_causal: Query `i` sees keys up to `i`. Only for a grid of one axis.
      key_mask: bool `[batch, *key_grid]`. False hides a key, which may then hold anything.
      additional_keys: `[batch, n, kv_heads, dim]`, seen by every query. They skip both functions.
      additional_values: `[batch, n, kv_heads, value_dim]`.
      additional_key_mask: bool `[batch, n]`. False hides an additional key.
      mask_mod: `mask_mod(b, h, q, k)` is False for the listed pairs that stay hidden. `q` and `k`
        are tuples with a coordinate for each axis.
      score_mod: `score_mod(s, b, h, q, k)` replaces the logit `s`.
      logits_soft_cap: Bounds each scaled product `s` as `cap * tanh(s / cap)`.
      sinks: `[heads]`. One more logit in each softmax, with no value.
      dropout_rate: The share of attention weights to drop. Not traced.
      dropout_rng: A `jax.random` key. Every route drops the same weights for the same key.
      precision: As in `jnp.dot`.
      return_lse: Also return the float32 log-sum-exp `[batch, *grid, heads]`.
      implementation: "fused", "xla", or None for the fastest that accepts the call.

    Returns:
      `[batch, *grid, heads, value_dim]`, and the log-sum-exp if asked for.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The named implementation cannot take this call.
    """
    additional = additional_keys, additional_values, additional_key_mask
    operands = arguments.attention_operands(query, key, value, *additional, None, True)
    grids = operands["query"].shape[1:-2], operands["key"].shape[1:-2]
    size = arguments.positive_integers("block_size", block_size, len(grids[0]))
    size = tuple(min(n, max(*lengths, 1)) for n, *lengths in zip(size, *grids, strict=True))
    if key_mask is not None:
        operands["key_mask"] = arguments.checked_key_mask(key_mask, operands["key"].shape[:-2])
    counts = [[-(-n // b) for n, b in zip(grid, size, strict=True)] for grid in grids]
    lists = _checked_lists(block_indices, operands, *map(math.prod, counts))
    functions, operands = _with_functions(operands, lists, size, counts, mask_mod, score_mod)
    operands = {
        name: _in_a_line(x, len(size)) if name in _ON_A_GRID else x for name, x in operands.items()
    }
    band = Band.of(None, 0 if is_causal else None, *map(math.prod, grids))
    if is_causal and len(size) > 1:
        raise ValueError(
            f"is_causal needs a grid of one axis, and query has {len(size)}; for a causal axis of "
            "a grid, pass a mask_mod such as lambda b, h, q, k: k[0] <= q[0]."
        )
    if rate := checked_rate("dropout_rate", dropout_rate):
        operands |= dropout.draw_seeds(dropout_rng, operands)
    score, operands = checked_score(
        operands, scale, precision, rate, soft_cap=logits_soft_cap, sinks=sinks, functions=functions
    )
    found = engine.attend(
        "block_sparse_attention", band, score, operands, bool(return_lse), implementation
    )
    out, lse = jax.tree.map(lambda x: x.reshape(x.shape[0], *grids[0], *x.shape[2:]), found)
    return (out, lse) if return_lse else out


def _checked_lists(indices: Any, operands: Operands, query_blocks: int, key_blocks: int) -> Array:
    lists = integer_array("block_indices", indices)
    batch, heads, kv_heads = (
        *operands["query"].shape[:1],
        *(operands[n].shape[-2] for n in ("query", "key")),
    )
    allowed = (1, batch), (1, kv_heads, heads), (query_blocks,)
    if lists.ndim != 4 or any(n not in own for n, own in zip(lists.shape, allowed, strict=False)):
        raise ValueError(
            f"block_indices has shape {lists.shape}; it must be [batch, heads, query_blocks, n], "
            f"here ({batch}, {heads} or {kv_heads}, {query_blocks}, n)."
        )
    return clipped_to_int32(lists, key_blocks)


def _with_functions(
    operands: Operands,
    lists: Array,
    size: tuple[int, ...],
    counts: Sequence[Sequence[int]],
    mask_mod: Any,
    score_mod: Any,
) -> tuple[Functions, Operands]:
    """The lists become the operand "blocks", and a mask function for tiles that they cut."""
    query, key, rank = operands["query"], operands["key"], len(size)
    grids, heads = (query.shape[1:-2], key.shape[1:-2]), query.shape[-2]
    given = (
        checked_mask(mask_mod, rank),
        checked_score_function(score_mod, compute_dtype(query), rank),
    )
    if 0 in (query.size, key.size):
        return Functions(), operands
    mark = functools.partial(_marked, blocks=math.prod(counts[1]), heads=heads)
    (kinds,) = automatic.call_partitioned(mark, [()], lists)

    def is_listed(b: Array, h: Array, *positions: Sequence[Array]) -> Array:
        numbers = (
            jnp.ravel_multi_index([x // n for x, n in zip(at, size, strict=True)], own, "clip")
            for at, own in zip(positions, counts, strict=True)
        )
        return (
            kinds[b if kinds.shape[0] > 1 else 0, h if kinds.shape[1] > 1 else 0, *numbers] == FULL
        )

    domain = function_terms.domain_of(query.shape[0], heads, grids)
    mask, score, listed = (
        x and function_terms.placed(x, domain) for x in (*given, checked_mask(is_listed, rank))
    )
    with_values = function_terms.for_pairs if rank > 1 else function_terms.for_band
    functions, values = with_values(operands, domain, mask, score)
    function, of_lists = function_terms.values_of(listed, "list", domain, operands)
    blocks = Blocks(size, (grids[0][1:], grids[1][1:]), max(lists.shape[3], 1))
    found = operands | values | of_lists | {"blocks": kinds}
    return functions._replace(list=function, blocks=blocks), found


@functools.partial(jax.jit, static_argnames=("blocks", "heads"))
def _marked(lists: Array, blocks: int, heads: int) -> tuple[Array]:
    def of_one(own: Array) -> Array:
        empty = jnp.full(blocks, EMPTY, jnp.uint8)
        return empty.at[own].set(FULL, mode="drop", wrap_negative_indices=False)

    kinds = jax.vmap(jax.vmap(jax.vmap(of_one)))(lists)
    return (kinds if lists.shape[1] == 1 else kinds.repeat(heads // lists.shape[1], 1),)


def _in_a_line(x: Array, rank: int) -> Array:
    """Joins the axes of a grid. An explicit mesh may go on splitting only the first of them."""
    axes = [None if 1 < a <= rank else axis for a, axis in enumerate(automatic.axes_of(x))]
    return jax.lax.collapse(automatic.placed([x], [axes])[0], 1, 1 + rank)
