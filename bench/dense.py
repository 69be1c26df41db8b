"""Times dense attention on the GPU beside `jax.nn.dot_product_attention` on cuDNN.

    python -m bench.dense

Rewrites bench/results/dense.json.
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer
from bench.timer import PASSES

Attend = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int, int]  # of the query
    kv_heads: int | None = None
    keys: int | None = None  # of a cache, against which nothing is trained
    has_bias: bool = False
    is_causal: bool = False
    window: int | None = None  # causal, the query's own key included
    documents: int | None = None  # the length of each
    filled: int | None = None  # keys of the cache, by a traced offset
    unmasked: int | None = None  # keys that a key mask leaves
    sinks: bool = False
    cap: float | None = None

    @property
    def name(self) -> str:
        _, length, heads, _ = self.shape
        phrases = {
            f"{self.kv_heads} key heads": self.kv_heads,
            f"{self.keys} keys": self.keys,
            f"bias [1,{heads},{length},{length}]": self.has_bias,
            "causal": self.is_causal,
            f"causal window of {self.window}": self.window,
            f"documents of {self.documents}": self.documents,
            f"{self.filled} filled": self.filled,
            f"a key mask of {self.unmasked}": self.unmasked,
            "sinks": self.sinks,
            f"soft cap {self.cap}": self.cap,
        }
        shape = f"[{','.join(map(str, self.shape))}]"
        return ", ".join([shape, *(phrase for phrase, given in phrases.items() if given)])

    def inputs(self) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """Those that are differentiated, and the other arrays."""
        batch, length, heads, dim = self.shape
        of_keys = batch, self.keys or length, self.kv_heads or heads, dim
        shapes: dict[str, Any] = {"query": self.shape, "key": of_keys, "value": of_keys}
        shapes |= {"bias": (1, heads, length, length)} if self.has_bias else {}
        shapes |= {"sinks": (heads,)} if self.sinks else {}
        varied = {
            name: jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        fixed = {"query_offset": jnp.full(batch, self.filled - length)} if self.filled else {}
        if self.documents:
            fixed["segment_ids"] = jnp.tile(jnp.arange(length) // self.documents, (batch, 1))
        if self.unmasked:
            fixed["key_mask"] = jnp.arange(of_keys[1])[None].repeat(batch, 0) < self.unmasked
        return varied, fixed

    def calling(self, function: Attend) -> Attend:
        options: dict[str, Any] = {"is_causal": bool(self.is_causal or self.window or self.filled)}
        options |= {"local_window_size": (self.window - 1, 0)} if self.window else {}
        options |= {"logits_soft_cap": self.cap} if self.cap else {}
        return lambda varied, fixed: function(**varied, **fixed, **options)


LLM = Workload((2, 8192, 32, 128), kv_heads=8, is_causal=True)
CACHES = [Workload((batch, 1, 32, 128), 8, keys) for batch, keys in ((1, 32768), (32, 4096))]
AGAINST_JAX = [
    Workload((1, 16384, 16, 128)),
    LLM,
    Workload((8, 4096, 16, 128), kv_heads=2, is_causal=True),
    Workload((1, 32768, 16, 128), window=4096),
    Workload((2, 8192, 32, 64), kv_heads=8, is_causal=True),
    *CACHES,
    Workload((4, 8, 32, 128), 8, 8192),
    Workload((8, 2048, 16, 64), has_bias=True),
    Workload((384, 384, 4, 32), has_bias=True),
    Workload((768, 768, 4, 32), has_bias=True),
]
OF_LANGUAGE_MODELS = [
    *(dataclasses.replace(w, filled=w.keys // n) for w in CACHES for n in (1, 8) if w.keys),
    dataclasses.replace(CACHES[1], unmasked=512),
    dataclasses.replace(LLM, documents=1000),
    dataclasses.replace(LLM, documents=1000, unmasked=8000, cap=30),
    Workload((1, 8192, 16, 256), kv_heads=8, is_causal=True, cap=30),
    Workload((1, 16384, 16, 128), is_causal=True, cap=30),
    LLM,
    dataclasses.replace(LLM, sinks=True),
]
BETWEEN_ROUTES = [
    *(Workload((4, 8192, 8, 64), window=w) for w in (32, 128, 256, 512)),
    *(Workload((32768 // n, n, 8, 32)) for n in (64, 256, 512, 4096)),
    *(Workload((16384 // n, n, 16, 64), is_causal=True) for n in (64, 128, 2048, 4096)),
    *(Workload((16384 // n, n, 16, 128), is_causal=True) for n in (64, 128, 1024, 2048)),
]


def measure_alone(workload: Workload) -> dict[str, float]:
    attend, (varied, fixed) = workload.calling(jax_na.dot_product_attention), workload.inputs()
    if workload.keys:
        return {"forward": round(timer.total_time(jax.jit(attend), varied, fixed, repeats=7), 4)}
    time.sleep(0.5)  # for the card to cool
    return timer.both_passes(attend, [varied], [fixed], repeats=3)


def measure(workload: Workload, contenders: dict[str, Attend]) -> dict[str, float]:
    """Contenders take turns, because a card slows down as it warms up."""
    varied, fixed = workload.inputs()
    d_out = jax.random.normal(jax.random.key(9, impl="rbg"), workload.shape, jnp.bfloat16)
    calls: dict[str, Any] = {}
    for name, function in contenders.items():
        attend = workload.calling(function)
        calls[f"{name}_forward"] = jax.jit(attend), [varied, fixed]
        if not workload.keys:
            step = jax.jit(timer.training_step(attend))
            calls[f"{name}_training"] = step, [d_out, [varied], [fixed]]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(6):
        for name in sorted(calls, key=lambda name: name.split("_")[::-1], reverse=turn % 2 == 1):
            times[name].append(timer.total_time(calls[name][0], *calls[name][1], repeats=5))
    return {name: round(statistics.median(each), 4) for name, each in times.items()}


def lines(rows: dict[str, dict[str, float]], first: str, second: str) -> list[list[str]]:
    def cells(row: dict[str, float], part: str) -> str:
        if f"{first}_{part}" not in row:
            return "| |"
        a, b = row[f"{first}_{part}"], row[f"{second}_{part}"]
        return f"{a:.3g} | {b:.3g} | {a / b:.3f}"

    return [[name, *(cells(row, part) for part in PASSES)] for name, row in rows.items()]


def tables(rows: dict[str, Any]) -> str:
    alone = [
        [name, *(f"{row[part]:.3g}" if part in row else "" for part in PASSES)]
        for name, row in rows["alone"].items()
    ]
    return "\n\n".join(
        [
            report.table(
                "Beside jax.nn on cuDNN",
                "Query | Forward | jax.nn | Ratio | Training | jax.nn | Ratio",
                lines(rows["peer"], "ours", "jax"),
            ),
            report.table(
                "Calls of language models, each on a cool card", "Query | Forward | Training", alone
            ),
            report.table(
                "Where the fused route gives way to cuDNN",
                "Query | Forward: fused | cudnn | Ratio | Training: fused | cudnn | Ratio",
                lines(rows["routes"], "fused", "cudnn"),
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
    rows = {
        "alone": {w.name: measure_alone(w) for w in OF_LANGUAGE_MODELS},
        "routes": {w.name: measure(w, named) for w in BETWEEN_ROUTES},
        "peer": {w.name: measure(w, {"ours": ours, "jax": theirs}) for w in AGAINST_JAX},
    }
    report.publish("dense", rows, tables, save=True)


if __name__ == "__main__":
    main()
