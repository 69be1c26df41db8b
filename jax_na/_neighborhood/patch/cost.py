"""Estimates how long a tiling takes, from counts that are products over the axes."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jax_na._neighborhood.patch.problem import Pass, Problem, Tiling, row_windows
from jax_na._neighborhood.window import AnyAxis

_SAMPLED_TILES = 24


class Spans(NamedTuple):
    """The columns that runs of consecutive rows see, along one axis."""

    count: int
    in_a_group: int
    total: int
    widest: int


@functools.lru_cache(maxsize=4096)
def spans(axis: AnyAxis, rows_are_keys: bool, rows: int) -> Spans:
    count = total = widest = in_a_group = 0
    for groups in row_windows(axis, rows_are_keys):
        start, end = groups.start[::rows], groups.end[rows - 1 :: rows]
        width = np.append(end, groups.end[-1])[: len(start)] - start
        count += len(groups.numbers) * len(width)
        total += len(groups.numbers) * int(width.sum())
        widest, in_a_group = max(widest, int(width.max())), max(in_a_group, len(width))
    return Spans(count, in_a_group, total, widest)


class _Stages(NamedTuple):
    """Sums over the slabs of all tiles along one axis."""

    count: float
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
    weight = spans(axis, rows_are_keys, size).count / sampled
    sums = np.count_nonzero(longest), np.count_nonzero(extent), longest.sum()
    return _Stages(*(float(value) * weight for value in sums))


class Counts(NamedTuple):
    """One launch's work for each multiprocessor."""

    items: float
    stages: float
    boxes: float
    steps: float
    longest_steps: float
    columns: float
    patches: float


def count(problem: Problem, tiling: Tiling) -> Counts:
    items = stages = boxes = longest = visited = columns = patches = 1.0
    for axis, p, n, slab in zip(
        problem.axes, tiling.patch, tiling.patches, tiling.slab, strict=True
    ):
        halos = spans(axis, problem.rows_are_keys, p * n)
        own = spans(axis, problem.rows_are_keys, p)
        staged = _stages(axis, problem.rows_are_keys, p, n, slab)
        items, columns = items * halos.count, columns * halos.total
        patches, visited = patches * own.count, visited * own.total
        stages, boxes, longest = stages * staged.count, boxes * staged.boxes, longest * staged.longest
    share = problem.batch * problem.heads / problem.card.processors
    row_share = share * problem.row_heads / problem.heads
    return Counts(
        items * row_share,
        stages * share,
        boxes * share,
        (visited / 16 + boxes / 2) * share,
        (longest / 16 + stages / 2) * share,
        columns * share,
        patches * row_share,
    )


def estimate(problem: Problem, tiling: Tiling) -> float:
    """In multiprocessor cycles."""
    c = count(problem, tiling)
    blocks = max(min(tiling.resident_blocks(problem), c.items), min(c.items, 1))
    dim = problem.kernel_dim
    products = {Pass.FORWARD: 2, Pass.KEY_GRADIENT: 4}.get(problem.kind, 3)
    step = 10 + products * dim / 4
    rows = c.patches * (c.stages / c.items if tiling.summed_steps else 1)
    load = (c.columns * 4 * dim + rows * 32 * dim * (problem.row_vectors + 1)) / 26
    work = c.steps * step + c.stages * tiling.warps * 30 + rows * 40 + c.columns * dim / 24
    chain = c.longest_steps * step * 6 + c.stages * 700
    if tiling.buffers == 1:
        chain += c.stages * 1500 + load
    return float(math.pow(load**3 + work**3 + (chain / blocks) ** 3, 1 / 3))
