"""The public dense attention function, and its router."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._core import router
from jax_na._core.arguments import checked_precision, scale_or_default
from jax_na._core.execution import execute
from jax_na._core.masks import Band, has_lengths
from jax_na._core.operation import Operands
from jax_na._core.router import Implementation
from jax_na._core.scale import scale_as_operand
from jax_na._core.symbolic import with_known_batch
from jax_na._cudnn import route as cudnn
from jax_na._dense import arguments, local
from jax_na._dense.operation import Dense
from jax_na._neighborhood import fused
from jax_na._neighborhood.choice import present_machine

Array = jax.Array


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | Sequence[int] | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_lse: bool = False,
    return_residual: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, on the fastest route that is right for the call.

    It differs in that a query with no visible key gets output 0 and zero gradients.

    Args:
      query: `[batch, queries, heads, dim]`. Leading axes may be left out.
      key: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
      value: `[batch, keys, kv_heads, value_dim]`.
      bias: Added to the logits. Broadcasts to `[batch, heads, queries, keys]`.
      mask: True where a key is visible. Broadcasts likewise.
      scale: Multiplies `query . key`; `dim ** -0.5` by default. May be traced.
      is_causal: Query `i` sees keys up to `i`, also when the lengths differ.
      query_seq_lengths: `[batch]`. Later queries see no key.
      key_value_seq_lengths: `[batch]`. Later keys are hidden.
      local_window_size: `(left, right)`, or one number for both: query `i` sees keys `i - left`
        to `i + right`. A side may be negative.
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
    batch, _, _, dim = operands["query"].shape
    if query_seq_lengths is not None:
        operands["query_lengths"] = arguments.lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        operands["key_lengths"] = arguments.lengths(
            "key_value_seq_lengths", key_value_seq_lengths, batch
        )
    band = arguments.band(operands, local_window_size, is_causal)
    with_lse = bool(return_lse or return_residual)
    results = attend(
        operands, scale_or_default(scale, dim), band, precision, with_lse, implementation
    )
    results = jax.tree.map(lambda x: x[(0,) * (4 - jnp.ndim(query))], results)
    return results if with_lse else results[0]


def attend(
    operands: Operands,
    scale: float | Array,
    band: Band,
    precision: Any,
    with_lse: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array | None]:
    """Routes a call whose arrays have been checked."""
    settings = scale, band, checked_precision(precision), with_lse, implementation
    out, lse = with_known_batch(lambda known: _route(known, *settings), operands)
    return out, lse


def _route(
    operands: Operands,
    scale: float | Array,
    band: Band,
    precision: Any,
    with_lse: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array | None]:
    operands = router.jittered(operands)
    query, key = operands["query"], operands["key"]
    routes: dict[Implementation, router.WhyNot] = {
        "cudnn": lambda: cudnn.why_not(operands, band),
        "fused": lambda: local.why_not(operands, band) or fused.why_not(operands),
        "xla": lambda: None,
    }
    if cudnn.loses_to_fused(band, key.shape[1], cudnn.has_native_band(operands, band)):
        routes = {"fused": routes["fused"], **routes}
    decision = router.choose_route(
        "dot_product_attention", query, _describe(operands, band), routes, implementation
    )

    if query.size == 0 or key.size == 0:
        out = jnp.zeros((*query.shape[:3], operands["value"].shape[3]), query.dtype)
        return out, jnp.full(query.shape[:3], -jnp.inf, jnp.float32)
    if decision.route == "cudnn" and operands.get("bias", query).dtype != query.dtype:
        operands = operands | {"bias": operands["bias"].astype(jnp.float32)}
    operands, constant = scale_as_operand(operands, scale, decision.route)
    machine = present_machine(precision)
    operation = Dense(decision.route, decision.named, constant, precision, band, machine)
    return execute(operation, operands, with_lse)


def _describe(operands: Operands, band: Band) -> str:
    parts = [f"{operands['key'].shape[1]} keys"]
    parts += [name for name in ("bias", "mask") if name in operands]
    parts += ["lengths"] * has_lengths(operands)
    parts += ["dropout"] * ("keep" in operands)
    if band != Band():
        parts.append("causal" if band == Band(None, 0) else f"window ({band.left}, {band.right})")
    return ", ".join(parts)
