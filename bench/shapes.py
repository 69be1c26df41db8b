"""Times shapes that are in no workload, to show what rank and odd sizes cost."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from bench import report, timer, workloads
from bench.jobs import Job, job
from bench.workloads import Workload

Row = dict[str, float]

TITLE = "Other shapes of neighborhood attention"
BASE = Workload("base", "other", 0, (64, 64), 4, 32, (7, 7))
_ELEMENTS = 1 << 25  # of each array, about; the batch follows
CHANGES: list[dict[str, Any]] = [
    {},
    *({"grid": g} for g in ((55, 57), (61, 67), (17, 131), (131, 17), (29, 29), (13, 15))),
    *({"heads": n} for n in (1, 3, 24)),
    *({"kernel_size": (k, k)} for k in (3, 4, 5, 6, 8, 9, 11, 13)),
    *({"dilation": d} for d in (2, 3, 5)),
    *({"dilation": 16, "grid": g} for g in ((128, 128), (113, 150), (256, 256))),
    *({"head_dim": d} for d in (12, 16, 48, 64, 80, 128, 256)),
]
RANKS = [
    Workload("28 x 28, window 7 x 7", "other", 128, (28, 28), 4, 32, (7, 7)),
    Workload("784, window 49", "other", 128, (784,), 4, 32, (49,)),
    *workloads.load(["map128_2d", "map128_1d"]),
]
SINGLE = [
    Workload("56 x 56, 2 heads", "other", 1, (56, 56), 2, 32, (7, 7)),
    Workload("14 x 14, 8 heads", "other", 1, (14, 14), 8, 32, (7, 7)),
]


def swept() -> list[Workload]:
    found = []
    for change in CHANGES:
        name = ", ".join(f"{field} {value}" for field, value in change.items()) or "base"
        workload = dataclasses.replace(BASE, **change, name=name)
        found.append(
            dataclasses.replace(workload, batch=_ELEMENTS // math.prod(workload.shape[1:]))
        )
    return found


def measure(workload: Workload) -> Row:
    return timer.both_passes(workload.attend, workload.random_arrays())


def measure_wall_time(workload: Workload) -> Row:
    inputs = workload.random_arrays()
    calls: dict[str, Any] = {
        "forward": (workload.attend, *inputs),
        "training": (timer.training_step(workload.attend), inputs[0], inputs),
        "xla": (lambda *x: workload.attend(*x, implementation="xla"), *inputs),
        "negation": (lambda *x: -x[0], *inputs),
    }
    return {n: timer.wall_time(jax.jit(f), *x, seconds=0.2) for n, (f, *x) in calls.items()}


def tables(rows: dict[str, Row]) -> str:
    def relative(workload: Workload, base: Workload) -> list[str]:
        size = math.prod(workload.shape) / math.prod(base.shape)
        own, usual = rows[workload.name], rows[base.name]
        return [
            workload.name,
            *(f"{own[p]:.3g} | {own[p] / usual[p] / size:.2f}" for p in timer.PASSES),
        ]

    header = "Shape | Forward | Ratio | Training | Ratio"
    ranks = [relative(w, RANKS[n | 1]) for n, w in enumerate(RANKS)]
    single = [[w.name, *(f"{x:.3f}" for x in rows[w.name].values())] for w in SINGLE]
    return "\n\n".join(
        [
            "All calls learn an rpb. The base is 64 x 64 with 4 heads of 32 and a 7 x 7 window; "
            "the batch keeps each array near 64 MB, and ratios are for each element.",
            report.table("Two axes against one", header, ranks),
            report.table(
                "Batch 1: wall time of a jitted call, with the wait for its result",
                "Shape | Forward | Training | Forward on xla | One negation",
                single,
            ),
            report.table(
                "One change from the base", header, [relative(w, swept()[0]) for w in swept()]
            ),
        ]
    )


def jobs() -> Iterator[Job]:
    yield from (job(w.name, measure_wall_time, w, process="wall") for w in SINGLE)
    yield from (job(w.name, measure, w) for w in RANKS + swept())
