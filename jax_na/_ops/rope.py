"""Rotary positions."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import with_all_axes
from jax_na._arrays.checks import check_on_a_grid, float_array, integer_array
from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._ops.grid_arguments import checked_grid, integers_from
from jax_na._ops.neighborhood_places import offsets_by_axis

Array = jax.Array


def rope(x: ArrayLike, angles: ArrayLike, *, interleaved: bool = True) -> Array:
    """Rotates the first pairs of each head's channels by the given angles.

    Args:
      x: A query or a key, `[batch, *grid, heads, dim]`.
      angles: Radians that broadcast to `[batch, *grid, heads, pairs]`, with `2 * pairs <= dim`.
        They are differentiable.
      interleaved: Pair `j` is channels `2 * j` and `2 * j + 1`, as in Wan and FLUX. Otherwise it
        is channels `j` and `j + pairs`, as in Llama and Qwen.

    Returns:
      An array like `x`. The rotation is computed in float32 at least.
    """
    x = _checked_vectors(x)
    if not isinstance(interleaved, bool | np.bool_):
        raise TypeError(f"interleaved is {interleaved!r}; pass True or False.")
    return rotated(x, checked_angles(angles, x.shape), bool(interleaved))


def axial_angles(
    grid: Sequence[int] | int,
    pairs: Sequence[int] | int,
    *,
    base: float = 10000.0,
    offset: ArrayLike | Sequence[ArrayLike] = 0,
) -> Array:
    """Returns the float32 angles `[batch or 1, *grid, 1, all pairs]` of a grid's tokens, for
    `rope`.

    Each axis gets `n` consecutive pairs, the first axis first, and rotates its pair `i` by
    `position * base ** (-i / n)` radians.

    Args:
      grid: The lengths of 1 to 3 axes.
      pairs: One `n` for all axes, or one for each.
      base: The slowest pair of an axis rotates by about `1 / base` for each token.
      offset: The position of the first token: one integer, or one for each axis. Each may be
        traced, and may be `[batch]`.
    """
    return _axial_angles(checked_grid(grid, 0), pairs, base, offset, jnp.float32)


def axial_rope(
    x: ArrayLike,
    *,
    base: float = 10000.0,
    fraction: float = 1.0,
    offset: ArrayLike | Sequence[ArrayLike] = 0,
    pairs: Sequence[int] | int | None = None,
) -> Array:
    """Rotates pairs of neighboring channels by their token's position on the grid.

    This is `rope` with `axial_angles`. The product of a rotated query and a rotated key depends on
    their offset, not on their places.

    Args:
      x: A query or a key, `[batch, *grid, heads, dim]`.
      base, offset, pairs: As in `axial_angles`. By default each axis gets `int(fraction * dim) //
        (2 * rank)` pairs. The channels after all pairs stay as they are.
      fraction: The share of the channels to rotate, unless `pairs` is given.

    Returns:
      An array like `x`. The rotation is computed in float32 at least.
    """
    x = _checked_vectors(x)
    batch, *grid, _, dim = x.shape
    fraction = _number("fraction", fraction)
    if pairs is not None and fraction != 1:
        raise ValueError("fraction and pairs both say how many channels rotate; pass one of them.")
    if pairs is None and (fraction > 1 or not (pairs := int(fraction * dim) // (2 * len(grid)))):
        raise ValueError(
            f"fraction is {fraction} and x has shape {x.shape}; it must be at most 1, and leave "
            f"two channels for each of the {len(grid)} grid axes."
        )
    angles = _axial_angles(grid, pairs, base, offset, compute_dtype(x), batch)
    if 2 * angles.shape[-1] > dim:
        raise ValueError(f"pairs is {pairs!r}, but a head has only {dim} channels for them all.")
    return rotated(x, angles, True)


def checked_angles(angles: Any, shape: Sequence[int]) -> Array:
    """Gives the angles as many axes as the vectors of this shape."""
    array = float_array("angles", angles)
    if not array.ndim or 2 * array.shape[-1] > shape[-1]:
        raise ValueError(
            f"angles has shape {array.shape}; its last axis must hold at most {shape[-1] // 2} "
            "pairs."
        )
    full = (*shape[:-1], array.shape[-1])
    return with_all_axes("angles", array, "[batch, *grid, heads, pairs]", full)


def rotated(x: Array, angles: Array, interleaved: bool) -> Array:
    """Rotates `x` by angles that come from `checked_angles`."""
    return apply_rotation(
        x, rotation_factors(angles.astype(compute_dtype(x)), interleaved), interleaved
    )


def rotation_factors(angles: Array, interleaved: bool) -> list[Array]:
    """Returns what each rotated channel is multiplied by, and what its partner is."""
    cos, sin, channels = jnp.cos(angles), jnp.sin(angles), 2 * angles.shape[-1]
    both = (jnp.stack(x, -1 if interleaved else -2) for x in ((cos, cos), (-sin, sin)))
    return [x.reshape(*angles.shape[:-1], channels) for x in both]


def apply_rotation(x: Array, factors: Sequence[Array], interleaved: bool) -> Array:
    """Applies the `rotation_factors`.

    Each channel meets its partner in place, so XLA needs one pass.
    """
    (own, other), pairs = factors, factors[0].shape[-1] // 2
    wide = x[..., : 2 * pairs].astype(own.dtype)
    in_pairs = wide.reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    partners = jnp.flip(in_pairs, -1 if interleaved else -2).reshape(wide.shape)
    return jnp.concatenate(
        [(wide * own + partners * other).astype(x.dtype), x[..., 2 * pairs :]], -1
    )


def _checked_vectors(x: Any) -> Array:
    array = float_array("x", x)
    check_on_a_grid("x", array.shape)
    check_known("x", array.shape)
    return array


def _axial_angles(
    grid: Sequence[int], pairs: Any, base: Any, offset: Any, dtype: Any, batch: Any = None
) -> Array:
    rank, base = len(grid), _number("base", base)
    counts, starts = integers_from(0, "pairs", pairs, rank), _starts(offset, rank, batch)
    # For each axis, the radians by which each pair rotates from one token to the next.
    rates = np.concatenate([base ** (-np.arange(n) / max(n, 1)) for n in counts])
    rates = rates * np.eye(rank).repeat(counts, 1)
    angles: Any = sum(
        (own[None] + start.astype(dtype).reshape(-1, *[1] * rank))[..., None, None]
        * jnp.array(rate, dtype, ndmin=rank + 3)
        for own, start, rate in zip(jnp.indices(grid, dtype, True), starts, rates, strict=True)
    )
    return jnp.asarray(angles)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a number that is not traced.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value}; it must be positive and finite.")
    return float(value)


def _starts(offset: Any, rank: int, batch: Any) -> list[Array]:
    """Returns a scalar or `[batch]` for each axis. The forms are those of `query_offset`."""
    starts = [integer_array("offset", [x])[0] for x in offsets_by_axis("offset", offset, rank)]
    batch = next((x.size for x in starts if x.size != 1), 1) if batch is None else batch
    if wrong := [x.shape for x in starts if x.shape not in ((), (1,), (batch,))]:
        raise ValueError(
            f"offset has shape {wrong[0]} on one axis; it must be a scalar or [batch], "
            f"here ({batch},)."
        )
    return starts
