"""Measures the error of the query's gradient in bfloat16, on values as trained models have them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from bench import report
from bench.jobs import Job, job
from jax_na._tools.samples import Sample

TITLE = "Accuracy on a trained model's values"
FIGURES = (
    "Each figure is the error of the query's gradient in bfloat16, as a percentage of its norm. "
    "The reference is the `xla` route in float32. Keys share a vector of 30 times their spread, "
    "and values one of 3 times theirs."
)
DENSE = {
    f"Dense, {tokens} tokens{', causal' * is_causal}": ((1, tokens, 4, 64), is_causal)
    for tokens, is_causal in ((64, True), (512, False), (4096, True))
}
WINDOWS = {f"Window of {size} x {size}": size for size in (7, 13, 32)}


def error(attend: Callable[..., Any], exact: Callable[..., Any], shape: tuple[int, ...]) -> float:
    vectors = Sample(attend, shape, is_trained=True).arrays()
    d_out = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)

    def d_query(function: Callable[..., Any], dtype: Any) -> Any:
        pull_back = jax.vjp(function, *(x.astype(dtype) for x in vectors))[1]
        return np.asarray(pull_back(d_out.astype(dtype))[0]).astype(float)

    found = d_query(jax.jit(attend), jnp.bfloat16)
    with jax_na.use_implementation("xla"), jax.default_matmul_precision("highest"):
        expected = d_query(jax.jit(exact), jnp.float32)
    return round(float(100 * np.linalg.norm(found - expected) / np.linalg.norm(expected)), 2)


def tables(rows: dict[str, Any]) -> str:
    lines = [
        [name, *(f"{row[who]:.3g}" if who in row else "" for who in ("ours", "jax", "cudnn"))]
        for name, row in rows.items()
    ]
    return report.table("Percent", "Call | Default route | jax.nn on XLA | cuDNN", lines)


def measure_dense(shape: tuple[int, ...], is_causal: bool) -> dict[str, float]:
    ours = functools.partial(jax_na.dot_product_attention, is_causal=is_causal)
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
    on_cudnn = functools.partial(theirs, implementation="cudnn")
    contenders = {"ours": ours, "jax": theirs, "cudnn": on_cudnn}
    return {who: error(attend, ours, shape) for who, attend in contenders.items()}


def measure_window(size: int) -> dict[str, float]:
    ours = functools.partial(jax_na.na2d, kernel_size=size)
    return {"ours": error(ours, ours, (1, 48, 48, 4, 64))}


def jobs() -> Iterator[Job]:
    yield from (job(name, measure_dense, *x) for name, x in DENSE.items())
    yield from (job(name, measure_window, size) for name, size in WINDOWS.items())
