"""Prints a benchmark's tables, and saves the figures behind them for bench.pages."""

import json
import pathlib
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_na._runtime.cuda import nvrtc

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


def saved(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def page(name: str, record: dict[str, Any], tables: Callable[[Any], str]) -> str:
    compiler = f" and NVRTC {record['nvrtc']}" if "nvrtc" in record else ""
    return (
        f"# Benchmark: {name}\n\nMeasured by `python -m bench.{name}` on an {record['card']} with "
        f"jax {record['jax']}{compiler}. {record['figures']}\n\n{tables(record['rows'])}\n"
    )


def publish(
    name: str,
    rows: dict[str, Any],
    tables: Callable[[Any], str],
    save: bool,
    figures: str = KERNEL_TIME,
    machine: str | None = None,
) -> None:
    card = machine or jax.devices()[0].device_kind
    versions = {"jax": jax.__version__} | ({} if machine else {"nvrtc": nvrtc.build()})
    record = {"card": card, **versions, "figures": figures, "rows": rows}
    if save:
        (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    print(page(name, record, tables))
