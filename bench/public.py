"""Times each public function and layer beside its floor."""

from collections.abc import Iterator
from typing import Any

from bench import floors, report, timer
from bench.jobs import Job, job
from bench.public_calls import FUNCTIONS, LAYERS, SIZES
from bench.timer import PASSES

TITLE = "Each public call beside its floor"


def measure(name: str, size: str) -> dict[str, Any]:
    case = (FUNCTIONS | LAYERS)[name](size == "large")
    return {"shape": case.shape, "work": case.work, **timer.both_passes(*case.call)}


def jobs() -> Iterator[Job]:
    yield job("ceilings", floors.measure_ceilings)
    yield from (job((name, x), measure, name, x) for name in LAYERS | FUNCTIONS for x in SIZES)


def tables(rows: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        work = [floors.Work(*x) for x in row["work"]]
        least = {part: floors.floor(work, part, rows["ceilings"]) for part in PASSES if part in row}
        ratios = " / ".join(f"{row[part] / x:.1f}" for part, x in least.items())
        return [f"`{row['shape']}`", report.cell(row), ratios]

    def table(title: str, names: Any) -> str:
        lines = [[name, *(x for size in SIZES for x in cells(rows[name][size]))] for name in names]
        header = ["Call", *(f"{size.capitalize()} | Time | Over the floor" for size in SIZES)]
        return report.table(title, " | ".join(header), lines)

    return "\n\n".join(
        [
            "No kernel or plan was tuned to these shapes. Each is that of the call's first array, "
            "and `bench/public_calls.py` has the other arguments. Every kernel takes about "
            "0.002 ms or more, which is most of a small call's time.",
            table("Functions", FUNCTIONS),
            "The windows learn an rpb. The copy of a pool, which donating it would save, does not "
            "count. For a function that is not a whole attention or delta rule, the floor of "
            "training moves each array and its gradient once. The other public functions prepare "
            "arguments once, and are not timed.",
            table("Layers", LAYERS),
            "A layer's floor is the sum of those of its projections, its attention or delta rule, "
            "and its convolution. It allows nothing for norms and gates. `attention_fn` runs in "
            "Flax's own multi-head layer.",
        ]
    )
