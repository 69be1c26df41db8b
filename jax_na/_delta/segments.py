"""Documents that share a row, as `segment_ids` marks them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import id_array
from jax_na._transform.automatic import axes_of, call_partitioned

Array = jax.Array


def checked_reach(segment_ids: Any, cu_seqlens: Any, tokens: Array, most: int) -> Array | None:
    """Counts the tokens before each one, up to `most`, that belong to its document.

    A row's first document goes on before the row. `tokens` is an array [batch, length, ...].
    """
    if segment_ids is None:
        return None
    if cu_seqlens is not None:
        raise ValueError(
            "segment_ids and cu_seqlens are both given; pass segment_ids to train on packed rows, "
            "or cu_seqlens to keep a state for each sequence."
        )
    ids = id_array("segment_ids", segment_ids)
    ids = broadcast_checked("segment_ids", ids, "[batch, length]", tokens.shape[:2])
    (reach,) = call_partitioned(functools.partial(_reach, most=most), [axes_of(tokens)[:2]], ids)
    return jnp.asarray(reach)


@functools.partial(jax.jit, static_argnames="most")
def _reach(ids: Array, most: int) -> tuple[Array]:
    position = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    reach, unbroken = jnp.zeros_like(ids, jnp.int32), jnp.ones_like(ids, bool)
    for back in range(1, most + 1):
        # A pad moves only the shifted entries between the shards of a row.
        earlier = jax.lax.pad(ids, jnp.zeros((), ids.dtype), [(0, 0, 0), (back, -back, 0)])
        unbroken &= (earlier == ids) | (position < back)
        reach += unbroken.astype(jnp.int32)
    return (reach,)
