"""What a call of the NeighborhoodAttention layer hides, and how the layer pads its input."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.placed import Place
from jax_na._ops.grid_arguments import checked_key_mask, positive_integers
from jax_na._ops.neighborhood_lengths import checked_lengths, tokens_inside
from jax_na._ops.neighborhood_places import FURTHEST

Array = jax.Array


class Masks(NamedTuple):
    """The arguments of a layer's call that go on to `neighborhood_attention`."""

    key_mask: Any
    mask: Any
    bias: Any
    mask_mod: Any
    score_mod: Any
    grid_lengths: Any

    def resized(self, grid: Sequence[int], amounts: Sequence[int]) -> "Masks":
        """Returns the masks for queries with so many more positions at the end of each axis, or
        fewer.
        """
        first = -2 * len(grid) - 1
        mask, bias = (
            resized(x, first, grid, amounts, n) for x, n in ((self.mask, 1), (self.bias, 0))
        )
        return self._replace(mask=mask, bias=bias)


def resized(x: Any, first_axis: int, grid: Sequence[int], amounts: Sequence[int], fill: int) -> Any:
    """Pads or cuts those grid axes that `x` has at full size. `first_axis` counts from its end."""
    if x is None or not any(amounts):
        return x
    x = jnp.asarray(x)
    widths = [(0, 0, 0)] * x.ndim
    for axis, amount, length in zip(itertools.count(first_axis), amounts, grid, strict=False):
        if -axis <= len(widths) and x.shape[axis] == length:
            widths[axis] = 0, amount, 0
    return jax.lax.pad(x, np.array(fill, x.dtype), widths)


def least_lengths(layer: Any, rank: int, decodes: bool) -> list[int]:
    """Returns the length to which `pad_input` pads each axis.

    An axis that is decoded needs none.
    """
    window = (positive_integers(n, getattr(layer, n), rank) for n in ("kernel_size", "dilation"))
    both = enumerate(zip(*window, strict=True))
    return [k * d * (layer.pad_input and (a > 0 or not decodes)) for a, (k, d) in both]


def padding(layer: Any, grid: Sequence[int], decodes: bool) -> list[int]:
    least = least_lengths(layer, len(grid), decodes)
    return [max(n - length, 0) for n, length in zip(least, grid, strict=True)]


def prepared(layer: Any, x: Array, masks: Masks, index: Array | None) -> tuple[Array, Masks, Any]:
    """Zeroes the hidden tokens and pads the input. A layer that decodes has come to `index`.

    Also returns which tokens lie inside their items, or None. Hidden tokens are still queries,
    through which their values would reach the gradients.
    """
    (batch, *grid, _), inside, decodes = x.shape, None, index is not None
    key_mask = None if masks.key_mask is None else checked_key_mask(masks.key_mask, x.shape[:-1])
    if key_mask is not None:
        x = jnp.where(key_mask[..., None], x, 0)
    if masks.grid_lengths is not None:
        lengths = checked_lengths(
            masks.grid_lengths, batch, [FURTHEST if decodes else grid[0], *grid[1:]]
        )
        places = [Place(0 if index is None else index), *[Place()] * len(grid[1:])]
        inside = tokens_inside(lengths, grid, places)
        x = jnp.where(inside[..., None], x, 0)
        if layer.pad_input:
            least = np.array([least_lengths(layer, len(grid), decodes)], np.int32)
            masks = masks._replace(grid_lengths=jnp.maximum(lengths, least))
            key_mask = None if key_mask is None else key_mask | ~inside
    amounts = padding(layer, grid, decodes)
    masks = masks._replace(key_mask=resized(key_mask, -len(grid), grid, amounts, 1))
    return resized(x, -len(grid) - 1, grid, amounts, 0), masks.resized(grid, amounts), inside
