"""Times each optional argument of neighborhood attention against the same call without it."""

import math
import statistics
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from bench import report, timer, workloads
from bench.jobs import Job, job

Row = dict[str, float]

TITLE = "The cost of each argument"
_WORKLOADS = ("small", "long_1d", "flux")
_OF_LARGE_WINDOWS = ("plain", "circular", "key_mask", "float16", "cap", "float16+key_mask+cap")
_COMBINATIONS = ("float16+key_mask+cap", "key_mask+dropout", "truncate+bias+cap")


def variants(workload: workloads.Workload) -> dict[str, tuple[dict, dict]]:
    """Returns each variant's static arguments, and its arrays besides query, key and value."""
    rng = np.random.default_rng(0)
    padded = np.zeros(workload.shape[:-2], bool)
    for item in padded:
        item[tuple(slice(rng.integers(3 * n // 4, n)) for n in workload.grid)] = True
    found: dict[str, tuple[dict, dict]] = {
        "plain": ({}, {}),
        "truncate": ({"boundary": "truncate"}, {}),
        "circular": ({"boundary": "circular"}, {}),
        "key_mask": ({}, {"key_mask": jnp.asarray(padded)}),
        "float16": ({}, {}),
        "cap": ({"logits_soft_cap": 30.0}, {}),
    }

    def combined(name: str) -> tuple[dict, dict]:
        static, arrays = zip(*(found[part] for part in name.split("+")), strict=True)
        return dict(ChainMap(*static)), dict(ChainMap(*arrays))

    if workload.regime == "large":
        return {name: combined(name) for name in _OF_LARGE_WINDOWS}
    (slots,) = timer.normal((*workload.shape[:-1], *workload.kernel_size))
    found |= {
        "float32": ({}, {}),
        "dropout": ({"dropout_rate": 0.1}, {"dropout_rng": jax.random.key(0)}),
        "mask": ({}, {"mask": slots > 0}),
        "bias": ({}, {"bias": slots}),
    }
    return {name: combined(name) for name in (*found, *_COMBINATIONS)}


def measure(workload: workloads.Workload) -> Row:
    query, key, value, rpb = workload.random_arrays()
    row = {}
    for name, (static, arrays) in variants(workload).items():
        dtype = next((part for part in name.split("+") if "float" in part), "bfloat16")
        varied = jax.tree.map(
            lambda x, to=dtype: x.astype(to), {"query": query, "key": key, "value": value}
        )
        varied |= {"rpb": rpb} if workload.regime != "large" else {}
        varied |= {"bias": arrays.pop("bias")} if "bias" in arrays else {}

        def forward(varied: dict, fixed: dict, static: dict = static) -> Any:
            return jax_na.neighborhood_attention(
                **varied, **fixed, **static, **workload.window, implementation="fused"
            )

        times = timer.both_passes(forward, [varied], [arrays])
        row[name], row[f"{name}_training"] = (times[part] for part in timer.PASSES)
    return row if workload.regime == "large" else row | measure_parts(workload, query, key, value)


def measure_parts(workload: workloads.Workload, query: Any, key: Any, value: Any) -> Row:
    """Times the unfused operations, and a copy of as many bytes as a vector and the slots have."""
    logits = jax.jit(lambda q, k: jax_na.neighborhood_logits(q, k, **workload.window))
    apply = jax.jit(lambda w, v: jax_na.neighborhood_apply(w, v, **workload.window))
    large = jnp.ones(1 << 28, jnp.bfloat16)
    per_byte = timer.kernel_time(jnp.negative, large) / (2 * large.nbytes)
    slot_bytes = 2 * math.prod((*workload.shape[:-1], *workload.kernel_size))
    found = {
        "logits": timer.kernel_time(logits, query, key),
        "apply": timer.kernel_time(apply, logits(query, key), value),
        "vector_traffic": per_byte * query.nbytes,
        "slot_traffic": per_byte * slot_bytes,
    }
    return {name: round(ms, 4) for name, ms in found.items()}


def _ratios(
    title: str, rows: dict[str, Row], columns: dict[str, Callable[[Row], list[float]]]
) -> str:
    ratios = {name: [ratio(row) for ratio in columns.values()] for name, row in rows.items()}
    by_column = zip(*ratios.values(), strict=True)
    ratios["geometric mean"] = [
        list(map(statistics.geometric_mean, zip(*column, strict=True))) for column in by_column
    ]
    lines = [
        [name, *(" / ".join(f"{x:.2f}" for x in cell) for cell in cells)]
        for name, cells in ratios.items()
    ]
    return report.table(title, " | ".join(["Workload", *columns]), lines)


def _over_plain(name: str, traffic: tuple[float, float] = (0, 0)) -> Callable[[Row], list[float]]:
    """`traffic` says how often the slots are read or written, forward and in training."""
    return lambda row: [
        row[name + part] / (row["plain" + part] + times * row.get("slot_traffic", 0))
        for part, times in zip(("", "_training"), traffic, strict=True)
    ]


def _over_its_parts(name: str) -> Callable[[Row], list[float]]:
    """Each part counts with what it adds to the plain call."""

    def ratio(row: Row, part: str) -> float:
        plain = row["plain" + part]
        return row[name + part] / (plain + sum(row[x + part] - plain for x in name.split("+")))

    return lambda row: [ratio(row, ""), ratio(row, "_training")]


def tables(rows: dict[str, Row]) -> str:
    small = {name: row for name, row in rows.items() if "logits" in row}
    large = {name: row for name, row in rows.items() if name not in small}
    sections = [
        "Each cell is a ratio of times, forward / training; `bench/results` has the milliseconds. "
        "The key mask hides up to a quarter of each axis. `mask` and `bias` have an entry for "
        "each query and slot, and the bias is differentiated. Traffic counts at a copy's rate."
    ]
    if small:
        names = ("truncate", "circular", "key_mask", "float32", "dropout", "mask", "bias")
        columns = {name: _over_plain(name) for name in names}
        sections.append(_ratios("Small windows with an rpb, over the plain call", small, columns))
        columns = {"mask": _over_plain("mask", (0.5, 1.5)), "bias": _over_plain("bias", (1, 4))}
        sections.append(
            _ratios("Over the plain call plus the traffic of the slots", small, columns)
        )
        columns = {
            "logits": lambda r: [r["logits"] / (2 * r["vector_traffic"] + r["slot_traffic"])],
            "apply": lambda r: [r["apply"] / (2 * r["vector_traffic"] + r["slot_traffic"])],
            "both": lambda r: [
                (r["logits"] + r["apply"]) / (4 * r["vector_traffic"] + 2 * r["slot_traffic"])
            ],
        }
        sections.append(
            _ratios("The unfused operations, forward, over their memory floor", small, columns)
        )
    if large:
        columns = {name: _over_plain(name) for name in ("circular", "key_mask")}
        sections.append(
            _ratios("Large windows without an rpb, over the plain call", large, columns)
        )
    for name in _COMBINATIONS:
        if measured := {workload: row for workload, row in rows.items() if name in row}:
            columns = {part: _over_plain(part) for part in (*name.split("+"), name)}
            columns["over its parts"] = _over_its_parts(name)
            sections.append(_ratios(f"{name}, over the plain call", measured, columns))
    return "\n\n".join(sections)


def jobs() -> Iterator[Job]:
    return (job(workload.name, measure, workload) for workload in workloads.load(_WORKLOADS))
