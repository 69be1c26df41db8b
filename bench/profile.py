"""Names what limits each pass of each workload, from Nsight Compute's counters.

    python -m bench.profile

Needs `ncu` and the right to read counters. Rewrites bench/results/profile.json.
"""

import csv
import functools
import os
import subprocess
import sys
import tempfile
from typing import Any

import jax

from bench import report, timer, workloads

Row = dict[str, float]

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
UNITS = {
    "memory": "gpu__dram_throughput" + _OF_PEAK,
    "L2": "lts__throughput" + _OF_PEAK,
    "shared memory and L1": "l1tex__throughput" + _OF_PEAK,
    "tensor cores": "sm__pipe_tensor_cycles_active" + _OF_PEAK,
    "exponentials": "sm__inst_executed_pipe_xu" + _OF_PEAK,
    "instruction issue": "sm__issue_active" + _OF_PEAK,
}
_WARPS = "sm__warps_active.avg.per_cycle_active"
_PASSES = ("forward", "query", "key")
_BUSY = 60  # percent; below it in every unit, too few warps are there to hide latencies


def run_workloads() -> None:
    """One training step of each, on this library's kernels, for the profiler to watch."""
    for workload in workloads.load(workloads.AGAINST_NATTEN):
        query, key, value, d_out, rpb = workload.random_arrays()
        inputs = query, key, value, rpb if workload.regime == "small" else None
        attend = functools.partial(workload.attend, implementation="fused")
        step = jax.jit(timer.training_step(attend)).lower(d_out, inputs).compile()
        jax.block_until_ready(step(d_out, inputs))


def _pass_of(kernel: str) -> str:
    return "forward" if "forward" in kernel else "key" if "key_gradient" in kernel else "query"


def measure() -> dict[str, Row]:
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["ncu", "--csv", "--page=raw", "--clock-control=none", f"--log-file={log.name}"]
        command += ["--kernel-name=regex:^jax_na_(patch|flash)_(forward|.*_gradient)"]
        command += ["--metrics", ",".join([*UNITS.values(), _WARPS])]
        command += [sys.executable, "-m", "bench.profile", "--watched"]
        # To replay a kernel, ncu first saves all the memory that the process holds.
        frugal = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run(command, check=True, env=frugal)
        _units, *kernels = csv.DictReader(line for line in log if line.startswith('"'))
    names = [w.name for w in workloads.load(workloads.AGAINST_NATTEN) for _ in _PASSES]
    return {
        f"{name}, {_pass_of(kernel['Kernel Name'])}": {
            unit: round(float(kernel[metric]), 1)
            for unit, metric in (UNITS | {"warps": _WARPS}).items()
        }
        for name, kernel in zip(names, kernels, strict=True)
    }


def tables(rows: dict[str, Row]) -> str:
    lines: list[Any] = []
    for name, row in rows.items():
        busiest = max(UNITS, key=row.__getitem__)
        limit = busiest if row[busiest] >= _BUSY else "occupancy"
        lines.append([name, *(f"{x:.0f}" for x in row.values()), limit])
    header = " | ".join(["Workload, pass", *UNITS, "Warps", "Limit"])
    return report.table("Each unit's load, and the warps on a multiprocessor", header, lines)


if __name__ == "__main__":
    if sys.argv[1:] == ["--watched"]:
        run_workloads()
    else:
        found = measure()
        report.publish("profile", found, tables, True, "Percent of each unit's peak rate.")
