"""Shares the benchmarks' rows among workers, which compile side by side and time in turn.

This module imports JAX late, because each kind of worker first sets its environment.
"""

import importlib
import json
import multiprocessing
import os
import pathlib
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any

from bench import turns
from bench.jobs import Job, Process

ON_A_GPU = (
    *("model", "functions", "triangle", "public", "neighborhood", "dense", "biased", "language"),
    *("delta", "calls", "grids", "irregular", "features", "shapes", "volumes", "accuracy", "sweep"),
)
ON_A_CPU = ("cpu", "cpu_calls", "compiling")

_FINISHED = pathlib.Path(__file__).parents[1] / ".build" / "bench.jsonl"

_ENVIRONMENTS: dict[Process, dict[str, str]] = {
    # This allocator gives memory back at once. Under it, CUPTI crashes on CUDA graphs.
    "jax": {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": "--xla_gpu_enable_command_buffer=",
    },
    "torch": {"JAX_PLATFORMS": "cpu", "TORCHINDUCTOR_COMPILE_THREADS": "1"},
    "wall": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    "cpu": {"JAX_PLATFORMS": "cpu"},
}

Place = tuple[str, int]  # a benchmark, and a job's number in it


def _start_worker(process: Process, lock: Any, workers: Any) -> None:
    os.environ |= _ENVIRONMENTS[process]
    turns.join(lock, workers)


def _jobs(name: str) -> list[Job]:
    return list(importlib.import_module(f"bench.{name}").jobs())


def _measure(name: str, number: int) -> dict[str, Any]:
    from bench import report

    job = _jobs(name)[number]
    return {"row": job.measure(), "machine": report.machine(job.process)}


def _results(jobs: dict[Place, Job], workers: int) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Yields each job's result as it ends. A job that raises is reported, and left out."""
    context = multiprocessing.get_context("spawn")
    sizes: dict[Process, int] = {
        "jax": workers,
        "torch": -(-workers // 4),
        "wall": -(-workers // 8),
        "cpu": 1,
    }
    shared = context.Lock(), context.RawArray("i", sum(sizes.values()))
    pools = {
        process: ProcessPoolExecutor(size, context, _start_worker, (process, *shared))
        for process, size in sizes.items()
    }
    try:
        places = {pools[job.process].submit(_measure, *at): at for at, job in jobs.items()}
        for future in as_completed(places):
            if (error := future.exception()) is None:
                yield places[future], future.result()
            elif isinstance(error, BrokenExecutor):
                sys.exit("A worker crashed. Pass --resume to go on with the missing rows.")
            else:
                print(f"{_label(places[future], jobs)} failed:", file=sys.stderr)
                traceback.print_exception(error)
    finally:
        # A worker that crashed in its turn has left the others paused.
        turns.send(signal.SIGKILL, [x.pid or 0 for x in multiprocessing.active_children()])


def _phases(jobs: dict[Place, Job]) -> list[dict[Place, Job]]:
    """Wall times come last, since their allocator keeps memory that the other workers need."""
    last = {at: job for at, job in jobs.items() if job.process == "wall"}
    return [{at: job for at, job in jobs.items() if at not in last}, last]


def _label(place: Place, jobs: dict[Place, Job]) -> str:
    return ": ".join([place[0], *jobs[place].path])


def _save(name: str, results: list[tuple[Job, dict[str, Any]]]) -> None:
    from bench import report

    rows: dict[str, Any] = {}
    machine: dict[str, Any] = {}
    for job, result in results:
        inner = rows
        for key in job.path:
            inner = inner.setdefault(key, {})
        inner |= result["row"]
        machine |= result["machine"]
    report.save(name, machine, rows)


def run(names: Sequence[str], workers: int, only: str, resumes: bool) -> bool:
    """Returns whether every row was measured. A benchmark is saved once it has all of its rows."""
    jobs = {(name, number): job for name in names for number, job in enumerate(_jobs(name))}
    labels = {at: _label(at, jobs) for at in jobs if re.search(only, _label(at, jobs))}
    _FINISHED.parent.mkdir(exist_ok=True)
    with _FINISHED.open("a+" if resumes else "w+") as log:
        log.seek(0)
        finished = dict(map(json.loads, log))
        missing = {at: jobs[at] for at, label in labels.items() if label not in finished}
        try:
            for phase in _phases(missing):
                for place, result in _results(phase, workers):
                    finished[labels[place]] = result
                    print(json.dumps([labels[place], result]), file=log, flush=True)
                    print(labels[place], json.dumps(result["row"]), flush=True)
        finally:
            for name in () if only else names:
                own = [(jobs[at], finished.get(labels[at], {})) for at in jobs if at[0] == name]
                if all(result for _, result in own):
                    _save(name, own)
    return finished.keys() >= set(labels.values())
