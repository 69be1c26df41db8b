"""Lets each block of queries gather the blocks of keys that it sees, on the decomposed route.

Shapes must be static, so a block picks the smallest of a few counts that holds all of its blocks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.functions.blocks import EMPTY, Blocks
from jax_na._attention.functions.names import ORIGINS
from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.band import Keys
from jax_na._transform.operation import Operands, among

Array = jax.Array

_FEWEST_TOKENS, _MOST_TOKENS = 32, 256  # of a block
_OF_A_MASK = 128
_FEWEST_BLOCKS = 8  # of keys, from which skipping pays
_SHARES = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of those blocks


@dataclasses.dataclass(frozen=True)
class Plan:
    blocks: Blocks
    grids: Sequence[tuple[int, ...]]  # these two are of the queries, and then of the keys
    extents: Sequence[tuple[int, ...]]
    counts: Sequence[int]  # of the blocks of keys that a block of queries may gather

    def prepared(self, operands: Operands) -> Operands:
        """If heads gather different blocks, each gets keys of its own."""
        members = operands["query"].shape[2] // operands["key"].shape[2]
        if operands["blocks"].shape[1] == 1:
            return operands
        shared = among(operands, ("key", "value", "spoiled_keys"))
        return operands | {name: x.repeat(members, 2) for name, x in shared.items()}

    def chunks(self, operands: Operands) -> tuple[Array, Array]:
        """Returns each block of queries' positions, and the [batch, heads, blocks] that it sees."""
        kinds = self.blocks.regrouped(operands, self.grids, self.extents)
        positions = self._tokens(0)
        seen = kinds.reshape(*kinds.shape[:2], len(positions), -1) != EMPTY
        return self._without_spare(positions), jnp.moveaxis(seen, 2, 0)

    def in_chunks(self, x: Array, axis: int) -> Array:
        """Spare queries repeat one of their block, since a function may make NaN of others."""
        found = x.take(self._without_spare(self._tokens(0)), axis, mode="clip")
        return jnp.moveaxis(found, axis, 0)

    def from_chunks(self, x: Array) -> Array:
        x, tokens = jax.lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3), self._tokens(0).ravel()
        length = math.prod(self.grids[0])
        places = (
            jnp.zeros(length, jnp.int32).at[tokens].set(jnp.arange(len(tokens), dtype=jnp.int32))
        )
        return x.take(places, 1, mode="clip", unique_indices=True)

    def attend(self, attend_to_rows: Callable[..., Any], operands: Operands, chunk: Any) -> Any:
        """Calls attend_to_rows(operands, positions, keys) for one of the `chunks`."""
        (positions, seen), tokens, length = chunk, self._tokens(1), math.prod(self.grids[1])

        def with_count(count: int, operands: Operands, positions: Array, seen: Array) -> Any:
            if count == len(tokens):
                return attend_to_rows(operands, positions, Keys.all(length))
            chosen = tokens[jnp.argsort(~seen, stable=True)[..., :count]]
            keys = Keys(chosen.reshape(*seen.shape[:2], 1, -1), length)
            return attend_to_rows(operands, positions, keys)

        branches = [
            jax.checkpoint(functools.partial(with_count, count), prevent_cse=False)
            for count in self.counts
        ]
        needed = (seen.sum(-1).max() > jnp.array(self.counts)).sum()
        # Without this checkpoint too, jax 0.10 keeps a copy of the keys for each chunk.
        switch = jax.checkpoint(lambda n, *x: jax.lax.switch(n, branches, *x), prevent_cse=False)
        return switch(needed, operands, positions, seen)

    def _tokens(self, side: int) -> Array:
        """Returns [blocks, tokens of a block].

        A place outside the grid gets a number past the last.
        """
        grid, extents = self.grids[side], self.extents[side]
        tokens = jnp.arange(math.prod(grid), dtype=jnp.int32).reshape(grid)
        spare = [(0, -n % extent) for n, extent in zip(grid, extents, strict=True)]
        tokens = jnp.pad(tokens, spare, constant_values=tokens.size)
        cut = [x for n, e in zip(tokens.shape, extents, strict=True) for x in (n // e, e)]
        order = *range(0, len(cut), 2), *range(1, len(cut), 2)
        return tokens.reshape(cut).transpose(order).reshape(-1, math.prod(extents))

    def _without_spare(self, tokens: Array) -> Array:
        return jnp.where(tokens < math.prod(self.grids[0]), tokens, tokens[:, :1])


def choose_plan(operands: Operands, functions: Functions, most_rows: int) -> Plan | None:
    """Returns None if the call is better left dense. `most_rows` queries fit beside all keys."""
    blocks = functions.blocks
    if blocks is None or "blocks" not in operands or not blocks.has_whole_planes(operands):
        return None
    grids = blocks.grids(operands)
    size = _resized(blocks.size, _FEWEST_TOKENS, _MOST_TOKENS) if blocks.listed else (_OF_A_MASK,)
    total = math.prod(-(-n // extent) for n, extent in zip(grids[1], size, strict=True))
    if total < _FEWEST_BLOCKS:
        return None
    counts = sorted({math.ceil(share * total) for share in _SHARES} | {total})
    is_aligned = blocks.listed and not operands.keys() & set(ORIGINS) and size == blocks.size
    if is_aligned and math.prod(size) * min(blocks.listed, total) <= most_rows * total:
        return Plan(blocks, grids, (size, size), [min(blocks.listed, total)])
    return Plan(blocks, grids, (_resized(size, 1, most_rows), size), counts)


def _resized(extents: Sequence[int], fewest: int, most: int) -> tuple[int, ...]:
    own = list(extents)
    while math.prod(own) < fewest:
        own[-1] *= 2
    while math.prod(own) > most:
        a = next(a for a, extent in enumerate(own) if extent > 1)
        own[a] = -(-own[a] // 2)
    return tuple(own)
