"""Times dense attention on the GPU beside `jax.nn.dot_product_attention` on cuDNN.

    python -m bench.dense

Rewrites bench/results/dense.json.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer

Attend = Callable[..., jax.Array]
PASSES = ("forward", "training")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int, int]
    has_bias: bool = False
    window: int | None = None  # causal, the query's own key included


AGAINST_JAX = [
    Workload("[1,16384,16,128]", (1, 16384, 16, 128)),
    Workload("[1,32768,16,128], causal window of 4096", (1, 32768, 16, 128), window=4096),
    Workload("[8,2048,16,64], bias [1,16,2048,2048]", (8, 2048, 16, 64), has_bias=True),
    Workload("[384,384,4,32], bias [1,4,384,384]", (384, 384, 4, 32), has_bias=True),
    Workload("[768,768,4,32], bias [1,4,768,768]", (768, 768, 4, 32), has_bias=True),
]
BETWEEN_ROUTES = [
    *(
        Workload(f"[4,8192,8,64], causal window of {w}", (4, 8192, 8, 64), window=w)
        for w in (32, 128, 256, 512)
    ),
    *(Workload(f"[{32768 // n},{n},8,32]", (32768 // n, n, 8, 32)) for n in (64, 128, 256)),
]


def measure(workload: Workload, contenders: dict[str, Attend]) -> dict[str, float]:
    """Contenders take turns, because a card slows down as it warms up."""
    _, length, heads, _ = workload.shape
    shapes = [workload.shape] * 4 + [(1, heads, length, length)] * workload.has_bias
    d_out, *inputs = (
        jax.random.normal(jax.random.key(i), s, jnp.bfloat16) for i, s in enumerate(shapes)
    )
    window = (
        {"is_causal": True, "local_window_size": (workload.window - 1, 0)}
        if workload.window
        else {}
    )

    calls: dict[str, Any] = {}
    for name, function in contenders.items():
        attend = functools.partial(function, **window)
        calls[f"{name}_forward"] = jax.jit(attend), inputs
        calls[f"{name}_training"] = jax.jit(timer.training_step(attend)), [d_out, inputs]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(6):
        for name in sorted(calls, key=lambda name: name.split("_")[::-1], reverse=turn % 2 == 1):
            times[name].append(timer.total_time(calls[name][0], *calls[name][1], repeats=5))
    return {name: round(statistics.median(each), 4) for name, each in times.items()}


def lines(rows: dict[str, dict[str, float]], first: str, second: str) -> list[list[str]]:
    def cells(row: dict[str, float], part: str) -> str:
        a, b = row[f"{first}_{part}"], row[f"{second}_{part}"]
        return f"{a:.3g} | {b:.3g} | {a / b:.3f}"

    return [[name, *(cells(row, part) for part in PASSES)] for name, row in rows.items()]


def tables(rows: dict[str, Any]) -> str:
    peer, routes = (
        {n: row for n, row in rows.items() if key in row}
        for key in ("jax_forward", "fused_forward")
    )
    return "\n\n".join(
        [
            report.table(
                "Beside jax.nn on cuDNN",
                "Query | Forward | jax.nn | Ratio | Training | jax.nn | Ratio",
                lines(peer, "ours", "jax"),
            ),
            report.table(
                "Where the fused route gives way to cuDNN",
                "Query | Forward: fused | cudnn | Ratio | Training: fused | cudnn | Ratio",
                lines(routes, "fused", "cudnn"),
            ),
        ]
    )


def main() -> None:
    ours = jax_na.dot_product_attention
    theirs = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    named: dict[str, Attend] = {
        "fused": functools.partial(ours, implementation="fused"),
        "cudnn": functools.partial(ours, implementation="cudnn"),
    }
    peer = {w.name: measure(w, {"ours": ours, "jax": theirs}) for w in AGAINST_JAX}
    routes = {w.name: measure(w, named) for w in BETWEEN_ROUTES}
    report.publish("dense", peer | routes, tables, save=True)


if __name__ == "__main__":
    main()
