"""The public gated delta rule functions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import (
    broadcast_checked,
    broadcast_if_shared,
    broadcast_vectors,
    where_rows,
)
from jax_na._arrays.checks import check_shape, float_array, scale_or_default
from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._arrays.offsets import checked_offsets
from jax_na._arrays.symbolic import check_known, why_symbolic, with_known_batch
from jax_na._delta import cuda, decomposed
from jax_na._delta.batch_invariant import as_float32
from jax_na._delta.cuda import Mode
from jax_na._delta.operation import DeltaRule
from jax_na._delta.packing import sequence_count, without_padding
from jax_na._delta.pool import checked_paging, step_axes
from jax_na._delta.segments import checked_reach
from jax_na._runtime import device, router
from jax_na._runtime.custom_call import varying_like
from jax_na._runtime.router import Implementation
from jax_na._transform.automatic import axes_of, call_partitioned, placed
from jax_na._transform.execution import execute
from jax_na._transform.operation import Operands, among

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
    segment_ids: ArrayLike | None = None,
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
      g: `[batch, length, heads]`: the natural log of each token's decay, at most 0. With a
        last axis of `key_dim`, each row of the state has its own (Kimi delta attention).
      beta: `[batch, length, heads]`: how much of the correction to apply.
      scale: `key_dim ** -0.5` by default. May be traced.
      initial_state: float32 `[sequences, heads, key_dim, value_dim]`; zeros by default.
      cu_seqlens: Integers `[sequences + 1]`, the offsets of sequences packed into a batch of 1.
        Tokens after the last offset get zeros.
      segment_ids: Integers `[batch, length]`. The state starts from zeros wherever they change,
        and not even a NaN passes.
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
    reach = checked_reach(segment_ids, cu_seqlens, value, 1)
    offsets = checked_offsets(cu_seqlens, batch, length)
    shape = (sequence_count(offsets, batch), heads, key_dim, value_dim)
    if initial_state is None:
        initial = jnp.zeros(shape, compute_dtype(value))
    else:
        initial = broadcast_if_shared(float_array("initial_state", initial_state), shape, (0, 1))
        _check_state("initial_state", initial, "sequences", shape, value)
    scale = scale_or_default(scale, key_dim)
    details = ", ".join(
        [f"{heads} value heads"]
        + ["packed"] * (offsets is not None)
        + ["segments"] * (reach is not None)
        + ["batch invariant"] * bool(batch_invariant)
    )
    decision = _choose_route("gated_delta_rule", tokens, details, implementation)
    if value.size == 0:
        return jnp.zeros_like(value), initial
    axes = axes_of(value)
    result_axes = axes, (axes[0], axes[2])
    if reach is not None:
        (tokens["g"],) = call_partitioned(_forgetting, [axes[:3]], tokens["g"], reach)
    mode = Mode.TOKEN_BY_TOKEN if batch_invariant else Mode.CHUNKED
    is_split = axes[1] is not None and _splits_length(mode, offsets)
    is_nested = any(axes) and bool(jax.typeof(value).sharding.mesh.manual_axes)
    if decision.route == "fused" or reach is not None or is_split or is_nested:
        operands = tokens | {"state": initial[:, None]}
        if reach is not None:
            operands["starts"] = reach == 0
        if offsets is not None:
            operands |= {"state": initial[None], "offsets": offsets[None]}
        out, final = _execute(decision, mode, operands, scale, qk_l2norm)
        out, final = placed((out, final[:, 0] if offsets is None else final[0]), result_axes)
        return out, final
    # Inside shard_map, a loop's state must vary like the tokens from the start.
    initial = varying_like(tokens, initial)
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
    initial_slots: ArrayLike | None = None,
    has_initial_state: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    qk_l2norm: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Runs the next tokens of some sequences from a pool of states. Donate it to save a copy.

    The arguments are those of `gated_delta_rule`, with the shape of `slots` for `[batch, length]`,
    and:

    Args:
      pool: float32 `[slots, heads, key_dim, value_dim]`.
      slots: Integers `[sequences]` or `[sequences, tokens]`: where the state after each token goes.
        No two sequences share one. One that is negative or past the pool marks padding, which gets
        output 0 and changes nothing.
      initial_slots: Integers `[sequences]`: where the state before the first token is. The default
        for one token is `slots`. Every state is read before any is written, so sequences may start
        from each other's slots, or from the same one.
      has_initial_state: bool `[sequences]`. False starts from zeros, whatever the slot held.

    Returns:
      The output, shaped like `value`, and the pool.
    """
    tokens = _tokens(step_axes(slots), query=query, key=key, value=value, g=g, beta=beta)
    value, pool = tokens["value"], float_array("pool", pool)
    *leading, heads, value_dim = value.shape
    key_dim = tokens["key"].shape[-1]
    _check_state("pool", pool, "slots", (*pool.shape[:1], heads, key_dim, value_dim), value)
    paging = checked_paging(slots, initial_slots, has_initial_state, tuple(leading), pool)
    scale = scale_or_default(scale, key_dim)
    details = f"{heads} value heads"
    refusal = why_symbolic(tokens | {"pool": pool})
    decision = _choose_route("gated_delta_rule_step", tokens, details, implementation, refusal)
    result_axes = axes_of(value), axes_of(pool)
    if decision.route == "fused" and value.size:
        flat = tokens | {"slots": paging.after.number}
        flat = {name: jax.lax.collapse(x, 0, len(leading)) for name, x in flat.items()}
        flat |= {"state": pool, "initial_slots": paging.initial.number}
        operands = {name: x[None] for name, x in flat.items()}
        forks = initial_slots is not None
        out, updated = _execute(decision, Mode.STEP, operands, scale, qk_l2norm, forks)
        out, updated = placed((out.reshape(value.shape), updated[0]), result_axes)
        return out, updated
    step = functools.partial(decomposed.step, qk_l2norm=bool(qk_l2norm))
    out, pool = call_partitioned(step, result_axes, tokens, scale, pool, paging)
    return out, jnp.asarray(pool)


def _forgetting(g: Array, reach: Array) -> tuple[Array]:
    return (where_rows(reach > 0, g, -jnp.inf),)


def _splits_length(mode: Mode, offsets: Array | None) -> bool:
    """Whether shards may split the length, which would change a batch-invariant call's bits."""
    return mode is Mode.CHUNKED and offsets is None


def _choose_route(
    name: str,
    tokens: Operands,
    details: str,
    implementation: Implementation | None,
    refusal: str | None = None,
) -> router.Decision:
    """The step and the whole rule take the same calls, or their bits could differ."""
    card = device.kernel_card()
    details += ", a gate for each channel" * (tokens["g"].shape[-1] > 1)
    routes: dict[Implementation, router.WhyNot] = {
        "fused": lambda: (
            cuda.why_not(tokens, card) or device.why_not_on_gpu(*tokens.values()) or refusal
        ),
        "xla": lambda: None,
    }
    return router.choose_route(name, tokens["query"], details, routes, implementation)


def _execute(
    decision: router.Decision,
    mode: Mode,
    operands: Operands,
    scale: Any,
    qk_l2norm: bool,
    forks: bool = False,
) -> tuple[Array, Array]:
    if decision.route == "fused":
        operands = operands | {name: as_float32(operands[name]) for name in ("g", "beta")}
    constant = scale if isinstance(scale, float) else operands["key"].shape[-1] ** -0.5
    card, splits = device.kernel_card(), _splits_length(mode, operands.get("offsets"))
    operation = DeltaRule(
        decision.route,
        decision.named,
        constant,
        card,
        mode,
        bool(qk_l2norm),
        splits,
        "starts" in operands,
        forks,
    )
    out, final = with_known_batch(lambda given: execute(operation, given, True), operands)
    if not isinstance(scale, float):
        wide = compute_dtype(out)
        scaled = (out.astype(wide) * (scale.astype(wide) / constant)).astype(out.dtype)
        out = without_padding(scaled, operands.get("offsets"))
    return out, final


def _tokens(leading: tuple[str, ...], **given: Any) -> Operands:
    """Returns query, key and value in one dtype.

    The gates keep theirs, and `g` gets a last axis.
    """
    tokens = {name: float_array(name, x) for name, x in given.items()}
    vectors = broadcast_vectors(among(tokens, ("query", "key", "value")), lead="value")
    tokens |= vectors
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

    def gate(name: str, axes: str, *rest: int) -> Array:
        shape, shared = (*value[:-1], *rest), (0, len(leading))
        return broadcast_checked(name, tokens[name], f"[{names}, {axes}]", shape, shared)

    tokens["beta"] = gate("beta", "heads")
    if tokens["g"].ndim == len(value):
        tokens["g"] = gate("g", "heads, key_dim", query[-1])
    else:
        tokens["g"] = gate("g", "heads")[..., None]
    dtype = promoted_dtype(*vectors.values())
    return router.jittered(
        tokens | {name: x.astype(dtype) for name, x in vectors.items()}, list(vectors)
    )


def _check_state(
    name: str, state: Array, first_axis: str, shape: tuple[int, ...], value: Array
) -> None:
    dtype = compute_dtype(value)
    check_shape(name, state, f"[{first_axis}, heads, key_dim, value_dim]", shape)
    if state.dtype != dtype:
        raise TypeError(
            f"{name} has dtype {state.dtype}; with {value.dtype} inputs, states are {dtype}."
        )
