"""Attention dropout. A hash of a query's seed and a key's decides each pair, on every route."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.checks import random_key
from jax_na._transform.operation import Operands

Array = jax.Array


def draw_seeds(
    rng: Array | None,
    operands: Operands,
    mesh_axes: Sequence[Any] = (),
    grid: Sequence[int] | None = None,
) -> Operands:
    """No key's seed is zero.

    `mesh_axes` split the grid in the caller's shard_map. If the queries are a block of a `grid`,
    all of that gets seeds.
    """
    if rng is None:
        raise ValueError("dropout_rate is above 0, so dropout_rng must be a jax.random key.")
    rng = random_key("dropout_rng", rng)
    for axis in mesh_axes:
        # Additional keys are alike on all shards, but their seeds need not be.
        rng = jax.random.fold_in(rng, jax.lax.axis_index(axis))
    batch, *own, heads, _ = operands["query"].shape
    shapes = {
        "query_seeds": (batch, *(grid or own), heads),
        "key_seeds": operands["key"].shape[:-2],
    }
    if "additional_keys" in operands:
        shapes["additional_seeds"] = operands["additional_keys"].shape[:2]
    return {
        name: jax.random.bits(jax.random.fold_in(rng, number), shape, jnp.uint32) | np.uint32(1)
        for number, (name, shape) in enumerate(shapes.items())
    }


def least_kept(rate: float) -> np.uint32:
    """The lowest hash of a pair that is kept."""
    return np.uint32(min(int(rate * 2**32), 2**32 - 1))


def kept_factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0


def keeps(query_seeds: Array, key_seeds: Array, rate: float) -> Array:
    """The same as `ScoreInputs::keeps` in csrc/attention/score.h."""
    mixed = (query_seeds ^ key_seeds) * np.uint32(0x21F0AAAD)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x735A2D97)
    return mixed >= least_kept(rate)


def drop(weights: Array, query_seeds: Array, key_seeds: Array, rate: float) -> Array:
    return jnp.where(keeps(query_seeds, key_seeds, rate), weights * kept_factor(rate), 0)
