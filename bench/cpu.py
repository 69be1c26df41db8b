"""Times the CPU kernels on windows, beside the decomposed route and a matrix product."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer, workloads
from bench.jobs import Job, job
from bench.workloads import Workload

DILATIONS = (1, 4, 16, 64, 256, 1024, 2048)
# Matrix products over the pairs inside the windows: two forward, and five more backward.
PRODUCTS = {"forward": 2, "training": 7}
TITLE = "Windows on a CPU"
FIGURES = "Times are milliseconds of wall time in float32. Training is forward plus backward."


def all_workloads() -> list[Workload]:
    small = [dataclasses.replace(w, batch=min(w.batch, 2)) for w in workloads.load(["small"])]
    audio = [Workload(f"audio_{d}", "audio", 1, (30_000,), 4, 12, (5,), 1, d) for d in DILATIONS]
    return [*small, *audio, dataclasses.replace(audio[3], name="audio_64_long", grid=(300_000,))]


def measure(workload: Workload) -> dict[str, float]:
    inputs = [x.astype(jnp.float32) for x in workload.random_arrays()]
    (d_out,) = timer.normal(workload.shape, dtype=jnp.float32, seed=9)
    forward, training = workload.attend, timer.training_step(workload.attend)
    row = {}
    for route in ("fused", "xla"):
        with jax_na.use_implementation(route):
            step = jax.jit(training).lower(d_out, inputs).compile()
            row[f"forward_{route}"] = timer.wall_time(jax.jit(forward), *inputs)
            row[f"training_{route}"] = timer.wall_time(step, d_out, inputs)
        memory: Any = step.memory_analysis()
        row[f"megabytes_{route}"] = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6
    row["pair_operations"] = 2 * d_out.size * math.prod(workload.kernel_size)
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
        [name, *(cells(row, part) for part in timer.PASSES), f"{row['megabytes_fused']:.0f}"]
        for name, row in rows.items()
    ]
    means = (
        statistics.geometric_mean(speed_up(row, p) for row in rows.values()) for p in timer.PASSES
    )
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


def measure_ceilings() -> dict[str, float]:
    square = jnp.ones((2048, 2048))
    return {
        "matmul": round(2 * 2048**3 / timer.wall_time(jax.jit(jnp.matmul), square, square) / 1e6)
    }


def jobs() -> Iterator[Job]:
    yield from (job(w.name, measure, w, process="cpu") for w in all_workloads())
    yield job("ceilings", measure_ceilings, process="cpu")
