"""Counts the work that a tiling makes, as products over the axes."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_na._attention.backends.cuda.patch.columns import Extents, count_steps
from jax_na._attention.backends.cuda.patch.problem import CACHED_STEP_BYTES, Problem, Tiling
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.patterns.axes import AnyAxis, row_windows, spans

_SAMPLED_TILES = 24
_COUNTED_SLABS = 256  # for their kinds of footprint; far fewer already rule out stencils
_COST_IN_L2 = 6  # of stencils with baked slots, which are too many for L1
_SCHEDULERS = 4  # of a multiprocessor; a block's warps go to them round-robin

# For each kind of tile along one axis: its patches' columns, times the number of such tiles.
Loads = tuple[tuple[int, ...], ...]


class Stages(NamedTuple):
    """Sums over the slabs of all tiles along one axis."""

    stages: float
    footprints: float  # that are not empty
    longest: float  # each slab's largest extent, for which the other warps wait
    kinds: float  # of footprint in a tile, on average
    extents: Extents
    loads: Loads


@functools.lru_cache(maxsize=4096)
def stages_along(axis: AnyAxis, rows_are_keys: bool, patch: int, patches: int, slab: int) -> Stages:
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
    # A footprint's place in its patch's windows, and those windows' place beside the patch.
    footprints = np.stack(
        np.broadcast_arrays(extent, np.maximum(origin - begin, 0), begin - first), -1
    )
    kinds = sum(
        len({tuple(footprint) for footprint in own if footprint[0]})
        for own in footprints[:, :_COUNTED_SLABS].reshape(sampled, -1, 3).tolist()
    )
    stages, visited, waited = (float(value) * weight for value in sums)
    sizes, often = np.unique(extent[extent > 0], return_counts=True)
    extents = tuple(zip(sizes.tolist(), (often / often.sum()).tolist(), strict=True))
    tiles_alike = collections.Counter(map(tuple, extent.sum(-2).reshape(sampled, -1).tolist()))
    loads = tuple(tuple(n * load for load in own) for own, n in tiles_alike.items())
    return Stages(stages, visited, waited, kinds / sampled, extents, loads)


@functools.lru_cache(maxsize=4096)
def unevenness(loads: tuple[Loads, ...]) -> float:
    """Returns how much more than an even share of a tile's steps its busiest scheduler has."""
    patches = [len(along[0]) for along in loads]
    warps = np.einsum("ai,bj,ck->abcijk", *map(np.array, loads)).reshape(-1, math.prod(patches))
    each = warps @ np.eye(_SCHEDULERS)[np.arange(warps.shape[1]) % _SCHEDULERS]
    return float(_SCHEDULERS * each.max(1).sum() / max(each.sum(), 1) - 1)


class Counts(NamedTuple):
    """One launch's work for each multiprocessor."""

    size: float  # of a vector, in units of 64 bytes
    products: float  # in a step
    row_vectors: float
    warps: float  # of a block
    buffers: float
    summed_steps: float
    tokens: float
    stages: float
    steps: float
    conflicts: float  # the reads of a slab that banks make them repeat, for each one
    longest_steps: float  # summed over stages, each of which waits for its slowest warp
    columns: float  # tokens copied into slabs
    slab_columns: float  # the same for TMA, which fills a slab even past the halo's end
    row_loads: float  # times that a block copies its rows
    slabs: float  # of the largest halo
    blocks: float  # at once
    rounds: float  # of blocks, at least: no job mixes tile classes
    unfilled: float  # what the last items leave of the resident blocks' time, for each item
    uncached: float  # a step's loads of terms from global memory, where a stencil's count as 1
    looks_up: bool  # for certain; a plan may find more reasons to have no stencils
    slab_ring: bool
    uneven: float  # the busiest scheduler's steps beyond an even share, for a block alone
    idle: float  # warps with no footprint, for each that has one
    fullness: float  # of shared memory, whose remainder holds the copies in flight


def stack(counts: Sequence[Any]) -> Any:
    """Returns counts of the same kind, with an array in each field."""
    return type(counts[0])(*np.array(counts, float).T.copy())


def products_of_a_step(problem: Problem) -> int:
    return {Pass.FORWARD: 2, Pass.KEY_GRADIENT: 4, Pass.TANGENT: 5}.get(problem.kind, 3)


def _loads_of_terms(problem: Problem, tiling: Tiling, uncached_share: float) -> float:
    if problem.has_slots:  # which wait behind the next slab's copies, unless TMA brings those
        return uncached_share + (tiling.buffers == 2 and not tiling.slab_ring)
    return uncached_share * (_COST_IN_L2 if problem.bakes_slots else 1)


def count(problem: Problem, tiling: Tiling) -> Counts:
    items = stages = footprints = longest = columns = kinds = 1.0
    slabs = classes = 1
    extents, loads = [], []
    for axis, p, n, slab in zip(
        problem.axes, tiling.patch, tiling.patches, tiling.slab, strict=True
    ):
        halos = spans(axis, problem.rows_are_keys, p * n)
        staged = stages_along(axis, problem.rows_are_keys, p, n, slab)
        items *= halos.runs
        columns *= halos.total
        slabs *= -(-halos.widest // slab)
        border_tiles = -(-(halos.widest - p * n) // (2 * p * n))
        classes *= min(halos.in_a_group, 1 + 2 * max(border_tiles, 0))
        kinds *= staged.kinds
        extents.append(staged.extents)
        loads.append(staged.loads)
        stages *= staged.stages
        footprints *= staged.footprints
        longest *= staged.longest
    if problem.bakes_slots:  # each tile is a class, and each footprint a kind
        classes, kinds = int(items), footprints / items
    # A launch too small to fill the card takes as long as one block does.
    busy = min(problem.card.processors, items * problem.batch * problem.row_heads)
    share = problem.batch * problem.copies * problem.heads / busy
    items *= problem.batch * problem.row_heads / busy
    blocks = min(tiling.resident_blocks(problem), items)
    steps, conflicts = count_steps(tuple(extents), tiling.cell_steps(problem))  # of a footprint
    row_loads = stages * share if tiling.summed_steps else items
    cached_bytes = max(CACHED_STEP_BYTES * kinds * steps, 1)
    room = tiling.room_for_stencils(problem)
    used = blocks * (tiling.shared_bytes(problem) + min(room, cached_bytes))
    return Counts(
        size=problem.vector_bytes / 64,
        products=products_of_a_step(problem),
        row_vectors=problem.row_vectors,
        warps=tiling.warps,
        buffers=tiling.buffers,
        summed_steps=tiling.summed_steps,
        tokens=math.prod(axis.length for axis in problem.axes) * share,
        stages=stages * share,
        steps=steps * footprints * share,
        conflicts=conflicts,
        longest_steps=(longest / 16 + stages / 2) * share,
        columns=columns * share * problem.sources,
        slab_columns=stages * math.prod(tiling.slab) * share * problem.sources,
        row_loads=row_loads,
        slabs=slabs,
        blocks=blocks,
        rounds=1 + classes * problem.row_heads / (busy * blocks),
        unfilled=math.ceil(items / blocks) * blocks / items - 1,
        uncached=_loads_of_terms(problem, tiling, max(1 - room / cached_bytes, 0)),
        looks_up=slabs > tiling.most_listed_slabs or tiling.stencils is False,
        slab_ring=tiling.slab_ring,
        uneven=unevenness(tuple(loads)),
        idle=tiling.warps * stages / max(footprints, 1) - 1,
        fullness=used / problem.card.shared_bytes,
    )
