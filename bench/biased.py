"""Times dense attention with a learned bias, beside cuDNN and Tokamax."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

import jax_na
from bench import peers, report, timer
from bench.jobs import Job, job
from bench.peers import in_jax
from bench.timer import OURS, Call, Race
from jax_na._runtime import device

TITLE = "Dense attention with a learned bias"


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int, int]  # of the query
    dtype: str = "bfloat16"
    dropout: float = 0.0


T5 = 32, 512, 12, 64
MODELS = {
    "2,048 tokens": Workload((8, 2048, 16, 64)),
    "T5": Workload(T5),
    "T5, dropout 0.1": Workload(T5, dropout=0.1),
    "T5, float32": Workload(T5, "float32"),
    "Swin": Workload((8192, 49, 3, 32)),
    "BEiT": Workload((128, 197, 12, 64)),
    "AlphaFold3's diffusion": Workload((48, 384, 16, 48)),
    "384 rows of 384": Workload((384, 384, 4, 32)),
    "768 rows of 768": Workload((768, 768, 4, 32)),
}
SWEEP = [
    Workload((batch, tokens, 8, dim))
    for dim in (32, 64, 128)
    for tokens, batches in {49: (8, 8192), 256: (1, 256), 1024: (4, 64), 4096: (1, 8)}.items()
    for batch in batches
]


def measure(workload: Workload) -> Race:
    _, tokens, heads, _ = workload.shape
    inputs = timer.normal(*[workload.shape] * 3, (1, heads, tokens, tokens), dtype=workload.dtype)

    def attend(query: Any, key: Any, value: Any, bias: Any, rng: Any) -> Any:
        dropout: Any = {"dropout_rate": workload.dropout, "dropout_rng": rng}
        return jax_na.dot_product_attention(query, key, value, bias, **dropout)

    ours = Call(attend, inputs, [jax.random.key(0, impl="rbg")])
    contenders = [(OURS, ours)]
    if workload.dtype == "bfloat16" and not workload.dropout:
        # jax.nn refuses to train a bias of an odd length on cuDNN.
        on_our_route = functools.partial(jax_na.dot_product_attention, implementation="cudnn")
        contenders += (
            [("cuDNN", Call(on_our_route, inputs))] if tokens % 2 else in_jax.cudnn(inputs)
        )
    if workload in MODELS.values() and not workload.dropout:
        contenders += in_jax.tokamax(inputs)
    found = timer.race(contenders, rounds=2)
    with jax_na.use_implementation("fused"), device.as_if_sm80():
        return found | {report.SM80: timer.both_passes(*ours)}


def jobs() -> Iterator[Job]:
    yield from (job(name, measure, w) for name, w in MODELS.items())
    yield from (job(str(list(w.shape)), measure, w) for w in SWEEP)


def races(rows: dict[str, Race]) -> dict[str, Race]:
    return peers.with_recorded("biased", rows)


def tables(rows: dict[str, Race]) -> str:
    found = races(rows)
    models = {f"{name}, `{list(w.shape)}`": found.pop(name) for name, w in MODELS.items()}
    return "\n\n".join(
        [
            "Each call shows its query's shape, and learns a bias `[1, heads, tokens, tokens]`. "
            "cuDNN is `jax.nn.dot_product_attention`. That refuses odd lengths, so those go "
            "through our `cudnn` route, which first copies the bias. Tokamax gets the faster of "
            "its two backends.",
            report.race_table("Models", models),
            report.race_table("Other shapes", found),
        ]
    )
