"""A benchmark is a module whose `jobs()` lists its rows, and whose `tables(rows)` shows them."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

# PyTorch and JAX cannot share the profiler. Wall times are taken as a user's program runs: with
# JAX's usual allocator, and without the profiler.
Process = Literal["jax", "torch", "wall", "cpu"]


class Job(NamedTuple):
    path: tuple[str, ...]  # the result's keys in the benchmark's nested rows
    measure: Callable[[], dict[str, Any]]
    process: Process


def job(
    path: str | tuple[str, ...], measure: Callable[..., Any], *args: Any, process: Process = "jax"
) -> Job:
    keys = (path,) if isinstance(path, str) else path
    return Job(keys, functools.partial(measure, *args), process)
