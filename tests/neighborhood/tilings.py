"""Arbitrary tilings, most of which the cost model would never choose."""

import dataclasses
import random

from jax_na._attention.backends.cuda.patch import tiling
from jax_na._attention.backends.cuda.patch.courses import courses_of
from jax_na._attention.backends.cuda.patch.plan import has_stencils
from tests.neighborhood.cases import CASES, Case

CAN_SWEEP = [
    *(CASES[name] for name in ("1d", "2d_13", "2d_dim_64", "2d_registers", "3d")),
    Case((30, 21), (13, 9), dim=128, heads=1),
    Case((13, 9, 11), (7, 5, 5), heads=1),
    Case((18, 24), (3, 5), dilation=(3, 2), batch=2, heads=4, kv_heads=2, dim=24, value_dim=40),
    Case((6, 10, 12), 3, stride=(1, 2, 1), dilation=(2, 1, 3), is_causal=(True, False, False)),
    Case((20, 26), 5, dilation=(1, 2), batch=2, heads=4, kv_heads=2, dropout=0.3),
]


def random_sweep(problem, rng):
    """Returns None if the problem has none. Its ring may be as short as a ring can be."""
    options = [*tiling.sweep_candidates(problem)]
    rng.shuffle(options)
    for option in options:
        least = max(course.least_buffers for course in courses_of(problem, option))
        buffers = option.buffers if problem.additional_keys else rng.choice([least, option.buffers])
        option = dataclasses.replace(option, buffers=buffers, job_length=rng.choice([3, 5, 128]))
        if has_stencils(problem, option):
            return option
    return None


def random_tiling(problem, seed):
    rng = random.Random(f"{seed} {problem.kind}")
    if seed % 4 == 2 and (chosen := random_sweep(problem, rng)):
        return chosen
    chosen = dataclasses.replace(
        rng.choice(list(tiling.candidates(problem))),
        job_length=rng.choice([1, 3, 128]),
        stencils=seed % 2 == 0,
    )
    slab = tuple(rng.choice([size, size, rng.randint(-(-size // 3), size)]) for size in chosen.slab)
    smaller = dataclasses.replace(chosen, slab=slab)
    chosen = smaller if smaller.resident_blocks(problem) else chosen
    if chosen.slab_ring and not has_stencils(problem, chosen):
        return random_tiling(problem, seed + 4)
    return chosen


def staged_tiling(problem, way, seed=0):
    """One with stencils and several items for a block. `way` is "together", "slabs" or "lines".

    The query passes have no ring beside additional keys, nor the tangent beside dropout.
    """
    rng = random.Random(f"{seed} {problem.kind}")
    if problem.additional_keys and problem.kind.value in ("query", "rpb"):
        way = "together"
    if problem.has_dropout and problem.kind.value == "tangent":
        way = "together"
    if way == "lines":
        chosen = random_sweep(problem, rng)
        assert chosen
        return chosen
    options = [x for x in tiling.candidates(problem) if x.slab_ring == (way == "slabs")]
    rng.shuffle(options)
    forced = (dataclasses.replace(t, job_length=5, stencils=True) for t in options)
    return next(t for t in forced if has_stencils(problem, t))
