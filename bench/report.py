"""Saves a benchmark's figures, and makes its page from them."""

import importlib
import json
import os
import pathlib
import platform
import re
from collections.abc import Sequence
from typing import Any

import jax

from bench import peers
from bench.jobs import Process
from bench.timer import PASSES, Race, Times
from jax_na._runtime import extension
from jax_na._runtime.cuda import nvrtc

RESULTS = pathlib.Path(__file__).with_name("results")
KERNEL_TIME = (
    "Times are milliseconds of GPU kernels in bfloat16. Training is forward plus backward, and a "
    "cell with two figures is forward / training."
)
SM80 = "Our kernels for other cards"
RECORDED = "A star marks a peer's [recorded time](standings.md#the-peers), from another run."


def table(title: str, header: str, lines: Sequence[Sequence[str]]) -> str:
    rule = "---" + " | ---:" * header.count("|")
    rows = [header, rule, *(" | ".join(line) for line in lines)]
    return f"## {title}\n\n" + "\n".join(f"| {row} |" for row in rows)


def cell(times: Times) -> str:
    return " / ".join(f"{times[part]:.3g}" for part in PASSES if part in times)


def race_table(title: str, races: dict[str, Race]) -> str:
    """Returns a table with a row for each call and a column for each contender."""
    contenders = dict.fromkeys(name for race in races.values() for name in race)
    lines = [[call, *(cell(race.get(x, {})) for x in contenders)] for call, race in races.items()]
    found = table(title, " | ".join(["Call", *contenders]), lines)
    return f"{found}\n\n{RECORDED}" if any(map(peers.is_recorded, contenders)) else found


def machine(process: Process) -> dict[str, Any]:
    """Describes the hardware and the versions, as far as this kind of worker knows them."""
    if process == "torch":
        return {}
    found = {"jax": jax.__version__, "peers": peers.versions()}
    if process != "cpu":
        return found | {"card": jax.devices()[0].device_kind, "nvrtc": nvrtc.build()}
    info = pathlib.Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = named[1] if named else platform.machine()
    return found | {"card": f"{processor} ({os.cpu_count()} cores, {extension.cpu_instructions()})"}


def save(name: str, machine: dict[str, Any], rows: dict[str, Any]) -> None:
    (RESULTS / f"{name}.json").write_text(json.dumps(machine | {"rows": rows}, indent=1) + "\n")


def saved(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def page(name: str) -> str:
    benchmark, record = importlib.import_module(f"bench.{name}"), saved(name)
    compiler = f" and NVRTC {record['nvrtc']}" if "nvrtc" in record else ""
    return (
        f"# {benchmark.TITLE}\n\nMeasured by `python -m bench {name}` on an {record['card']} with "
        f"jax {record['jax']}{compiler}. {getattr(benchmark, 'FIGURES', KERNEL_TIME)}\n\n"
        f"{benchmark.tables(record['rows'])}\n"
    )
