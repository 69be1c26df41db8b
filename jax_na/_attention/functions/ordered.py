"""A gather whose gradient has the same bits on every run.

On a GPU, XLA adds up the gradients of a repeated index with atomics, in any order.
"""

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype

Array = jax.Array

_MOST_COMPARED = 128  # entries of a table that are each compared with every index


def take(table: Array, index: Array) -> Array:
    """Returns `table[index]`, for indices within its first axis."""
    is_float = jnp.issubdtype(table.dtype, jnp.floating)
    return _take_floats(table, index) if is_float else _gather(table, index)


def _gather(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="clip", wrap_negative_indices=False)


@jax.custom_jvp
def _take_floats(table: Array, index: Array) -> Array:
    return _gather(table, index)


@_take_floats.defjvp
def _take_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Reverse mode transposes these steps, and each of them then adds in a fixed order."""
    (table, index), wide = primals, tangents[0].astype(compute_dtype(tangents[0]))
    in_order = _by_comparing if len(table) <= _MOST_COMPARED else _by_sorting
    found = jax.lax.platform_dependent(
        wide.reshape(len(wide), -1), index.ravel(), cpu=_gather, default=in_order
    )
    out = _take_floats(table, index)
    return out, found.reshape(out.shape).astype(out.dtype)


def _by_comparing(table: Array, index: Array) -> Array:
    matches = jnp.arange(len(table), dtype=index.dtype)[:, None, None] == index[None, None]
    return jnp.where(matches, table[..., None], 0).sum(0).T


def _by_sorting(table: Array, index: Array) -> Array:
    """Reads each entry once, for the first of its sorted indices, and copies it to the others."""
    index, order = jax.lax.sort_key_val(index, jnp.arange(len(index), dtype=jnp.int32))

    def earlier(x: Array, step: int, fill: int) -> Array:
        return jnp.pad(x[:-step], [(step, 0)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)

    firsts = jnp.where(index == earlier(index, 1, -1), len(table), index)
    found = table.at[firsts].get(mode="fill", fill_value=0)
    for step in (1 << power for power in range((len(index) - 1).bit_length())):
        found += jnp.where((index == earlier(index, step, -1))[:, None], earlier(found, step, 0), 0)
    return jnp.zeros_like(found).at[order].set(found, unique_indices=True)
