"""Times 3D windows from 3 x 3 x 3 to 13 x 13 x 13 beside their floors."""

from collections.abc import Iterator
from typing import Any

from bench import floors, report, timer
from bench.jobs import Job, job
from bench.workloads import Workload

TITLE = "Volumes"
GRID, CHANNELS = (24, 40, 40), 512
VOLUMES = [
    Workload(f"window {size}, head size {dim}", "", 1, GRID, CHANNELS // dim, dim, (size,) * 3)
    for dim in (32, 64, 128)
    for size in (3, 5, 7, 9, 11, 13)
]


def measure(workload: Workload) -> dict[str, float]:
    return timer.both_passes(workload.attend, workload.random_arrays()[:3], [None], repeats=5)


def tables(rows: dict[str, Any]) -> str:
    def cells(workload: Workload, part: str) -> str:
        time = rows[workload.name][part]
        floor = floors.floor([floors.neighborhood(workload)], part, rows["ceilings"])
        return f"{time:.3g} | {floor:.3g} | {time / floor:.1f}"

    return report.table(
        f"A grid of {' x '.join(map(str, GRID))} with {CHANNELS} channels, and no rpb",
        "Shape | Forward | Floor | Ratio | Training | Floor | Ratio",
        [[w.name, *(cells(w, part) for part in timer.PASSES)] for w in VOLUMES],
    )


def jobs() -> Iterator[Job]:
    yield job("ceilings", floors.measure_ceilings)
    yield from (job(w.name, measure, w) for w in VOLUMES)
