"""Sorts blocks of pairs into empty, partial and full ones, so that a call can skip the first."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.functions.evaluation import apply_to_pairs
from jax_na._attention.functions.names import ORIGINS, OWNERS
from jax_na._attention.functions.nodes import Node
from jax_na._transform.operation import Operands

Array = jax.Array

EMPTY, PARTIAL, FULL = range(3)
MASK_BLOCK = 64  # tokens along each side of a mask function's blocks
# Pairs in one step. On a GPU, XLA reduces them without storing any.
_PAIRS_ON_A_CPU, _PAIRS_ON_A_GPU = 1 << 22, 1 << 31


class Blocks(NamedTuple):
    """Describes the operand "blocks", uint8 [batch or 1, heads or 1, query blocks, key blocks].

    Tokens on a grid reach the engine as a sequence, and tokens and blocks are numbered row by row.
    """

    size: tuple[int, ...] = (MASK_BLOCK,)
    # The axes of the queries' and the keys' grid after the first, which a mesh may split.
    planes: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    listed: int = 0  # blocks for each block of queries, if they come from lists and not a function

    def grids(self, operands: Operands) -> list[tuple[int, ...]]:
        """Returns the grids of the queries and of the keys that one device has."""
        lengths = (operands[name].shape[1] for name in ("query", "key"))
        return [(n // math.prod(x), *x) for n, x in zip(lengths, self.planes, strict=True)]

    def has_whole_planes(self, operands: Operands) -> bool:
        lengths = [operands[name].shape[1] for name in ("query", "key")]
        return [*map(math.prod, self.grids(operands))] == lengths

    def regrouped(
        self, operands: Operands, grids: Sequence[Sequence[int]], extents: Sequence[Sequence[int]]
    ) -> Array:
        """Returns [batch, heads, *query blocks, *key blocks] for blocks of other extents."""
        kinds, rank = operands["blocks"], len(self.size)
        inner = [[-(-n // b) for n, b in zip(x, self.size[1:], strict=True)] for x in self.planes]
        outer = [n // math.prod(x) for n, x in zip(kinds.shape[2:], inner, strict=True)]
        kinds = kinds.reshape(*kinds.shape[:2], outer[0], *inner[0], outer[1], *inner[1])
        for side, (name, plane) in enumerate(zip(ORIGINS, self.planes, strict=True)):
            first = operands[name][0] // math.prod(plane) if name in operands else None
            for a, sizes in enumerate(zip(self.size, extents[side], grids[side], strict=True)):
                kinds = _regrouped(kinds, 2 + side * rank + a, *sizes, None if a else first)
        return kinds


def _regrouped(kinds: Array, axis: int, size: int, extent: int, length: int, first: Any) -> Array:
    count = -(-length // extent)
    if first is None and size == extent and count == kinds.shape[axis]:
        return kinds
    starts = jnp.arange(count, dtype=jnp.int32) * extent + (0 if first is None else first)
    step = math.gcd(size, extent) if first is None else 1
    met = [
        kinds.take(
            jnp.minimum(starts // size + n, (starts + extent - 1) // size), axis, mode="clip"
        )
        for n in range((size - step + extent - 1) // size + 1)
    ]
    return kind_of(
        functools.reduce(jnp.maximum, met) > EMPTY, functools.reduce(jnp.minimum, met) == FULL
    )


def kind_of(some: Array, every: Array) -> Array:
    return some.astype(jnp.uint8) + every.astype(jnp.uint8)


def classify(mask: Node, values: Operands, queries: int, keys: int) -> Array:
    """Returns the operand "blocks" of a mask function on a sequence."""
    rows, columns = -(-queries // MASK_BLOCK), -(-keys // MASK_BLOCK)
    shapes = [(x.shape[0], x.shape[-2]) for x in values.values()]
    batch, heads = jnp.broadcast_shapes((1, 1), *shapes)

    def in_blocks(name: str, x: Array) -> Array:
        """Returns [query blocks, batch, heads, key blocks, queries, keys, n].

        Spare tokens repeat.
        """
        if OWNERS[name] == "head":
            return jnp.expand_dims(x, (0, 3, 4, 5))
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % MASK_BLOCK), (0, 0), (0, 0)], "edge")
        x = x.reshape(len(x), -1, MASK_BLOCK, *x.shape[2:])
        if OWNERS[name] == "query":
            return jnp.expand_dims(x.transpose(1, 0, 3, 2, 4), (3, 5))
        return jnp.expand_dims(x.transpose(0, 3, 1, 2, 4), (0, 4))

    def in_steps(pairs: int, blocked: Operands) -> Array:
        def of_rows(own: Operands) -> Array:
            shared = {name: x[0] for name, x in blocked.items() if name not in own}
            visible = apply_to_pairs(mask, shared | own, 5)
            # One bit for a visible pair and one for a hidden pair, so one reduction finds both.
            flags = jnp.where(visible, jnp.int32(1), jnp.int32(2))
            seen = jnp.bitwise_or.reduce(jax.lax.collapse(flags, 3), axis=3)
            return jnp.broadcast_to(kind_of(seen != 2, seen == 1), (batch, heads, columns))

        own = {name: x for name, x in blocked.items() if OWNERS[name] == "query"}
        step = max(pairs // (batch * heads * columns * MASK_BLOCK**2), 1)
        if not own:
            return jnp.broadcast_to(of_rows({}), (rows, batch, heads, columns))
        found: Array = jax.lax.map(of_rows, own, batch_size=step)
        return found

    found = jax.lax.platform_dependent(
        {name: in_blocks(name, x) for name, x in jax.lax.stop_gradient(values).items()},
        cpu=functools.partial(in_steps, _PAIRS_ON_A_CPU),
        default=functools.partial(in_steps, _PAIRS_ON_A_GPU),
    )
    return jnp.moveaxis(found, 0, 2)
