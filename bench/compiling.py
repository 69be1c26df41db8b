"""Times what compiling the CUDA kernels adds to a first call. Needs no GPU."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

from bench import model, report, timer
from bench.jobs import Job, job
from bench.public_calls import FUNCTIONS, LAYERS
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from jax_na._runtime.cuda import compiler, nvrtc

TITLE = "The first call"
FIGURES = "Times are seconds of wall time."

_MODEL = "NAT-Tiny of `examples/nat.py`"


def _step(name: str) -> tuple[Any, ...]:
    """Returns a training step, or the forward call where there is none, and its arguments."""
    if name == _MODEL:
        nat = model.nat
        options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        step, state = nat.trainer(
            nat.NAT(nat.SIZES["tiny"], model.SIDE, 1000, False, **options), None
        )
        images = jax.ShapeDtypeStruct((model.BATCH, model.SIDE, model.SIDE, 3), jnp.float32)
        return step, state, images, jax.ShapeDtypeStruct((model.BATCH,), jnp.int32)
    function, varied, fixed = (FUNCTIONS | LAYERS)[name](False).call
    if not varied:
        return function, *fixed
    return timer.training_step(function), jax.eval_shape(function, *varied, *fixed), varied, fixed


def _seconds_to_lower(name: str, cache: str) -> dict[str, float]:
    os.environ |= {"JAX_NA_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has its own too
    function, *arguments = _step(name)
    with (
        device.assume_card(H100),
        mock.patch.object(compiler, "_find", wraps=compiler._find) as find,
    ):
        start = time.perf_counter()
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        return {"seconds": round(time.perf_counter() - start, 2), "kernels": find.call_count}


def measure(name: str) -> dict[str, Any]:
    """Lowers the call in one new process with an empty cache, and then in another."""
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new,
        tempfile.TemporaryDirectory() as cache,
    ):
        empty, filled = new.map(_seconds_to_lower, [name] * 2, [cache] * 2)
    return empty | {"cached": filled["seconds"], "nvrtc": nvrtc.build()}


def jobs() -> Iterator[Job]:
    return (job(name, measure, name, process="cpu") for name in [*FUNCTIONS, *LAYERS, _MODEL])


def tables(rows: dict[str, Any]) -> str:
    lines = [
        [name, str(row["kernels"]), f"{row['seconds']:.1f}", f"{row['cached']:.1f}"]
        for name, row in rows.items()
    ]
    return (
        "Each row traces a training step, or a forward call where there is none, and lowers it for "
        f"an H100. That includes compiling its kernels with NVRTC {rows[_MODEL]['nvrtc']}, but not "
        "XLA's own compiling, which follows. The calls are [the small ones](public.md).\n\n"
        + report.table("Tracing and lowering", "Call | Kernels | Empty cache | Filled cache", lines)
    )
