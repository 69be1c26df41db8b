"""A band's sequence that is split over devices. Each shard's call is a band with moved sides.

| Split over the same mesh axes | A shard gets |
|---|---|
| Queries and keys, with a narrow window | Halos from its two neighbours |
| Queries and keys otherwise | Each other shard's keys in turn, as ring.py passes them round |
| Queries alone | All keys |
| Keys alone | All queries, and the shards' results are merged |

Arrays may start with axes from `vmap`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.functions.names import KEY_VALUES, ORIGINS
from jax_na._transform.operation import Operands, Split
from jax_na._transform.shards import borrow

Array = jax.Array

QUERIES, KEYS = "queries", "keys"  # the labels
SIDES = ("window_left", "window_right")
# The operands that have an entry for each key, and the axis of those.
OF_KEYS = {"key": -3, "value": -3, "key_mask": -1, "key_segments": -1, "key_seeds": -1}
OF_KEYS |= dict.fromkeys(KEY_VALUES, -3)


class Reach(NamedTuple):
    """A static window on `length` queries and keys sees so many keys before and after a query."""

    length: int
    before: int
    after: int


class Ring(NamedTuple):
    mesh_axes: tuple[Any, ...]  # round which a shard's keys are passed
    is_causal: bool = False  # with as many queries as keys


@dataclasses.dataclass(frozen=True)
class Sharing:
    queries: bool = False  # may be split
    keys: bool = False
    reach: Reach | None = None
    is_causal: bool = False
    is_shard: bool = False
    ring: Ring | None = None

    def on_a_shard(self, split: Split) -> "Sharing":
        together = split.get(QUERIES) == split.get(KEYS)
        ring = Ring(split[KEYS], self.is_causal) if together and not self._halo(split) else None
        return Sharing(is_shard=True, ring=ring)

    def exchange(self, operands: Operands, sides: tuple[Any, Any], split: Split) -> Operands:
        if not is_split(split):
            return operands
        query, keys = operands["query"], operands["key"].shape[-3]
        static = {name: x for name, x in zip(SIDES, sides, strict=True) if x is not None}
        if operands.keys() & {"rpb", "blocks"}:  # which every shard has whole
            static |= dict.fromkeys(ORIGINS, 0)
        operands = operands | {name: _for_each_item(query, x) for name, x in static.items()}
        if QUERIES in split:
            operands = moved(operands, jax.lax.axis_index(split[QUERIES]) * query.shape[-3], 0)
        if reach := self._halo(split):
            return _with_halos(operands, reach, split[KEYS])
        if axes := of_keys_alone(split):
            place = jax.lax.axis_index(axes)
            operands = moved(operands, 0, place * keys)
            if "sinks" in operands:
                operands["sinks"] = jnp.where(place == 0, operands["sinks"], -jnp.inf)
        return operands

    def _halo(self, split: Split) -> Reach | None:
        """A window that reaches past the next shard would hold more than a shard's share."""
        if not self.reach or KEYS not in split or split.get(QUERIES) != split[KEYS]:
            return None
        share = self.reach.length // jax.lax.axis_size(split[KEYS])
        return self.reach if max(self.reach.before, self.reach.after) <= share else None


def is_split(split: Split) -> bool:
    return QUERIES in split or KEYS in split


def of_keys_alone(split: Split) -> tuple[Any, ...]:
    """Returns the mesh axes that split the keys and not the queries."""
    return () if split.get(QUERIES) == split.get(KEYS) else split.get(KEYS, ())


def moved(operands: Operands, first_query: Any, first_key: Any) -> Operands:
    """Returns the same band, with positions counted from this query and this key."""
    lead = first_query - first_key
    changes = {SIDES[0]: -lead, SIDES[1]: lead}
    changes |= {"query_lengths": -first_query, "key_lengths": -first_key}
    changes |= {ORIGINS[0]: first_query, ORIGINS[1]: first_key}
    return operands | {name: operands[name] + x for name, x in changes.items() if name in operands}


def _for_each_item(query: Array, value: int) -> Array:
    return jnp.full_like(query, value, jnp.int32, shape=query.shape[:-3])


def _with_halos(operands: Operands, reach: Reach, mesh_axes: tuple[Any, ...]) -> Operands:
    """The first shard has no keys before its own, so it moves its empty halo to the end."""
    share = operands["key"].shape[-3]
    first = jax.lax.axis_index(mesh_axes) * share
    operands = dict(operands)
    for name in filter(operands.__contains__, OF_KEYS):
        own, axis = operands[name], operands[name].ndim + OF_KEYS[name]
        before = jax.lax.slice_in_dim(own, share - reach.before, share, axis=axis)
        after = jax.lax.slice_in_dim(own, 0, reach.after, axis=axis)
        before, after = borrow(before, -1, mesh_axes), borrow(after, 1, mesh_axes)
        usual, at_the_start = [before, own, after], [own, after, before]
        operands[name] = jnp.where(
            first == 0, jnp.concatenate(at_the_start, axis), jnp.concatenate(usual, axis)
        )
    given = operands.get("key_lengths", _for_each_item(operands["query"], reach.length))
    operands["key_lengths"] = jnp.minimum(given, reach.length)
    return moved(operands, 0, jnp.maximum(first - reach.before, 0))
