"""A pool of states, of which each sequence of a batch owns one slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._core.arguments import bool_array, check_shape, integer_array
from jax_na._delta.packing import where_rows

Array = jax.Array


class Slots(NamedTuple):
    number: Array  # past the pool's end for padding, because a negative one would wrap around
    is_live: Array
    has_state: Array

    def read(self, pool: Array) -> Array:
        """Selects zeros for a fresh slot, whose old contents may be NaN."""
        return where_rows(self.has_state, pool.at[self.number].get(mode="clip"), 0)

    def write(self, pool: Array, states: Array) -> Array:
        return pool.at[self.number].set(states.astype(pool.dtype), mode="drop")


def checked_slots(slots: Any, has_initial_state: Any, sequences: int, pool: Array) -> Slots:
    given = {"slots": integer_array("slots", slots)}
    if has_initial_state is not None:
        given["has_initial_state"] = bool_array("has_initial_state", has_initial_state)
    for name, x in given.items():
        check_shape(name, x, "[sequences]", (sequences,))
    if len(pool) == 0:
        raise ValueError(f"pool has shape {pool.shape}; it needs at least one slot.")
    index = given["slots"].astype(jnp.promote_types(given["slots"].dtype, jnp.int32))
    is_live = (index >= 0) & (index < len(pool))
    return Slots(
        jnp.where(is_live, index, len(pool)),
        is_live,
        is_live & given.get("has_initial_state", True),
    )
