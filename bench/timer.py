"""GPU kernel time from CUPTI, which leaves out launch overhead on the host; and wall time."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler


def kernel_times(
    function: Callable[..., Any], *args: Any, repeats: int
) -> tuple[Any, list[tuple[str, float]]]:
    """The result, and each kernel's name and median milliseconds, after a warm-up call."""
    measure = profiler.Cupti(finalize=False).measure(function, aggregate=False, iterations=repeats)
    result, runs = measure(*args)
    kernels = zip(*runs, strict=True)
    return result, [(same[0][0], statistics.median(ms for _, ms in same)) for same in kernels]


def wall_time(function: Callable[..., Any], *args: Any, seconds: float = 1.0) -> float:
    """The median milliseconds of a call, after a warm-up call."""
    jax.block_until_ready(function(*args))
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times), 4)


def total_time(function: Callable[..., Any], *args: Any, repeats: int) -> float:
    """The median, over calls, of the milliseconds that all of a call's kernels take."""
    _, totals = profiler.Cupti(finalize=False).measure(function, iterations=repeats)(*args)
    return float(statistics.median(totals))
