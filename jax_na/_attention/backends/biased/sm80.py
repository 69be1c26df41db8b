"""The biased kernels for sm80 and later cards: their bias's layout, and the shapes of their blocks.

Their bias is float32 in base 2, with both token axes padded to a multiple of PADDING and cut into
fragments. Their statistics count the log-sum-exp in units of the scale, so that a product can start
from it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased import records
from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.records import PADDING, TILE
from jax_na._attention.softmax import in_base_2
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.custom_call import round_up

Array = jax.Array

_START_OF_A_SQUARE = 4  # in summands: loading the bias and storing its gradient


def to_fragments(bias: Array) -> Array:
    """Cuts [items, heads, own, others] into padded 16 x 16 fragments, in the registers' order."""
    items, heads, *tokens = bias.shape
    bias = jnp.broadcast_to(bias, (items, heads, *(PADDING if n == 1 else n for n in tokens)))
    padded = jnp.pad(bias, [(0, 0), (0, 0), *((0, -n % PADDING) for n in bias.shape[2:])])
    own, others = (n // 16 for n in padded.shape[2:])
    return padded.reshape(-1, own, 2, 8, others, 2, 4, 2).transpose(0, 1, 4, 5, 3, 6, 2, 7)


def from_fragments(fragments: Array, shape: Sequence[int]) -> Array:
    """Undoes that for a bias of `shape`, and keeps the padding."""
    own, others = (round_up(n, PADDING) for n in shape[2:])
    fragments = fragments.reshape(-1, own // 16, others // 16, 2, 8, 4, 2, 2)
    return fragments.transpose(0, 1, 6, 4, 2, 3, 5, 7).reshape(*shape[:2], own, others)


def bias_pass_bytes(vector_bytes: int, side: int = TILE) -> int:
    """The budget of one buffer of the bias pass."""
    return side * (4 * vector_bytes + 52)


class _Shape(NamedTuple):
    """Of a block. In the bias pass it has a square of the bias, and else PADDING tokens."""

    patches: int = 1  # of 16 tokens, for each warp
    rows: int = 1
    resident: int = 1  # blocks on a multiprocessor, as far as their registers go
    side: int = TILE  # of the square


class Sm80(Family):
    name = "sm80"
    lets_padding_reach_empty_rows = True

    def launch(self, call: Call, kind: Pass, record: records.Problem, arrays: Any) -> None:
        problem, shape = self.problem, self._shape(kind)
        kernel = self.prelude.plus(
            kDim=problem.kernel_dim,
            kGrouped=problem.key_heads < problem.pairs[1],
            kSharesBias=problem.shares_bias,
            kPatches=shape.patches,
            kRows=shape.rows,
            kResident=shape.resident,
            kSide=shape.side,
            kMostBufferBytes=bias_pass_bytes(self._vector_bytes, shape.side),
            kCardSharedBytes=self.card.shared_bytes,
        ).kernel(f"attention/biased/sm80/{kind}")
        if kind is Pass.BIAS_GRADIENT:
            return call.launch(kernel, (self._squares, arrays.parts), record, arrays)
        own = record.keys if kind is Pass.KEY_GRADIENT else record.queries
        blocks = record.items * -(-record.rows // shape.rows) * own.padded // PADDING * own.heads
        call.launch(kernel, blocks, record, arrays)

    @property
    def bias_sizes(self) -> tuple[int, int]:
        queries, keys = self.problem.bias.shape[2:]
        return round_up(queries, PADDING), round_up(keys, PADDING)

    def bias(self, kind: Pass) -> Array:
        bias, used = self.problem.bias, self.problem.used.get("key")
        if used is not None and bias.shape[3] > 1:
            # The keys' terms are added, so they do not cancel a NaN in the bias of padding.
            used = used.any(2).reshape(min(len(used), len(bias)), -1, used.shape[1]).any(1)
            bias = jnp.where(used[:, None, None], bias, 0)
        bias = in_base_2(bias)
        return to_fragments(bias.swapaxes(2, 3) if kind is Pass.KEY_GRADIENT else bias).ravel()

    def sums(self) -> jax.ShapeDtypeStruct:
        """There are as many parts as fill the card most evenly."""
        problem, shape, squares = self.problem, self._shape(Pass.BIAS_GRADIENT), self._squares
        entries = math.prod((*problem.bias.shape[:2], *self.bias_sizes))
        needed = bias_pass_bytes(self._vector_bytes, shape.side)
        slots = self.card.processors * min(
            max(self.card.blocks_that_fit(needed), 1), shape.resident
        )

        def time(parts: int) -> int:
            each = -(-problem.summands // parts) + _START_OF_A_SQUARE
            return -(-squares * parts // slots) * each

        parts = min(range(1, min(problem.most_parts(entries), slots) + 1), key=time)
        return jax.ShapeDtypeStruct((parts, entries), jnp.float32)

    def gradient(self, sums: Array) -> Array:
        return from_fragments(sums, self.problem.bias.shape)

    @property
    def _squares(self) -> int:
        items, heads, *tokens = self.problem.bias.shape
        side = self._shape(Pass.BIAS_GRADIENT).side
        return items * heads * math.prod(-(-n // side) for n in tokens)

    @property
    def _vector_bytes(self) -> int:
        return self.problem.kernel_dim * self.problem.operands["query"].dtype.itemsize

    def _shape(self, kind: Pass) -> _Shape:
        """Only a warp with one patch of one row can hide or drop single pairs."""
        problem, vector = self.problem, self._vector_bytes
        has_pairs = problem.has_bounds or problem.drops or problem.visible is not None
        if vector <= 64 and kind is Pass.BIAS_GRADIENT:
            needs_tiles = has_pairs or problem.shares_bias
            return _Shape(resident=2) if needs_tiles else _Shape(patches=2, side=128)
        if vector <= 64 and has_pairs:
            return _Shape(resident=1 if kind is Pass.FORWARD else 2)  # the forward would spill
        if vector <= 64:
            return _Shape(patches=2, resident=3)
        is_float32 = problem.operands["query"].dtype == jnp.float32
        is_light = not (has_pairs or (is_float32 and self.exact_float32))
        if kind is Pass.BIAS_GRADIENT:
            is_light_tf32 = is_light and is_float32 and vector <= 256
            return _Shape(resident=2 if vector <= 128 else 3 if is_light_tf32 else 1)
        return _Shape(rows=2 if vector <= 128 and is_light and kind is not Pass.KEY_GRADIENT else 1)
