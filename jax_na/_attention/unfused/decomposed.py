"""The unfused operations in plain jnp. They take one slot at a time, to save memory."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention.patterns.axes import WindowAxis
from jax_na._attention.patterns.slots import key_in_slot

Array = jax.Array


def _in_slot(
    key: Array, heads: int, axes: Sequence[WindowAxis], number: Array
) -> tuple[Array, Array]:
    """Returns each query's key [batch, tokens, heads, dim] or zeros, and whether it has one."""
    slot = jnp.unravel_index(number, [x.whole.kernel_size for x in axes])
    holds = jnp.ones(1, bool)
    for a, axis in enumerate(axes):
        position, own = key_in_slot(axis, slot[a])
        key = jnp.take(key, position, axis=1 + a, mode="clip")
        holds = (holds[:, None] & own[None]).ravel()
    own_keys = jnp.where(holds[None, :, None, None], _flat(key), 0)
    return jnp.repeat(own_keys, heads // key.shape[-2], 2), holds[None, :, None]


def _flat(x: Array) -> Array:
    """Widened, with one axis of tokens. jaxlib 0.10.2 crashes on some CPUs in sums over 7 axes."""
    return jax.lax.collapse(x, 1, x.ndim - 2).astype(compute_dtype(x))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def logits(
    query: Array, key: Array, axes: tuple[WindowAxis, ...], slots: int, scale: float
) -> Array:
    """Returns [batch, *grid, heads, slots]."""
    queries, keys = _flat(query) * scale, key.astype(compute_dtype(key))

    @jax.checkpoint
    def in_slot(number: Array) -> Array:
        near, holds = _in_slot(keys, query.shape[-2], axes, number)
        return jnp.where(holds, (queries * near).sum(-1), -jnp.inf).astype(query.dtype)

    found = jax.lax.map(in_slot, jnp.arange(slots))
    return jnp.moveaxis(found, 0, -1).reshape(*query.shape[:-1], slots)


@functools.partial(jax.jit, static_argnums=2)
def apply(weights: Array, value: Array, axes: tuple[WindowAxis, ...]) -> Array:
    """`weights` is [batch, *grid, heads, slots]."""
    flat, values = _flat(weights), value.astype(compute_dtype(value))

    @jax.checkpoint
    def term(number: Array, weight: Array) -> Array:
        near, holds = _in_slot(values, weights.shape[-2], axes, number)
        return jnp.where(holds, weight, 0)[..., None] * near

    slots = jnp.arange(weights.shape[-1]), jnp.moveaxis(flat, -1, 0)
    zeros = jnp.zeros_like(flat, shape=(*flat.shape[:-1], value.shape[-1]))
    total, _ = jax.lax.scan(lambda total, slot: (total + term(*slot), None), zeros, slots)
    return total.reshape(*weights.shape[:-1], -1).astype(value.dtype)
