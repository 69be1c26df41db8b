"""The public gated delta rule functions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.checks import check_shape, float_array, scale_or_default
from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._arrays.float16 import times
from jax_na._arrays.symbolic import check_known
from jax_na._delta import cuda, decomposed
from jax_na._delta.batch_invariant import as_float32
from jax_na._delta.cuda import Mode
from jax_na._delta.operation import DeltaRule
from jax_na._delta.packing import checked_offsets, sequence_count, without_padding
from jax_na._delta.pool import checked_slots
from jax_na._runtime import device, router
from jax_na._runtime.custom_call import vary_together
from jax_na._runtime.router import Implementation
from jax_na._transform.automatic import axes_of, call_partitioned, placed
from jax_na._transform.execution import execute
from jax_na._transform.operation import Operands

Array = jax.Array


def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    qk_l2norm: bool = False,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Linear attention whose state decays, and is corrected towards each value in turn.

    For each token: `S *= exp(g)`, `S += outer(key, beta * (value - key @ S))`, and the output is
    `scale * query @ S`.

    Args:
      query, key: `[batch, length, key_heads, key_dim]`.
      value: `[batch, length, heads, value_dim]`, where `key_heads` divides `heads`.
      g: `[batch, length, heads]`: the natural log of each token's decay, at most 0.
      beta: `[batch, length, heads]`: how much of the correction to apply.
      scale: `key_dim ** -0.5` by default. May be traced.
      initial_state: float32 `[sequences, heads, key_dim, value_dim]`; zeros by default.
      cu_seqlens: Integers `[sequences + 1]`, the offsets of sequences packed into a batch of 1.
        Tokens after the last offset get zeros.
      qk_l2norm: Apply `l2norm` to query and key first.
      batch_invariant: Go token by token, so that a sequence's results have the same bits in any
        batch or packing, and from `gated_delta_rule_step`.
      implementation: "fused", "xla", or None for the fastest that accepts the call.

    Returns:
      The output, shaped like `value`, and the final state.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The named implementation cannot take this call.
    """
    tokens = _tokens(("batch", "length"), query=query, key=key, value=value, g=g, beta=beta)
    value = tokens["value"]
    batch, length, heads, value_dim = value.shape
    key_dim = tokens["key"].shape[-1]
    offsets = checked_offsets(cu_seqlens, batch, length)
    shape = (sequence_count(offsets, batch), heads, key_dim, value_dim)
    if initial_state is None:
        initial = jnp.zeros(shape, compute_dtype(value))
    else:
        initial = _state("initial_state", initial_state, "sequences", shape, value)
    scale = scale_or_default(scale, key_dim)
    details = ", ".join(
        [f"{heads} value heads"]
        + ["packed"] * (offsets is not None)
        + ["batch invariant"] * bool(batch_invariant)
    )
    decision = _choose_route("gated_delta_rule", tokens, details, implementation)
    if value.size == 0:
        return jnp.zeros_like(value), initial
    axes = axes_of(value)
    result_axes = axes, (axes[0], axes[2])
    if decision.route == "fused":
        operands = tokens | {"state": initial[:, None]}
        if offsets is not None:
            operands |= {"state": initial[None], "offsets": offsets[None]}
        mode = Mode.TOKEN_BY_TOKEN if batch_invariant else Mode.CHUNKED
        out, final = _run_kernels(decision, mode, operands, scale, qk_l2norm)
        out, final = placed((out, final[:, 0] if offsets is None else final[0]), result_axes)
        return out, final
    # Inside shard_map, a loop's state must vary like the tokens from the start.
    initial = vary_together(tokens | {"state": initial}, ())["state"]
    run = functools.partial(
        decomposed.run, qk_l2norm=bool(qk_l2norm), batch_invariant=bool(batch_invariant)
    )
    out, final = call_partitioned(run, result_axes, tokens, scale, initial, offsets)
    return out, final


def gated_delta_rule_step(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    slots: ArrayLike,
    *,
    has_initial_state: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    qk_l2norm: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """One token of each sequence, against a pool of states. Donate the pool to update it in place.

    The arguments are those of `gated_delta_rule`, with `[sequences]` for `[batch, length]`, and:

    Args:
      pool: float32 `[slots, heads, key_dim, value_dim]`.
      slots: Integers `[sequences]`, all different. One that is negative or past the pool marks
        padding, which gets output 0 and changes nothing.
      has_initial_state: bool `[sequences]`. False starts from zeros, whatever the slot held.

    Returns:
      The output `[sequences, heads, value_dim]`, and the pool.
    """
    token = _tokens(("sequences",), query=query, key=key, value=value, g=g, beta=beta)
    value, pool = token["value"], float_array("pool", pool)
    sequences, heads, value_dim = value.shape
    key_dim = token["key"].shape[-1]
    pool = _state("pool", pool, "slots", (*pool.shape[:1], heads, key_dim, value_dim), value)
    own = checked_slots(slots, has_initial_state, sequences, pool)
    scale = scale_or_default(scale, key_dim)
    details = f"{heads} value heads"
    decision = _choose_route("gated_delta_rule_step", token, details, implementation)
    if decision.route == "fused" and value.size:
        paging = {"state": pool, "slots": own.number.astype(jnp.int32), "has_state": own.has_state}
        operands = {name: x[None] for name, x in (token | paging).items()}
        out, updated = _run_kernels(decision, Mode.STEP, operands, scale, qk_l2norm)
        out, updated = placed((out[0], updated[0]), (axes_of(value), axes_of(pool)))
        return out, updated
    step = functools.partial(decomposed.step, qk_l2norm=bool(qk_l2norm))
    out, pool = call_partitioned(step, (axes_of(value), axes_of(pool)), token, scale, pool, own)
    return out, jnp.asarray(pool)


def _choose_route(
    name: str, tokens: Operands, details: str, implementation: Implementation | None
) -> router.Decision:
    """The step and the whole rule take the same calls, or their bits could differ."""
    card = device.kernel_card()
    routes: dict[Implementation, router.WhyNot] = {
        "fused": lambda: cuda.why_not(tokens, card) or device.why_not_on_gpu(*tokens.values()),
        "xla": lambda: None,
    }
    return router.choose_route(name, tokens["query"], details, routes, implementation)


def _run_kernels(
    decision: router.Decision, mode: Mode, operands: Operands, scale: Any, qk_l2norm: bool
) -> tuple[Array, Array]:
    operands = operands | {name: as_float32(operands[name]) for name in ("g", "beta")}
    constant = scale if isinstance(scale, float) else operands["key"].shape[-1] ** -0.5
    card = device.kernel_card()
    operation = DeltaRule("fused", decision.named, constant, card, mode, bool(qk_l2norm))
    out, final = execute(operation, operands, True)
    assert final is not None
    if not isinstance(scale, float):
        out = without_padding(
            times(out, scale.astype(jnp.float32) / constant), operands.get("offsets")
        )
    return out, final


def _tokens(leading: tuple[str, ...], **given: Any) -> Operands:
    """Query, key and value in one dtype. The gates keep their own, and do not promote."""
    tokens = {name: float_array(name, x) for name, x in given.items()}
    query, value, names = tokens["query"].shape, tokens["value"].shape, ", ".join(leading)
    if len(query) != len(leading) + 2 or 0 in query[-2:]:
        raise ValueError(f"query has shape {query}; it must be [{names}, key_heads, key_dim].")
    check_known("query", query)
    check_known("value", value)
    if value[:-2] != query[:-2] or value[-2] % query[-2]:
        raise ValueError(
            f"value has shape {value} and query has shape {query}; value must be "
            f"[{names}, heads, value_dim], with a multiple of query's heads."
        )
    check_shape("key", tokens["key"], f"[{names}, key_heads, key_dim]", query)
    for name in ("g", "beta"):
        check_shape(name, tokens[name], f"[{names}, heads]", value[:-1])
    vectors = {name: tokens[name] for name in ("query", "key", "value")}
    dtype = promoted_dtype(*vectors.values())
    return router.jittered(
        tokens | {name: x.astype(dtype) for name, x in vectors.items()}, list(vectors)
    )


def _state(name: str, given: Any, first_axis: str, shape: tuple[int, ...], value: Array) -> Array:
    state, dtype = float_array(name, given), compute_dtype(value)
    check_shape(name, state, f"[{first_axis}, heads, key_dim, value_dim]", shape)
    if state.dtype != dtype:
        raise TypeError(
            f"{name} has dtype {state.dtype}; with {value.dtype} inputs, states are {dtype}."
        )
    return state
