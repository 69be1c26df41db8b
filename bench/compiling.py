"""Times what compiling the CUDA kernels adds to a first training step. Needs no GPU.

    python -m bench.compiling

Each figure is the median of three new processes, which lower the step for an H100. Needs the
`examples` extra, and saves nothing.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na
from bench import model, report
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from jax_na._runtime.cuda import compiler, nvrtc

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def one_call() -> Step:
    def loss(query: Any, key: Any, value: Any, rpb: Any) -> Any:
        return jnp.sin(jax_na.na2d(query, key, value, 7, rpb=rpb)).sum()

    x = jax.ShapeDtypeStruct((64, 56, 56, 4, 32), jnp.bfloat16)
    rpb = jax.ShapeDtypeStruct((4, 13, 13), jnp.float32)
    return jax.value_and_grad(loss, (0, 1, 2, 3)), (x, x, x, rpb)


def whole_model() -> Step:
    nat = model.nat
    tiny = nat.NAT(nat.SIZES["tiny"], model.SIDE, 1000, False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    step, state = nat.trainer(tiny, "fused")
    images = jax.ShapeDtypeStruct((model.BATCH, model.SIDE, model.SIDE, 3), jnp.float32)
    return step, (state, images, jax.ShapeDtypeStruct((model.BATCH,), jnp.int32))


def seconds_to_lower(make: Callable[[], Step], cache: str | None) -> float:
    """Without a cache folder, each kernel gets an empty binary at once."""
    function, arguments = make()
    with contextlib.ExitStack() as stack:
        if cache:
            os.environ["JAX_NA_CACHE_DIR"] = cache
        else:
            stack.enter_context(mock.patch.object(compiler, "_find", _no_binary))
        stack.enter_context(device.assume_card(H100))
        start = time.perf_counter()
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        return time.perf_counter() - start


def _no_binary(*_: Any) -> compiler.Binary:
    return compiler.Binary(b"", 0, 0)


def measure(make: Callable[[], Step]) -> list[float]:
    """Returns the seconds without compiling, and what an empty and a filled cache add."""
    runs = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                runs.append(list(new.map(seconds_to_lower, [make] * 3, [None, cache, cache])))
    alone, empty, filled = map(statistics.median, zip(*runs, strict=True))
    return [alone, empty - alone, filled - alone]


if __name__ == "__main__":
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC may keep a cache of its own
    steps = {"na2d with an rpb": one_call, "NAT-Tiny": whole_model}
    lines = [[name, *(f"{x:.2f}" for x in measure(make))] for name, make in steps.items()]
    title = f"Seconds with NVRTC {nvrtc.build()} on {os.cpu_count()} cores of {report.processor()}"
    header = "Training step | Tracing and lowering | Compiling adds | From the cache"
    print(report.table(title, header, lines))
