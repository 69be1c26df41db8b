"""Estimates how long a tiling takes, from counts that are products over the axes."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jax_na._neighborhood.patch.problem import Pass, Problem, Tiling
from jax_na._neighborhood.window import AnyAxis, row_windows, spans

_SAMPLED_TILES = 24
_LEAST_CACHE_BYTES = 28 << 10  # L1 is what shared memory leaves, and at least this


class _Stages(NamedTuple):
    """Sums over the slabs of all tiles along one axis."""

    stages: float
    boxes: float  # that are not empty
    longest: float  # each slab's largest extent, for which the other warps wait


@functools.lru_cache(maxsize=4096)
def _stages(axis: AnyAxis, rows_are_keys: bool, patch: int, patches: int, slab: int) -> _Stages:
    groups = row_windows(axis, rows_are_keys)[0]
    length, size = len(groups.start), patch * patches
    tiles = -(-length // size)
    sampled = min(tiles, _SAMPLED_TILES)
    tile = (2 * np.arange(sampled) + 1) * tiles // (2 * sampled)
    first = tile[:, None, None] * size + np.arange(0, size, patch)
    begin = groups.start[np.minimum(first, length - 1)]
    end = np.where(first < length, groups.end[np.minimum(first + patch, length) - 1], begin)
    slabs = -(-spans(axis, rows_are_keys, size).widest // slab)
    origin = begin[..., :1] + np.arange(slabs)[:, None] * slab
    extent = np.maximum(np.minimum(end, origin + slab) - np.maximum(begin, origin), 0)
    longest = extent.max(-1)
    weight = spans(axis, rows_are_keys, size).runs / sampled
    sums = np.count_nonzero(longest), np.count_nonzero(extent), longest.sum()
    return _Stages(*(float(value) * weight for value in sums))


class Counts(NamedTuple):
    """One launch's work for each multiprocessor."""

    tokens: float
    stages: float
    steps: float
    longest_steps: float  # summed over stages, each of which waits for its slowest warp
    columns: float  # tokens copied into slabs
    row_loads: float  # times that a block copies its rows
    slabs: float  # of the largest halo
    blocks: float  # at once
    rounds: float  # of blocks, at least: no job mixes tile classes
    crowding: float  # the resident blocks' patterns, as a share of the L1 cache that is left


def count(problem: Problem, tiling: Tiling) -> Counts:
    items = stages = boxes = longest = visited = columns = 1.0
    slabs = classes = 1
    for axis, p, n, slab in zip(
        problem.axes, tiling.patch, tiling.patches, tiling.slab, strict=True
    ):
        halos = spans(axis, problem.rows_are_keys, p * n)
        staged = _stages(axis, problem.rows_are_keys, p, n, slab)
        items *= halos.runs
        columns *= halos.total
        slabs *= -(-halos.widest // slab)
        border_tiles = -(-(halos.widest - p * n) // (2 * p * n))
        classes *= min(halos.in_a_group, 1 + 2 * max(border_tiles, 0))
        visited *= spans(axis, problem.rows_are_keys, p).total
        stages *= staged.stages
        boxes *= staged.boxes
        longest *= staged.longest
    # A launch too small to fill the card takes as long as one block does.
    busy = min(problem.card.processors, items * problem.batch * problem.row_heads)
    share = problem.batch * problem.copies * problem.heads / busy
    items *= problem.batch * problem.row_heads / busy
    blocks = min(tiling.resident_blocks(problem), items)
    steps = (visited / 16 + boxes / 2) * share
    row_loads = stages * share if tiling.summed_steps else items
    pattern_bytes = 1024 * steps / (row_loads * tiling.warps)
    cache = problem.card.shared_bytes + _LEAST_CACHE_BYTES - blocks * tiling.shared_bytes(problem)
    return Counts(
        tokens=math.prod(axis.length for axis in problem.axes) * share,
        stages=stages * share,
        steps=steps,
        longest_steps=(longest / 16 + stages / 2) * share,
        columns=columns * share,
        row_loads=row_loads,
        slabs=slabs,
        blocks=blocks,
        rounds=1 + classes * problem.row_heads / (busy * blocks),
        crowding=blocks * pattern_bytes / cache,
    )


class Weights(NamedTuple):
    """Relative costs, fitted to times on an H100 by `python -m bench.tune`. A step costs 1."""

    step_at_any_size: float = 1.95
    lookup: float = 1.55
    crowded_cache: float = 1.46
    cache_knee: float = 0.0562
    row_issue: float = 2.03
    memory: float = 0.0184
    column_traffic: float = 0.116
    row_traffic: float = 1.12
    parked_traffic: float = 16.1
    step_latency: float = 15
    stage_latency: float = 10.8
    unbuffered_latency: float = 149
    unbuffered_traffic: float = 0.437
    row_latency: float = 13.7
    table_flush: float = 84.8
    buffered_wait: float = 0.491
    hiding: float = 1.74
    overlap: float = 1.46


def estimate(problem: Problem, tiling: Tiling, c: Counts, w: Weights = Weights()) -> float:  # noqa: B008
    """Time in arbitrary units: a smooth maximum of three limits."""
    size = problem.vector_bytes / 64
    products = {Pass.FORWARD: 2, Pass.KEY_GRADIENT: 4}.get(problem.kind, 3)
    looks_up = c.slabs > tiling.most_listed_slabs or not problem.can_use_patterns
    bias = w.lookup if looks_up else w.crowded_cache * c.crowding / (c.crowding + w.cache_knee)
    step = (w.step_at_any_size + products * size / 3) / (w.step_at_any_size + 1) + bias
    rows = c.row_loads * (problem.row_vectors + 1) * size
    parked = c.stages * size * (c.slabs - 1) / c.slabs if tiling.summed_steps else 0
    columns = c.columns * size

    issue = c.steps * step + tiling.warps * rows * w.row_issue
    traffic = c.tokens * size * (problem.row_vectors + 3) * w.memory + columns * w.column_traffic
    traffic += tiling.warps * (rows * w.row_traffic + parked * w.parked_traffic)
    # What one block does in sequence, which only the other resident blocks can hide.
    chain = c.longest_steps * step * w.step_latency + c.stages * w.stage_latency
    chain += rows * w.row_latency
    # With one buffer a block waits for every copy; with two, only for a place in the queue.
    waiting = traffic * w.buffered_wait
    if tiling.buffers == 1:
        waiting = c.stages * w.unbuffered_latency + traffic * w.unbuffered_traffic
    limits = issue**w.overlap + traffic**w.overlap + (chain / c.blocks) ** w.overlap
    flushes = c.slabs * c.rounds * w.table_flush if tiling.summed_steps else 0
    return float(limits ** (1 / w.overlap) + waiting / c.blocks**w.hiding + flushes)
