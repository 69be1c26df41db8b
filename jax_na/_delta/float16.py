"""Keeps what the chunked kernels round to float16 inside that type's range.

They round the state, its updates and its gradient. All are linear in the values and the initial
state together, or in the cotangents, so a power of two for each key head can move them.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._arrays.float16 import gain_for, largest_finite, times
from jax_na._delta.batch_invariant import NORM_EPSILON
from jax_na._delta.cuda import Mode
from jax_na._delta.packing import without_padding
from jax_na._delta.split import SplitLauncher
from jax_na._transform.operation import KernelPair, Operands

Array = jax.Array

# Powers of two that leave room for sums over a head's channels, and in the backward for products.
_LOG_OF_A_STATE, _LOG_OF_A_STATE_IN_BACKWARD, _LOG_OF_A_COTANGENT = 9, 5, 3


def within_range(launcher: SplitLauncher) -> KernelPair:
    # The kernels would multiply updates by a key's inverse length, which is 1000 for a zero key.
    plain = dataclasses.replace(launcher, qk_l2norm=False)

    def vectors_of(operands: Operands) -> Operands:
        wide = {name: operands[name].astype(jnp.float32) for name in ("query", "key")}
        if not launcher.qk_l2norm:
            return wide
        wide = without_padding(wide, operands.get("offsets"))
        squares = {name: (x * x).sum(-1, keepdims=True) for name, x in wide.items()}
        return {name: x * jax.lax.rsqrt(squares[name] + NORM_EPSILON) for name, x in wide.items()}

    def gain_of(operands: Operands, tokens: Array, states: Array | None, log_target: int) -> Array:
        largest = _largest(operands, tokens, states)
        return gain_for(jax.lax.pmax(largest, launcher.mesh_axes), log_target)

    def prepare(
        operands: Operands, vectors: Operands, log_target: int, most: Array | int = 1
    ) -> tuple[Operands, Array]:
        gain = jnp.minimum(
            gain_of(operands, operands["value"], operands["state"], log_target), most
        )
        given = {name: x.astype(jnp.float16) for name, x in vectors.items()}
        given |= {name: _by_head(operands[name], gain) for name in ("value", "state")}
        return operands | given, gain

    def forward(operands: Operands, with_state: bool) -> tuple[Array, Array]:
        if launcher.mode is not Mode.CHUNKED:  # and so rounds nothing but its output
            return launcher.forward(operands, with_state)
        given, gain = prepare(operands, vectors_of(operands), _LOG_OF_A_STATE)
        out, final = plain.forward(given, with_state)
        return _by_head(out, 1 / gain), _by_head(final, 1 / gain)

    def backward(
        operands: Operands,
        out: Array,
        final: Array,
        d_out: Array,
        d_final: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        raw = {name: operands[name] for name in ("query", "key")}
        vectors, pull_back = jax.vjp(lambda raw: vectors_of(operands | raw), raw)
        boost = gain_of(operands, d_out, d_final, _LOG_OF_A_COTANGENT)
        # The query's and key's gradients carry both factors, so one may undo the other's shrinking.
        most = jnp.maximum(1 / boost, 1)
        given, gain = prepare(operands, vectors, _LOG_OF_A_STATE_IN_BACKWARD, most)
        d_out, d_final = jax.tree.map(lambda x: _by_head(x, boost), (d_out, d_final))
        found = plain.backward(given, out, final, d_out, d_final, wanted)
        found |= {name: found[name].astype(jnp.float32) for name in raw}
        found = {
            name: _by_head(x, 1 / boost if name in ("value", "state") else 1 / boost / gain)
            for name, x in found.items()
        }
        return dict(found | pull_back({name: found[name] for name in raw})[0])

    return KernelPair(forward, backward)


def _largest(operands: Operands, tokens: Array, states: Array | None) -> Array:
    """[batch, key heads], from arrays like the value and the state."""
    largest = largest_finite(without_padding(tokens, operands.get("offsets")), (1, 3))
    if states is not None:
        largest = jnp.maximum(largest, largest_finite(states, (1, 3, 4)))
    batch, _, key_heads, _ = operands["key"].shape
    return largest.reshape(batch, key_heads, -1).max(2)


def _by_head(x: Array, factor: Array) -> Array:
    """`x` is [batch, tokens or sequences, heads or key heads, ...]."""
    repeated = jnp.repeat(factor, x.shape[2] // factor.shape[1], 1)
    return times(x, jnp.expand_dims(repeated, (1, *range(3, x.ndim))))
