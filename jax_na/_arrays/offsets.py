"""Checks `cu_seqlens`, which describes several sequences that are packed along one axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.checks import integer_array, is_traced
from jax_na._arrays.symbolic import check_known


def checked_offsets(cu_seqlens: Any, batch: int, length: int) -> jax.Array | None:
    """Returns offsets in order and inside the array.

    Traced ones cannot be refused, so they are clamped.
    """
    if cu_seqlens is None:
        return None
    offsets = integer_array("cu_seqlens", cu_seqlens)
    check_known("cu_seqlens", offsets.shape, 0)
    if offsets.ndim != 1 or len(offsets) < 2:
        raise ValueError(f"cu_seqlens has shape {offsets.shape}; it must be [sequences + 1].")
    if batch != 1:
        raise ValueError(
            f"the batch is {batch}; with cu_seqlens, pack all sequences into one item."
        )
    if not is_traced(cu_seqlens):
        known = np.asarray(cu_seqlens).astype(np.int64)
        if known[0] != 0 or known[-1] > length or (np.diff(known) < 0).any():
            raise ValueError(
                f"cu_seqlens is {known}; it must start at 0, never decrease, and end at or before "
                f"the length, {length}."
            )
    return jax.lax.cummax(jnp.clip(offsets.astype(jnp.int32), 0, length))
