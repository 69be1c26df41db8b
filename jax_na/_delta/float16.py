"""Keeps what the chunked kernels round to float16 inside that type's range.

They round the state, its updates and its gradient. All are linear in the values and the initial
state together, or in the cotangents, so a power of two can move them. Each key head of each
sequence or document has its own, so that a large one does not flush a small one to zero.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._arrays.float16 import gain_for, largest_finite, times
from jax_na._delta.batch_invariant import NORM_EPSILON
from jax_na._delta.cuda import Mode
from jax_na._delta.packing import owners, without_padding
from jax_na._delta.split import MeshAxes, SplitLauncher
from jax_na._transform.operation import KernelPair, Operands

Array = jax.Array

# Powers of two that leave room for sums over a head's channels, and in the backward for products.
_LOG_OF_A_STATE, _LOG_OF_A_STATE_IN_BACKWARD, _LOG_OF_A_COTANGENT = 9, 5, 3


class _PerSequence(NamedTuple):
    """A number for each sequence or document and key head, as each kind of array needs it."""

    tokens: Array  # [batch, length or 1, key heads]
    initial: Array  # [batch, sequences, key heads]
    final: Array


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

    def gains_of(operands: Operands, log_target: int, *arrays: Any) -> _PerSequence:
        largest = _largest(operands, launcher.mesh_axes, *arrays)
        return _PerSequence(*(gain_for(x, log_target) for x in largest))

    def prepare(
        operands: Operands, vectors: Operands, log_target: int, most: Sequence[Any] = (1, 1, 1)
    ) -> tuple[Operands, _PerSequence]:
        gains = gains_of(operands, log_target, operands["value"], operands["state"], None)
        gains = _PerSequence(*map(jnp.minimum, gains, most))
        given = {name: x.astype(jnp.float16) for name, x in vectors.items()}
        given["value"] = _by_head(operands["value"], gains.tokens)
        given["state"] = _by_head(operands["state"], gains.initial)
        return operands | given, gains

    def forward(operands: Operands, results: Any) -> tuple[Array, Array]:
        if launcher.mode is not Mode.CHUNKED:  # and so rounds nothing but its output
            return launcher.forward(operands, results)
        given, gains = prepare(operands, vectors_of(operands), _LOG_OF_A_STATE)
        out, final = plain.forward(given, results)
        return _by_head(out, 1 / gains.tokens), _by_head(final, 1 / gains.final)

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
        boosts = gains_of(operands, _LOG_OF_A_COTANGENT, d_out, None, d_final)
        # The query's and key's gradients carry both factors, so one may undo the other's shrinking.
        most = [jnp.maximum(1 / boost, 1) for boost in boosts]
        given, gains = prepare(operands, vectors, _LOG_OF_A_STATE_IN_BACKWARD, most)
        d_final = None if d_final is None else _by_head(d_final, boosts.final)
        found = plain.backward(given, out, final, _by_head(d_out, boosts.tokens), d_final, wanted)
        found |= {name: found[name].astype(jnp.float32) for name in raw}
        factors = {"value": 1 / boosts.tokens, "state": 1 / boosts.initial}
        both = 1 / boosts.tokens / gains.tokens
        found = {name: _by_head(x, factors.get(name, both)) for name, x in found.items()}
        return dict(found | pull_back({name: found[name] for name in raw})[0])

    return KernelPair(forward, backward)


def _largest(
    operands: Operands,
    mesh_axes: MeshAxes,
    tokens: Array,
    initial: Array | None,
    final: Array | None,
) -> _PerSequence:
    """Returns the largest magnitudes in arrays like the value and the two states."""
    offsets, key_heads = operands.get("offsets"), operands["key"].shape[2]

    def of_key_heads(x: Array | None) -> Array:
        if x is None:
            return jnp.zeros((*operands["state"].shape[:2], key_heads), jnp.float32)
        return largest_finite(x.reshape(*x.shape[:2], key_heads, -1), (3,))

    each, first, last = map(of_key_heads, (without_padding(tokens, offsets), initial, final))
    if "starts" in operands:
        return _of_documents(operands["starts"], mesh_axes, each, first, last)
    of_states = jnp.maximum(first, last)
    if offsets is None:
        whole = jax.lax.pmax(jnp.maximum(each.max(1, keepdims=True), of_states), mesh_axes)
        return _PerSequence(whole, whole, whole)
    ids = jax.vmap(lambda own: owners(own, each.shape[1]).sequence)(offsets)
    whole = jnp.maximum(_largest_by_id(each, ids, of_states.shape[1]), of_states)
    return _PerSequence(_look_up(whole, ids), whole, whole)


def _of_documents(
    starts: Array, mesh_axes: MeshAxes, each: Array, first: Array, last: Array
) -> _PerSequence:
    """A shard's first and last documents may go on in other shards, or in the two states."""
    ids = jnp.cumsum(starts, 1, dtype=jnp.int32)
    largest = _largest_by_id(each, ids, ids.shape[1] + 1)
    of_ends = jnp.pad(ids[:, -1:], [(0, 0), (1, 0)])
    ends, breaks = _look_up(largest, of_ends), of_ends > 0
    if mesh_axes:
        ends, breaks = jax.lax.all_gather((ends, breaks), mesh_axes, axis=1, tiled=True)
    ends = ends.at[:, :1].max(first).at[:, -1:].max(last)
    joined = jnp.cumsum(breaks, 1, dtype=jnp.int32)
    ends = _look_up(_largest_by_id(ends, joined, joined.shape[1]), joined)
    own = jax.lax.dynamic_slice_in_dim(
        ends, 2 * jax.lax.axis_index(mesh_axes) if mesh_axes else 0, 2, 1
    )
    largest = jax.vmap(lambda x, at, given: x.at[at].max(given))(largest, of_ends, own)
    return _PerSequence(_look_up(largest, ids), ends[:, :1], ends[:, -1:])


def _largest_by_id(x: Array, ids: Array, count: int) -> Array:
    """Reduces `[batch, n, key heads]` to `[batch, count, key heads]`. The ids never decrease."""
    of_item = functools.partial(jax.ops.segment_max, num_segments=count, indices_are_sorted=True)
    return jnp.maximum(jax.vmap(of_item)(x, ids), 0)


def _look_up(x: Array, ids: Array) -> Array:
    return jnp.take_along_axis(x, ids[..., None], 1, mode="clip")


def _by_head(x: Array, factor: Array) -> Array:
    """`x` is [batch, tokens or sequences, heads or key heads, ...]."""
    repeated = jnp.repeat(factor, x.shape[2] // factor.shape[2], 2)
    return times(x, jnp.expand_dims(repeated, range(3, x.ndim)))
