"""Rotary positions on a grid."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_na._arrays.checks import check_on_a_grid, float_array, integer_array
from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._ops.neighborhood_places import offsets_by_axis


def axial_rope(
    x: ArrayLike,
    *,
    base: float = 10000.0,
    fraction: float = 1.0,
    offset: ArrayLike | Sequence[ArrayLike] = 0,
) -> jax.Array:
    """Rotates pairs of channels by their token's position, with an equal share for each grid axis.

    The product of a rotated query and a rotated key depends on their offset, not on their places.
    Channels `2 * j` and `2 * j + 1` are pair `j`. Each axis gets `n = int(fraction * dim) //
    (2 * rank)` consecutive pairs, the first axis first, and turns its pair `i` by
    `position * base ** (-i / n)` radians. The channels after these stay as they are.

    Args:
      x: A query or a key, `[batch, *grid, heads, dim]`.
      base: The slowest pair of an axis turns by about `1 / base` for each token.
      fraction: The share of the channels to rotate.
      offset: The position of the first token: one integer, or one for each axis. Each may be
        traced, and may be `[batch]`.

    Returns:
      An array like `x`. The rotation is computed in float32 at least.
    """
    x = float_array("x", x)
    check_on_a_grid("x", x.shape)
    check_known("x", x.shape)
    _, *grid, _, dim = x.shape
    dtype, rank = compute_dtype(x), len(grid)
    base, fraction = _number("base", base), _number("fraction", fraction)
    if fraction > 1 or not (pairs := int(fraction * dim) // (2 * rank)):
        raise ValueError(
            f"fraction is {fraction} and x has shape {x.shape}; it must be at most 1, and leave "
            f"two channels for each of the {rank} grid axes."
        )
    starts = [
        start.astype(dtype).reshape(-1, *[1] * rank) for start in _starts(offset, rank, x.shape[0])
    ]

    # For each axis, the radians by which each channel turns from one token to the next.
    rates = np.kron(np.eye(rank), np.repeat(base ** (-np.arange(pairs) / pairs), 2))
    rates = np.pad(rates, [(0, 0), (0, dim + dim % 2 - rates.shape[1])])
    positions = jnp.indices(grid, dtype, sparse=True)
    angles = sum(
        (own[None] + starts[axis])[..., None, None] * jnp.array(rates[axis], dtype, ndmin=x.ndim)
        for axis, own in enumerate(positions)
    )
    wide = jnp.pad(x.astype(dtype), [(0, 0)] * (x.ndim - 1) + [(0, dim % 2)])
    partners = jnp.flip(wide.reshape(*x.shape[:-1], rates.shape[1] // 2, 2), -1).reshape(wide.shape)
    signs = jnp.array(np.resize([-1, 1], rates.shape[1]), dtype, ndmin=x.ndim)
    turned = wide * jnp.cos(angles) + partners * (signs * jnp.sin(angles))
    return turned[..., :dim].astype(x.dtype)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a number that is not traced.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value}; it must be positive and finite.")
    return float(value)


def _starts(offset: Any, rank: int, batch: Any) -> list[jax.Array]:
    """For each axis, a scalar or `[batch]`. The forms are those of `query_offset`."""
    starts = [integer_array("offset", [x])[0] for x in offsets_by_axis("offset", offset, rank)]
    if wrong := [x.shape for x in starts if x.shape not in ((), (1,), (batch,))]:
        raise ValueError(
            f"offset has shape {wrong[0]} on one axis; it must be a scalar or [batch], "
            f"here ({batch},)."
        )
    return starts
