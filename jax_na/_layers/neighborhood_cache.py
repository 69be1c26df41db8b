"""The cache with which a NeighborhoodAttention layer decodes along its first grid axis."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.axes import Axis
from jax_na._attention.patterns.crops import Roll
from jax_na._ops.grid_arguments import integers_from, per_axis, positive_integers
from jax_na._ops.neighborhood_places import FURTHEST, RollingOffset
from jax_na._transform.automatic import axes_of, call_partitioned

Array = jax.Array


class Stream(NamedTuple):
    """How a layer goes along its first grid axis."""

    axis: Axis  # whose length means nothing
    kept: int  # the first positions, which stay visible
    rolls: bool

    @classmethod
    def of(cls, layer: Any, rank: int) -> "Stream":
        sizes = (
            positive_integers(n, getattr(layer, n), rank)
            for n in ("kernel_size", "stride", "dilation")
        )
        offset = integers_from(0, "block_offset", layer.block_offset, rank)[0]
        is_causal = per_axis("is_causal", layer.is_causal, rank)[0]
        if not is_causal:
            raise ValueError(
                f"is_causal is {layer.is_causal}; a layer decodes and keeps its first frames along "
                "its first grid axis, which must be causal."
            )
        kernel_size, stride, dilation = (x[0] for x in sizes)
        axis = Axis(1, kernel_size, stride, dilation, is_causal, block_offset=offset)
        return cls(
            axis, integers_from(0, "keep_first", layer.keep_first, 1)[0], layer.rolling_cache
        )

    @property
    def block(self) -> int:
        """The positions that a step must take together."""
        return self.axis.stride * self.axis.dilation if self.axis.stride > 1 else 1

    def ends_a_block(self, index: Any, count: int) -> Any:
        """Only the first step may start inside a block."""
        starts_right = (index == 0) | (count % self.block == 0)
        return self.block == 1 or self.axis.starts_block(index + count) & starts_right

    def check_step(self, index: int | None, count: int, room: int) -> None:
        """`index` is None if it is traced."""
        known, limit = index or 0, FURTHEST if self.rolls else room
        if known > limit:
            raise ValueError(
                f"an earlier step overflowed the cache, which takes {limit} positions on its first "
                "grid axis, or it ended inside a block; make a new cache."
            )
        if known + count > limit:
            raise ValueError(
                f"the cache has {limit} positions on its first grid axis, and this step would fill "
                f"it up to {known + count}; make it for a longer input, or set rolling_cache."
            )
        if not (self.ends_a_block(known, count) or (index is None and count % self.block == 0)):
            raise ValueError(
                f"a step of {count} positions does not end where a block does. Blocks have "
                f"{self.block} positions, and block_offset is {self.axis.block_offset}."
            )
        before = (self.axis.kernel_size - self.axis.stride) * self.axis.dilation
        if self.rolls and room < self.kept + before + count:
            raise ValueError(
                f"a rolling cache of {room} positions is too short for a step of {count}, which "
                f"also needs the {before} before it and the first {self.kept}; make it for "
                f"{self.kept + before + count}, or take shorter steps."
            )

    def query_offset(self, index: Array, count: int) -> Any:
        first = 0 if count % self.block else index
        return RollingOffset(first, Roll(self.kept)) if self.rolls else first


class Cache(NamedTuple):
    """The fields have the names of the layer's variables."""

    cached_key: Array  # [batch, *grid, kv_heads, dim], after the norm and `qk_transform`
    cached_value: Array
    cached_mask: Array  # bool [batch, *grid]
    cache_index: Array  # how many positions it has taken; more than it can after a wrong step

    @classmethod
    def empty(cls, tokens: Sequence[int], sizes: tuple[int, int, int], dtype: Any) -> "Cache":
        key, value = (jnp.zeros((*tokens, *sizes[1:]), dtype) for _ in range(2))
        return cls(key, value, jnp.ones(tokens, bool), jnp.zeros((), jnp.int32))

    def extended(
        self, key: Array, value: Array, key_mask: Array | None, stream: Stream
    ) -> tuple["Cache", Array]:
        """Also tells whether the tokens fit. If not, they are lost, so no later ones fit either."""
        index, tokens = self.cache_index, key.shape[:-2]
        (batch, room, *face), count = self.cached_mask.shape, tokens[1]
        if tokens != (batch, count, *face):
            raise ValueError(
                f"the input has the batch and grid {tokens}, and the cache "
                f"{self.cached_mask.shape}; they may differ only on the first grid axis."
            )
        stream.check_step(None if isinstance(index, jax.core.Tracer) else int(index), count, room)
        limit = FURTHEST if stream.rolls else room
        fits = (index + count <= limit) & stream.ends_a_block(index, count)

        new = key, value, jnp.ones(tokens, bool) if key_mask is None else key_mask
        # On an explicit mesh, a new cache takes the sharding of the tokens that fill it.
        axes = [_sharding_of(*pair) for pair in zip(self, (key, value, key), strict=False)]
        write = functools.partial(_rolled_in, Roll(stream.kept)) if stream.rolls else _written
        cached = [jnp.asarray(x) for x in self[:3]]  # a checkpoint holds NumPy arrays
        written = call_partitioned(write, axes, cached, new, index, fits)
        return Cache._make([*written, jnp.where(fits, index + count, limit + 1)]), fits


def _written(
    cached: Sequence[Array], tokens: Sequence[Array], index: Array, fits: Array
) -> tuple[Array, ...]:
    def write(old: Array, new: Array) -> Array:
        present = jax.lax.dynamic_slice_in_dim(old, index, new.shape[1], 1)
        new = jnp.where(fits, new.astype(old.dtype), present)
        return jax.lax.dynamic_update_slice_in_dim(old, new, index, 1)

    return tuple(map(write, cached, tokens))


def _rolled_in(
    roll: Roll, cached: Sequence[Array], tokens: Sequence[Array], index: Array, fits: Array
) -> tuple[Array, ...]:
    room, steps = cached[0].shape[1], jnp.arange(tokens[0].shape[1])
    entries = jnp.where(fits, roll.entries(index + steps, room), room + steps)
    return tuple(
        old.at[:, entries].set(new.astype(old.dtype), mode="drop", unique_indices=True)
        for old, new in zip(cached, tokens, strict=True)
    )


def _sharding_of(cached: Array, tokens: Array) -> tuple[Any, ...]:
    """The first grid axis stays whole, since a step need not divide over the devices."""
    batch, _, *rest = axes_of(tokens)[: cached.ndim]
    return axes_of(cached) if any(axes_of(cached)) else (batch, None, *rest)
