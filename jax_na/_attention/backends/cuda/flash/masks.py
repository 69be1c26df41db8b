"""Packs arrays of pairs into bits, and finds the blocks that masks leave empty or full."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash.records import GROUP_ROWS

Array = jax.Array


def as_bits(pairs: Array, columns: int) -> Array:
    """Turns bool [batch, heads, rows, all columns] into words [batch, heads, rows, boxes, n]."""
    *leading, length = pairs.shape
    if length == 1:
        pairs = jnp.broadcast_to(pairs, (*leading, columns))
    words = _in_runs(pairs, 3, columns).reshape(*leading, -1, columns // 32, 32)
    places = jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 1, 1, 1, 32)
    return (words.astype(jnp.uint32) << places).sum(-1, jnp.uint32)


def occupancy(masks: Sequence[Array], columns: int) -> Array:
    """Returns uint8 [batch, heads, groups of rows, boxes]: 0 if empty, 1 if partial and 2 if full.

    A mask is bool [batch, heads, rows, all columns], or else its `as_bits`.
    """

    def of_one(mask: Array) -> Array:
        full = jnp.uint32(2**32 - 1)
        if mask.dtype == jnp.bool_:
            mask, full = _in_runs(mask, 3, columns), jnp.bool_(True)
        groups = _in_runs(mask, 2, GROUP_ROWS)
        some, every = groups.astype(bool).any((3, 5)), (groups == full).all((3, 5))
        return some.astype(jnp.uint8) + every.astype(jnp.uint8)

    return functools.reduce(jnp.minimum, map(of_one, masks))


def _in_runs(x: Array, axis: int, size: int) -> Array:
    """Splits an axis into runs of `size`, and pads the last with zeros. A shared axis stays so."""
    size = 1 if x.shape[axis] == 1 else size
    x = jnp.pad(x, [(0, -n % size * (a == axis)) for a, n in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
