"""Prints a benchmark's tables, and saves them with the figures behind them."""

import json
import pathlib
import platform
import re
from collections.abc import Sequence
from typing import Any

import jax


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
    machine: str | None = None,
    method: str = "GPU kernel time in bfloat16: the median",
) -> None:
    card = machine or jax.devices()[0].device_kind
    text = (
        f"# Benchmark: {name}\n\nWritten by `python -m bench.{name}` on an {card} with jax "
        f"{jax.__version__}. Milliseconds of {method}, after a warm-up. Training is forward plus "
        f"backward.\n\n{tables}\n"
    )
    print(text)
    if save:
        folder = pathlib.Path(__file__).with_name("results")
        folder.mkdir(exist_ok=True)
        figures = {"card": card, "jax": jax.__version__, "milliseconds": rows}
        (folder / f"{name}.json").write_text(json.dumps(figures, indent=1) + "\n")
        (folder / f"{name}.md").write_text(text)
