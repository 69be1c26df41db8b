"""A pool of states, of which each sequence of a batch owns one slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._arrays.checks import bool_array, check_shape, integer_array
from jax_na._delta.packing import take_rows, where_rows

Array = jax.Array


class Slots(NamedTuple):
    number: Array  # past the pool's end for padding, because a negative one would wrap around
    is_live: Array
    has_state: Array

    def read(self, pool: Array) -> Array:
        """Selects zeros for a fresh slot, whose old contents may be NaN."""
        return where_rows(self.has_state, take_rows(pool, self.number), 0)

    def write(self, pool: Array, states: Array) -> Array:
        """Padding repeats a live sequence's write, because checkify reports a dropped index."""
        if self.number.size == 0:
            return pool
        rows = jnp.arange(self.number.shape[0], dtype=jnp.int32)
        rows = jnp.where(self.is_live, rows, jnp.argmax(self.is_live).astype(jnp.int32))
        number = jnp.where(self.is_live[rows], self.number[rows], 0)
        states = where_rows(self.is_live[rows], states[rows].astype(pool.dtype), pool[:1])
        return pool.at[number].set(states)


def checked_slots(slots: Any, has_initial_state: Any, sequences: int, pool: Array) -> Slots:
    given = {"slots": integer_array("slots", slots)}
    if has_initial_state is not None:
        given["has_initial_state"] = bool_array("has_initial_state", has_initial_state)
    for name, x in given.items():
        check_shape(name, x, "[sequences]", (sequences,))
    if pool.shape[0] == 0:
        raise ValueError(f"pool has shape {pool.shape}; it needs at least one slot.")
    wide = given["slots"].dtype.itemsize >= 4
    index = given["slots"] if wide else given["slots"].astype(jnp.int32)
    count = jnp.asarray(pool.shape[0], index.dtype)
    is_live = (index >= 0) & (index < count)
    return Slots(
        jnp.where(is_live, index, count), is_live, is_live & given.get("has_initial_state", True)
    )
