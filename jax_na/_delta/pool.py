"""A pool of states, of which each sequence reads one slot and writes one for each token."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked, where_rows
from jax_na._arrays.checks import bool_array, check_shape, integer_array, is_traced
from jax_na._arrays.symbolic import is_symbolic
from jax_na._delta.packing import take_rows
from jax_na._runtime.custom_call import varying_like

Array = jax.Array


class Slots(NamedTuple):
    number: Array  # past the pool's end for none, because a negative one would wrap around
    is_live: Array

    def read(self, pool: Array) -> Array:
        """Selects zeros for a fresh sequence, whose slot may hold NaN."""
        return where_rows(self.is_live, take_rows(pool, self.number), 0)

    def write(self, pool: Array, states: Array) -> Array:
        """Padding repeats a live sequence's write, because checkify reports a dropped index."""
        if self.number.size == 0:
            return pool
        rows = jnp.arange(self.number.shape[0], dtype=jnp.int32)
        rows = jnp.where(self.is_live, rows, jnp.argmax(self.is_live).astype(jnp.int32))
        number = jnp.where(self.is_live[rows], self.number[rows], 0)
        states = where_rows(self.is_live[rows], states[rows].astype(pool.dtype), pool[:1])
        return pool.at[number].set(states)


class Paging(NamedTuple):
    initial: Slots  # [sequences]
    after: Slots  # [sequences], or [sequences, tokens]


def step_axes(slots: Any) -> tuple[str, ...]:
    """Returns the names of the leading axes of a step's arrays, which are those of its slots."""
    return ("sequences", "tokens")[: 1 + (integer_array("slots", slots).ndim > 1)]


def checked_paging(
    slots: Any, initial_slots: Any, has_initial_state: Any, leading: tuple[int, ...], pool: Array
) -> Paging:
    """`leading` is the shape that `slots` must have."""
    after = integer_array("slots", slots)
    check_shape("slots", after, f"[{', '.join(('sequences', 'tokens')[: len(leading)])}]", leading)
    if initial_slots is None and after.ndim > 1:
        raise ValueError(
            f"slots has shape {after.shape}, with a slot for each token; pass initial_slots too, "
            "which says where each sequence's first state is."
        )
    initial = after if initial_slots is None else integer_array("initial_slots", initial_slots)
    initial = broadcast_checked("initial_slots", initial, "[sequences]", leading[:1])
    has_state: Any = True
    if has_initial_state is not None:
        has_state = bool_array("has_initial_state", has_initial_state)
        has_state = broadcast_checked("has_initial_state", has_state, "[sequences]", leading[:1])
    if pool.shape[0] == 0:
        raise ValueError(f"pool has shape {pool.shape}; it needs at least one slot.")
    if not is_traced(slots):
        _check_distinct(np.asarray(slots), pool.shape[0])
    return Paging(in_pool(initial, pool, has_state), in_pool(after, pool))


def _check_distinct(slots: np.ndarray, count: Any) -> None:
    """Two sequences cannot both leave their state in one slot. Padding does not count."""
    is_live = (slots >= 0) & (is_symbolic(count) or slots < count)
    pairs = np.unique(np.stack([slots[is_live], np.nonzero(is_live)[0]]), axis=1)
    if (shared := pairs[0, 1:][np.diff(pairs[0]) == 0]).size:
        raise ValueError(
            f"slots gives slot {int(shared[0])} to several sequences; each needs its own. To start "
            "several from one state, name its slot in initial_slots."
        )


def in_pool(number: Array, pool: Array, is_wanted: Any = True) -> Slots:
    number = number if number.dtype.itemsize >= 4 else number.astype(jnp.int32)
    count = jnp.asarray(pool.shape[0], number.dtype)
    is_live = (number >= 0) & (number < count) & is_wanted
    return Slots(jnp.where(is_live, number, count).astype(jnp.int32), is_live)


def token_by_token(advance: Any, pool: Array, paging: Paging, tokens: Any) -> tuple[Any, Array]:
    """Returns the results of `advance(states, token)`, and the pool with the states it gives.

    The arrays of `tokens` start with the axes of the slots. Padding leaves a state as it was.
    """

    def step(carried: tuple[Array, Array], given: tuple[Any, Slots]) -> tuple[Any, Any]:
        (states, pool), (token, own) = carried, given
        after, result = advance(
            states, jax.tree.map(lambda x: where_rows(own.is_live, x, 0), token)
        )
        return (where_rows(own.is_live, after, states), own.write(pool, after)), result

    # Inside shard_map, a loop's state must vary like the tokens from the start.
    pool = varying_like((tokens, paging), pool)
    first, given = (paging.initial.read(pool), pool), (tokens, paging.after)
    if paging.after.number.ndim == 1:
        (_, pool), result = step(first, given)
        return result, pool
    (_, pool), results = jax.lax.scan(step, first, jax.tree.map(lambda x: x.swapaxes(0, 1), given))
    return results.swapaxes(0, 1), pool
