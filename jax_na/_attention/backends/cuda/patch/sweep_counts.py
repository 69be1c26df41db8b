"""Counts the work of a tiling whose blocks sweep, for cost.py."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jax_na._attention.backends.cuda.patch.columns import Extents, count_steps
from jax_na._attention.backends.cuda.patch.counts import (
    products_of_a_step,
    stages_along,
    unevenness,
)
from jax_na._attention.backends.cuda.patch.courses import Course, courses_of
from jax_na._attention.backends.cuda.patch.problem import (
    CACHED_STEP_BYTES,
    Problem,
    Tiling,
)


class SweepCounts(NamedTuple):
    """One launch's work for each multiprocessor."""

    size: float  # of a vector, in units of 64 bytes
    products: float  # in a step
    row_vectors: float
    summed_steps: float
    tokens: float
    warps: float  # of a block
    blocks: float  # at once
    producer: float
    patches: float
    visits: float
    steps: float
    conflicts: float  # the reads of the ring that banks make them repeat, for each one
    uncached: float  # the share of a job's stencils that shared memory has no room for
    releases: float  # of a buffer by a warp
    columns: float  # tokens copied into the ring
    parked: float  # times that each row's dQ waits in global memory
    busiest: float  # the steps of a tile's busiest warp, over the mean
    uneven: float  # the busiest scheduler's steps beyond an even share, for a block alone
    stalls: float  # the share of visits whose last lines cannot start during the visit before
    late: float  # such columns, for each visit
    starts: float  # of blocks, at least
    unfilled: float  # what the last items leave of the resident blocks' time, for each item


def stencil_bytes(problem: Problem, tiling: Tiling) -> int:
    """Returns the bytes of the stencils that a usual job takes for most of its visits."""
    a = problem.first_axis
    span = [x.widest for x in problem.spans(tiling.patch)]
    steps = -(-math.prod(map(min, tiling.slab, span)) // 16)
    across = math.prod(
        stages_along(problem.axes[b], problem.rows_are_keys, *sizes).kinds
        for b, sizes in enumerate(zip(tiling.patch, tiling.patches, tiling.slab, strict=True))
        if b > a
    )
    kinds = max(_swept(course).usual_kinds for course in courses_of(problem, tiling))
    return math.ceil(across * kinds) * (steps * CACHED_STEP_BYTES + 128)


class _Swept(NamedTuple):
    """Sums over a course."""

    extents: np.ndarray  # how many visits have each
    loads: np.ndarray  # the lines of each patch of a tile
    usual_kinds: int  # that four visits in five have


@functools.lru_cache(maxsize=1024)
def _swept(course: Course) -> _Swept:
    tiles = np.bincount(course.classes, minlength=len(course.extents))[:, None, None]
    extents = course.extents
    often = (tiles * (extents > 0)).ravel()
    kinds = np.sort(np.bincount(course.kinds.ravel(), often))[::-1].cumsum()
    usual = int(np.searchsorted(kinds, 0.8 * kinds[-1])) + 1
    return _Swept(np.bincount(extents.ravel(), often), (tiles * extents).sum((0, 1)), usual)


def count(problem: Problem, tiling: Tiling) -> SweepCounts:
    a, courses = problem.first_axis, courses_of(problem, tiling)
    sizes = [*zip(problem.axes, tiling.patch, tiling.patches, tiling.slab, strict=True)]
    across = [stages_along(x, problem.rows_are_keys, *rest) for x, *rest in sizes[a + 1 :]]
    halos = problem.spans(tiling.patch, tiling.patches)
    strips, swept = math.prod(x.runs for x in halos[a + 1 :]), [*map(_swept, courses)]
    often = np.sum([np.pad(x.extents, (0, tiling.slab[a] + 1 - len(x.extents))) for x in swept], 0)
    own: Extents = tuple((n, x / max(often.sum(), 1)) for n, x in enumerate(often.tolist()) if x)
    extents = (*[((1, 1.0),)] * a, own, *(x.extents for x in across))
    steps, conflicts = count_steps(extents, tiling.cell_steps(problem))
    loads = np.sum([x.loads for x in swept], 0)
    every_load = (*[((1,),)] * a, (tuple(loads.tolist()),), *(x.loads for x in across))

    busy = min(problem.card.processors, halos[a].runs * strips * problem.batch * problem.row_heads)
    share = problem.batch * problem.row_heads / busy
    items = halos[a].runs * strips * share
    blocks = min(tiling.resident_blocks(problem), items)
    passes = [course.extents.shape[1] if tiling.summed_steps else 1 for course in courses]
    lines = sum(
        course.buffers * tiling.buffer_lines * n for course, n in zip(courses, passes, strict=True)
    )
    visits = sum(len(course.classes) * course.extents.shape[1] for course in courses)
    footprints = math.prod(x.footprints for x in across)
    longest = math.prod(x.longest for x in across) * loads.max()
    mean = math.prod(sum(n * p for n, p in x.extents) for x in across) * footprints * loads.sum()
    wanted = np.concatenate([course.double_buffered.ravel() for course in courses])
    lacking = np.maximum(wanted - tiling.buffers, 0)
    line = math.prod(tiling.slab[a + 1 :])
    columns = math.prod(x.total for x in halos[a + 1 :]) * lines * share
    classes = len(courses) * math.prod(min(x.in_a_group, 3) for x in halos[a + 1 :])
    return SweepCounts(
        size=problem.vector_bytes / 64,
        products=products_of_a_step(problem),
        row_vectors=problem.row_vectors,
        summed_steps=tiling.summed_steps,
        tokens=math.prod(axis.length for axis in problem.axes) * share * problem.members,
        warps=tiling.warps,
        blocks=blocks,
        producer=tiling.producer,
        patches=items * tiling.warps * max(passes),
        visits=visits * strips * share * tiling.warps * problem.members,
        steps=steps * often.sum() * footprints * share * problem.members,
        conflicts=conflicts,
        uncached=max(1 - tiling.room_for_stencils(problem) / stencil_bytes(problem, tiling), 0),
        releases=lines / tiling.buffer_lines * strips * share * tiling.warps,
        columns=(columns + blocks * halos[a].widest * line) * problem.sources,
        parked=max(passes) - 1,
        busiest=float(longest * tiling.warps / max(mean, 1)),
        uneven=unevenness(every_load),
        stalls=(lacking > 0).mean(),
        late=lacking.mean() * tiling.buffer_lines * line,
        starts=1 + classes * problem.row_heads / (busy * blocks),
        unfilled=math.ceil(items / blocks) * blocks / items - 1,
    )
