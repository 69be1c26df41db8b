"""Times both families of kernels on many window sizes, to show how good the choice is."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from bench import report, timer
from bench.jobs import Job, job
from bench.workloads import Workload
from jax_na._attention.machine import force_kernel

TITLE = "The choice between the patch and flash kernels"
WINDOWS = {(96, 96): (3, 7, 13, 21, 31, 49, 96), (24, 24, 24): (3, 5, 7, 11, 17, 24)}
HEAD_SIZES = (32, 64, 128)
WAYS: tuple[Any, ...] = ("chosen", "patch", "flash")


def measure(workload: Workload, with_rpb: bool) -> dict[str, float]:
    *vectors, rpb = workload.random_arrays()
    times = {}
    for way in WAYS:
        attend = functools.partial(
            workload.attend, implementation=None if way == "chosen" else "fused"
        )
        call = timer.Call(attend, [*vectors, rpb if with_rpb else None])
        with contextlib.nullcontext() if way == "chosen" else force_kernel(way):
            times[way] = timer.program(call, "training").time(repeats=3)
    return times


def tables(rows: dict[str, dict[str, float]]) -> str:
    lines = [
        [name, *(f"{row[way]:.3g}" for way in WAYS), f"{row['chosen'] / min(row.values()):.2f}"]
        for name, row in rows.items()
    ]
    title = "Training with 16 heads"
    return report.table(title, "Shape | Chosen | Patch | Flash | Chosen over best", lines)


def jobs() -> Iterator[Job]:
    for has_rpb, dim, grid in itertools.product((False, True), HEAD_SIZES, WINDOWS):
        for size in WINDOWS[grid]:
            name = f"{' x '.join(map(str, grid))}, window {size}, head size {dim}"
            workload = Workload("", "", 1, grid, 16, dim, (size,) * len(grid))
            yield job(name + ", rpb" * has_rpb, measure, workload, has_rpb)
