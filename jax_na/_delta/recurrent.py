"""The rule one token at a time. Decoding and `batch_invariant=True` share this arithmetic."""

import math

import jax
import jax.numpy as jnp

from jax_na._delta import packing
from jax_na._delta.batch_invariant import invariant_sum, product
from jax_na._transform.operation import Operands

Array = jax.Array


def advance(state: Array, token: Operands) -> tuple[Array, Array]:
    """Returns the next state [..., key_dim, value_dim] and the output.

    The query is scaled already.
    """
    key = token["key"][..., None]
    decay = jnp.exp(token["g"])[..., None]
    decayed = product(jnp.where(decay == 0, 0, state), decay)  # since zero times NaN is NaN
    error = token["value"][..., None, :] - invariant_sum(product(decayed, key), -2)
    state = decayed + product(key, product(token["beta"][..., None, None], error))
    return state, invariant_sum(product(state, token["query"][..., None]), -2)[..., 0, :]


def run(tokens: Operands, initial: Array, offsets: Array | None) -> tuple[Array, Array]:
    """Returns the outputs [batch, length, heads, value_dim] and the final states."""
    tokens = {name: x.swapaxes(0, 1) for name, x in tokens.items()}
    if offsets is None:
        final, out = jax.lax.scan(advance, initial, tokens)
        return out.swapaxes(0, 1), final

    def advance_owner(states: Array, step: tuple[Operands, packing.Owners]) -> tuple[Array, Array]:
        token, owner = step
        before = jax.lax.dynamic_slice_in_dim(states, owner.sequence, 1)
        after, out = advance(before, token)
        after, out = jnp.where(owner.exists, after, before), jnp.where(owner.exists, out, 0)
        return jax.lax.dynamic_update_slice_in_dim(states, after, owner.sequence, 0), out

    final, out = jax.lax.scan(
        advance_owner, initial, (tokens, packing.owners(offsets, len(tokens["g"])))
    )
    return out.swapaxes(0, 1), final


def run_in_pieces(tokens: Operands, initial: Array) -> tuple[Array, Array]:
    """Like `run`, for JAX to differentiate. It keeps twice the root of the length in states."""
    length = tokens["g"].shape[1]
    size = math.isqrt(length)

    def in_pieces(x: Array) -> Array:
        x = jnp.pad(x.swapaxes(0, 1), [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(len(x) // size, size, *x.shape[1:])

    @jax.checkpoint
    def advance_through(state: Array, piece: Operands) -> tuple[Array, Array]:
        return jax.lax.scan(jax.checkpoint(advance), state, piece)

    final, out = jax.lax.scan(advance_through, initial, jax.tree.map(in_pieces, tokens))
    return jax.lax.collapse(out, 0, 2)[:length].swapaxes(0, 1), final
