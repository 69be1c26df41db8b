"""Several sequences packed along one axis, as `cu_seqlens` describes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core.arguments import integer_array

Array = jax.Array

CHUNK = 64  # tokens


def checked_offsets(cu_seqlens: Any, batch: int, length: int) -> Array | None:
    """Offsets in order, inside the array. Traced ones cannot be refused, so they are clamped."""
    if cu_seqlens is None:
        return None
    offsets = integer_array("cu_seqlens", cu_seqlens)
    if offsets.ndim != 1 or len(offsets) < 2:
        raise ValueError(f"cu_seqlens has shape {offsets.shape}; it must be [sequences + 1].")
    if batch != 1:
        raise ValueError(
            f"the batch is {batch}; with cu_seqlens, pack all sequences into one item."
        )
    if not isinstance(cu_seqlens, jax.core.Tracer):
        known = np.asarray(cu_seqlens).astype(np.int64)
        if known[0] != 0 or known[-1] > length or (np.diff(known) < 0).any():
            raise ValueError(
                f"cu_seqlens is {known}; it must start at 0, never decrease, and end at or before "
                f"the length, {length}."
            )
    return jax.lax.cummax(jnp.clip(offsets.astype(jnp.int32), 0, length))


def sequence_count(offsets: Array | None, batch: int) -> int:
    return batch if offsets is None else len(offsets) - 1


def chunk_count(length: int, offsets: Array | None) -> int:
    """Of each batch item, as `Packing` in csrc/delta/packing.h counts them."""
    return -(-length // CHUNK) if offsets is None else length // CHUNK + offsets.shape[-1] - 1


class Owners(NamedTuple):
    """Of each of some numbers: the range between offsets in which it lies."""

    sequence: Array  # a valid index even where `exists` is False
    place: Array  # within that range
    exists: Array


def owners(offsets: Array, count: int) -> Owners:
    number = jnp.arange(count)
    sequence = jnp.searchsorted(offsets[1:-1], number, side="right")
    place = number - offsets[sequence]
    return Owners(sequence, place, (place >= 0) & (number < offsets[-1]))


def where_rows(condition: Array, x: Array, otherwise: Any) -> Array:
    """`condition` belongs to the leading axes of `x`."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, otherwise)
