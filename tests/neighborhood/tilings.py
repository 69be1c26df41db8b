"""Arbitrary tilings, most of which the cost model would never choose."""

import dataclasses
import random

from jax_na._attention.backends.cuda.patch import tiling
from jax_na._attention.backends.cuda.patch.plan import make_plan
from tests.neighborhood.cases import CASES, Case

SUIT_TENSOR_COPIES = [
    *(CASES[name] for name in ("1d", "2d_13", "2d_dim_64", "2d_large", "2d_registers", "3d")),
    Case((18, 24), (3, 5), dilation=(3, 2), batch=2, heads=4, kv_heads=2, dim=24, value_dim=40),
    Case((6, 10, 12), 3, stride=(1, 2, 1), dilation=(2, 1, 3), is_causal=(True, False, False)),
    Case((20, 26), 5, dilation=(1, 2), batch=2, heads=4, kv_heads=2, dropout=0.3),
]


def random_tiling(problem, seed):
    rng = random.Random(f"{seed} {problem.kind}")
    chosen = dataclasses.replace(
        rng.choice(list(tiling.candidates(problem))),
        job_length=rng.choice([1, 3, 128]),
        stencils=seed % 2 == 0,
    )
    slab = tuple(rng.choice([size, size, rng.randint(-(-size // 3), size)]) for size in chosen.slab)
    smaller = dataclasses.replace(chosen, slab=slab)
    return smaller if smaller.resident_blocks(problem) else chosen


def staged_tiling(problem, tensor_copies):
    """One with stencils and several items for a block, whose slabs come the given way.

    The query passes take no tensor copies beside additional keys, nor the tangent beside dropout.
    """
    if problem.additional_keys and problem.kind.value in ("query", "rpb"):
        tensor_copies = False
    if problem.has_dropout and problem.kind.value == "tangent":
        tensor_copies = False
    options = [t for t in tiling.candidates(problem) if t.tensor_copies == tensor_copies]
    random.Random(problem.kind.value).shuffle(options)
    forced = (dataclasses.replace(t, job_length=5, stencils=True) for t in options)
    chosen = next(t for t in forced if make_plan(problem, t).record.stencils)
    assert make_plan(problem, chosen).tensor_copies == tensor_copies
    return chosen
