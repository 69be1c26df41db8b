"""The short causal convolution that comes before the rule: one filter for each channel."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_na._core.arguments import check_shape, float_array
from jax_na._core.automatic import axes_of, call_partitioned
from jax_na._core.operation import Operands
from jax_na._core.softmax import compute_dtype
from jax_na._delta import packing
from jax_na._delta.ordered import product, widened
from jax_na._delta.packing import where_rows
from jax_na._delta.pool import Slots, checked_slots

Array = jax.Array
Activation = Literal["silu", "swish"] | None


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`y[t] = activation(bias + sum(weight[:, j] * x[t - width + 1 + j]))`, for each channel.

    Args:
      x: `[batch, length, channels]`.
      weight: `[channels, width]`. The last tap multiplies the present token.
      bias: `[channels]`.
      activation: "silu", which is also called "swish", or None.
      initial_state: `[sequences, width - 1, channels]`: the inputs before each sequence, oldest
        first; zeros by default.
      cu_seqlens: As in `gated_delta_rule`.

    Returns:
      `y`, shaped like `x`, and the final state in the dtype of `x`.
    """
    x = float_array("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {x.shape}; it must be [batch, length, channels].")
    batch, length, channels = x.shape
    filters, offsets = (
        _filters(channels, weight, bias, activation),
        packing.checked_offsets(cu_seqlens, batch, length),
    )
    shape = (
        packing.sequence_count(offsets, batch),
        filters["weight"].shape[1] - 1,
        channels,
    )
    initial = (
        jnp.zeros(shape, x.dtype)
        if initial_state is None
        else float_array("initial_state", initial_state)
    )
    check_shape("initial_state", initial, "[sequences, width - 1, channels]", shape)
    run, axes = functools.partial(_convolve, activates=activation is not None), axes_of(x)
    y, final = call_partitioned(run, (axes, (axes[0], None, axes[2])), x, filters, initial, offsets)
    return y, final


def causal_conv1d_step(
    x: ArrayLike,
    weight: ArrayLike,
    pool: ArrayLike,
    slots: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    has_initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`causal_conv1d` on one token of each sequence, `x` `[sequences, channels]`.

    `pool` is `[slots, width - 1, channels]`, and is used as in `gated_delta_rule_step`.

    Returns:
      `y`, shaped like `x`, and the pool.
    """
    x, pool = float_array("x", x), float_array("pool", pool)
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}; it must be [sequences, channels].")
    filters = _filters(x.shape[1], weight, bias, activation)
    shape = (*pool.shape[:1], filters["weight"].shape[1] - 1, x.shape[1])
    check_shape("pool", pool, "[slots, width - 1, channels]", shape)
    own = checked_slots(slots, has_initial_state, len(x), pool)
    step = functools.partial(_step, activates=activation is not None)
    y, updated = call_partitioned(step, (axes_of(x), axes_of(pool)), x, filters, pool, own)
    return y, updated


def _filters(channels: int, weight: Any, bias: Any, activation: Any) -> Operands:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}; pass 'silu', 'swish' or None.")
    filters = {"weight": float_array("weight", weight)}
    shape = filters["weight"].shape
    check_shape("weight", filters["weight"], "[channels, width]", (channels, max((*shape[-1:], 1))))
    if bias is not None:
        filters["bias"] = float_array("bias", bias)
        check_shape("bias", filters["bias"], "[channels]", (channels,))
    return filters


def _mix(taps: Sequence[Array], filters: Operands, activates: bool) -> Array:
    """`taps` are the inputs, oldest first. The last is `x` itself."""
    dtype = jnp.result_type(taps[-1], filters["weight"])
    wide = compute_dtype(taps[-1].astype(dtype))
    y = widened(filters["bias"], wide) if "bias" in filters else jnp.zeros((), wide)
    for j, tap in enumerate(taps):
        y += product(widened(filters["weight"][:, j], wide), widened(tap, wide))
    return (jax.nn.silu(y) if activates else y).astype(dtype)


@functools.partial(jax.jit, static_argnames="activates")
def _convolve(
    x: Array, filters: Operands, initial: Array, offsets: Array | None, activates: bool
) -> tuple[Array, Array]:
    length, kept = x.shape[1], initial.shape[1]
    before = initial if offsets is None else jnp.zeros_like(initial[:1])
    extended = jnp.concatenate([before, x], 1, jnp.result_type(before, x))
    taps = [extended[:, j : j + length] for j in range(kept)]
    if offsets is None:
        return _mix([*taps, x], filters, activates), extended[:, length:].astype(x.dtype)

    def from_state_where_early(sequence: Array, place: Array, otherwise: Array) -> Array:
        """`place` counts from the start of the sequence's initial state."""
        return where_rows(place < kept, initial.at[sequence, place].get(mode="clip"), otherwise)

    own, tail = packing.owners(offsets, length), jnp.arange(kept)
    taps = [from_state_where_early(own.sequence, own.place + j, t[0]) for j, t in enumerate(taps)]
    # Tokens after the last offset may hold anything, and must not reach the filters' gradients.
    y = _mix([where_rows(own.exists, t, 0) for t in (*taps, x[0])], filters, activates)
    final = initial
    if kept:
        sequences, last = jnp.arange(len(initial))[:, None], extended[0, offsets[1:, None] + tail]
        final = from_state_where_early(sequences, jnp.diff(offsets)[:, None] + tail, last)
    return where_rows(own.exists, y, 0)[None], final.astype(x.dtype)


@functools.partial(jax.jit, static_argnames="activates")
def _step(
    x: Array, filters: Operands, pool: Array, slots: Slots, activates: bool
) -> tuple[Array, Array]:
    state = slots.read(pool)
    y = _mix([*jnp.unstack(state, axis=1), x], filters, activates)
    state = jnp.concatenate([state, x[:, None].astype(state.dtype)], 1)[:, 1:]
    return where_rows(slots.is_live, y, 0), slots.write(pool, state)
