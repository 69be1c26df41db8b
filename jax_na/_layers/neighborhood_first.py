"""Keeps the first frames visible to all later ones, for the layer's option `keep_first`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.placed import Place
from jax_na._layers.neighborhood_masks import Masks
from jax_na._ops.neighborhood_lengths import checked_lengths, tokens_inside
from jax_na._ops.neighborhood_places import FURTHEST
from jax_na._runtime.custom_call import round_up

Array = jax.Array


def attend_beside_first(
    attend: Callable[..., Array],
    vectors: Sequence[Array],
    masks: Masks,
    additional: dict[str, Any],
    kept: int,
    block: int,
    index: Array | int,
) -> Array:
    """Later queries see those frames as additional keys, which their windows leave out.

    The first frames' own queries keep their windows. All queries start at `index`, and come in
    blocks of so many positions.
    """
    query, key, value = vectors
    grid = query.shape[1:-2]
    if key.shape[1] <= kept:
        return attend(*vectors, **masks._asdict(), **additional)
    is_later = _along_first_axis(jnp.arange(key.shape[1]) >= kept, len(grid) + 1)
    shown = jnp.ones(key.shape[:-2], bool) if masks.key_mask is None else masks.key_mask
    of_later = masks._replace(key_mask=shown & is_later)._asdict()
    first = key[:, :kept], value[:, :kept], _shown_of_first(shown[:, :kept], masks.grid_lengths)
    out = attend(*vectors, **of_later, **_joined(additional, first, len(grid)))

    def with_first(out: Array) -> Array:
        count = min(round_up(kept, block), grid[0])
        own = masks.resized(grid, [count - grid[0], *[0] * len(grid[1:])])._asdict()
        found = attend(query[:, :count], key, value, **own, **additional)
        is_first = _along_first_axis(index + jnp.arange(count) < kept, out.ndim)
        return jnp.concatenate([jnp.where(is_first, found, out[:, :count]), out[:, count:]], 1)

    if isinstance(index, jax.core.Tracer):
        return jnp.asarray(jax.lax.cond(index < kept, with_first, lambda out: out, out))
    return with_first(out) if int(index) < kept else out


def _along_first_axis(x: Array, ndim: int) -> Array:
    return x.reshape(1, -1, *[1] * (ndim - 2))


def _shown_of_first(shown: Array, grid_lengths: Any) -> Array:
    if grid_lengths is None:
        return shown
    batch, *grid = shown.shape
    lengths = checked_lengths(grid_lengths, batch, [FURTHEST] * len(grid))
    return shown & tokens_inside(lengths, grid, [Place()] * len(grid))


def _joined(additional: dict[str, Any], first: Sequence[Array], rank: int) -> dict[str, Any]:
    """Puts the first frames' keys, values and mask after the context's."""
    names = "additional_keys", "additional_values", "additional_key_mask"
    found = {name: jax.lax.collapse(x, 1, 1 + rank) for name, x in zip(names, first, strict=True)}
    if not additional:
        return found
    everything = jnp.ones(additional[names[0]].shape[:2], bool)
    context = (everything if additional[name] is None else additional[name] for name in names)
    return {
        name: jnp.concatenate([x, found[name].astype(x.dtype)], 1)
        for name, x in zip(names, context, strict=True)
    }
