"""The public dense attention function."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_na._attention import dropout, engine
from jax_na._ops import dense_arguments as arguments
from jax_na._ops.block_mask import BlockMask
from jax_na._ops.dense_functions import with_functions
from jax_na._ops.function_arguments import MaskMod, ScoreMod
from jax_na._ops.score_arguments import checked_rate, checked_score
from jax_na._runtime.router import Implementation


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    key_mask: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike] | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    sequence_axis_name: Any = None,
    precision: jax.lax.PrecisionLike = None,
    return_lse: bool = False,
    return_residual: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, on the fastest route that is right for the call.

    It differs in that a query with no visible key gets output 0 and zero gradients. In every
    argument, an axis of the batch or the heads may have size 1.

    Args:
      query: `[batch, queries, heads, dim]`. Leading axes may be left out.
      key: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
      value: `[batch, keys, kv_heads, value_dim]`.
      bias: Added to the logits. Broadcasts to `[batch, heads, queries, keys]`.
      mask: True where a key is visible. Broadcasts likewise.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
      is_causal: Query `i` sees keys up to `i`, also when the lengths differ.
      key_mask: bool `[batch, keys]`. False hides a key, which may then hold anything.
      query_seq_lengths: `[batch]`. Later queries see no key.
      key_value_seq_lengths: `[batch]`. Later keys are hidden.
      local_window_size: `(left, right)`, or one number for both: query `i` sees keys `i - left`
        to `i + right`. A side may be None for no bound, negative, or traced.
      query_offset: An integer or `[batch]`, which may be traced. Query `i` stands at position
        `query_offset + i` for `is_causal` and the window. Keys past the last one that a query can
        see may hold anything.
      segment_ids: Integers `[batch, queries]`. A query sees only the keys with its own id. No id is
        special, and ids that come in runs are fastest.
      key_segment_ids: `[batch, keys]`; `segment_ids` by default.
      mask_mod: `mask_mod(b, h, q, k)` is True where query `q` of batch item `b` and head `h` may
        see key `k`. It takes int32 scalars, and `q` includes `query_offset`.
      score_mod: `score_mod(s, b, h, q, k)` replaces the float32 logit `s`, after the cap and the
        bias. The float arrays that it closes over get gradients.
      block_mask: The result of `create_block_mask`, in place of `mask_mod`.
      logits_soft_cap: Bounds each scaled product `s` as `cap * tanh(s / cap)`, before any bias.
      sinks: `[heads]`. One more logit in each softmax, with no value. It is the log-sum-exp of
        a query with no visible key.
      dropout_rate: The share of attention weights to drop. Not traced.
      dropout_rng: A `jax.random` key. Every route drops the same weights for the same key.
      sequence_axis_name: Only inside `shard_map`: the mesh axis or axes that split the queries and
        the keys. Positions and lengths then count along the whole sequence.
      precision: As in `jnp.dot`.
      return_lse: Also return the float32 log-sum-exp `[batch, queries, heads]`.
      return_residual: `jax.nn`'s name for `return_lse`.
      implementation: "cudnn", "fused", "xla", or None for the fastest that accepts the call.

    Returns:
      `[batch, queries, heads, value_dim]`, and the log-sum-exp if asked for.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The named implementation cannot take this call.
    """
    operands = arguments.vectors(query, key, value)
    operands |= arguments.bias_and_mask(operands, bias, mask)
    batch = operands["query"].shape[0]
    if query_seq_lengths is not None:
        operands["query_lengths"] = arguments.lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = arguments.lengths(
            "key_value_seq_lengths", key_value_seq_lengths, batch
        )
    leading = (batch,) if np.ndim(query) == 4 or batch != 1 else ()
    operands = arguments.with_key_mask(operands, key_mask, leading)
    split = arguments.mesh_axes(sequence_axis_name, operands)
    band, sides = arguments.band(
        operands, local_window_size, is_causal, query_offset, leading, split
    )
    operands |= sides | arguments.segments(operands, segment_ids, key_segment_ids, leading)
    functions, operands = with_functions(
        operands, band, query_offset, leading, mask_mod, score_mod, block_mask
    )
    with_lse = bool(return_lse or return_residual)
    if rate := checked_rate("dropout_rate", dropout_rate):
        operands |= dropout.draw_seeds(dropout_rng, operands, split)
    score, operands = checked_score(
        operands, scale, precision, rate, soft_cap=logits_soft_cap, sinks=sinks, functions=functions
    )
    results = engine.attend(
        "dot_product_attention", band, score, operands, with_lse, implementation
    )
    if not leading:
        results = jax.tree.map(lambda x: x[(0,) * (4 - jnp.ndim(query))], results)
    return results if with_lse else results[0]
