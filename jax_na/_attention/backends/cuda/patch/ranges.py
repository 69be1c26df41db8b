"""Completes a plan at run time from a band's ranges. Each tile is a class and a job of its own."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.patch.plan import Plan, make_plan
from jax_na._attention.backends.cuda.patch.problem import MAX_JOB_LENGTH, Problem, Tiling
from jax_na._attention.backends.cuda.patch.records import TileClass
from jax_na._attention.native.ranges import tidied
from jax_na._attention.patterns.axes import RangeAxis

Array = jax.Array

_WARPS, _SLABS = (8, 4, 2, 1), (128, 64, 32, 16)


def choose_tiling(problem: Problem) -> Tiling:
    """The most pairs in a stage that fit the card. The ranges are unknown, so no model applies."""
    axis = problem.axes[2]
    assert isinstance(axis, RangeAxis)
    rows = min(axis.run, axis.key_length if problem.rows_are_keys else axis.length)
    buffers = 1 if problem.rows_stay_in_shared_memory else 2
    tilings = (
        Tiling((1, 1, 16), (1, 1, warps), (1, 1, slab), buffers, 0, False, MAX_JOB_LENGTH, False)
        for warps, slab in itertools.product(_WARPS, _SLABS)
        if warps == 1 or 8 * warps < rows
    )
    fitting = (tiling for tiling in tilings if tiling.resident_blocks(problem))
    return max(fitting, key=lambda tiling: tiling.warps * tiling.slab[2])


def plan_for(problem: Problem, ranges: Array) -> Plan:
    """`ranges` is [copies * batch, rows, 4]."""
    tiling = choose_tiling(problem)
    plan, size = make_plan(problem, tiling), 16 * tiling.warps
    items, rows, _ = ranges.shape
    tiles = -(-rows // size)
    number = jnp.arange(items * tiles, dtype=jnp.int32)
    first_row = number % tiles * size

    start, end = (jnp.pad(ranges[..., n], ((0, 0), (0, -rows % size))) for n in range(2))
    start, end = tidied(start.reshape(-1, size), end.reshape(-1, size), plan.record.columns)
    origin = jnp.minimum(start.min(1), end.max(1))
    halo = end.max(1) - origin

    def in_the_halo(start: Array, end: Array) -> Array:
        both = jnp.stack([start, end], -1) - origin[:, None, None]
        return jnp.where((start < end)[..., None], both, 0).reshape(len(both), -1)

    patches = len(number), tiling.warps, 16
    spans = in_the_halo(start.reshape(patches).min(2), end.reshape(patches).max(2))
    pairs = [jnp.stack([first_row, origin], 1), spans, in_the_halo(start, end)]
    pairs_at = plan.words.size + number * sum(x.shape[1] for x in pairs)
    fields = dict(
        rows=jnp.minimum(rows - first_row, size),
        halo=halo,
        slabs=jnp.maximum(-(-halo // tiling.slab[2]), 1),
        lead=0,
        before=0,
        until=halo,
        tiles=1,
        tiles_at=pairs_at,
        windows_at=pairs_at + 2 + 2 * tiling.warps,
        spans_at=pairs_at + 2,
        kinds_at=0,
    )
    classes = tuple(fields[field.name] for field in dataclasses.fields(TileClass))
    # The last queries of a causal band, and its first keys, have the most to do, and go first.
    job = number[: problem.batch * tiles][:: 1 if problem.rows_are_keys else -1]
    jobs = 0, 0, job, job // tiles, 1, 1, job % tiles
    tables = [plan.words, jnp.concatenate(pairs, 1), _records(classes), _records(jobs)]
    _, classes_at, jobs_at, _ = itertools.accumulate(x.size for x in tables)
    *outer, line = plan.record.axis
    record = dataclasses.replace(
        plan.record,
        axis=(*outer, dataclasses.replace(line, classes_at=classes_at)),
        jobs=len(job),
        jobs_at=jobs_at,
        classes_of_copy=len(job),
    )
    words = jnp.concatenate([x.ravel() for x in tables])
    return dataclasses.replace(plan, record=record, words=words)


def _records(fields: tuple) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(x, jnp.int32) for x in fields)), 1)
