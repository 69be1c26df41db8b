"""A dense or triangle call in the kernels' one form, which records.py describes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased.records import PADDING, TILE
from jax_na._attention.patterns.band import FAR, LENGTHS, SEGMENTS, Band, in_use
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.score import VECTORS
from jax_na._runtime.cuda.vectors import kernel_dim
from jax_na._runtime.custom_call import round_up
from jax_na._transform.operation import Operands

Array = jax.Array

_WORKSPACE_BYTES = 32 << 20  # for the bias's partial gradients, besides the query's size


@dataclasses.dataclass(frozen=True)
class Problem:
    """The operands are a band's. Each entry of the bias's first axis serves a run of the rows."""

    operands: Operands
    band: Band
    averages_empty_rows: bool

    @staticmethod
    def of(pattern: Band | Rows, operands: Operands) -> "Problem":
        if isinstance(pattern, Band):
            no_bias = jnp.zeros((1, 1, 1, 1), operands["query"].dtype)
            return Problem({"bias": no_bias} | operands, pattern, False)
        flat = {name: jax.lax.collapse(x, 0, 2) for name, x in operands.items()}
        return Problem(flat, Band(), True)

    @property
    def bias(self) -> Array:
        return self.operands["bias"]

    @property
    def pairs(self) -> tuple[int, int, int, int]:
        """The rows of all items, the heads, the queries and the keys."""
        rows, queries, heads, _ = self.operands["query"].shape
        return rows, heads, queries, self.operands["key"].shape[1]

    @property
    def key_heads(self) -> int:
        return self.operands["key"].shape[2]

    @property
    def kernel_dim(self) -> int:
        dim = max(self.operands[name].shape[-1] for name in VECTORS)
        return kernel_dim(dim, self.operands["query"].dtype.itemsize)

    @property
    def shares_bias(self) -> bool:
        """Whether several heads, or several tokens, have the same entry."""
        return self.bias.shape[1:] != self.pairs[1:]

    @property
    def summands(self) -> int:
        """How many tiles of pairs share one tile of the bias."""
        rows, heads, *tokens = self.pairs
        items, bias_heads, *own = self.bias.shape
        tiles = math.prod(-(-n // TILE) for n, size in zip(tokens, own, strict=True) if size == 1)
        return rows // items * heads // bias_heads * tiles

    def most_parts(self, entries: int) -> int:
        """Into how many runs the summands may be cut, if each run's sums have so many entries."""
        query = self.operands["query"]
        room = (query.size * query.dtype.itemsize + _WORKSPACE_BYTES) // (4 * entries)
        return max(min(self.summands, room), 1)

    @functools.cached_property
    def used(self) -> dict[str, Array]:
        return in_use(self.operands, self.band)

    @functools.cached_property
    def visible(self) -> Array | None:
        """What neither the keys' terms nor the bounds say."""
        mask = self.operands.get("mask")
        if SEGMENTS[0] in self.operands:
            of_queries, of_keys = (self.operands[name] for name in SEGMENTS)
            same = of_queries[:, None, :, None] == of_keys[:, None, None, :]
            return same if mask is None else same & mask
        return mask

    @property
    def has_bounds(self) -> bool:
        sides = self.band.sides(self.operands)
        return any(x is not None for x in sides) or any(name in self.operands for name in LENGTHS)

    @property
    def drops(self) -> bool:
        return bool(self.operands.keys() & {"keep", "query_seeds"})

    @functools.cached_property
    def key_terms(self) -> Array:
        rows, _, _, keys = self.pairs
        used = self.used.get("key", jnp.ones((1, 1, 1), bool)).swapaxes(1, 2)
        used = padded_tokens(jnp.broadcast_to(used, (rows, used.shape[1], keys)))
        return jnp.where(used, jnp.float32(0), -jnp.inf)

    def bounds(self, owns_keys: bool) -> Array | None:
        """The `Bounds` of each row."""
        if not self.has_bounds:
            return None
        rows, _, *tokens = self.pairs
        order = -1 if owns_keys else 1
        sides = [FAR if x is None else x for x in self.band.sides(self.operands)]
        lengths = [self.operands.get(name, n) for name, n in zip(LENGTHS, tokens, strict=True)]

        def column(x: Any) -> Array:
            return jnp.broadcast_to(jnp.asarray(x, jnp.int32).ravel(), rows)

        return jnp.stack([*map(column, sides[::order] + lengths[::order])], 1).clip(-FAR, FAR)


def padded_tokens(x: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % PADDING)])


def as_bits(x: Array) -> Array:
    """From bool [rows, heads, own, others] to two words for each tile of the others."""
    *leading, others = x.shape
    if others == 1:
        x = jnp.broadcast_to(x, (*leading, TILE))
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, round_up(others, TILE) - x.shape[3])])
    places = jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 1, 1, 1, 32)
    return (x.reshape(*leading, -1, 2, 32).astype(jnp.uint32) << places).sum(-1, jnp.uint32)
