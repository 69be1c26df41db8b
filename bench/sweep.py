"""Times every way to run a sweep of window sizes, to show how close the chosen one is to the best.

    python -m bench.sweep

Rewrites bench/results/sweep.json.
"""

import contextlib
import functools
from typing import Any

import jax

from bench import report, timer
from bench.workloads import Workload
from jax_na._attention.machine import force_kernel

WINDOWS = {(96, 96): (3, 7, 13, 21, 31, 49, 96), (24, 24, 24): (3, 5, 7, 11, 17, 24)}
HEAD_SIZES = (32, 64, 128)
WAYS: tuple[Any, ...] = ("chosen", "patch", "flash")


def measure(workload: Workload, with_rpb: bool) -> dict[str, float]:
    query, key, value, d_out, rpb = workload.random_arrays()
    inputs = query, key, value, rpb if with_rpb else None
    times = {}
    for way in WAYS:
        attend = functools.partial(
            workload.attend, implementation=None if way == "chosen" else "fused"
        )
        step = jax.jit(timer.training_step(attend))
        with contextlib.nullcontext() if way == "chosen" else force_kernel(way):
            times[way] = round(timer.total_time(step, d_out, inputs, repeats=5), 4)
    return times


def tables(rows: dict[str, dict[str, float]]) -> str:
    lines = [
        [name, *(f"{row[way]:.3g}" for way in WAYS), f"{row['chosen'] / min(row.values()):.2f}"]
        for name, row in rows.items()
    ]
    title = "Training with 16 heads; a window of the whole grid with no rpb is sent to cuDNN"
    return report.table(title, "Shape | Chosen | Patch | Flash | Chosen over best", lines)


def main() -> None:
    rows = {
        f"{' x '.join(map(str, grid))}, window {size}, head size {dim}{', rpb' * rpb}": measure(
            Workload("", "", 1, grid, 16, dim, (size,) * len(grid)), rpb
        )
        for rpb in (False, True)
        for dim in HEAD_SIZES
        for grid, sizes in WINDOWS.items()
        for size in sizes
    }
    report.publish("sweep", rows, tables, save=True)


if __name__ == "__main__":
    main()
