"""Estimates how long a tiling takes, from counts that are products over the axes."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jax_na._neighborhood.patch.problem import Pass, Problem, Tiling, row_windows, spans
from jax_na._neighborhood.window import AnyAxis

_SAMPLED_TILES = 24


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
    end = np.where(first < length, groups.end[np.minimum(first + patch, length) - 1], 0)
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
    shared_fraction: float  # of the memory that is otherwise L1 cache, where patterns live


def count(problem: Problem, tiling: Tiling) -> Counts:
    items = stages = boxes = longest = visited = columns = 1.0
    slabs = 1
    for axis, p, n, slab in zip(
        problem.axes, tiling.patch, tiling.patches, tiling.slab, strict=True
    ):
        halos = spans(axis, problem.rows_are_keys, p * n)
        staged = _stages(axis, problem.rows_are_keys, p, n, slab)
        items *= halos.runs
        columns *= halos.total
        slabs *= -(-halos.widest // slab)
        visited *= spans(axis, problem.rows_are_keys, p).total
        stages *= staged.stages
        boxes *= staged.boxes
        longest *= staged.longest
    # A launch too small to fill the card takes as long as one block does.
    busy = min(problem.card.processors, items * problem.batch * problem.row_heads)
    share = problem.batch * problem.heads / busy
    items *= problem.batch * problem.row_heads / busy
    blocks = min(tiling.resident_blocks(problem), items)
    return Counts(
        tokens=math.prod(axis.length for axis in problem.axes) * share,
        stages=stages * share,
        steps=(visited / 16 + boxes / 2) * share,
        longest_steps=(longest / 16 + stages / 2) * share,
        columns=columns * share,
        row_loads=stages * share if tiling.summed_steps else items,
        slabs=slabs,
        blocks=blocks,
        shared_fraction=blocks * tiling.shared_bytes(problem) / problem.card.shared_bytes,
    )


class Weights(NamedTuple):
    """Relative costs, fitted to times on an H100 by `python -m bench.tune`. A step costs 1."""

    step_at_any_size: float = 2.89
    lookup: float = 0.379
    crowded_cache: float = 0.414
    row_issue: float = 1.82
    memory: float = 0.0824
    column_traffic: float = 0.0618
    row_traffic: float = 0.0389
    parked_traffic: float = 10.4
    step_latency: float = 10.4
    stage_latency: float = 18.9
    unbuffered_latency: float = 13.2
    unbuffered_traffic: float = 0.443
    row_latency: float = 4.98
    table_flush: float = 55.3
    overlap: float = 2.23


def estimate(problem: Problem, tiling: Tiling, c: Counts, w: Weights = Weights()) -> float:  # noqa: B008
    """Time in arbitrary units: a smooth maximum of three limits."""
    size = problem.kernel_dim / 32
    products = {Pass.FORWARD: 2, Pass.KEY_GRADIENT: 4}.get(problem.kind, 3)
    looks_up = c.slabs > tiling.most_listed_slabs
    bias = w.lookup if looks_up else w.crowded_cache * c.shared_fraction**4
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
    if tiling.buffers == 1:
        chain += c.stages * w.unbuffered_latency + traffic * w.unbuffered_traffic
    limits = issue**w.overlap + traffic**w.overlap + (chain / c.blocks) ** w.overlap
    flushes = c.slabs * tiling.summed_steps / 8 * w.table_flush
    return float(limits ** (1 / w.overlap) + flushes)
