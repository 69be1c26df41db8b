"""The rule of every function: an axis of the batch or the heads may have size 1."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.checks import check_shape
from jax_na._arrays.dtypes import broadcast

Array = jax.Array


def broadcast_if_shared(x: Array, shape: tuple[int, ...], shared: Sequence[int]) -> Array:
    """Gives `x` this shape if it differs only by having size 1 on some of the `shared` axes."""
    fits = x.ndim == len(shape) and all(
        size == full or (size == 1 and axis in shared)
        for axis, (size, full) in enumerate(zip(x.shape, shape, strict=True))
    )
    return broadcast(x, shape) if fits and x.shape != shape else x


def broadcast_checked(
    name: str, x: Array, axes: str, shape: tuple[int, ...], shared: Sequence[int] = (0,)
) -> Array:
    """Like `broadcast_if_shared`, but any other difference is an error, in which `axes` spells out
    the shape.
    """
    x = broadcast_if_shared(x, shape, shared)
    check_shape(name, x, axes, shape)
    return x


def with_all_axes(name: str, x: Array, axes: str, full: tuple[int, ...]) -> Array:
    """Returns `x` with as many axes as `full`, to which it must broadcast as in NumPy."""
    shape = (1,) * (len(full) - x.ndim) + x.shape
    if len(shape) > len(full) or any(a not in (1, b) for a, b in zip(shape, full, strict=True)):
        raise ValueError(f"{name} has shape {x.shape}; it must broadcast to {axes}, here {full}.")
    return jnp.expand_dims(x, range(len(full) - x.ndim))


def broadcast_together(arrays: dict[str, Array], axis: int) -> dict[str, Array]:
    """Where this axis has size 1, it gets the size that the other arrays agree on, if they do."""
    if not all(-x.ndim <= axis < x.ndim for x in arrays.values()):
        return arrays
    sizes = {x.shape[axis] for x in arrays.values()} - {1}
    if len(sizes) != 1:
        return arrays

    def widened(x: Array) -> Array:
        own = axis % x.ndim
        return broadcast_if_shared(x, (*x.shape[:own], *sizes, *x.shape[own + 1 :]), [own])

    return {name: widened(x) for name, x in arrays.items()}


def broadcast_vectors(arrays: dict[str, Array], lead: str = "query") -> dict[str, Array]:
    """Broadcasts the batch and heads of "query", "key" and "value", each [batch, ..., heads, dim].

    Each head of the others serves a group of the `lead`'s heads, so if both have one, it stays one.
    """
    arrays = broadcast_together(arrays, 0)
    arrays = arrays | broadcast_together({n: x for n, x in arrays.items() if n != lead}, -2)
    return broadcast_together(arrays, -2) if arrays[lead].shape[-2:-1] == (1,) else arrays


def where_rows(condition: Array, x: Array, otherwise: Any) -> Array:
    """Like `jnp.where`, with a `condition` on the leading axes of `x`."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, otherwise)
