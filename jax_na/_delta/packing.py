"""Several sequences packed along one axis, as `cu_seqlens` describes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked, where_rows
from jax_na._arrays.checks import integer_array, is_traced
from jax_na._transform.automatic import axes_of, call_partitioned

Array = jax.Array

CHUNK = 64  # tokens


def checked_lengths(lengths: Any, cu_seqlens: Any, x: Array) -> Array | None:
    """Returns the lengths of the rows of `x`, sharded like them. Traced ones are clamped."""
    if lengths is None:
        return None
    if cu_seqlens is not None:
        raise ValueError(
            "lengths and cu_seqlens are both given; pass lengths for a padded batch, or cu_seqlens "
            "for one packed row."
        )
    given, (batch, length) = integer_array("lengths", lengths), x.shape[:2]
    given = broadcast_checked("lengths", given, "[batch]", (batch,))
    if not is_traced(lengths):
        known = np.asarray(lengths)
        if ((known < 0) | (known > length)).any():
            raise ValueError(f"lengths is {known}; each must be from 0 to the length, {length}.")
    (given,) = call_partitioned(lambda n, _: (n.astype(jnp.int32),), [axes_of(x)[:1]], given, x)
    return jnp.clip(given, 0, length)


def each_to_its_length(
    function: Callable[..., Any], lengths: Array, initial: Any, tokens: Sequence[Array]
) -> Any:
    """Gives `function` each row as one packed sequence. The kernels take all rows in one call."""

    def one(length: Array, *row: Array) -> Any:
        *given, state = (x[None] for x in row)
        found = function(*given, initial_state=state, cu_seqlens=jnp.pad(length[None], (1, 0)))
        return tuple(x[0] for x in found)

    return jax.vmap(one)(lengths, *tokens, initial)


def sequence_count(offsets: Array | None, batch: int) -> int:
    return batch if offsets is None else len(offsets) - 1


def chunk_count(length: int, offsets: Array | None) -> int:
    """Counts a batch item's chunks, with those that packed sequences leave unused."""
    return -(-length // CHUNK) if offsets is None else length // CHUNK + offsets.shape[-1] - 1


class Owners(NamedTuple):
    """For each of some numbers, the range between two offsets in which it lies."""

    sequence: Array  # a valid index even where `exists` is False
    place: Array  # within that range
    exists: Array


def owners(offsets: Array, count: int) -> Owners:
    number = jnp.arange(count, dtype=offsets.dtype)
    sequence = jnp.searchsorted(offsets[1:-1], number, side="right")
    place = number - offsets[sequence]
    return Owners(sequence, place, (place >= 0) & (number < offsets[-1]))


def without_padding(arrays: Any, offsets: Array | None) -> Any:
    """Zeroes the tokens of arrays [batch, length, ...] that belong to no sequence.

    `offsets` may have a batch axis. Those tokens may hold anything, and a zero gradient times NaN
    would be NaN.
    """
    if offsets is None:
        return arrays
    bounds = jnp.atleast_2d(offsets)

    def clear(x: Array) -> Array:
        token = jnp.arange(x.shape[1], dtype=bounds.dtype)[None]
        return where_rows((bounds[:, :1] <= token) & (token < bounds[:, -1:]), x, 0)

    return jax.tree.map(clear, arrays)


def take_rows(x: Array, *indices: Array) -> Array:
    """Returns `x[indices]`, with each index clamped.

    The clamp is explicit, so that checkify sees it.
    """
    clamped = (jnp.clip(i, 0, size - 1) for i, size in zip(indices, x.shape, strict=False))
    return x[tuple(jnp.broadcast_arrays(*clamped))]
