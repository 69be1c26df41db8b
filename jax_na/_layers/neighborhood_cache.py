"""The cache with which a NeighborhoodAttention layer decodes along its first grid axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._ops.grid_arguments import per_axis
from jax_na._transform.automatic import axes_of, call_partitioned

Array = jax.Array


class Cache(NamedTuple):
    """The fields have the names of the layer's variables."""

    cached_key: Array  # [batch, *grid, kv_heads, dim], after the norm and `qk_transform`
    cached_value: Array
    cached_mask: Array  # bool [batch, *grid]
    cache_index: Array  # how much of the first grid axis is filled; past its end after an overflow

    @classmethod
    def empty(cls, tokens: Sequence[int], sizes: tuple[int, int, int], dtype: Any) -> "Cache":
        key, value = (jnp.zeros((*tokens, *sizes[1:]), dtype) for _ in range(2))
        return cls(key, value, jnp.ones(tokens, bool), jnp.zeros((), jnp.int32))

    def offsets(self) -> tuple[Any, ...]:
        """Where the next tokens start, on each grid axis."""
        return self.cache_index, *[0] * (self.cached_mask.ndim - 2)

    def extended(self, key: Array, value: Array, key_mask: Array | None) -> tuple["Cache", Array]:
        """Also tells whether the tokens fit. If not, they are lost, so no later ones fit either."""
        index, tokens = self.cache_index, key.shape[:-2]
        (batch, room, *face), count = self.cached_mask.shape, tokens[1]
        if tokens != (batch, count, *face):
            raise ValueError(
                f"the input has the batch and grid {tokens}, and the cache "
                f"{self.cached_mask.shape}; they may differ only on the first grid axis."
            )
        known = 0 if isinstance(index, jax.core.Tracer) else int(index)
        if known > room:
            raise ValueError(
                f"an earlier step overflowed the cache, which has {room} positions on its first "
                "grid axis; make a new one for a longer input."
            )
        if known + count > room:
            raise ValueError(
                f"the cache has {room} positions on its first grid axis, and this step would fill "
                f"it up to {known + count}; make it for a longer input."
            )
        fits = index + count <= room

        new = key, value, jnp.ones(tokens, bool) if key_mask is None else key_mask
        # On an explicit mesh, a new cache takes the sharding of the tokens that fill it.
        axes = [_sharding_of(*pair) for pair in zip(self, (key, value, key), strict=False)]
        written = call_partitioned(_written, axes, self[:3], new, index, fits)
        return Cache._make([*written, jnp.where(fits, index + count, room + 1)]), fits


def _written(
    cached: Sequence[Array], tokens: Sequence[Array], index: Array, fits: Array
) -> tuple[Array, ...]:
    def write(old: Array, new: Array) -> Array:
        present = jax.lax.dynamic_slice_in_dim(old, index, new.shape[1], 1)
        new = jnp.where(fits, new.astype(old.dtype), present)
        return jax.lax.dynamic_update_slice_in_dim(old, new, index, 1)

    return tuple(map(write, cached, tokens))


def _sharding_of(cached: Array, tokens: Array) -> tuple[Any, ...]:
    """The first grid axis stays whole, since a step need not divide over the devices."""
    batch, _, *rest = axes_of(tokens)[: cached.ndim]
    return axes_of(cached) if any(axes_of(cached)) else (batch, None, *rest)


def check_can_decode(layer: Any, rank: int) -> None:
    is_causal, stride = (per_axis(n, getattr(layer, n), rank) for n in ("is_causal", "stride"))
    if not is_causal[0] or stride[0] != 1:
        raise ValueError(
            f"is_causal is {layer.is_causal} and stride is {layer.stride}; a layer decodes along "
            "its first grid axis, which must be causal and have stride 1."
        )
