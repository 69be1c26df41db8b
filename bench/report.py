"""Prints a benchmark's tables, and saves them with the figures behind them."""

import json
import pathlib
import platform
import re
from collections.abc import Sequence
from typing import Any

import jax

RESULTS = pathlib.Path(__file__).with_name("results")
KERNEL_TIME = (
    "Milliseconds of GPU kernel time in bfloat16: the median, after a warm-up. Training is forward "
    "plus backward."
)


def table(title: str, header: str, lines: Sequence[Sequence[str]]) -> str:
    rule = "---" + " | ---:" * header.count("|")
    rows = [header, rule, *(" | ".join(line) for line in lines)]
    return f"## {title}\n\n" + "\n".join(f"| {row} |" for row in rows)


def processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return named[1] if named else platform.machine()


def publish(
    name: str,
    rows: dict[str, Any],
    tables: str,
    save: bool,
    figures: str = KERNEL_TIME,
    machine: str | None = None,
) -> None:
    card = machine or jax.devices()[0].device_kind
    text = (
        f"# Benchmark: {name}\n\nWritten by `python -m bench.{name}` on an {card} with jax "
        f"{jax.__version__}. {figures}\n\n{tables}\n"
    )
    print(text)
    if save:
        RESULTS.mkdir(exist_ok=True)
        record = {"card": card, "jax": jax.__version__, "milliseconds": rows}
        (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        (RESULTS / f"{name}.md").write_text(text)
