"""The biased kernels for Hopper, which take 16-bit vectors: their bias's layout, and their plans.

Their bias is [items, heads, queries, keys] in natural units, with the keys padded to a multiple of
8. A token axis that shares it has the size of one tile. Their statistics are in base 2.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased import records
from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.records import TILE
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Length, Record, TensorMap, Uint32
from jax_na._runtime.cuda.vectors import PANEL_CHANNELS, UNIT, Divisor, Vectors
from jax_na._runtime.custom_call import next_power_of_two, round_up

Array = jax.Array

_NAMESPACE = "jax_na::attention::biased::sm90"

# Each pass's warpgroups of consumers by head size, and its arrays of own tiles.
_GROUPS = {
    Pass.FORWARD: {32: 4, 64: 4, 128: 3},
    Pass.QUERY_GRADIENT: {32: 4, 64: 3, 128: 2},
    Pass.KEY_GRADIENT: {32: 3, 64: 3, 128: 2},
    Pass.BIAS_GRADIENT: {32: 3, 64: 3, 128: 3},
}
_OWN_ARRAYS = dict(zip(Pass, (1, 3, 2, 0), strict=True))
_MOST_STAGES, _HEADER_BYTES = 6, 2048
_ALIGNMENT = 1024  # of the swizzle
_RESERVED_BYTES = _ALIGNMENT + 256  # with the barriers

# The estimate of a plan's cycles. These follow from an H100's peak rates and its timings.
_PRODUCTS = dict(zip(Pass, (2, 3, 4, 2), strict=True))
_EXPONENTIALS_OF_A_TILE = 256
_SHARE_OF_THE_PEAK = 0.7
_GROUPS_TO_HIDE_WAITS = 2.5
_BYTES_FROM_L2 = 24  # in a cycle
_START_OF_A_JOB = {1: 8000, 2: 2000}  # by own stages: with one, each job waits for its tiles
_BIAS_IN_L2 = 12 << 20  # bytes that the blocks in flight may share


class Plan(NamedTuple):
    """A block works on `across` tiles in each of `rows` rows, with one warpgroup for each tile.

    In the bias pass the tiles are those of keys, and the rows are parts.
    """

    across: int
    rows: int
    stages: int  # of the ring of other tiles
    own_stages: int
    heads_together: int  # that neighbouring blocks take


class Schedule(Record, namespace=_NAMESPACE):
    """Starts with the fields of `Plan`."""

    across: int
    rows: int
    stages: int
    own_stages: int
    heads_together: int
    groups: int
    # The axes of a job's number, fastest first. Items are the slowest. So the blocks in flight
    # share their vectors and a few heads' bias in L2.
    near_heads: Divisor
    tile_runs: Divisor
    query_tiles: Divisor
    row_runs: Divisor
    head_sets: Divisor
    jobs: Uint32
    of_across: Divisor
    own_bytes: Uint32  # of an own stage
    stage_bytes: Uint32
    bias_bytes: Uint32  # of a tile of the bias


class Maps(Record, namespace=_NAMESPACE):
    own: Annotated[Sequence[TensorMap], Length(3)]
    others: Annotated[Sequence[TensorMap], Length(2)]
    bias: TensorMap


class Choice(NamedTuple):
    cycles: float
    plan: Plan
    parts: int


class Sm90(Family):
    name = "sm90"
    lets_padding_reach_empty_rows = False

    def launch(self, call: Call, kind: Pass, record: records.Problem, arrays: Any) -> None:
        dim, schedule = self._tile_dim, self._schedule(kind, record, arrays)
        kernel = self.prelude.plus(
            Schedule,
            Maps,
            kDim=dim,
            kUsedChannels=self.problem.kernel_dim,
            kWideBias=self._has_wide_bias,
            kGroups=_GROUPS[kind][dim],
            kOwnArrays=_OWN_ARRAYS[kind],
            kMostStages=_MOST_STAGES,
            kHeaderBytes=_HEADER_BYTES,
            kAlignment=_ALIGNMENT,
            kWideBiasPitch=_wide_bias_pitch(kind),
        ).kernel(f"attention/biased/sm90/{kind}")
        rings = schedule.own_stages * schedule.own_bytes + schedule.stages * schedule.stage_bytes
        blocks, maps = min(self.card.processors, schedule.jobs), self._maps(kind, record, arrays)
        call.launch(kernel, blocks, record, schedule, arrays, maps, shared_bytes=rings + _ALIGNMENT)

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
    def bias_sizes(self) -> tuple[int, int]:
        queries, keys = self._bias_tokens
        return queries, round_up(keys, 8)

    @property
    def _laid_out(self) -> tuple[int, ...]:
        return *self.problem.bias.shape[:2], *self.bias_sizes

    @property
    def _tile_dim(self) -> int:
        """The channels of a tile in shared memory, which TMA fills up with zeros."""
        return max(next_power_of_two(self.problem.kernel_dim), 32)

    @property
    def _has_wide_bias(self) -> bool:
        """Otherwise it has the vectors' type."""
        return self.problem.bias.dtype == jnp.float32

    def _schedule(self, kind: Pass, record: records.Problem, arrays: Any) -> Schedule:
        plan, own = self.plan(kind), record.keys if kind is Pass.KEY_GRADIENT else record.queries
        heads, tiles, query_tiles, rows = own.heads, own.tiles, 1, record.rows
        if kind is Pass.BIAS_GRADIENT:
            heads, tiles = record.bias_heads, record.keys.bias_tiles
            query_tiles, rows = record.queries.bias_tiles, arrays.parts
        together = plan.heads_together
        axes = (
            together,
            -(-tiles // plan.across),
            query_tiles,
            -(-rows // plan.rows),
            heads // together,
        )
        near_heads, tile_runs, of_queries, row_runs, head_sets = map(Divisor.of, axes)
        return Schedule(
            *plan,
            plan.across * plan.rows,
            near_heads,
            tile_runs,
            of_queries,
            row_runs,
            head_sets,
            record.items * math.prod(axes),
            Divisor.of(plan.across),
            *self._shared_bytes(kind, plan.across, plan.rows),
            TILE * self._bias_pitch(kind),
        )

    def _maps(self, kind: Pass, record: records.Problem, arrays: Any) -> Maps:
        rows, channels = record.items * record.rows, min(self._tile_dim, PANEL_CHANNELS)

        def describe(side: records.Side, *listed: Vectors) -> list[TensorMap]:
            return [_map_of_vectors(x, side, rows, channels) for x in listed]

        names = {Pass.FORWARD: (), Pass.QUERY_GRADIENT: ("d_out", "out")}.get(kind, ("d_out",))
        of_queries = describe(record.queries, record.query, *(getattr(arrays, n) for n in names))
        of_keys = describe(record.keys, record.key, record.value)
        items, heads, queries, keys = self._laid_out
        line = keys * self.problem.bias.dtype.itemsize
        assert record.bias
        bias = TensorMap(
            record.bias,
            (line // 2, queries, heads, items, 1),
            [*itertools.accumulate((line, queries, heads, items), operator.mul)],
            (self._bias_pitch(kind) // 2, TILE, 1, 1, 1),
            0 if self._has_wide_bias else 128,
        )
        own, others = (of_keys, of_queries) if kind is Pass.KEY_GRADIENT else (of_queries, of_keys)
        return Maps(own, others, bias)

    def _bias_pitch(self, kind: Pass) -> int:
        """Bytes of shared memory for one query of a tile."""
        return 4 * _wide_bias_pitch(kind) if self._has_wide_bias else 2 * TILE

    def choices(self, kind: Pass) -> Iterator[Choice]:
        """Each block shape that fits in shared memory, and in the bias pass each cut into parts."""
        most = _GROUPS[kind][self._tile_dim]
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
        tile, groups = 2 * TILE * self._tile_dim, across * rows
        bias = TILE * self._bias_pitch(kind)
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

        tile = max(_EXPONENTIALS_OF_A_TILE, 2 * _PRODUCTS[kind] * self._tile_dim)
        work = max(across * rows, _GROUPS_TO_HIDE_WAITS) * tile / _SHARE_OF_THE_PEAK
        own_bytes, stage_bytes = self._shared_bytes(kind, across, rows)
        copies = (own_bytes + steps * (stage_bytes - _HEADER_BYTES)) / _BYTES_FROM_L2
        # Products and copies overlap only in part.
        start = _START_OF_A_JOB[rings[1]]
        cycles = -(-jobs // processors) * (math.hypot(steps * work, copies) + start)
        if parts > 1:  # which are written, and read again
            cycles += 8 * parts * math.prod(self._laid_out) / (processors * _BYTES_FROM_L2 / 2)
        together = self._heads_together(heads, of_a_head)
        return Choice(cycles, Plan(across, rows, *rings, together), parts)

    def _heads_together(self, heads: int, jobs_of_a_head: int) -> int:
        """Neighbouring heads share cache lines, but each brings its own bias and vectors to L2."""
        of_a_head = math.prod(self._laid_out[2:]) * self.problem.bias.dtype.itemsize
        most = min(_BIAS_IN_L2 // of_a_head, self.card.processors // jobs_of_a_head)
        return max(n for n in range(1, max(min(most, heads), 1) + 1) if heads % n == 0)


def _wide_bias_pitch(kind: Pass) -> int:
    """A tile of a float32 bias is copied with so many keys, which avoids bank conflicts."""
    return 68 if kind is Pass.KEY_GRADIENT else 72


def _map_of_vectors(array: Vectors, side: records.Side, rows: int, channels: int) -> TensorMap:
    """One copy takes so many `channels` of a tile."""
    assert array.data
    token = UNIT * array.token_units
    return TensorMap(
        array.data,
        (8 * array.head_units, side.heads, side.tokens, rows, 1),
        (UNIT * array.head_units, token, token * side.tokens, token * side.tokens * rows),
        (channels, 1, TILE, 1, 1),
        2 * channels,
    )
