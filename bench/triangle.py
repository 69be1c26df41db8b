"""Times triangle attention beside cuEquivariance, Tokamax and cuDNN."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import jax_na
from bench import peers, report, timer
from bench.jobs import Job, job
from bench.peers import in_jax
from bench.timer import OURS, PASSES, Call, Race, Times
from jax_na._runtime import device

TITLE = "Triangle attention"
SIZES = (384, 768, 2048)
OTHERS: dict[str, dict[str, Any]] = {
    "head size 16": {"dim": 16},
    "head size 64": {"dim": 64},
    "float32": {"dtype": "float32"},
    'route "cudnn"': {"route": "cudnn"},
    'route "xla"': {"route": "xla"},
}


def call(tokens: int, dim: int = 32, dtype: str = "bfloat16", route: Any = "fused") -> Call:
    shapes = [(1, tokens, tokens, 4, dim)] * 3 + [(1, 1, 4, tokens, tokens)]
    mask = jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.9, (1, tokens, tokens))
    attend = functools.partial(jax_na.triangle_attention, implementation=route)
    return Call(attend, timer.normal(*shapes, dtype=dtype), [mask])


def measure(tokens: int) -> Race:
    ours = call(tokens)
    (*vectors, bias), (mask,) = ours.varied, ours.fixed
    contenders = [(OURS, ours), *in_jax.cuequivariance(vectors, bias, mask)]
    contenders += in_jax.tokamax(ours.varied, [mask[:, :, None, None]])
    if tokens**3 * 4 < 2**31:  # beyond this, cuDNN's workspace overflows its indices
        contenders += in_jax.cudnn([x[0] for x in ours.varied])
    return timer.race(contenders, rounds=2)


def measure_sm80(tokens: int) -> Times:
    with device.as_if_sm80():
        return timer.both_passes(*call(tokens), repeats=3)


def measure_other(options: dict[str, Any]) -> Times:
    return timer.both_passes(*call(384, **options))


def jobs() -> Iterator[Job]:
    for tokens in SIZES:
        yield job(("races", f"{tokens:,} tokens"), measure, tokens)
        yield job(("others", f"{tokens:,} tokens, kernels for other cards"), measure_sm80, tokens)
    for name, options in OTHERS.items():
        yield job(("others", f"384 tokens, {name}"), measure_other, options)


def races(rows: dict[str, Any]) -> dict[str, Race]:
    return peers.with_recorded("triangle", rows["races"])


def tables(rows: dict[str, Any]) -> str:
    def megabytes(row: Times) -> str:
        return " / ".join(str(row[f"{part}_mb"]) for part in PASSES)

    memory = [[name, megabytes(race[OURS])] for name, race in rows["races"].items()]
    others = [[name, report.cell(row), megabytes(row)] for name, row in rows["others"].items()]
    return "\n\n".join(
        [
            "There are as many rows as tokens, and 4 heads of 32 unless stated. A random tenth of "
            "the keys is hidden, except from cuDNN, which is `jax.nn.dot_product_attention`. "
            "Tokamax gets the faster of its two backends. MB counts inputs, results and workspace.",
            report.race_table("Beside the peers", races(rows)),
            report.table("Our memory", "Call | MB", memory),
            report.table("Other calls", "Call | Time | MB", others),
        ]
    )
