"""The tile scheduler's plan: assigns a launch's tiles to thread blocks."""

import heapq
import math

import numpy as np

from jax_na._attention.backends.cuda.patch.courses import courses_of
from jax_na._attention.backends.cuda.patch.edges import edge_jobs, guard_bits
from jax_na._attention.backends.cuda.patch.problem import MAX_JOB_LENGTH, Problem, Tiling
from jax_na._attention.backends.cuda.patch.tiles import TileClass
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.patterns.axes import Indices

_SHARE_OF_STEPS = 0.7  # in an average item's time; the rest is the same for every class
_MOST_ROUNDS = 32
_EXTRA_JOBS = 1.02  # over the fewest, for which more neighbours may sweep side by side
_MOST_SIMULATED_BLOCKS = 3000


def choose_jobs(problem: Problem, tiling: Tiling, classes: list[list[TileClass]]) -> Indices:
    """Tries a few job lengths and keeps the one whose last block should finish first.

    Returns the fields of each `Job` up to `skipped`. In a sweep, courses stand in for classes.
    """
    slots = problem.card.processors * tiling.resident_blocks(problem)
    concurrent = slots / problem.row_heads
    tiles = [[len(tile.origins) for tile in axis] for axis in classes]
    widths = [[tile.widest_span for tile in axis] for axis in classes]
    if tiling.sweeps:
        a, courses = problem.first_axis, courses_of(problem, tiling)
        tiles[a], widths[a] = [len(course.classes) for course in courses], [1] * len(courses)
        along = _outer([own if n == a else [1] * len(own) for n, own in enumerate(tiles)])
    items = problem.batch * _outer(tiles)
    costs = np.ones(items.shape)
    if problem.rows_are_keys:  # those near a border have more queries than the others
        footprints = _outer(widths)
        costs += _SHARE_OF_STEPS * (footprints / max(np.average(footprints, weights=items), 1) - 1)

    regular = items * (guard_bits(classes) == 0) if problem.sized_axes else items

    def assign(length: int) -> Indices:
        if tiling.sweeps:
            return assign_sweeps(items // along, along, costs, length)
        if problem.bakes_slots:
            return assign_batch(items.shape, problem.batch, length)
        return np.pad(assign_tiles(regular, costs, length, concurrent), ((0, 0), (0, 1)))

    def with_edges(jobs: Indices) -> Indices:
        if not problem.sized_axes:
            return jobs
        return np.concatenate([edge_jobs(problem, tiling, classes, int(jobs[:, 5].max())), jobs])

    if tiling.job_length:
        return with_edges(assign(tiling.job_length))

    slabs = math.prod(max(t.slabs(s) for t in c) for c, s in zip(classes, tiling.slab, strict=True))
    # In items: starting a block, or emptying the rpb gradient's registers after every slab.
    overhead = 2.0 if problem.kind is Pass.RPB_GRADIENT else 1.0 / slabs

    def finish_time(jobs: Indices) -> float:
        durations = jobs[:, 5] * costs[tuple(jobs[:, :3].T)] + overhead
        return _finish_time(durations, problem.row_heads, slots)

    share = regular.sum() / concurrent
    lengths = {
        min(math.ceil(share * slack / rounds), MAX_JOB_LENGTH)
        for rounds in (1, 2, 3, 4, 6, 10)
        for slack in ((1.0, 1.03, 1.06, 1.1, 1.2) if tiling.sweeps else (1.0, 1.1))
    }
    return with_edges(min(map(assign, sorted(lengths)), key=finish_time))


def tiles_by_class(classes: list[list[TileClass]]) -> Indices:
    """Returns the number of tiles in one batch item, indexed by the class along each axis."""
    return _outer([[len(tile.origins) for tile in axis] for axis in classes])


def _outer(along_axes: list[list[int]]) -> Indices:
    return np.einsum("i,j,k->ijk", *(np.array(values, np.int64) for values in along_axes))


def _finish_time(durations: "np.ndarray", heads: int, slots: int) -> float:
    """Returns when the last block ends, if each starts on the first processor with room for it."""
    if len(durations) * heads > _MOST_SIMULATED_BLOCKS:
        return float(durations.sum() * heads / slots + durations.max() / 2)
    free = [0.0] * slots
    for duration in np.repeat(durations, heads).tolist():
        heapq.heapreplace(free, free[0] + duration)
    return max(free)


def assign_tiles(items: Indices, costs: "np.ndarray", length: int, concurrent: float) -> Indices:
    """Returns [jobs, 6]: the tile class along each axis, the first item, a stride and a length.

    `items` and their `costs` are indexed by class. A job holds at most `length` items, all of one
    class, and about `concurrent` jobs run at a time. Neighbouring tiles share their halos, so they
    should be read at about the same moment, while the L2 cache still has them. The items are
    therefore cut into rounds that fill the card once, and a round's jobs take its items
    round-robin.
    """
    classes, items = np.indices(items.shape).reshape(3, -1).T, items.ravel()
    jobs = -(-items // length)
    rounds = np.minimum(jobs, int(np.clip(jobs.sum() / concurrent + 0.5, 1, _MOST_ROUNDS)))

    owner, round_number = _repeat(rounds)
    first_job = jobs[owner] * round_number // rounds[owner]
    end_job = jobs[owner] * (round_number + 1) // rounds[owner]
    begin, end = (items[owner] * job // jobs[owner] for job in (first_job, end_job))

    in_round, strand = _repeat(end_job - first_job)
    stride = (end_job - first_job)[in_round]
    first = begin[in_round] + strand
    count = -(-(end[in_round] - first) // stride)
    table = np.column_stack([classes[owner[in_round]], first, stride, count])

    # Short jobs go last, where they fill the gaps that the long ones leave.
    progress = (begin / items[owner])[in_round]
    time = count * costs.ravel()[owner[in_round]]
    return table[np.lexsort((-time, np.where(2 * time > time.max(), progress, 1)))]


def assign_batch(classes: tuple[int, ...], batch: int, length: int) -> Indices:
    """Like `assign_tiles`, where each class is one tile.

    A job's first item is its number among the tile's.
    """
    parts = -(-batch // length)
    first, *numbers = np.indices((parts, *classes)).reshape(4, -1)
    return np.stack(np.broadcast_arrays(*numbers, first, parts, -(-(batch - first) // parts), 0), 1)


def assign_sweeps(courses: Indices, tiles: Indices, costs: "np.ndarray", length: int) -> Indices:
    """Like `assign_tiles` for courses, with one more field: the tiles that each job skips.

    The courses go round-robin to as many strands as keep the jobs even, so that neighbours run side
    by side. Each strand's tiles are then cut into jobs of equal length.
    """
    found = []
    for classes in np.ndindex(courses.shape):
        count, each = int(courses[classes]), int(tiles[classes])
        most = min(max(round(length / costs[classes]), 1), MAX_JOB_LENGTH)
        options = np.arange(1, min(count, -(-count * each // most) * 2) + 1)
        shares = -(-(-(-count // options) * each) // most)
        jobs = options * shares
        strands = options[jobs <= jobs.min() * _EXTRA_JOBS][-1]
        share, strand = np.indices((shares[strands - 1], strands)).reshape(2, -1)
        whole = -(-(count - strand) // strands) * each
        begin, end = (whole * n // shares[strands - 1] for n in (share, share + 1))
        fields = *classes, strand + begin // each * strands, strands, end - begin, begin % each
        found.append(np.stack(np.broadcast_arrays(*fields), 1)[end > begin])
    table = np.concatenate(found)
    time = table[:, 5] * costs[tuple(table[:, :3].T)]
    return table[np.argsort(-np.minimum(time, 0.8 * time.max()), kind="stable")]


def _repeat(counts: Indices) -> tuple[Indices, Indices]:
    """Returns the parent of each of `counts.sum()` children, and its number among siblings."""
    parent = np.repeat(np.arange(len(counts)), counts)
    return parent, np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
