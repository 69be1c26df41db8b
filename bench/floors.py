"""The least time that some work can take, from the card's copy and matrix product rates."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from bench import timer
from bench.workloads import Workload
from jax_na._ops.neighborhood_arguments import window_axes

Ceilings = dict[str, float]


class Work(NamedTuple):
    """One kernel's forward pass."""

    bytes: float
    operations: float = 0.0
    training_factor: float = 3.5  # attention does 7 products where its forward does 2


def measure_ceilings() -> Ceilings:
    """Returns the TB/s of a large copy, reads and writes together, and a product's TFLOP/s."""
    (x,) = timer.normal((32768, 8192))
    copy = timer.kernel_time(jnp.negative, x)
    product = timer.kernel_time(jnp.inner, x[:8192], x[8192:16384])
    return {
        "copy": round(2 * x.nbytes / copy / 1e9, 2),
        "matmul": round(2 * 8192**3 / product / 1e9),
    }


def attention(shape: Iterable[int], keys: float) -> Work:
    """Returns the work of 16-bit queries of that shape, which see so many keys on average."""
    return Work(4 * 2 * math.prod(shape), 4 * keys * math.prod(shape))


def projection(tokens: int, features: int, outputs: int) -> Work:
    """The weights are float32, as Flax stores them."""
    moved = 2 * tokens * (features + outputs) + 4 * features * outputs
    return Work(moved, 2 * tokens * features * outputs, 3)


def neighborhood(workload: Workload) -> Work:
    keys = math.prod(
        sum(len(g.numbers) * int((g.end - g.start).sum()) for g in axis.groups()) / axis.length
        for axis in window_axes(workload.grid, **workload.window, boundary="shift")
    )
    return attention(workload.shape, keys)


def floor(work: Iterable[Work], part: str, ceilings: Ceilings) -> float:
    """Returns the milliseconds of kernels that follow each other, each at the card's rates."""

    def of_one(x: Work) -> float:
        # Without matrix products, one kernel could do both passes and read its inputs once.
        in_training = (3 if x.operations else 2), x.training_factor
        copies, products = in_training if part == "training" else (1, 1)
        moving = copies * x.bytes / ceilings["copy"]
        return max(moving, products * x.operations / ceilings["matmul"]) / 1e9

    return sum(map(of_one, work))
