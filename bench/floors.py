"""The least time that a workload can take, from the card's copy and matrix product rates."""

import math

import jax
import jax.numpy as jnp

from bench import timer
from bench.workloads import Workload
from jax_na._ops.neighborhood_arguments import window_axes

# Arrays moved, and matrix products over the visible pairs.
_WORK = {"forward": (4, 2), "training": (12, 7)}


def measure_ceilings() -> dict[str, float]:
    """TB/s of a large copy, reads and writes together, and TFLOP/s of a bfloat16 product."""
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (32768, 8192), jnp.bfloat16)
    copy = timer.total_time(jax.jit(jnp.negative), x, repeats=7)
    product = timer.total_time(jax.jit(jnp.inner), x[:8192], x[8192:16384], repeats=7)
    return {
        "copy": round(2 * x.nbytes / copy / 1e9, 2),
        "matmul": round(2 * 8192**3 / product / 1e9),
    }


def floor(workload: Workload, part: str, ceilings: dict[str, float]) -> float:
    """In milliseconds."""
    arrays, products = _WORK[part]
    keys = math.prod(
        sum(len(g.numbers) * int((g.end - g.start).sum()) for g in axis.groups()) / axis.length
        for axis in window_axes(workload.grid, **workload.window, boundary="shift")
    )
    both = arrays / ceilings["copy"], products * keys / ceilings["matmul"]
    return 2 * math.prod(workload.shape) * max(both) / 1e9
