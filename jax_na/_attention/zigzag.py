"""Gives every device of a causal ring the same work, at every step.

Of n devices, device d trades its shard for the pieces d and 2 n - 1 - d of the sequence, each half
as long. Its late queries then see the early keys of every device. Besides, its early queries see
those of the devices before it, and its late queries the late keys of the devices after it.

A device holds its even piece first. Every array has its tokens on its second axis.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_na._transform.shards import permuted

Array = jax.Array


def meetings(count: int, device: Any, owner: Any) -> list[tuple[Any, Any]]:
    """Returns the pieces of queries and of keys that meet while a device holds an owner's keys."""
    late, is_after = 2 * count - 1 - device, owner > device
    second = jnp.where(is_after, late, device), jnp.where(is_after, 2 * count - 1 - owner, owner)
    return [(late, owner), second]


def at_home(count: int, device: Any) -> tuple[Any, Any]:
    """Returns the one further meeting, which is among the device's own pieces."""
    return 2 * count - 1 - device, 2 * count - 1 - device


def traded(arrays: Any, mesh_axes: tuple[Any, ...], back: bool = False) -> Any:
    """Trades a tree of shards for pieces, or back."""
    count = jax.lax.axis_size(mesh_axes)

    def trade(x: Array) -> Array:
        halves = []
        for parity, half in enumerate(jnp.split(x, 2, 1)):
            pieces = range(parity, 2 * count, 2)
            pairs = [(n // 2, min(n, 2 * count - 1 - n))[:: -1 if back else 1] for n in pieces]
            halves.append(permuted(half, pairs, mesh_axes))
        return jnp.concatenate(halves, 1)

    return jax.tree.map(trade, arrays)


def piece_of(x: Array, piece: Array) -> Array:
    half = x.shape[1] // 2
    return jax.lax.dynamic_slice_in_dim(x, piece % 2 * half, half, 1)


def with_piece(x: Array, new: Array, piece: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(x, new, piece % 2 * new.shape[1], 1)
