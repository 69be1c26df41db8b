"""Times the CPU kernels beside the decomposed route and a matrix product, on this machine's cores.

    python -m bench.cpu [workload ...]

Without names it times everything and rewrites bench/results/cpu.json.
"""

import argparse
import dataclasses
import math
import os
import statistics
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer, workloads
from bench.workloads import Workload
from jax_na._runtime import extension

PARTS = ("forward", "training")
DILATIONS = (1, 4, 16, 64, 256, 1024, 2048)
# Matrix products over the pairs inside the windows: two forward, and five more backward.
PRODUCTS = {"forward": 2, "training": 7}
METHOD = (
    "Milliseconds of wall time in float32: the median of at least 3 calls, after a warm-up. "
    "Training is forward plus backward."
)


def machine() -> str:
    return f"{report.processor()} ({os.cpu_count()} cores, {extension.cpu_instructions()})"


def all_workloads() -> list[Workload]:
    small = [dataclasses.replace(w, batch=min(w.batch, 2)) for w in workloads.load(["small"])]
    audio = [Workload(f"audio_{d}", "audio", 1, (30_000,), 4, 12, (5,), 1, d) for d in DILATIONS]
    return [*small, *audio, dataclasses.replace(audio[3], name="audio_64_long", grid=(300_000,))]


def measure(workload: Workload) -> dict[str, float]:
    query, key, value, d_out, rpb = (x.astype(jnp.float32) for x in workload.random_arrays())

    forward, training = workload.attend, timer.training_step(workload.attend)
    row = {}
    inputs = query, key, value, rpb
    for route in ("fused", "xla"):
        with jax_na.use_implementation(route):
            step = jax.jit(training).lower(d_out, inputs).compile()
            row[f"forward_{route}"] = timer.wall_time(jax.jit(forward), *inputs)
            row[f"training_{route}"] = timer.wall_time(step, d_out, inputs)
        memory: Any = step.memory_analysis()
        row[f"megabytes_{route}"] = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    row["pair_operations"] = 2 * query.size * math.prod(workload.kernel_size)
    return row


def tables(rows: dict[str, dict[str, float]]) -> str:
    rows = dict(rows)
    matmul = rows.pop("ceilings")["matmul"]

    def speed_up(row: dict[str, float], part: str) -> float:
        return row[f"{part}_xla"] / row[f"{part}_fused"]

    def cells(row: dict[str, float], part: str) -> str:
        own = row[f"{part}_fused"]
        rate = PRODUCTS[part] * row["pair_operations"] / own / 1e6
        return f"{own:.1f} | {row[f'{part}_xla']:.1f} | {speed_up(row, part):.1f}x | {rate:.0f}"

    lines = [
        [name, *(cells(row, part) for part in PARTS), f"{row['megabytes_fused']:.0f}"]
        for name, row in rows.items()
    ]
    means = (statistics.geometric_mean(speed_up(row, p) for row in rows.values()) for p in PARTS)
    lines.append(["geometric mean", *(f"| | **{mean:.1f}x** |" for mean in means), ""])
    columns = "Decomposed | Speed-up | GFLOP/s"
    header = f"Workload | Forward | {columns} | Training | {columns} | MB"
    note = (
        f"`jnp.matmul` on 2048 x 2048 reaches {matmul:.0f} GFLOP/s on the same cores. The rates "
        "below count only the pairs inside the windows. MB is what training allocates, results "
        "included. `audio_N` has 30,000 tokens, 4 heads of 12, window 5 and dilation N; `_long` "
        "has ten times the tokens."
    )
    return f"{note}\n\n{report.table('With a learned rpb, at batch 2 or less', header, lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    names, known = parser.parse_args().names, {w.name: w for w in all_workloads()}
    if unknown := set(names) - known.keys():
        raise SystemExit(f"Unknown workload {sorted(unknown)}; choose from {list(known)}.")
    jax.config.update("jax_platforms", "cpu")
    rows = {name: measure(known[name]) for name in names or known}
    square = jnp.ones((2048, 2048))
    matmul = 2 * 2048**3 / timer.wall_time(jax.jit(jnp.matmul), square, square) / 1e6
    rows["ceilings"] = {"matmul": round(matmul)}
    report.publish("cpu", rows, tables, not names, METHOD, machine())


if __name__ == "__main__":
    main()
