"""Times queries on another grid than the keys, beside the call that one would otherwise make."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

import jax_na
from bench import report, timer
from bench.jobs import Job, job

Row = dict[str, float]

TITLE = "Upsampling and streaming"
RATIO, FRAMES = 16, 3


def upsampling() -> dict[str, Row]:
    *vectors, rpb = timer.normal((1, 448, 448, 4, 64), *[(1, 28, 28, 4, 64)] * 2, (4, 17, 17))

    def in_place(query: Any, key: Any, value: Any, rpb: Any = None) -> Any:
        return jax_na.na2d(query, key, value, 9, queries_per_key=RATIO, rpb=rpb)

    def repeated(query: Any, *coarse: Any) -> Any:
        key, value = (x.repeat(RATIO, 1).repeat(RATIO, 2) for x in coarse)
        return jax_na.na2d(query, key, value, 9, dilation=RATIO)

    return {
        "Repeated keys": timer.both_passes(repeated, vectors),
        "`queries_per_key`": timer.both_passes(in_place, vectors),
        "`queries_per_key`, with an rpb": timer.both_passes(in_place, [*vectors, rpb]),
    }


def streaming() -> dict[str, Row]:
    query, key, value = timer.normal(*[(1, 24, 30, 52, 12, 128)] * 3)

    def attend(query: Any, key: Any, value: Any, offset: Any = None) -> Any:
        window: Any = {"kernel_size": (6, 16, 24), "is_causal": (True, False, False)}
        place = None if offset is None else (offset, 0, 0)
        return jax_na.na3d(query, key, value, **window, query_offset=place)

    calls: dict[str, Any] = {"All 24 frames": (query, key, value)}
    calls |= {
        f"{FRAMES} frames at {n}": (query[:, :FRAMES], key, value, jnp.int32(n)) for n in (0, 21)
    }
    return {n: {"forward": timer.kernel_time(attend, *x)} for n, x in calls.items()}


def tables(rows: dict[str, dict[str, Row]]) -> str:
    fine = [
        [n, *(f"{x[part]:.3g}" for part in timer.PASSES)] for n, x in rows["upsampling"].items()
    ]
    times = {name: row["forward"] for name, row in rows["streaming"].items()}
    frames = [[name, f"{x:.3g}", f"{x / max(times.values()):.2f}"] for name, x in times.items()]
    return "\n\n".join(
        [
            report.table(
                "[1,448,448,4,64] against 28 x 28 keys, window 9", "Call | Forward | Training", fine
            ),
            report.table(
                "A traced offset into [1,24,30,52,12,128], window (6,16,24), causal in time",
                "Queries | Forward | Share of the whole",
                frames,
            ),
        ]
    )


def jobs() -> Iterator[Job]:
    yield job("upsampling", upsampling)
    yield job("streaming", streaming)
