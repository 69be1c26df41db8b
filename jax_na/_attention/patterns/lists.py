"""The pattern of indexed attention: each query has a list of its own keys."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_na._attention.functions.blocks import MASK_BLOCK
from jax_na._attention.patterns.pattern import Pattern
from jax_na._transform.operation import Labels, Operands

# The pairs of all squares that lists meet, over their own pairs, up to which tiles are faster.
_MOST_WASTE = 24
_FEWEST_QUERIES = 512


class Squares(NamedTuple):
    """Lists as a mask, of which only the squares of 64 x 64 pairs with a visible one are kept."""

    numbers: npt.NDArray[np.int32]  # [blocks of rows, blocks of columns]; square 0 is empty
    bits: npt.NDArray[np.uint32]  # [squares, 2, 64 rows]: a bit for each of 32 columns


@dataclasses.dataclass(frozen=True)
class KnownLists:
    """Lists that the batch shares, and that are known while tracing."""

    digest: bytes
    shape: tuple[int, ...]
    keys: int
    neighbors: npt.NDArray[np.int32] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, neighbors: npt.NDArray[np.integer], keys: int) -> Self:
        own = np.where((neighbors >= 0) & (neighbors < keys), neighbors, keys).astype(np.int32)
        return cls(hashlib.sha1(own.data, usedforsecurity=False).digest(), own.shape, keys, own)


@functools.lru_cache(maxsize=4)
def as_squares(lists: KnownLists) -> tuple[Squares, Squares] | None:
    """Returns the lists as a mask by queries and as one by keys, or None unless tiles suit them.

    A mask cannot count a key twice.
    """
    queries, size = lists.shape[0], MASK_BLOCK
    shape = -(-queries // size), -(-lists.keys // size)
    is_listed = lists.neighbors < lists.keys
    if queries < _FEWEST_QUERIES or shape[0] * shape[1] > (pairs := np.count_nonzero(is_listed)):
        return None
    query, key = (
        np.arange(queries, dtype=np.int32).repeat(is_listed.sum(1)),
        lists.neighbors[is_listed],
    )
    square, is_met = query // size * np.intp(shape[1]) + key // size, np.zeros(shape, bool)
    is_met.ravel()[square] = True
    if (count := np.count_nonzero(is_met)) * size**2 > _MOST_WASTE * pairs:
        return None
    numbers = (is_met.cumsum().reshape(shape) * is_met).astype(np.int32)
    mask = np.zeros((count + 1, size, size), bool)
    mask[numbers.ravel()[square], query % size, key % size] = True
    if np.count_nonzero(mask) < pairs:
        return None
    return Squares(numbers, _packed(mask)), Squares(numbers.T, _packed(mask.mT))


def _packed(mask: npt.NDArray[np.bool_]) -> npt.NDArray[np.uint32]:
    return np.packbits(np.ascontiguousarray(mask), 2, "little").view(np.uint32).mT.copy()


@dataclasses.dataclass(frozen=True)
class Lists(Pattern):
    """Each query's own keys. Unless they are `known`, they are the operand "neighbors".

    That is int32 [batch or 1, queries, n], and an entry outside the keys is no key.
    "slot_bias" has a term for each entry.
    """

    known: KnownLists | None = None

    def neighbors(self, operands: Operands) -> jax.Array:
        return jnp.asarray(self.known.neighbors[None]) if self.known else operands["neighbors"]

    @property
    def token_labels(self) -> Labels:
        return (None if self.known else "queries",)

    @property
    def key_labels(self) -> Labels:
        return (None,)

    def describe(self, operands: Operands) -> list[str]:
        length = (self.known or operands["neighbors"]).shape[-1]
        found = [
            f"{operands['key'].shape[1]} keys",
            f"{'known ' * bool(self.known)}lists of {length}",
        ]
        return (
            found + ["bias"] * ("slot_bias" in operands) + ["dropout"] * ("key_seeds" in operands)
        )

    def can_share(self, name: str) -> bool:
        return name in ("neighbors", "slot_bias")
