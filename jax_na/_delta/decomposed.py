"""The decomposed route: plain jnp for any size, dtype and platform."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.broadcasting import where_rows
from jax_na._arrays.dtypes import compute_dtype
from jax_na._delta import chunked, recurrent
from jax_na._delta.batch_invariant import normalized, product, widened
from jax_na._delta.packing import without_padding
from jax_na._delta.pool import Paging, token_by_token
from jax_na._transform.operation import Operands

Array = jax.Array


def _prepared(tokens: Operands, scale: Any, qk_l2norm: bool) -> Operands:
    """Widens the tokens, repeats query and key for each value head, and scales the query."""
    dtype = compute_dtype(tokens["value"])
    wide = {name: widened(x, dtype) for name, x in tokens.items()}
    for name in ("query", "key"):
        x = normalized(wide[name]) if qk_l2norm else wide[name]
        wide[name] = jnp.repeat(x, wide["value"].shape[-2] // x.shape[-2], -2)
    return wide | {"query": product(wide["query"], jnp.asarray(scale, dtype))}


@jax.custom_jvp
def _token_by_token(tokens: Operands, initial: Array, offsets: Array | None) -> Any:
    return recurrent.run(tokens, initial, offsets)


@_token_by_token.defjvp
def _differentiate_in_chunks(primals: Any, tangents: Any) -> Any:
    """Differentiating the recurrence itself would be far slower."""
    in_chunks = functools.partial(chunked.run, offsets=primals[2])
    return _token_by_token(*primals), jax.jvp(in_chunks, primals[:2], tangents[:2])[1]


@functools.partial(jax.jit, static_argnames=("qk_l2norm", "batch_invariant"))
def run(
    tokens: Operands,
    scale: Any,
    initial: Array,
    offsets: Array | None,
    qk_l2norm: bool,
    batch_invariant: bool,
) -> tuple[Array, Array]:
    rule: Any = _token_by_token if batch_invariant else chunked.run
    out, final = rule(
        _prepared(without_padding(tokens, offsets), scale, qk_l2norm), initial, offsets
    )
    return out.astype(tokens["value"].dtype), final


@functools.partial(jax.jit, static_argnames="qk_l2norm")
def run_carefully(
    tokens: Operands, scale: Any, initial: Array, qk_l2norm: bool
) -> tuple[Array, Array]:
    """Goes token by token, also when differentiated, so no NaN passes a gate of -inf."""
    out, final = recurrent.run_in_pieces(_prepared(tokens, scale, qk_l2norm), initial)
    return out.astype(tokens["value"].dtype), final


@functools.partial(jax.jit, static_argnames="qk_l2norm")
def step(
    tokens: Operands, scale: Any, pool: Array, paging: Paging, qk_l2norm: bool
) -> tuple[Array, Array]:
    def advance(states: Array, token: Operands) -> tuple[Array, Array]:
        return recurrent.advance(states, _prepared(token, scale, qk_l2norm))

    out, pool = token_by_token(advance, pool, paging, tokens)
    return where_rows(paging.after.is_live, out, 0).astype(tokens["value"].dtype), pool
