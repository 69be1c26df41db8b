"""The rule in chunks of tokens, as matrix products. docs/delta.md has the formulas."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._delta import packing
from jax_na._delta.packing import CHUNK, take_rows, where_rows
from jax_na._transform.operation import Operands

Array = jax.Array

_ROW, _COLUMN = np.indices((CHUNK, CHUNK)).reshape(2, 1, 1, CHUNK, CHUNK)
_exact_matmul = functools.partial(jnp.matmul, precision="highest")


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Of 1 + `lower`, which is strictly lower triangular, by doubling the inverted blocks."""
    inverse = (_ROW == _COLUMN).astype(lower.dtype) - jnp.where(_ROW ^ _COLUMN == 1, lower, 0)
    for level in range(1, CHUNK.bit_length() - 1):
        between = jnp.where((_ROW ^ _COLUMN) >> level == 1, lower, 0)
        inverse -= _exact_matmul(_exact_matmul(inverse, between), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_exact_matmul(_exact_matmul(inverse, *tangents), inverse)


def _advance(state: Array, chunk: Operands, precision: Any) -> tuple[Array, Array]:
    """`chunk` holds arrays [batch, heads, CHUNK, ...]. Tokens of zeros leave the state alone."""
    matmul = functools.partial(jnp.matmul, precision=precision)
    query, key = chunk["query"], chunk["key"]
    g, beta = chunk["g"][..., None], chunk["beta"][..., None]
    # Each pair sums its own gates. A difference of running sums would lose weak gates that come
    # after strong ones, and be NaN after -inf.
    between = jnp.cumsum(jnp.where(_ROW > _COLUMN, g, 0), -2)
    decay, from_start = jnp.where(_ROW >= _COLUMN, jnp.exp(between), 0), jnp.exp(jnp.cumsum(g, -2))
    lower = jnp.where(_ROW > _COLUMN, beta * decay * matmul(key, key.mT), 0)
    updates = matmul(_inverse(lower), beta * (chunk["value"] - from_start * matmul(key, state)))
    out = from_start * matmul(query, state) + matmul(decay * matmul(query, key.mT), updates)
    return from_start[..., -1:, :] * state + matmul(key.mT * decay[..., -1:, :], updates), out


def run(
    tokens: Operands, initial: Array, offsets: Array | None, precision: Any
) -> tuple[Array, Array]:
    """The outputs [batch, length, heads, value_dim] and the final states."""
    advance = jax.checkpoint(functools.partial(_advance, precision=precision), prevent_cse=False)
    if offsets is not None:
        return _run_packed(advance, {name: x[0] for name, x in tokens.items()}, initial, offsets)
    batch, length = tokens["g"].shape[:2]

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(
            x.reshape(batch, x.shape[1] // CHUNK, CHUNK, *x.shape[2:]), (1, 2), (0, 3)
        )

    final, out = jax.lax.scan(advance, initial, jax.tree.map(in_chunks, tokens))
    return jax.lax.collapse(jnp.moveaxis(out, (0, 3), (1, 2)), 1, 3)[:, :length], final


def _run_packed(
    advance: Any, tokens: Operands, initial: Array, offsets: Array
) -> tuple[Array, Array]:
    """Chunks restart at each sequence, which costs at most one more chunk for each."""
    length, counts = len(tokens["g"]), -(-jnp.diff(offsets) // CHUNK)
    chunk_offsets = jnp.cumulative_sum(counts, include_initial=True)
    chunks = packing.owners(chunk_offsets, length // CHUNK + min(len(counts), length))
    within = jnp.arange(CHUNK, dtype=offsets.dtype)[None]
    places = (offsets[chunks.sequence] + CHUNK * chunks.place)[:, None] + within
    inside = places < offsets[chunks.sequence + 1][:, None]

    def in_chunks(x: Array) -> Array:
        return where_rows(inside, take_rows(x, places), 0).swapaxes(1, 2)[:, None]

    def advance_or_restart(state: Array, step: Any) -> tuple[Array, Any]:
        chunk, restarts, given = step
        state, out = advance(jnp.where(restarts, given, state)[None], chunk)
        return state[0], (state[0], out[0])

    steps = jax.tree.map(in_chunks, tokens), chunks.place == 0, initial[chunks.sequence]
    _, (states, out) = jax.lax.scan(advance_or_restart, initial[0], steps)
    own = packing.owners(offsets, length)
    out = jax.lax.collapse(out.swapaxes(1, 2), 0, 2)
    out = take_rows(out, CHUNK * chunk_offsets[own.sequence] + own.place)
    final = where_rows(counts > 0, take_rows(states, chunk_offsets[1:] - 1), initial)
    return where_rows(own.exists, out, 0)[None], final
