"""GPU kernel time from CUPTI, which leaves out launch overhead on the host; and wall time."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler

from jax_na._tools.timing import training_step

PASSES = ("forward", "training")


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


def both_passes(
    function: Callable[..., Any], varied: Sequence[Any], fixed: Sequence[Any] = (), repeats: int = 7
) -> dict[str, float]:
    """For each of PASSES: milliseconds, and megabytes of all arrays at the peak."""
    out = jax.eval_shape(function, *varied, *fixed)
    d_out = jax.random.normal(jax.random.key(9, impl="rbg"), out.shape, out.dtype)
    calls: Any = (function, *varied, *fixed), (training_step(function), d_out, varied, fixed)
    row = {}
    for name, (step, *arguments) in zip(PASSES, calls, strict=True):
        compiled = jax.jit(step).lower(*arguments).compile()
        row[name] = round(total_time(compiled, *arguments, repeats=repeats), 4)
        row[f"{name}_mb"] = peak_megabytes(compiled)
    return row


def peak_megabytes(compiled: Any) -> int:
    """Inputs, results and workspace."""
    m = compiled.memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return round(int(held + m.temp_size_in_bytes) / 1e6)


def own_and_total_time(function: Callable[..., Any], *args: Any, repeats: int) -> list[float]:
    """The mean milliseconds of a call in this library's kernels, and in all."""
    measure = profiler.Cupti(finalize=False).measure(function, aggregate=False, iterations=repeats)
    kernels = [kernel for run in measure(*args)[1] for kernel in run]
    own = [(name, ms) for name, ms in kernels if "jax_na" in name]
    return [round(sum(ms for _, ms in some) / repeats, 4) for some in (own, kernels)]
