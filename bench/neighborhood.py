"""Times neighborhood attention beside NATTEN and the floor."""

import importlib
import statistics
from collections.abc import Iterator
from typing import Any

import jax_na
from bench import floors, peers, report, timer, workloads
from bench.jobs import Job, job
from bench.timer import OURS, PASSES, Race, Times
from bench.workloads import Workload
from jax_na._runtime import device

TITLE = "Neighborhood attention"


def measure(workload: Workload, has_rpb: bool) -> Times:
    *vectors, rpb = workload.random_arrays()
    repeats = 3 if workload.regime == "large" else 15
    return timer.both_passes(workload.attend, [*vectors, rpb if has_rpb else None], (), repeats)


def measure_sm80(workload: Workload) -> Times:
    with jax_na.use_implementation("fused"), device.as_if_sm80():
        return measure(workload, False)


def measure_natten(workload: Workload) -> Any:
    return importlib.import_module("bench.peers.natten").measure(workload)


def jobs() -> Iterator[Job]:
    yield job("ceilings", floors.measure_ceilings)
    for w in workloads.load():
        yield job((w.name, "rpb"), measure, w, True)
        yield job((w.name, "plain"), measure, w, False)
        if w.regime == "large":
            yield job((w.name, "sm80"), measure_sm80, w)
        if w.regime in workloads.AGAINST_NATTEN and peers.is_installed("NATTEN"):
            yield job((w.name, "NATTEN"), measure_natten, w, process="torch")


def races(rows: dict[str, Any]) -> dict[str, Race]:
    """jax_na has an rpb on the small windows, and NATTEN never has one."""
    found = {}
    for w in workloads.load(workloads.AGAINST_NATTEN):
        row = rows[w.name]
        found[w.name] = {OURS: row["rpb" if w.regime == "small" else "plain"]}
        found[w.name] |= {"NATTEN": row["NATTEN"]} if "NATTEN" in row else {}
    return peers.with_recorded("neighborhood", found)


def times_and_floors(rows: dict[str, Any], regime: str, part: str) -> dict[str, list[float]]:
    """Returns each workload's milliseconds: ours, NATTEN's and the floor."""
    found = races(rows)
    return {
        w.name: [
            *(times[part] for times in found[w.name].values()),
            floors.floor([floors.neighborhood(w)], part, rows["ceilings"]),
        ]
        for w in workloads.load([regime])
    }


def _against_natten(rows: dict[str, Any], regime: str, title: str) -> str:
    by_pass = [times_and_floors(rows, regime, part) for part in PASSES]
    lines = [
        [name, *(f"{a:.3g} | {b:.3g} | {b / a:.2f}x | {floor:.3g}" for a, b, floor in both)]
        for name, *both in zip(by_pass[0], *(x.values() for x in by_pass), strict=True)
    ]
    means = [statistics.geometric_mean(b / a for a, b, _ in x.values()) for x in by_pass]
    lines.append(["geometric mean", *(f"| | **{mean:.2f}x** |" for mean in means)])
    _, natten = races(rows)[lines[0][0]]
    columns = (f"{part.capitalize()} | {natten} | Speed-up | Floor" for part in PASSES)
    return report.table(title, " | ".join(["Workload", *columns]), lines)


def tables(rows: dict[str, Any]) -> str:
    with_rpb = [
        [w.name, report.cell(own["rpb"]), f"{own['rpb'][part] / own['plain'][part] - 1:.0%}"]
        for w in workloads.load(["large", "other"])
        for own, part in [(rows[w.name], "training")]
    ]
    sm80 = [[w.name, report.cell(rows[w.name]["sm80"])] for w in workloads.load(["large"])]
    return "\n\n".join(
        [
            f"`bench/workloads.json` has the shapes. The card copied {rows['ceilings']['copy']} "
            f"TB/s and multiplied at {rows['ceilings']['matmul']} TFLOP/s, which gives the floors. "
            f"{report.RECORDED}",
            _against_natten(rows, "small", "Small windows, where only jax_na learns an rpb"),
            _against_natten(rows, "large", "Large windows, neither with an rpb"),
            report.table(
                "Large windows and other shapes, with a learned rpb",
                "Workload | Time | The rpb adds to training",
                with_rpb,
            ),
            report.table(
                "Large windows on the kernels of cards other than Hopper", "Workload | Time", sm80
            ),
        ]
    )
