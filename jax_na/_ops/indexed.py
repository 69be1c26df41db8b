"""The public indexed attention function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import with_all_axes
from jax_na._arrays.checks import clipped_to_int32, float_array, integer_array, is_traced
from jax_na._arrays.dtypes import broadcast
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention import dropout, engine, parts
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.lists import KnownLists, Lists, as_squares
from jax_na._ops.grid_arguments import attention_operands
from jax_na._ops.score_arguments import checked_rate, checked_score
from jax_na._runtime import device
from jax_na._runtime.router import Implementation
from jax_na._transform.automatic import axes_of
from jax_na._transform.operation import Operands, among

Array = jax.Array

_NAME = "indexed_attention"
# The additional keys get a dense call, in which they have these names.
_IN_A_DENSE_CALL = {"additional_keys": "key", "additional_values": "value"}
_IN_A_DENSE_CALL |= {"additional_key_mask": "key_mask", "additional_seeds": "key_seeds"}


def indexed_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    neighbors: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    additional_keys: ArrayLike | None = None,
    additional_values: ArrayLike | None = None,
    additional_key_mask: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Attention from each query to the keys that its own list names, as on points or a mesh.

    A query with no visible key gets output 0 and log-sum-exp `-inf`. Tokens in `locality_order`
    take the least time.

    Args:
      query: `[batch, queries, heads, dim]`.
      key: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
      value: `[batch, keys, kv_heads, value_dim]`.
      neighbors: Integers `[batch, queries, n]`, which may be traced. A negative or too large entry
        is no key. A repeated one counts each time, as in a gather.
      bias: Added to the logits, and broadcastable to `[batch, queries, heads, n]`.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced, or `[heads]`.
      additional_keys: `[batch, count, kv_heads, dim]`, seen by every query, with no bias.
      additional_values: `[batch, count, kv_heads, value_dim]`.
      additional_key_mask: bool `[batch, count]`. False hides an additional key.
      logits_soft_cap: Bounds each scaled product `s` as `cap * tanh(s / cap)`, before the bias.
      sinks: `[heads]`. One more logit in each softmax, with no value.
      dropout_rate: The share of attention weights to drop. Not traced.
      dropout_rng: A `jax.random` key. Every route drops the same weights for the same key.
      precision: As in `jnp.dot`.
      return_lse: Also return the float32 log-sum-exp `[batch, queries, heads]`.
      implementation: "fused", "xla", or None for the fastest that accepts the call.

    Returns:
      `[batch, queries, heads, value_dim]`, and the log-sum-exp if asked for.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The named implementation cannot take this call.
    """
    if np.ndim(float_array("query", query)) != 4:
        raise ValueError(
            f"query has shape {np.shape(query)}; it must be [batch, queries, heads, dim]."
        )
    additional = additional_keys, additional_values, additional_key_mask
    operands = attention_operands(query, key, value, *additional, None, True)
    lists, operands = _with_lists(operands, neighbors, bias)
    if rate := checked_rate("dropout_rate", dropout_rate):
        operands |= dropout.draw_seeds(dropout_rng, operands)
    score, operands = checked_score(
        operands, scale, precision, rate, soft_cap=logits_soft_cap, sinks=sinks
    )
    dense = {new: operands.pop(name) for name, new in _IN_A_DENSE_CALL.items() if name in operands}
    out, lse = engine.attend(
        _NAME, lists, score, operands, bool(return_lse or dense), implementation
    )
    if dense:
        dense |= among(operands, ("query", "query_seeds", "scale"))
        assert lse is not None
        far: Any = engine.attend(_NAME, Band(), score, dense, True, implementation)
        out, lse = parts.merged([out, far[0]], [lse, far[1]])
    return (out, lse) if return_lse else out


def _with_lists(operands: Operands, neighbors: Any, bias: Any) -> tuple[Lists, Operands]:
    (batch, queries, heads, _), keys = operands["query"].shape, operands["key"].shape[1]
    given = (
        np.asarray(neighbors)
        if isinstance(neighbors, list | tuple) and not is_traced(neighbors)
        else neighbors
    )
    like = jax.eval_shape(lambda: integer_array("neighbors", given))
    if like.ndim != 3 or like.shape[0] not in (1, batch) or like.shape[1] != queries:
        raise ValueError(
            f"neighbors has shape {like.shape}; it must be [batch, queries, n], "
            f"here ({batch}, {queries}, n)."
        )
    terms = (
        {}
        if bias is None
        else {"slot_bias": _checked_bias(bias, (batch, queries, heads, like.shape[2]))}
    )
    if like.shape[2] == 0:
        return Lists(), operands | {"neighbors": jnp.full((1, queries, 1), -1, jnp.int32)}
    if not terms and like.shape[0] == 1 and (known := _for_tiles(given, operands)):
        return Lists(known), operands
    lists = integer_array("neighbors", given)
    lists = lists if lists.dtype == jnp.int32 else clipped_to_int32(lists, keys)
    return Lists(), operands | terms | {"neighbors": lists}


def _checked_bias(bias: Any, full: tuple[int, ...]) -> Array:
    array = with_all_axes("bias", float_array("bias", bias), "[batch, queries, heads, n]", full)
    return broadcast(array, (*array.shape[:3], full[3]))


def _for_tiles(neighbors: Any, operands: Operands) -> KnownLists | None:
    """Known lists become part of the program, so an eager call would compile for each new list."""
    query, keys = operands["query"], operands["key"].shape[1]
    is_staged = is_traced(jax.lax.iota(jnp.int32, 1))
    if is_traced(neighbors) or not is_staged or device.expects_cpu(query) or axes_of(query)[1]:
        return None
    if is_symbolic(keys):
        return None
    known = KnownLists.of(np.asarray(neighbors)[0], keys)
    return known if as_squares(known) else None
