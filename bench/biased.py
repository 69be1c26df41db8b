"""Times dense attention with a differentiated bias on the GPU, on each kernel that takes it.

    python -m bench.biased

Rewrites bench/results/biased.json. With `--models` it leaves out the sweep, and saves nothing.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

import jax_na
from bench import report, timer
from bench.timer import PASSES
from jax_na._runtime import device

Rows = dict[str, dict[str, dict[str, float]]]  # by workload, way and pass

WAYS = ("automatic", "sm80", "cudnn")


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int, int]  # of the query
    dtype: str = "bfloat16"
    dropout: float = 0.0
    tokamax: tuple[float, float] | None = None  # version 0.0.17, recorded on an H100 80GB HBM3

    def takes(self, way: str) -> bool:
        return way != "cudnn" or not (self.dropout or self.dtype == "float32")


T5 = 32, 512, 12, 64
MODELS = {
    "2,048 tokens": Workload((8, 2048, 16, 64), tokamax=(0.432, 2.51)),
    "T5": Workload(T5),
    "T5, dropout 0.1": Workload(T5, dropout=0.1),
    "T5, float32": Workload(T5, "float32"),
    "Swin": Workload((8192, 49, 3, 32)),
    "BEiT": Workload((128, 197, 12, 64)),
    "AlphaFold3's diffusion": Workload((48, 384, 16, 48)),
}
SWEEP = [
    Workload((batch, tokens, 8, dim))
    for dim in (32, 64, 128)
    for tokens, batches in {49: (8, 8192), 256: (1, 256), 1024: (4, 64), 4096: (1, 8)}.items()
    for batch in batches
]


@contextlib.contextmanager
def taking(way: str) -> Iterator[None]:
    route: Any = {"automatic": None, "sm80": "fused", "cudnn": "cudnn"}[way]
    card = device.as_if_sm80() if way == "sm80" else contextlib.nullcontext()
    with jax_na.use_implementation(route), card:
        yield


def measure(workload: Workload) -> dict[str, dict[str, float]]:
    _, tokens, heads, _ = workload.shape
    shapes = [workload.shape] * 3 + [(1, heads, tokens, tokens)]
    rng, *keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
    inputs = [jax.random.normal(k, s, workload.dtype) for k, s in zip(keys, shapes, strict=True)]

    def attend(query: Any, key: Any, value: Any, bias: Any, rng: Any) -> Any:
        dropout: Any = {"dropout_rate": workload.dropout, "dropout_rng": rng}
        return jax_na.dot_product_attention(query, key, value, bias, **dropout)

    row = {}
    for way in filter(workload.takes, WAYS):
        with taking(way):
            row[way] = timer.both_passes(attend, inputs, [rng])
    return row


def tables(rows: Rows) -> str:
    def cells(name: str) -> list[str]:
        times = [
            [rows[name][way][part] for part in PASSES] if way in rows[name] else [] for way in WAYS
        ]
        times += [list(MODELS[name].tokamax or [])] if name in MODELS else []
        return [name, *(" / ".join(f"{x:.3g}" for x in both) for both in times)]

    ways = " | ".join(WAYS)
    models, others = ([cells(n) for n in rows if (n in MODELS) == side] for side in (True, False))
    shapes = "; ".join(
        f"{name} is `{list(w.shape)}`" for name, w in MODELS.items() if "T5," not in name
    )
    return "\n\n".join(
        [
            "Each cell is forward / training, with a bias `[1, heads, tokens, tokens]` that is "
            "differentiated. The sm80 kernels are those that cards other than Hopper run. Tokamax "
            f"0.0.17 was recorded on an H100 80GB HBM3. Queries: {shapes}.",
            report.table("Models", f"Call | {ways} | Tokamax", models),
            report.table("Neighbouring shapes", f"Query | {ways}", others),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true")
    is_whole = not parser.parse_args().models
    workloads = MODELS | {str(list(w.shape)): w for w in SWEEP if is_whole}
    report.publish("biased", {n: measure(w) for n, w in workloads.items()}, tables, save=is_whole)


if __name__ == "__main__":
    main()
