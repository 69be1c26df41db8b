"""Times neighborhood attention on the GPU, beside NATTEN and the floor.

    python -m bench.neighborhood [workload or regime ...]

NATTEN is timed too if it is installed; otherwise its recorded times stand in. Without names this
times everything and saves the results.
"""

import argparse
import json
import pathlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jax_na
from bench import floors, peer, report, timer, workloads
from bench.timer import PASSES
from jax_na._runtime import device

Row = dict[str, Any]

RECORDED = json.loads(pathlib.Path(__file__).with_name("natten_h100.json").read_text())


def measure(workload: workloads.Workload) -> Row:
    """Milliseconds forward and in training, with a learned float32 rpb and without one."""
    query, key, value, d_out, rpb = workload.random_arrays()
    forward, training = workload.attend, timer.training_step(workload.attend)

    def time(function: Callable[..., Any], *args: Any) -> float:
        repeats = 3 if workload.regime == "large" else 15
        return round(timer.total_time(jax.jit(function), *args, repeats=repeats), 4)

    (call,) = jax_na.explain(forward, query, key, value, rpb)
    if call.route == "xla":
        raise SystemExit(f"There is no kernel to time: {call.refusals['fused']}.")
    # Shortest first: a long run reaches the card's power limit, which slows what follows it.
    row = {
        "regime": workload.regime,
        "forward_no_rpb": time(forward, query, key, value, None),
        "forward": time(forward, query, key, value, rpb),
        "training_no_rpb": time(training, d_out, (query, key, value, None)),
        "training": time(training, d_out, (query, key, value, rpb)),
    }
    if workload.regime == "large":
        with jax_na.use_implementation("fused"), device.as_if_sm80():
            row["forward_sm80"] = time(forward, query, key, value, None)
            row["training_sm80"] = time(training, d_out, (query, key, value, None))
    return row


class Race(NamedTuple):
    ours: float
    natten: float
    floor: float


def races(rows: dict[str, Row], regime: str) -> dict[str, list[Race]]:
    """For each workload and pass. jax_na has an rpb on the small windows, and NATTEN never."""
    found = {}
    for workload in (w for w in workloads.load([regime]) if w.name in rows):
        row = rows[workload.name]
        theirs = row.get("natten", RECORDED["milliseconds"][workload.name])
        found[workload.name] = [
            Race(
                row[part + "_no_rpb" * (regime == "large")],
                theirs[part],
                floors.floor(workload, part, rows["ceilings"]),
            )
            for part in PASSES
        ]
    return found


def _against_natten(rows: dict[str, Row], regime: str, title: str) -> str:
    found = races(rows, regime)
    lines = [
        [name, *(f"{a:.3g} | {b:.3g} | {b / a:.2f}x | {floor:.3g}" for a, b, floor in both)]
        for name, both in found.items()
    ]
    by_pass = zip(*found.values(), strict=True)
    means = [statistics.geometric_mean(r.natten / r.ours for r in each) for each in by_pass]
    lines.append(["geometric mean", *(f"| | **{mean:.2f}x** |" for mean in means)])
    header = "Workload | Forward | NATTEN | Speed-up | Floor | Training | NATTEN | Speed-up | Floor"
    lost = [name for name, both in found.items() if any(r.ours >= r.natten for r in both)]
    source = "NATTEN was timed in the same run, at its best configuration."
    if not all("natten" in rows[name] for name in found):
        source = f"NATTEN's times were recorded on another {RECORDED['card']}: "
        source += f"{RECORDED['peer']}."
    verdict = f"jax_na loses on {', '.join(lost) or 'none of these'}."
    return f"{report.table(title, header, lines)}\n\n{verdict} {source}" if found else ""


def tables(rows: dict[str, Row]) -> str:
    def of(*regimes: str) -> list[tuple[str, Row]]:
        return [(name, row) for name, row in rows.items() if row.get("regime") in regimes]

    cards = {"This run": rows["ceilings"], "NATTEN's recorded times": RECORDED["ceilings"]}
    ceilings = [[name, *(f"{rate:g}" for rate in own.values())] for name, own in cards.items()]
    with_rpb = [
        [name, *(f"{row[part]:.3g}" for part in PASSES), _rpb_cost(row)]
        for name, row in of("large", "other")
    ]
    streamed = [[name, *(f"{row[f'{p}_sm80']:.3g}" for p in PASSES)] for name, row in of("large")]
    return "\n\n".join(
        [
            _against_natten(
                rows,
                "small",
                "Small windows: jax_na with a learned position bias (rpb), NATTEN without",
            ),
            _against_natten(rows, "large", "Large windows, neither with an rpb"),
            report.table(
                "The cards' ceilings", "Card of | Copy, TB/s | Matrix product, TFLOP/s", ceilings
            ),
            report.table(
                "Large windows and other shapes, with a learned position bias (rpb)",
                "Workload | Forward | Training | The rpb adds",
                with_rpb,
            ),
            report.table(
                "Large windows on the kernels of cards other than Hopper",
                "Workload | Forward | Training",
                streamed,
            ),
        ]
    )


def _rpb_cost(row: Row) -> str:
    return f"{row['training'] / row['training_no_rpb'] - 1:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    chosen = workloads.load(names)
    theirs = peer.measure_if_installed(names)  # before JAX takes the card's memory
    rows: dict[str, Row] = {"ceilings": floors.measure_ceilings()}
    rows |= {workload.name: measure(workload) for workload in chosen}
    for name, times in theirs.items():
        rows[name]["natten"] = times
    report.publish("neighborhood", rows, tables, save=not names)


if __name__ == "__main__":
    main()
