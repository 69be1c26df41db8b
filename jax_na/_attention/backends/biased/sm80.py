"""The bias's layout for csrc/attention/biased/sm80, and the cut of its gradient into parts."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.problem import PADDING, TILE
from jax_na._attention.softmax import in_base_2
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


def bias_pass_bytes(dim: int, itemsize: int) -> int:
    """The least shared memory that the bias pass needs for vectors of this size."""
    return TILE * (4 * dim * itemsize + 52)


class Sm80(Family):
    name = "sm80"

    def plan(self, kind: Pass) -> Sequence[int]:
        return [self.card.shared_bytes]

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
        problem, (side, resident) = self.problem, self._square()
        items, heads, *tokens = problem.bias.shape
        squares = items * heads * math.prod(-(-n // side) for n in tokens)
        entries = items * heads * math.prod(round_up(n, PADDING) for n in tokens)
        slots = self.card.processors * resident

        def time(parts: int) -> int:
            each = -(-problem.summands // parts) + _START_OF_A_SQUARE
            return -(-squares * parts // slots) * each

        parts = min(range(1, min(problem.most_parts(entries), slots) + 1), key=time)
        return jax.ShapeDtypeStruct((parts, entries), jnp.float32)

    def gradient(self, sums: Array) -> Array:
        return from_fragments(sums, self.problem.bias.shape)

    def _square(self) -> tuple[int, int]:
        """The side of a block's square in the bias pass, and the blocks on a multiprocessor."""
        dim = max(self.problem.kernel_dim, 32 if self._is_plain() else 64)
        vector_bytes = dim * self.problem.operands["query"].dtype.itemsize
        if vector_bytes == 256 and dim == 64 and self._is_plain():
            return TILE, min(self.card.blocks_that_fit(bias_pass_bytes(dim, 4)), 3)
        return 128 if vector_bytes == 64 else TILE, 2 if vector_bytes == 128 else 1

    def _is_plain(self) -> bool:
        problem = self.problem
        return (
            not (problem.has_bounds or problem.operands.keys() & {"keep", "query_seeds"})
            and problem.visible is None
            and problem.bias.shape[1] == problem.pairs[1] == problem.key_heads
            and 1 not in problem.bias.shape[2:]
        )
