"""The pattern of dense attention: a band around the diagonal, cut short by lengths and segments."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_na._arrays.broadcasting import where_rows
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.patterns import sequence
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.sequence import SIDES, Sharing
from jax_na._transform.operation import Labels, Operands, Split, among

Array = jax.Array

FAR = 2**29  # no side or length lies further from zero, so their sums with positions fit int32
LENGTHS = ("query_lengths", "key_lengths")
SEGMENTS = ("query_segments", "key_segments")
# The operands that shape a band at run time.
BAND_TERMS = frozenset({*SIDES, *LENGTHS, *SEGMENTS})
# Arrays that broadcast to [batch, heads, queries, keys].
PER_PAIR = frozenset({"bias", "mask", "keep"})
MASKS = ("mask", "key_mask")  # the second is [batch or 1, keys]
# A batch may share each of these.
PAIR_TERMS = PER_PAIR | {"key_mask"}


@dataclasses.dataclass(frozen=True)
class Band(Pattern):
    """Query `i` sees keys `i - left` to `i + right`. None is no bound; causal is `right == 0`.

    A side that is known only at run time is None here, and one of the operands `SIDES`, `[batch]`.
    An offset of the queries is part of the sides.
    """

    left: int | None = None
    right: int | None = None
    sharing: Sharing = Sharing()  # noqa: RUF009
    mesh_axes: tuple[Any, ...] = ()  # that split the sequence in the caller's shard_map

    @staticmethod
    def of(left: int | None, right: int | None, queries: int, keys: int) -> "Band":
        """Drops bounds that are known to hide nothing."""

        def bound(side: int | None, length: int) -> int | None:
            if side is None or (not is_symbolic(length) and side >= length - 1):
                return None
            return min(max(side, -FAR), FAR)

        return Band(bound(left, queries), bound(right, keys))

    @property
    def is_full(self) -> bool:
        return self.left is None and self.right is None

    @property
    def may_be_empty(self) -> bool:
        """Whether a query may see no key, because a negative side leaves out its own position."""
        return min(self.left or 0, self.right or 0) < 0

    def is_narrow(self, keys: int) -> bool:
        """Whether looking at every pair would cost more than the band's own."""
        if self.left is None or self.right is None:
            return False
        return 16 * (self.left + self.right) < keys

    def sides(self, operands: Operands) -> tuple[Any, Any]:
        """Returns the left and right sides: each is None, an integer, or an array `[batch, 1]`."""
        left, right = (
            operands[name][:, None] if name in operands else side
            for name, side in zip(SIDES, (self.left, self.right), strict=True)
        )
        return left, right

    def describe(self, operands: Operands) -> list[str]:
        found = [f"{operands['key'].shape[1]} keys"]
        found += [name for name in ("bias", *MASKS) if name in operands]
        found += ["lengths"] * has_lengths(operands) + ["segments"] * (SEGMENTS[0] in operands)
        found += ["dropout"] * bool(operands.keys() & {"keep", "query_seeds"})
        if operands.keys() & set(SIDES):
            found.append("a band set at run time")
        elif self.left is None and self.right is not None:
            found.append(f"causal with an offset of {self.right}" if self.right else "causal")
        elif not self.is_full:
            found.append(f"window ({self.left}, {self.right})")
        return found

    def out_size(self, operands: Operands) -> int:
        return int(operands["value"].shape[-1])

    def can_share(self, name: str) -> bool:
        return name in PAIR_TERMS or name in OWNERS or name == "blocks"

    def to_be_split(self, operands: Operands) -> Self:
        """Returns the same band, for a call whose sequence may stay sharded."""
        queries, keys = whole_lengths(operands, self.mesh_axes)
        is_causal = self.right is not None and self.right <= 0 and queries == keys
        reach = None
        if self.left is not None and self.right is not None and queries == keys:
            reach = sequence.Reach(keys, max(self.left, 0), max(self.right, 0))
        # Beside an array with an entry for each pair, whole keys are small.
        has_whole_keys = operands.keys() & {*PER_PAIR, "additional_keys"}
        sharing = Sharing(queries=True, keys=not has_whole_keys, reach=reach, is_causal=is_causal)
        return dataclasses.replace(self, sharing=sharing)

    @property
    def token_labels(self) -> Labels:
        return (sequence.QUERIES if self.sharing.queries else None,)

    @property
    def key_labels(self) -> Labels:
        return (sequence.KEYS if self.sharing.keys else None,)

    @property
    def manual_split(self) -> Split:
        return (
            dict.fromkeys((sequence.QUERIES, sequence.KEYS), self.mesh_axes)
            if self.mesh_axes
            else {}
        )

    @property
    def ring(self) -> sequence.Ring | None:
        return self.sharing.ring

    def exchange(self, operands: Operands, split: Split) -> Operands:
        return self.sharing.exchange(operands, (self.left, self.right), split)

    def on_shards(self, split: Split) -> tuple[Sequence[Self], Array | int]:
        if not sequence.is_split(split):
            return [self], 0
        return [type(self)(sharing=self.sharing.on_a_shard(split))], 0

    def partial_over(self, split: Split) -> tuple[Any, ...]:
        return sequence.of_keys_alone(split)


def whole_lengths(operands: Operands, mesh_axes: tuple[Any, ...]) -> tuple[int, int]:
    """Returns the queries and the keys of all shards in the caller's shard_map."""
    shards = jax.lax.axis_size(mesh_axes) if mesh_axes else 1
    return operands["query"].shape[1] * shards, operands["key"].shape[1] * shards


def has_lengths(operands: Operands) -> bool:
    return bool(operands.keys() & set(LENGTHS))


def _masks_of_pairs(operands: Operands) -> list[Array]:
    """Each broadcasts to [batch, heads, queries, keys]."""
    return [x if x.ndim == 4 else x[:, None, None] for x in among(operands, MASKS).values()]


class Keys(NamedTuple):
    """The keys that some queries meet: all in their order, or those that have been chosen."""

    positions: Array  # [batch or 1, heads or 1, 1, n]
    length: int | None = None  # if they are chosen; positions from here on hold no key

    @classmethod
    def all(cls, length: int) -> Self:
        return cls(jnp.arange(length, dtype=jnp.int32).reshape(1, 1, 1, -1))

    def of_pairs(self, x: Array) -> Array:
        """Picks their entries from an array that broadcasts to [batch, heads, queries, keys]."""
        if self.length is None or x.shape[3] == 1:
            return x
        return jnp.take_along_axis(x, self.positions, 3, mode="fill", fill_value=0)

    def of_tokens(self, x: Array) -> Array:
        """Picks their entries from an array [batch, keys, heads, ...]."""
        if self.length is None:
            return x
        index = jnp.expand_dims(self.positions[:, :, 0].swapaxes(1, 2), range(3, x.ndim))
        return jnp.take_along_axis(x, index, 1, mode="fill", fill_value=0)


def visible(
    operands: Operands, band: Band, positions: Array, keys: Keys | None = None
) -> Array | None:
    """Returns a mask that broadcasts to [batch, heads, queries at `positions`, keys], or None."""
    keys = keys or Keys.all(operands["key"].shape[1])
    query, key = positions.reshape(1, 1, -1, 1), keys.positions.astype(positions.dtype)

    def of_each_item(x: Any) -> Array:
        return jnp.asarray(x, positions.dtype).reshape(-1, 1, 1, 1)

    conditions = [*map(keys.of_pairs, _masks_of_pairs(operands))]
    conditions += [] if keys.length is None else [key < keys.length]
    left, right = band.sides(operands)
    if left is not None:
        conditions.append(key >= query - of_each_item(left))
    if right is not None:
        conditions.append(key <= query + of_each_item(right))
    for name, position in zip(LENGTHS, (query, key), strict=True):
        if name in operands:
            conditions.append(position < of_each_item(operands[name]))
    if SEGMENTS[0] in operands:
        of_queries, of_keys = (operands[name] for name in SEGMENTS)
        of_queries = of_queries.take(positions, axis=1, mode="clip")
        conditions.append(of_queries[:, None, :, None] == keys.of_pairs(of_keys[:, None, None]))
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def in_use(operands: Operands, band: Band) -> dict[str, Array]:
    """Returns masks for "query", "key" and "value" that are False where a token is padding.

    Lengths and masks make it so, and keys are padding past the last that a query can see. Each
    array is broadcastable to [batch, tokens, heads]. One without such tokens is left out.
    """
    found: dict[str, list[Array]] = {"query": [], "key": []}

    def before(name: str, end: Any) -> Array:
        index = jnp.arange(operands[name].shape[1], dtype=jnp.int32)
        return index.reshape(1, -1, 1) < jnp.asarray(end, jnp.int32).reshape(-1, 1, 1)

    for name, other, summed in (("query", "key", 3), ("key", "query", 2)):
        if (own := operands.get(f"{name}_lengths")) is not None:
            found[name].append(before(name, own))
        if (others := operands.get(f"{other}_lengths")) is not None:
            found[name].append(others.reshape(-1, 1, 1) > 0)
        for mask in _masks_of_pairs(operands):
            used, heads = mask.any(summed).swapaxes(1, 2), operands[name].shape[2]
            if used.shape[2] > heads:  # a key head serves a group of query heads
                used = used.reshape(*used.shape[:2], heads, used.shape[2] // heads).any(3)
            found[name].append(used)
    if (right := band.sides(operands)[1]) is not None:
        queries: Any = operands["query"].shape[1]
        if "query_lengths" in operands:
            queries = jnp.minimum(operands["query_lengths"], queries)[:, None]
        end = queries + right
        if not isinstance(end, int) or is_symbolic(keys := operands["key"].shape[1]) or end < keys:
            found["key"].append(before("key", end))
    if "additional_keys" in operands:
        found["query"] = []
    used_by = {name: functools.reduce(jnp.logical_and, x) for name, x in found.items() if x}
    return used_by | ({"value": used_by["key"]} if "key" in used_by else {})


def without_padding(
    operands: Operands, band: Band, names: Collection[str] = ("query", "key", "value")
) -> Operands:
    """Padding may hold anything, but a weight of zero does not cancel a NaN. So this zeroes it."""
    used = {name: x for name, x in in_use(operands, band).items() if name in names}
    return operands | {name: jnp.where(x[..., None], operands[name], 0) for name, x in used.items()}


def unless_padding(operands: Operands, band: Band, name: str, x: Array, fill: Any = 0) -> Array:
    """Returns `x` [batch, tokens of `name`, heads, ...] with `fill` in place of padding."""
    used = in_use({n: array for n, array in operands.items() if n not in MASKS}, band).get(name)
    return x if used is None else where_rows(used, x, fill)
