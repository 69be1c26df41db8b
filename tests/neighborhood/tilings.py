"""Arbitrary tilings, most of which the cost model would never choose."""

import dataclasses
import random

from jax_na._attention.backends.cuda.patch import tiling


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
