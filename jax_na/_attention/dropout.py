"""Attention dropout. A hash of a query's seed and a key's decides each pair, on every route."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from jax_na._arrays.checks import random_key
from jax_na._runtime.cuda.records import Record, Uint32
from jax_na._transform.operation import Operands

Array = jax.Array


class Dropout(Record, namespace="jax_na::attention"):
    """What a CUDA kernel knows of the rate."""

    least_kept: Uint32  # a pair is kept if its hash is at least this
    kept_factor: float

    @classmethod
    def at(cls, rate: float) -> Self:
        return cls(int(least_kept(rate)), kept_factor(rate))


class Block(NamedTuple):
    """Some tokens of a grid: the grid's sizes, and for each axis positions `[batch or 1, n]`."""

    grid: Sequence[int]
    positions: Sequence[Any]

    @classmethod
    def whole(cls, grid: Sequence[int]) -> "Block":
        return cls(grid, [jnp.arange(n, dtype=jnp.int32)[None] for n in grid])

    def numbers(self, batch: int) -> Array:
        """Returns each token's number in the flat `[batch, *grid]`."""
        numbers = jnp.arange(batch, dtype=jnp.uint32)
        for size, along in zip(self.grid, self.positions, strict=True):
            own = jnp.expand_dims(jnp.asarray(along).astype(jnp.uint32), range(1, numbers.ndim))
            numbers = numbers[..., None] * jnp.uint32(size) + own
        return numbers


def draw_seeds(
    rng: Array | None,
    operands: Operands,
    mesh_axes: Sequence[Any] = (),
    blocks: tuple[Block, Block] | None = None,
) -> Operands:
    """A token's seed depends on its place in the whole grid alone. No key's seed is zero.

    `mesh_axes` split the grid in the caller's shard_map. `blocks` has the queries and the keys to
    draw for, if those are not the operands' own grids.
    """
    if rng is None:
        raise ValueError("dropout_rate is above 0, so dropout_rng must be a jax.random key.")
    rng = random_key("dropout_rng", rng)
    for axis in mesh_axes:
        # Additional keys are alike on all shards, but their seeds need not be.
        rng = jax.random.fold_in(rng, jax.lax.axis_index(axis))
    batch, heads = operands["query"].shape[0], operands["query"].shape[-2]
    queries, keys = blocks or (Block.whole(operands[n].shape[1:-2]) for n in ("query", "key"))
    with_heads = Block(
        [*queries.grid, heads], [*queries.positions, *Block.whole([heads]).positions]
    )
    drawn = {"query_seeds": with_heads, "key_seeds": keys}
    if "additional_keys" in operands:
        drawn["additional_seeds"] = Block.whole(operands["additional_keys"].shape[1:2])
    return {
        name: _bits_at(jax.random.fold_in(rng, stream), block.numbers(batch)) | np.uint32(1)
        for stream, (name, block) in enumerate(drawn.items())
    }


@jax.jit
def _bits_at(rng: Array, numbers: Array) -> Array:
    """Returns those entries of `jax.random.bits` for a Threefry key, without drawing the others."""
    words = jax.random.key_data(rng)
    words = words if words.shape == (2,) else jax.random.bits(rng, (2,), jnp.uint32)
    first, second = (jnp.full_like(numbers, word) for word in words)
    high, low = threefry2x32_p.bind(first, second, jnp.zeros_like(numbers), numbers)
    return jnp.asarray(high ^ low)


def least_kept(rate: float) -> np.uint32:
    """Returns the lowest hash of a pair that is kept."""
    return np.uint32(min(int(rate * 2**32), 2**32 - 1))


def kept_factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0


def keeps(query_seeds: Array, key_seeds: Array, rate: float) -> Array:
    """Whether each pair is kept, by the hash of `keeps` in csrc/attention/dropout.h."""
    mixed = (query_seeds ^ key_seeds) * np.uint32(0x21F0AAAD)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x735A2D97)
    return mixed >= least_kept(rate)


def drop(weights: Array, query_seeds: Array, key_seeds: Array, rate: float) -> Array:
    return jnp.where(keeps(query_seeds, key_seeds, rate), weights * kept_factor(rate), 0)
