"""The convolution in plain jnp, and the states that every route leaves."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_na._arrays.broadcasting import where_rows
from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._delta import packing
from jax_na._delta.batch_invariant import product, widened
from jax_na._delta.packing import take_rows
from jax_na._delta.pool import Paging, token_by_token
from jax_na._transform.operation import Operands

Array = jax.Array


def _mix(taps: Sequence[Array], filters: Operands, activates: bool) -> Array:
    """`taps` are the inputs, oldest first. The last is `x` itself."""
    dtype = promoted_dtype(taps[-1], filters["weight"])
    wide = compute_dtype(taps[-1].astype(dtype))
    y = widened(filters["bias"], wide) if "bias" in filters else jnp.zeros((), wide)
    y = jnp.broadcast_to(y, taps[-1].shape)
    for j, tap in enumerate(taps):
        y += product(widened(tap, wide), widened(filters["weight"][:, j], wide))
    return (jax.nn.silu(y) if activates else y).astype(dtype)


def _from_state_where_early(
    initial: Array, sequence: Array, place: Array, otherwise: Array
) -> Array:
    """`place` counts from the start of the sequence's initial state."""
    return where_rows(
        place < initial.shape[1],
        take_rows(initial, sequence, place).astype(otherwise.dtype),
        otherwise,
    )


@functools.partial(jax.jit, static_argnames="activates")
def outputs(
    x: Array,
    filters: Operands,
    initial: Array,
    offsets: Array | None,
    reach: Array | None,
    activates: bool,
) -> Array:
    length, kept = x.shape[1], initial.shape[1]
    before = initial if offsets is None else jnp.zeros_like(initial[:1])
    extended = jnp.concatenate([a.astype(promoted_dtype(before, x)) for a in (before, x)], 1)
    taps = [extended[:, j : j + length] for j in range(kept)]
    if reach is not None:
        taps = [where_rows(reach >= kept - j, tap, 0) for j, tap in enumerate(taps)]
    if offsets is None:
        return _mix([*taps, x], filters, activates)
    own = packing.owners(offsets, length)
    taps = [
        _from_state_where_early(initial, own.sequence, own.place + j, t[0])
        for j, t in enumerate(taps)
    ]
    # Tokens after the last offset may hold anything, and must not reach the filters' gradients.
    y = _mix([where_rows(own.exists, t, 0) for t in (*taps, x[0])], filters, activates)
    return where_rows(own.exists, y, 0)[None]


@jax.jit
def final_states(
    x: Array, initial: Array, offsets: Array | None, reach: Array | None
) -> tuple[Array]:
    length, kept, initial = x.shape[1], initial.shape[1], initial.astype(x.dtype)
    if offsets is None:
        last = jnp.concatenate([initial[:, length:], x[:, max(length - kept, 0) :]], 1)
        if reach is None or not length:
            return (last,)
        return (
            where_rows(jnp.arange(kept, dtype=reach.dtype)[None, ::-1] <= reach[:, -1:], last, 0),
        )
    if not kept or not length:
        return (initial,)
    sequences, tail = jnp.arange(len(initial))[:, None], jnp.arange(kept, dtype=offsets.dtype)[None]
    last = take_rows(x[0], offsets[1:, None] + tail - kept)
    return (_from_state_where_early(initial, sequences, jnp.diff(offsets)[:, None] + tail, last),)


def step(
    convolve: Callable[[Array, Operands, Array], Array],
    x: Array,
    filters: Operands,
    pool: Array,
    paging: Paging,
) -> tuple[Array, Array]:
    """Gives each token to `convolve` as a sequence of its own, with the inputs before it."""

    def advance(state: Array, token: Array) -> tuple[Array, Array]:
        return jnp.concatenate([state, token[:, None].astype(state.dtype)], 1)[:, 1:], state

    states, pool = token_by_token(advance, pool, paging, x)
    is_live = paging.after.is_live
    tokens, states = (
        jax.lax.collapse(a, 0, is_live.ndim) for a in (where_rows(is_live, x, 0), states)
    )
    y = convolve(tokens[:, None], filters, states)
    return where_rows(is_live, y.reshape(x.shape), 0), pool
