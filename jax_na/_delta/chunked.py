"""The rule in chunks of tokens, as matrix products. docs/delta.md has the formulas."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import where_rows
from jax_na._delta import packing
from jax_na._delta.packing import CHUNK, take_rows
from jax_na._transform.operation import Operands

Array = jax.Array

_ROW, _COLUMN = np.indices((CHUNK, CHUNK)).reshape(2, 1, 1, CHUNK, CHUNK)
# TF32 would round the state in every chunk, and with no decay those errors add up.
_matmul = functools.partial(jnp.matmul, precision="highest")
_NO_MEMORY = -1e4  # a gate that is as good as -inf, but gives 0 in a product with 0


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Inverts 1 + `lower`, which is strictly lower triangular, by doubling the inverted blocks."""
    inverse = (_ROW == _COLUMN).astype(lower.dtype) - jnp.where(_ROW ^ _COLUMN == 1, lower, 0)
    for level in range(1, CHUNK.bit_length() - 1):
        between = jnp.where((_ROW ^ _COLUMN) >> level == 1, lower, 0)
        inverse -= _matmul(_matmul(inverse, between), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_matmul(_matmul(inverse, *tangents), inverse)


class _Decays(NamedTuple):
    """The decays between a chunk's tokens.

    None is a difference of running sums of gates, which would lose weak gates that come after
    strong ones, and be NaN after -inf.
    """

    with_keys: Callable[[Array], Array]  # a token's products with the keys up to it, decayed
    from_start: Array  # through each token
    to_end: Array  # after each token


def _of_heads(g: Array, key: Array) -> _Decays:
    between = jnp.cumsum(jnp.where(_ROW > _COLUMN, g, 0), -2)
    decay = jnp.where(_ROW >= _COLUMN, jnp.exp(between), 0)
    from_start = jnp.exp(jnp.cumsum(g, -2))
    return _Decays(lambda x: decay * _matmul(x, key.mT), from_start, decay[..., -1:, :].mT)


def _of_channels(g: Array, key: Array) -> _Decays:
    """Two tokens lie in the two halves of one aligned block, and their decay is split there.

    A token in the later half takes the gates from that half's start through itself, and one in the
    earlier half those after itself. Both factors are at most 1.
    """
    level = np.arange(CHUNK.bit_length() - 1).reshape(-1, 1, 1, 1, 1)
    apart = (_ROW ^ _COLUMN)[None] >> level
    is_earlier = _COLUMN <= _ROW
    spans = (apart == 0) & ((_ROW[None] >> level & 1 == 1) == is_earlier[None])
    spans = np.concatenate([spans, [is_earlier, ~is_earlier]])
    factors = jnp.exp(_matmul(spans.astype(g.dtype), jnp.maximum(g, _NO_MEMORY)[None]))

    def with_keys(x: Array) -> Array:
        levels = _matmul(factors[:-2] * x[None], (factors[:-2] * key[None]).mT)
        below = jnp.where((apart == 1) & is_earlier[None], levels, 0).sum(0)
        return jnp.where(_ROW == _COLUMN, (x * key).sum(-1, keepdims=True), below)

    return _Decays(with_keys, factors[-2], factors[-1])


def _advance(state: Array, chunk: Operands) -> tuple[Array, Array]:
    """`chunk` holds arrays [batch, heads, CHUNK, ...]. Tokens of zeros leave the state alone."""
    query, key, g, beta = chunk["query"], chunk["key"], chunk["g"], chunk["beta"][..., None]
    decays = _of_heads if g.shape[-1] == 1 else _of_channels
    with_keys, from_start, to_end = decays(g, key)
    lower = jnp.where(_ROW > _COLUMN, beta * with_keys(key), 0)
    updates = _matmul(_inverse(lower), beta * (chunk["value"] - _matmul(from_start * key, state)))
    out = _matmul(from_start * query, state) + _matmul(with_keys(query), updates)
    return from_start[..., -1:, :].mT * state + _matmul((to_end * key).mT, updates), out


def _advance_causally(state: Array, chunk: Operands) -> tuple[Array, Array]:
    """Like `_advance`, whose products would carry a token's NaN to the tokens before it."""
    usable = {name: jnp.isfinite(chunk[name]) for name in ("key", "value", "beta")}
    usable["g"] = chunk["g"] < jnp.inf
    cleared = {name: jnp.where(x, chunk[name], 0) for name, x in usable.items()}
    is_usable = usable["beta"] & usable["key"].all(-1) & usable["value"].all(-1)
    is_spoiled = (~(is_usable & usable["g"].all(-1))[..., None, :] & (_COLUMN <= _ROW)).any(-1)
    # A product, unlike a selection, lets the NaN show in the gradients too.
    factor = jnp.where(is_spoiled, jnp.nan, 1).astype(state.dtype)[..., None]
    state, out = _advance(state, chunk | cleared)
    return state * factor[..., -1:, :], out * factor


def run(tokens: Operands, initial: Array, offsets: Array | None) -> tuple[Array, Array]:
    """Returns the outputs [batch, length, heads, value_dim] and the final states."""
    advance = jax.checkpoint(_advance_causally, prevent_cse=False)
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
    chunk_offsets = jnp.cumulative_sum(counts, dtype=counts.dtype, include_initial=True)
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
