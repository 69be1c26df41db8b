"""Turns a problem and a tiling into the records of records.py."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.patch import edges, records, tiles
from jax_na._attention.backends.cuda.patch.columns import (
    COORDINATE_WEIGHTS,
    PADDING_COLUMN,
    footprint_columns,
    lane_addresses,
)
from jax_na._attention.backends.cuda.patch.courses import Course, courses_of
from jax_na._attention.backends.cuda.patch.jobs import choose_jobs, tiles_by_class
from jax_na._attention.backends.cuda.patch.problem import (
    CACHED_STEP_BYTES,
    SLAB_TOKENS_PER_WARP,
    STENCIL_FLOATS_PER_STEP,
    Problem,
    Tiling,
    line_floats,
    strides,
)
from jax_na._attention.patterns.axes import Indices, wraps
from jax_na._attention.patterns.sized import is_sized
from jax_na._attention.patterns.slots import slot_steps
from jax_na._runtime.cuda.records import as_words
from jax_na._runtime.cuda.vectors import Divisor
from jax_na._runtime.custom_call import round_up

_MOST_FOOTPRINTS_FOR_STENCILS = 2048  # along one axis; bounds the planning time
_MOST_STENCIL_BYTES = 63 << 20  # which also keeps a stencil's number within 16 bits
_LEAST_USES_OF_A_STENCIL = 4


@dataclasses.dataclass(frozen=True)
class Plan:
    tiling: Tiling
    record: records.Plan
    words: npt.NDArray[np.int32]
    stencil_floats: int
    shared_bytes: int  # dynamic ones
    parts: int  # with baked slots: the jobs of each tile


class _Words:
    """One array of tables, each of which starts at a multiple of 8 bytes."""

    def __init__(self) -> None:
        self.parts: list[npt.NDArray[np.int32]] = []
        self.size = 0

    def add(self, table: npt.ArrayLike) -> int:
        flat = np.asarray(table, np.int32).ravel()
        self.parts += [flat, np.zeros(flat.size % 2, np.int32)]
        at, self.size = self.size, self.size + flat.size + flat.size % 2
        return at


@functools.lru_cache(maxsize=256)
def make_plan(problem: Problem, tiling: Tiling) -> Plan:
    axes, slab, has_slots = problem.axes, tiling.slab, problem.has_slots or problem.bakes_slots
    row_lengths, column_lengths = [x.length for x in axes], [x.key_length for x in axes]
    rpb_sizes = [x.rpb_size for x in axes]
    rpb_steps = np.array(strides(rpb_sizes)) * problem.has_rpb
    steps_of_slots = np.array(slot_steps(axes)) * has_slots
    if problem.rows_are_keys:
        row_lengths, column_lengths = column_lengths, row_lengths
        rpb_steps, steps_of_slots = -rpb_steps, -steps_of_slots
    token_strides = np.array([strides(row_lengths), strides(column_lengths)]).T
    token_steps = token_strides * [[x.dilation] for x in axes]

    classes, cell_steps = tile_classes(problem, tiling), tiling.cell_steps(problem)
    extents = [tiles.footprint_extents(*pair) for pair in zip(classes, slab, strict=True)]
    widest = [int(extent[-1]) for extent in extents]
    most_steps = -(-math.prod(widest) // 16)
    rpb_heads = problem.sources * problem.copies * problem.heads
    stencil_floats = (
        STENCIL_FLOATS_PER_STEP * most_steps * (rpb_heads if problem.heads_have_stencils else 1)
    )
    every_extent = itertools.product(*(e.tolist() for e in extents))
    shapes = [footprint_columns(extent, cell_steps) for extent in every_extent]
    steps = np.array([len(shape) // 16 for shape in shapes])
    columns = np.concatenate(shapes)
    slabs = [max(tile.slabs(slab[a]) for tile in classes[a]) for a in range(3)]
    most_slabs = math.prod(slabs)
    can_list = (tiling.sweeps or most_slabs <= tiling.most_listed_slabs) and steps.sum() < 1 << 16
    kinds = _stencil_kinds(problem, tiling, classes, 4 * stencil_floats) if can_list else None
    kind_counts = [len(k.examples) for k in kinds] if kinds else [0, 0, 0]

    words, of_axes = _Words(), []
    for a in range(3):
        is_swept = classes[a][0].is_swept
        class_records = [
            records.TileClass(
                rows=tile.rows,
                phase=tile.phase,
                halo=tile.halo,
                slabs=tile.slabs(slab[a]),
                lead=tile.lead,
                before=tile.before,
                until=tile.until,
                tiles=1 if is_swept else len(tile.origins),
                tiles_at=words.add(
                    [0, 0] if is_swept else _tiles_of(problem, tiling, a, tile, token_strides[a])
                ),
                windows_at=words.add(tile.windows),
                spans_at=words.add(tile.spans),
                kinds_at=words.add(kinds[a].of_footprint[c] * strides(kind_counts)[a])
                if kinds
                else 0,
            )
            for c, tile in enumerate(classes[a])
        ]
        shape_term = np.searchsorted(extents[a], np.arange(widest[a] + 1))
        of_axes.append(
            records.AxisPlan(
                log_patch=tiling.patch[a].bit_length() - 1,
                patches=tiling.patches[a],
                slab=slab[a],
                dilation=axes[a].dilation,
                row_ratio=Divisor.of(classes[a][0].ratios[0]),
                column_ratio=Divisor.of(classes[a][0].ratios[1]),
                is_swept=is_swept,
                row_step=token_steps[a, 0],
                column_step=token_steps[a, 1],
                rpb_step=int(rpb_steps[a]),
                slot_step=int(steps_of_slots[a]),
                period=int(column_lengths[a] * token_strides[a, 1]),
                classes_at=words.add([*map(as_words, class_records)]),
                shapes_at=words.add(shape_term * strides([len(e) for e in extents])[a]),
                kinds=kind_counts[a],
                examples_at=words.add(kinds[a].examples) if kinds else 0,
            )
        )

    slab_tokens = np.indices(slab).reshape(3, -1).T @ COORDINATE_WEIGHTS
    padding = np.full(-len(slab_tokens) % SLAB_TOKENS_PER_WARP, PADDING_COLUMN)

    jobs, tile_counts = choose_jobs(problem, tiling, classes), tiles_by_class(classes)
    first_tiles = tile_counts.cumsum().reshape(tile_counts.shape) - tile_counts
    of_jobs = np.zeros((len(jobs), 2 + len(dataclasses.fields(records.Course))), np.int64)
    of_jobs[:, 0] = first_tiles[tuple(jobs[:, :3].T)]
    of_jobs[:, 1] = edges.guard_bits(classes)[tuple(jobs[:, :3].T)]
    if tiling.sweeps:
        a = problem.first_axis
        courses = [
            _write_course(words, problem, tiling, course, classes[a], token_strides[a])
            for course in courses_of(problem, tiling)
        ]
        of_jobs[:, 2:] = np.array([*map(as_words, courses)])[jobs[:, a]]
    of_line = line_floats(widest, tiling.patch)
    memory = tiling.slab_memory(problem)
    list_at = memory.buffers + tiling.warps * problem.patch_bytes
    parked_at = list_at + memory.token_list + problem.additional_bytes
    # The rpb pass adds up its diagonals in the memory that it has used before.
    lines = 32 * tiling.warps * of_line * bool(tiling.summed_steps)
    used = max(parked_at + tiling.warps * problem.parked_bytes * (most_slabs > 1), lines)
    record = records.Plan(
        axis=tuple(of_axes),
        batch=problem.batch,
        heads=problem.heads,
        rows=math.prod(row_lengths),
        columns=math.prod(column_lengths),
        seams_move=any(wraps(x) and count > 1 for x, count in zip(axes, slabs, strict=True)),
        buffers=tiling.buffers,
        slab_tokens=len(slab_tokens),
        slab_tokens_at=words.add(np.concatenate([slab_tokens, padding])),
        most_slabs=most_slabs,
        shapes_at=words.add(np.stack([np.cumsum(steps) - steps, steps], 1)),
        addresses_at=words.add(
            lane_addresses(np.pad(columns[:, 0], (0, 16)), problem.slab_pitch(tiling.uses_tma))
        ),
        coordinates_at=words.add(columns[:, 1]),
        entries_at=words.add(columns[:, 2:] @ rpb_steps),
        slots_at=words.add(columns[:, 2:] @ steps_of_slots if has_slots else []),
        most_steps=most_steps,
        stencils=math.prod(kind_counts),
        heads_have_stencils=problem.heads_have_stencils,
        rpb_size=problem.rpb_size,
        line_floats=of_line,
        additional_chunk=problem.additional_chunk,
        additional_chunks=-(-problem.additional_keys // max(problem.additional_chunk, 1)),
        tiles=int(tile_counts.sum()),
        jobs=len(jobs),
        jobs_at=words.add(np.column_stack([jobs, of_jobs])),
        ring_bytes=memory.ring,
        slab_bytes=memory.slab,
        chunk_bytes=problem.chunk_bytes,
        rows_at=memory.buffers,
        list_at=list_at,
        additional_at=list_at + memory.token_list,
        parked_at=parked_at,
        cache_bytes=_cache_bytes(problem, tiling, kinds, most_steps, lines) if kinds else 0,
    )
    sizes = record.stencils * stencil_floats, round_up(used, 16) + record.cache_bytes
    return Plan(tiling, record, np.concatenate(words.parts), *sizes, int(jobs[0, 4]))


def has_stencils(problem: Problem, tiling: Tiling) -> bool:
    """Whether the plan has stencils, which TMA and baked slots need."""
    return make_plan(problem, tiling).record.stencils > 0


def tile_classes(problem: Problem, tiling: Tiling) -> list[list[tiles.TileClass]]:
    found = []
    for a, sizes in enumerate(zip(tiling.patch, tiling.patches, strict=True)):
        found.append(
            tiles.classes_along(
                problem, problem.axes[a], *sizes, tiling.sweeps and a == problem.first_axis
            )
        )
        if problem.sized_axes and is_sized(axis := problem.sized_axes[a]):
            at_edges = tiles.classes_along(problem, axis, *sizes, False)
            found[a] = found[a] + [dataclasses.replace(x, is_edge=True) for x in at_edges]
    return found


def _tiles_of(
    problem: Problem, tiling: Tiling, a: int, tile: tiles.TileClass, token_strides: Indices
) -> Indices:
    places = [edges.places(problem, tiling, a, tile.origins[:, 0])] if problem.sized_axes else []
    return np.concatenate([tile.origins * token_strides, *places])


def _write_course(
    words: _Words,
    problem: Problem,
    tiling: Tiling,
    course: Course,
    classes: list[tiles.TileClass],
    token_strides: Indices,
) -> records.Course:
    a = problem.first_axis
    distinct, of_tile = np.unique(course.visits, return_inverse=True, axis=0)
    distinct = distinct.repeat(tiling.warps // tiling.patches[a], 2).astype(np.uint32)
    visits_at = words.add(distinct.view(np.int32)) + distinct[0].size * of_tile.ravel()
    rows = np.array([tile.rows for tile in classes])[course.classes]
    limits = rows * token_strides[0] * problem.axes[a].dilation
    fields = course.origins * token_strides, limits, course.first_buffers, course.tile_buffers
    return records.Course(
        tiles=len(course.classes),
        tiles_at=words.add(np.column_stack([*fields, visits_at])),
        buffers=course.buffers,
        slabs=course.extents.shape[1],
        kinds=len(course.examples),
        examples_at=words.add(course.examples),
    )


def _cache_bytes(
    problem: Problem, tiling: Tiling, kinds: list[tiles.FootprintKinds], steps: int, lines: int
) -> int:
    """Returns enough for the tile with the most stencils, or whatever is left."""
    counts = [max(len(np.unique(tile)) for tile in axis.of_footprint) for axis in kinds]
    if tiling.sweeps:
        counts[problem.first_axis] = tiling.kinds
    most = math.prod(counts)
    room = tiling.room_for_stencils(problem, tiling.static_bytes(problem) + lines)
    return min(most * (steps * CACHED_STEP_BYTES + 128), room)


def _stencil_kinds(
    problem: Problem,
    tiling: Tiling,
    classes: list[list[tiles.TileClass]],
    stencil_bytes: int,
) -> list[tiles.FootprintKinds] | None:
    """Returns each axis's kinds of footprint, or None if the kernel should look its biases up
    instead.
    """
    if tiling.stencils is False:
        return None
    visits = problem.batch * tiling.warps * (1 if problem.heads_have_stencils else problem.heads)
    kinds = []
    for axis, slab, patches in zip(classes, tiling.slab, tiling.patches, strict=True):
        if sum(tile.slabs(slab) for tile in axis) * patches > _MOST_FOOTPRINTS_FOR_STENCILS:
            return None
        visits *= sum(tile.slabs(slab) * len(tile.origins) for tile in axis)
        slabs = max(tile.slabs(slab) for tile in axis) * axis[0].is_swept
        kinds.append(tiles.footprint_kinds(axis, slab, problem.has_rpb, slabs, problem.bakes_slots))
    stencils = math.prod(len(k.examples) for k in kinds)
    if stencils * stencil_bytes > _MOST_STENCIL_BYTES:
        return None
    is_forced = tiling.stencils or tiling.sweeps or problem.bakes_slots
    return kinds if is_forced or visits >= _LEAST_USES_OF_A_STENCIL * stencils else None
