"""Checks `grid_lengths`, and finds the tokens that lie inside each batch item."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import clipped_to_int32, integer_array, is_traced
from jax_na._attention.patterns.axes import Axis, wraps
from jax_na._attention.placed import Place, Results
from jax_na._ops.neighborhood_places import FURTHEST
from jax_na._transform.operation import Operands
from jax_na._transform.packing import without_packed

Array = jax.Array


def checked_lengths(grid_lengths: Any, batch: int, grid: Sequence[int]) -> Array:
    """Returns int32 [batch, axes]. Traced lengths are held between 0 and the grid's."""
    lengths = integer_array("grid_lengths", grid_lengths)
    lengths = lengths[:, None] if lengths.ndim == len(grid) == 1 else lengths
    lengths = broadcast_checked("grid_lengths", lengths, "[batch, axes]", (batch, len(grid)))
    if not is_traced(grid_lengths):
        known = np.asarray(grid_lengths).reshape(-1, len(grid))
        for item, a in np.argwhere((known < 0) | (known > np.array(grid)))[:1].tolist():
            raise ValueError(
                f"grid_lengths has {known[item, a]} for batch item {item} on grid axis {a}, whose "
                f"length is {grid[a]}; it must lie between 0 and that."
            )
    return clipped_to_int32(lengths, FURTHEST).clip(0, np.array([grid], np.int32))


def sized_axes(
    grid_lengths: Any,
    batch: int,
    axes: Sequence[Axis],
    mesh_axes: Sequence[tuple[Any, ...]],
    places: Sequence[Place],
) -> tuple[tuple[Axis, ...], Array]:
    """Marks the axes that some item may not fill, and returns the checked lengths too."""
    grid = [FURTHEST if own.roll else x.length for x, own in zip(axes, places, strict=True)]
    lengths, differ = checked_lengths(grid_lengths, batch, grid), np.ones(len(grid), bool)
    if not is_traced(grid_lengths):
        differ = (np.asarray(grid_lengths).reshape(-1, len(grid)) != grid).any(0)
    found = (
        dataclasses.replace(x, is_sized=bool(own)) for x, own in zip(axes, differ, strict=True)
    )
    axes = tuple(found)
    for a, (axis, names) in enumerate(zip(axes, mesh_axes, strict=True)):
        if axis.is_sized and wraps(axis) and names:
            raise ValueError(
                f"grid axis {a} is circular and grid_axis_names splits it, so it takes no "
                "grid_lengths: a shard cannot know which other holds an item's end. Keep it whole."
            )
    return axes, lengths


def with_nothing_outside(
    attend: Callable[[Operands], Results],
    operands: Operands,
    places: Sequence[Place],
    mesh_axes: Sequence[tuple[Any, ...]],
) -> Results:
    """A query outside its item has no window, but it would still see additional keys and sinks."""
    if "grid_lengths" not in operands or not operands.keys() & {"additional_keys", "sinks"}:
        return attend(operands)
    query = operands["query"]
    inside = tokens_inside(operands["grid_lengths"], query.shape[1:-2], places, mesh_axes)[
        ..., None
    ]
    if "additional_keys" in operands:
        out, lse = attend(
            without_packed(operands) | {"query": jnp.where(inside[..., None], query, 0)}
        )
        out = jnp.where(inside[..., None], out, 0)
    else:
        out, lse = attend(operands)
    return out, None if lse is None else jnp.where(inside, lse, -jnp.inf)


def tokens_inside(
    lengths: Array,
    grid: Sequence[int],
    places: Sequence[Place],
    mesh_axes: Sequence[tuple[Any, ...]] = (),
) -> Array:
    """Returns bool [batch, *grid] for the queries that this device holds."""
    along = []
    for a, (count, place) in enumerate(zip(grid, places, strict=True)):
        shard = jax.lax.axis_index(mesh_axes[a]) if mesh_axes and mesh_axes[a] else 0
        first = jnp.reshape(place.first + shard * count, (-1, 1))
        inside = (first + jnp.arange(count)[None]) // place.ratio < lengths[:, a, None]
        along.append(jnp.expand_dims(inside, [1 + b for b in range(len(grid)) if b != a]))
    return functools.reduce(jnp.logical_and, along)
