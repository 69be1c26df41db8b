"""Arbitrary tilings, most of which the cost model would never choose."""

import dataclasses
import random

from jax_na._neighborhood.patch import tiling
from jax_na._neighborhood.patch.problem import Tiling


def random_tiling(problem, seed):
    rng = random.Random(f"{seed} {problem.kind}")
    chosen: Tiling = rng.choice(list(tiling.candidates(problem)))
    return dataclasses.replace(
        chosen,
        slab=tuple(rng.choice([size, size, rng.randint(-(-size // 3), size)]) for size in chosen.slab),
        job_length=rng.choice([1, 3, 128]),
        patterns=seed % 2 == 0,
    )
