"""The bias's layout for csrc/attention/biased/sm90, and the plan of each pass."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.problem import TILE
from jax_na._runtime.custom_call import round_up

Array = jax.Array

# These mirror the kernels: each pass's warpgroups by head size, and its arrays of own tiles.
_GROUPS = {
    Pass.FORWARD: {32: 4, 64: 4, 128: 3},
    Pass.QUERY_GRADIENT: {32: 4, 64: 3, 128: 2},
    Pass.KEY_GRADIENT: {32: 3, 64: 3, 128: 2},
    Pass.BIAS_GRADIENT: {32: 3, 64: 3, 128: 3},
}
_OWN_ARRAYS = dict(zip(Pass, (1, 3, 2, 0), strict=True))
_MOST_STAGES, _HEADER_BYTES, _RESERVED_BYTES = 6, 2048, 1024 + 256

# The estimate of a plan's cycles. These follow from an H100's peak rates and its timings.
_PRODUCTS = dict(zip(Pass, (2, 3, 4, 2), strict=True))
_EXPONENTIALS_OF_A_TILE = 256
_SHARE_OF_THE_PEAK = 0.7
_GROUPS_TO_HIDE_WAITS = 2.5
_BYTES_FROM_L2 = 24  # in a cycle
_START_OF_A_JOB = {1: 8000, 2: 2000}  # by own stages: with one, each job waits for its tiles
_BIAS_IN_L2 = 12 << 20  # bytes that the blocks in flight may share


class Plan(NamedTuple):
    """`struct Plan` in launch.h."""

    across: int
    rows: int
    stages: int
    own_stages: int
    heads_together: int
    blocks: int


class Choice(NamedTuple):
    cycles: float
    plan: Plan
    parts: int


class Sm90(Family):
    name = "sm90"

    def plan(self, kind: Pass) -> Plan:
        return min(self.choices(kind)).plan

    def bias(self, kind: Pass) -> Array:
        bias = self.problem.bias
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], *self._bias_tokens))
        return jnp.pad(bias, [(0, 0)] * 3 + [(0, -bias.shape[3] % 8)])

    def sums(self) -> jax.ShapeDtypeStruct:
        bias, parts = self.problem.bias, min(self.choices(Pass.BIAS_GRADIENT)).parts
        is_final = parts == 1 and 1 not in bias.shape[2:]
        return jax.ShapeDtypeStruct((parts, *self._laid_out), bias.dtype if is_final else "float32")

    def gradient(self, sums: Array) -> Array:
        return sums

    @property
    def _bias_tokens(self) -> list[int]:
        return [TILE if n == 1 else n for n in self.problem.bias.shape[2:]]

    @property
    def _laid_out(self) -> tuple[int, ...]:
        queries, keys = self._bias_tokens
        return *self.problem.bias.shape[:2], queries, round_up(keys, 8)

    def choices(self, kind: Pass) -> Iterator[Choice]:
        """Each block shape that fits in shared memory, and in the bias pass each cut into parts."""
        most = _GROUPS[kind][self.problem.kernel_dim]
        for across, rows in itertools.product(range(1, most + 1), repeat=2):
            if across * rows > most or not (rings := self._rings(kind, across, rows)):
                continue
            cuts = [1]
            if kind is Pass.BIAS_GRADIENT:
                limit = self.problem.most_parts(math.prod(self._laid_out))
                cuts = [*range(rows, min(limit, rows * self.card.processors) + 1, rows)]
            yield from map(functools.partial(self._choice, kind, across, rows, rings), cuts)

    def _shared_bytes(self, kind: Pass, across: int, rows: int) -> tuple[int, int]:
        """Of an own stage, and of a stage."""
        tile, groups = 2 * TILE * self.problem.kernel_dim, across * rows
        wide_pitch = 68 if kind is Pass.KEY_GRADIENT else 72
        bias = TILE * (4 * wide_pitch if self.problem.bias.dtype == jnp.float32 else 2 * TILE)
        rest = 2 * groups * tile if kind is Pass.BIAS_GRADIENT else across * bias
        return groups * _OWN_ARRAYS[kind] * tile, _HEADER_BYTES + 2 * rows * tile + rest

    def _rings(self, kind: Pass, across: int, rows: int) -> tuple[int, int] | None:
        """Stages and own stages. A third stage comes before a second own one."""
        own, stage = self._shared_bytes(kind, across, rows)
        for own_stages, least in ((2, 3), (1, 2)):
            stages = (self.card.shared_bytes - _RESERVED_BYTES - own_stages * own) // stage
            if stages >= least:
                return min(stages, _MOST_STAGES), own_stages
        return None

    def _choice(
        self, kind: Pass, across: int, rows: int, rings: tuple[int, int], parts: int
    ) -> Choice:
        problem, processors = self.problem, self.card.processors
        all_rows, heads, *tokens = problem.pairs
        items, bias_heads = problem.bias.shape[:2]
        own, steps = (-(-n // TILE) for n in tokens)
        row_runs, of_a_head = -(-all_rows // items // rows), -(-own // across)
        if kind is Pass.KEY_GRADIENT:
            of_a_head, steps = -(-steps // across), own * heads // problem.key_heads
            heads = problem.key_heads
        elif kind is Pass.BIAS_GRADIENT:
            down, keys = (-(-n // TILE) for n in self._bias_tokens)
            heads, row_runs, of_a_head = bias_heads, parts // rows, down * -(-keys // across)
            steps = -(-problem.summands // parts)
        jobs = items * heads * row_runs * of_a_head

        tile = max(_EXPONENTIALS_OF_A_TILE, 2 * _PRODUCTS[kind] * problem.kernel_dim)
        work = max(across * rows, _GROUPS_TO_HIDE_WAITS) * tile / _SHARE_OF_THE_PEAK
        own_bytes, stage_bytes = self._shared_bytes(kind, across, rows)
        copies = (own_bytes + steps * (stage_bytes - _HEADER_BYTES)) / _BYTES_FROM_L2
        # Products and copies overlap only in part.
        start = _START_OF_A_JOB[rings[1]]
        cycles = -(-jobs // processors) * (math.hypot(steps * work, copies) + start)
        if parts > 1:  # which are written, and read again
            cycles += 8 * parts * math.prod(self._laid_out) / (processors * _BYTES_FROM_L2 / 2)
        together = self._heads_together(heads, of_a_head)
        return Choice(cycles, Plan(across, rows, *rings, together, processors), parts)

    def _heads_together(self, heads: int, jobs_of_a_head: int) -> int:
        """Neighbouring heads share cache lines, but each brings its own bias and vectors to L2."""
        of_a_head = math.prod(self._laid_out[2:]) * self.problem.bias.dtype.itemsize
        most = min(_BIAS_IN_L2 // of_a_head, self.card.processors // jobs_of_a_head)
        return max(n for n in range(1, max(min(most, heads), 1) + 1) if heads % n == 0)
