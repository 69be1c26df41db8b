"""Names what limits each pass of each workload, from Nsight Compute's counters.

    python -m bench.profile [workload or regime ...]

Needs `ncu` and the right to read counters.
"""

import csv
import os
import subprocess
import sys
import tempfile

import jax

from bench import report, timer, workloads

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
_BUSY = 60  # percent; below it in every unit, too few warps are there to hide latencies


def run_workload(name: str) -> None:
    """Runs one training step for the profiler to watch. Small windows learn an rpb."""
    (workload,) = workloads.load([name])
    *vectors, rpb = workload.random_arrays()
    call = timer.Call(workload.attend, [*vectors, None if workload.regime == "large" else rpb])
    program = timer.program(call, "training")
    jax.block_until_ready(program.compiled(*program.arguments))


def measure(name: str) -> list[dict[str, str]]:
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["ncu", "--csv", "--page=raw", "--clock-control=none", f"--log-file={log.name}"]
        command += ["--kernel-name=regex:^jax_na_(patch|flash)_(forward|.*_gradient)"]
        command += ["--metrics", ",".join([*UNITS.values(), _WARPS])]
        command += [sys.executable, "-m", "bench.profile", "--watched", name]
        # To replay a kernel, ncu first saves all the memory that the process holds.
        frugal = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run(command, check=True, env=frugal)
        _units, *kernels = csv.DictReader(line for line in log if line.startswith('"'))
    return kernels


def table(name: str) -> str:
    lines = []
    for kernel in measure(name):
        loads = {unit: float(kernel[metric]) for unit, metric in UNITS.items()}
        busiest = max(loads, key=loads.__getitem__)
        limit = busiest if loads[busiest] >= _BUSY else "occupancy"
        figures = (f"{x:.0f}" for x in (*loads.values(), float(kernel[_WARPS])))
        lines.append([kernel["Kernel Name"], *figures, limit])
    header = " | ".join(["Kernel", *UNITS, "Warps", "Limit"])
    return report.table(f"{name}: percent of each unit's peak rate", header, lines)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--watched"]:
        run_workload(sys.argv[2])
    else:
        for chosen in workloads.load(sys.argv[1:] or workloads.AGAINST_NATTEN):
            print(table(chosen.name), end="\n\n", flush=True)
