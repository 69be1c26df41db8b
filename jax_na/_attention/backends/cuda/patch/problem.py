"""The limits of the patch kernels, and the resources that a launch of one needs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_na._attention.backends.cuda import problem as general
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.patterns.axes import Spans, spans, wraps
from jax_na._attention.row_sums import SUMMARY_WORDS
from jax_na._runtime.cuda.vectors import WIDEST_VECTOR_IN_REGISTERS
from jax_na._runtime.custom_call import next_power_of_two, round_up

MAX_WARPS = 16
MAX_BUFFERS = 32  # of a ring of lines
MAX_JOB_LENGTH = 128
MAX_SLAB_EXTENT = 511
MAX_COPIED_EXTENT = 256  # with TMA
ALIGNED_CELLS = 8  # take a multiple of 128 bytes
# With stencils, a block lists its slabs and its warps' visits to them in shared memory.
MAX_LISTED_SLABS = 28
_JOB_STATE_BYTES = 3840
_EDGE_STATE_BYTES = 4480
_SWEEP_STATE_BYTES = 7040
_LINE_RING_BYTES = 2304
SLAB_RING_BYTES = 128
_LISTED_VISIT_BYTES = 24
SLAB_TOKENS_PER_WARP = 16  # that it copies at a time
STENCIL_FLOATS_PER_STEP = 16 * 16
CACHED_STEP_BYTES = 4 * (STENCIL_FLOATS_PER_STEP + 32)  # with an address for each lane
FEW_ADDITIONAL_KEYS = 8  # whose gradients the query pass can give, in 16-bit types

_MOST_STAGED_BYTES = 512
_BYTES_OF_A_CHUNK = 4096  # of additional keys, without their values

WIDEST_MEAN_KEY = 64

Triple = tuple[int, ...]


def strides(sizes: Sequence[int]) -> Triple:
    return sizes[1] * sizes[2], sizes[2], 1


def line_floats(footprint: Iterable[int], patch: Triple) -> int:
    """Returns the floats of a line in which the rpb pass adds up a footprint's diagonals.

    It is odd, so that the quads' lines start in different banks.
    """
    return math.prod(size + rows - 1 for size, rows in zip(footprint, patch, strict=True)) | 1


class SlabMemory(NamedTuple):
    """Bytes of shared memory for slabs."""

    ring: int  # with TMA, for one array of vectors
    slab: int  # or the whole ring
    buffers: int  # all slabs, and their tangents
    token_list: int


@dataclasses.dataclass(frozen=True)
class Problem(general.Problem):
    """A problem, with the sizes and limits that follow from it for the patch kernels."""

    @property
    def rows_stay_in_shared_memory(self) -> bool:
        """Whether rows are too wide for the registers.

        No second buffer may then bring the next rows.
        """
        return self.vector_bytes > WIDEST_VECTOR_IN_REGISTERS

    @property
    def hides_columns(self) -> bool:
        return self.hides_keys and not self.rows_are_keys

    @property
    def has_terms_in_slabs(self) -> bool:
        """Whether the columns bring more than their vectors, or need a term for each pair."""
        return self.has_slots or self.has_dropout or self.hides_columns

    @property
    def has_quick_lookups(self) -> bool:
        """Whether looking terms up can cost less than launching the kernel that writes stencils."""
        return self.kind is not Pass.QUERY_GRADIENT and not (
            self.has_terms_in_slabs or self.bakes_slots
        )

    def spans(self, patch: Triple, patches: Triple = (1, 1, 1)) -> list[Spans]:
        """What runs of so many patches see along each axis, in an item of any length."""
        sizes = zip(self.sized_axes or self.axes, patch, patches, strict=True)
        return [spans(axis, self.rows_are_keys, p * n) for axis, p, n in sizes]

    @property
    def job_state_bytes(self) -> int:
        """The shared memory for a job's state, in a block that does not sweep."""
        return _JOB_STATE_BYTES + _EDGE_STATE_BYTES * bool(self.sized_axes)

    @property
    def members(self) -> int:
        """The query heads that each row goes through."""
        return self.heads // self.kv_heads if self.rows_are_keys else 1

    @functools.cached_property
    def suits_tma(self) -> bool:
        """Whether TMA can bring the columns, if the plan has stencils."""
        lengths = (x.length if self.rows_are_keys else x.key_length for x in self.axes)
        return (
            self.card.is_hopper
            and self.element.bytes == 2
            and not self.has_half_units
            and not (self.rows_stay_in_shared_memory or self.hides_columns)
            and not self.unfused_slot_bytes
            and not (self.has_dropout and self.kind is Pass.TANGENT)
            and not any(wraps(x) or n % x.dilation for x, n in zip(self.axes, lengths, strict=True))
            and not (self.additional_keys and self.kind in (Pass.QUERY_GRADIENT, Pass.RPB_GRADIENT))
            and not (self.has_slots and self.kind is Pass.RPB_GRADIENT)  # which is slower with it
        )

    @property
    def can_sweep(self) -> bool:
        return self.suits_tma and not (self.sized_axes or self.needs_patches)

    @property
    def heads_have_stencils(self) -> bool:
        """Whether each head has stencils of its own."""
        return self.has_rpb or self.bakes_slots

    def slab_pitch(self, uses_tma: bool) -> int:
        """Bytes from one column of a slab to the next.

        TMA cannot interleave arrays, so with it they lie apart, with a gap after each vector.
        """
        return self.vector_bytes + 16 if uses_tma else self.column_pitch

    def slab_memory(self, tokens: int, buffers: int, uses_tma: bool) -> SlabMemory:
        if uses_tma:
            one = self.ring_memory(round_up(tokens, ALIGNED_CELLS))
            return one._replace(buffers=buffers * one.buffers)
        slab, token_list = tokens * self.column_pitch, 8 * round_up(tokens, SLAB_TOKENS_PER_WARP)
        return SlabMemory(0, slab, buffers * self.sources * slab, token_list)

    def ring_memory(self, cells: int) -> SlabMemory:
        ring = cells * self.slab_pitch(True)
        whole = 2 * ring + 16 * cells * (self.rows_are_keys or self.has_dropout)
        return SlabMemory(ring, whole, self.sources * whole, 0)

    @property
    def column_pitch(self) -> int:
        """Bytes of shared memory for one token of a slab: two vectors, and its statistics or code.

        It is an odd number of 16-byte units, so ldmatrix reads tokens that differ modulo 8 without
        a bank conflict.
        """
        return 2 * self.vector_bytes + 16

    @property
    def additional_chunk(self) -> int:
        """The additional keys that are copied at once. A power of two wastes no part of a step."""
        return min(self.additional_keys, _BYTES_OF_A_CHUNK // self._vector_class)

    @property
    def additional_bytes(self) -> int:
        """Shared memory for two chunks of additional keys."""
        return 2 * self.sources * self.chunk_bytes

    @property
    def chunk_bytes(self) -> int:
        return self.additional_chunk * self.column_pitch

    @property
    def row_vectors(self) -> int:
        """What a row brings: q; k and v; q and its tangent; or q, the output and its gradient."""
        return {Pass.FORWARD: 1, Pass.KEY_GRADIENT: 2, Pass.TANGENT: 2}.get(self.kind, 3)

    @property
    def stages_slots(self) -> bool:
        """Whether a query's slots pass through its row's buffer; see patch/staged_slots.cuh."""
        return 0 < self.unfused_slot_bytes <= _MOST_STAGED_BYTES and not self.rows_are_keys

    @property
    def row_pitch(self) -> int:
        """An odd number of 16-byte units, like `column_pitch`."""
        slots = round_up(self.unfused_slot_bytes, 32) * self.stages_slots
        return self.vector_bytes * self.row_vectors + slots + 16

    @property
    def patch_bytes(self) -> int:
        """Shared memory for one warp's rows."""
        return 16 * self.row_pitch

    @property
    def mean_channels(self) -> int:
        """The channels of the mean key that a query pass finds; see patch/mean_keys.cuh."""
        return self.kernel_dim * (self.element.bytes == 2 and self.kernel_dim <= WIDEST_MEAN_KEY)

    @property
    def parked_words(self) -> int:
        """What the rpb pass keeps of a row between slabs: dQ, the mean key and a summary."""
        return self.kernel_dim + round_up(self.mean_channels, 32) // 2 + SUMMARY_WORDS

    @property
    def parked_bytes(self) -> int:
        """Shared memory for one warp's rows of those."""
        return 16 * 4 * self.parked_words if self.kind is Pass.RPB_GRADIENT else 0

    @property
    def summed_step_options(self) -> tuple[int, ...]:
        """How many steps of the rpb's gradient the registers may hold."""
        if self.kind is not Pass.RPB_GRADIENT:
            return (0,)
        return {64: (8, 16), 128: (12,)}.get(self._vector_class, (8,))

    def resident_warps(self, summed_steps: int) -> int:
        """Warps whose registers fit a multiprocessor."""
        if self.kind is Pass.RPB_GRADIENT:
            return 12 if (self._vector_class, summed_steps) == (64, 8) else 8
        return {64: MAX_WARPS, 128: 12}.get(self._vector_class, 8)

    @property
    def _vector_class(self) -> int:
        """A vector gets the registers and buffers of the next power of two, from 64 bytes on."""
        return max(next_power_of_two(self.vector_bytes), 64)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The free choices of a plan. Any tiling that fits the card gives the right result."""

    patch: Triple  # rows, 16 in all
    patches: Triple  # in a tile; a warp each
    slab: Triple  # columns
    buffers: int
    summed_steps: int = 0
    buffer_lines: int = 0  # if the blocks sweep, which needs stencils; a power of two
    kinds: int = 0  # of footprint along the swept axis, that a job may have
    shares_lines: bool = False  # a tile takes over those of the tile before
    producer: bool = False  # one more warp starts the ring's copies
    slab_ring: bool = False  # TMA brings whole slabs, which needs stencils
    job_length: int | None = None  # None: chosen to fill the card
    stencils: bool | None = None  # None: used unless they are too many to pay

    @property
    def warps(self) -> int:
        return math.prod(self.patches)

    @property
    def sweeps(self) -> bool:
        return self.buffer_lines > 0

    @property
    def uses_tma(self) -> bool:
        return self.sweeps or self.slab_ring

    @property
    def most_listed_visits(self) -> int:
        return 256 if self.sweeps else 128

    @property
    def most_listed_slabs(self) -> int:
        """With more slabs to a halo, or kinds of them in a sweep, a block cannot use stencils."""
        return min(MAX_LISTED_SLABS, self.most_listed_visits // self.warps)

    def job_state_bytes(self, problem: Problem) -> int:
        return _SWEEP_STATE_BYTES if self.sweeps else problem.job_state_bytes

    def static_bytes(self, problem: Problem) -> int:
        return (
            self.job_state_bytes(problem)
            + _LINE_RING_BYTES * self.sweeps
            + SLAB_RING_BYTES * self.slab_ring
        )

    def cell_steps(self, problem: Problem) -> Triple:
        """Cells from one column to the next along each axis. TMA needs aligned buffers."""
        steps = [*strides(self.slab)]
        if self.buffer_lines == 1:
            steps[problem.first_axis] = round_up(steps[problem.first_axis], ALIGNED_CELLS)
        return tuple(steps)

    def slab_memory(self, problem: Problem) -> SlabMemory:
        if not self.sweeps:
            return problem.slab_memory(math.prod(self.slab), self.buffers, self.slab_ring)
        line = self.cell_steps(problem)[problem.first_axis]
        listed = round_up(_LISTED_VISIT_BYTES * self.kinds * self.warps, 16)
        ring = problem.ring_memory(self.buffers * self.buffer_lines * line)
        # The rpb pass adds up its diagonals there too, and must spare the list that follows.
        footprint = map(min, self.slab, (x.widest for x in problem.spans(self.patch)))
        least = 32 * self.warps * line_floats(footprint, self.patch) * bool(self.summed_steps)
        return ring._replace(buffers=max(ring.buffers, least), token_list=listed)

    def halo(self, problem: Problem) -> Triple:
        return tuple(x.widest for x in problem.spans(self.patch, self.patches))

    def cut_extents(self, problem: Problem) -> Triple:
        """What slabs cut up: the halo, or along the swept axis what one patch sees."""
        extents, a = [*self.halo(problem)], problem.first_axis
        if self.sweeps:
            extents[a] = problem.spans(self.patch)[a].widest
        return tuple(extents)

    def shared_bytes(self, problem: Problem) -> int:
        """The most shared memory that one block needs, before any cache of stencils."""
        each_warp = problem.patch_bytes
        if self.summed_steps and any(map(operator.lt, self.slab, self.cut_extents(problem))):
            each_warp += problem.parked_bytes
        memory = self.slab_memory(problem)
        slabs = memory.buffers + memory.token_list
        return (
            self.static_bytes(problem) + slabs + self.warps * each_warp + problem.additional_bytes
        )

    def room_for_stencils(self, problem: Problem, at_least: int = 0) -> int:
        """Shared memory that is left over, if a block needs `at_least` bytes besides."""
        if (
            problem.rows_are_keys
            and problem.heads_have_stencils
            and problem.heads != problem.kv_heads
        ):
            return 0  # a block goes through several heads' stencils
        room = problem.card.shared_bytes_for(max(self.resident_blocks(problem), 1))
        return max(room - max(self.shared_bytes(problem), at_least), 0) // 128 * 128

    def resident_blocks(self, problem: Problem) -> int:
        by_memory = problem.card.blocks_that_fit(self.shared_bytes(problem))
        return min(
            by_memory, problem.resident_warps(self.summed_steps) // (self.warps + self.producer)
        )
