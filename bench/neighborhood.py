"""Times neighborhood attention on the GPU and compares it with NATTEN's recorded times.

    python -m bench.neighborhood [workload or regime ...]

Without names it times everything and rewrites bench/results/neighborhood.{json,md}.
"""

import argparse
import json
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

import jax

import jax_na
from bench import report, timer, workloads
from jax_na._neighborhood.choice import force_kernel

Row = dict[str, Any]


def measure(workload: workloads.Workload) -> Row:
    """Milliseconds forward and in training, with a learned float32 table and without one."""
    query, key, value, d_out, table = workload.random_arrays()
    forward, training = workload.attend, timer.training_step(workload.attend)

    def time(function: Callable[..., Any], *args: Any) -> float:
        repeats = 3 if workload.regime == "large" else 15
        return round(timer.total_time(jax.jit(function), *args, repeats=repeats), 4)

    (call,) = jax_na.explain(forward, query, key, value, table)
    if call.route == "xla":
        raise SystemExit(f"There is no kernel to time: {call.refusals['fused']}.")
    row = {
        "regime": workload.regime,
        "forward": time(forward, query, key, value, table),
        "training": time(training, d_out, (query, key, value, table)),
        "forward_no_table": time(forward, query, key, value, None),
        "training_no_table": time(training, d_out, (query, key, value, None)),
    }
    if workload.regime == "large":
        with jax_na.use_implementation("fused"), force_kernel("patch"):
            row["forward_patch"] = time(forward, query, key, value, None)
            row["training_patch"] = time(training, d_out, (query, key, value, None))
    return row


def tables(rows: dict[str, Row]) -> str:
    peer = json.loads(pathlib.Path(__file__).with_name("natten_h100.json").read_text())
    natten = peer["milliseconds"]
    sections = []
    for regime, suffix, title in (
        ("small", "", "Small windows: jax_na with a learned table, NATTEN without"),
        ("large", "_no_table", "Large windows, neither with a table"),
    ):
        lines, ratios = [], []
        for name, row in rows.items():
            if row["regime"] == regime:
                pairs = [(row[p + suffix], natten[name][p]) for p in ("forward", "training")]
                ratios.append([theirs / ours for ours, theirs in pairs])
                cells = [f"{a:.3g} | {b:.3g} | {b / a:.2f}x" for a, b in pairs]
                lines.append([name, *cells, _table_cost(row)])
        if lines:
            means = [f"**{statistics.geometric_mean(r):.2f}x**" for r in zip(*ratios, strict=True)]
            lines.append(["geometric mean", *(f"| | {mean}" for mean in means), ""])
            header = "Workload | Forward | NATTEN | Speed-up | Training | NATTEN | Speed-up"
            sections.append(report.table(title, f"{header} | Table adds", lines))
    parts = ("forward", "training", "forward_patch", "training_patch")
    streamed = [
        [name, *(f"{row[part]:.3g}" for part in parts)]
        for name, row in rows.items()
        if row["regime"] == "large"
    ]
    if streamed:
        title = (
            "Large windows with a table, and without one on the patch kernels, as on other cards"
        )
        header = "Workload | Forward, table | Training, table | Forward, patch | Training, patch"
        sections.append(report.table(title, header, streamed))
    others = [
        [name, f"{row['forward']:.3g}", f"{row['training']:.3g}", _table_cost(row)]
        for name, row in rows.items()
        if row["regime"] == "other"
    ]
    if others:
        header = "Workload | Forward | Training | Table adds"
        sections.append(report.table("Other shapes, with a learned table", header, others))
    note = f"NATTEN's times were recorded on an {peer['card']}: {peer['peer']}."
    return "\n\n".join([note, *sections])


def _table_cost(row: Row) -> str:
    return f"{row['training'] / row['training_no_table'] - 1:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    rows = {workload.name: measure(workload) for workload in workloads.load(names)}
    report.publish("neighborhood", rows, tables(rows), save=not names)


if __name__ == "__main__":
    main()
