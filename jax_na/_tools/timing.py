"""Times a function on each route, with nothing but JAX."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import jax

from jax_na._runtime.router import Implementation, try_route
from jax_na._tools.explain import explain

_ROUNDS, _SECONDS_IN_A_ROUND = 3, 0.05


def training_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `step(d_out, varied, fixed)`, for `function(*varied, *fixed)` and its gradients."""

    def step(d_out: Any, varied: Sequence[Any], fixed: Sequence[Any] = ()) -> Any:
        out, pull_back = jax.vjp(lambda *x: function(*x, *fixed), *varied)
        return out, pull_back(d_out)

    return step


def queued_time(function: Callable[..., Any], *args: Any) -> float:
    """Returns a call's milliseconds in the quickest round. A queue hides the host's time."""

    def mean_seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    mean_seconds(1)  # compiles
    calls = math.ceil(_SECONDS_IN_A_ROUND / mean_seconds(1))
    return 1e3 * min(mean_seconds(calls) for _ in range(_ROUNDS))


def on_each_route(function: Callable[..., Any], *args: Any) -> Iterator[tuple[str, float, float]]:
    """Yields each route with its milliseconds forward and in training, the automatic one first."""
    for route in (None, *get_args(Implementation)):
        with try_route(route) if route else contextlib.nullcontext():
            (call,) = explain(function, *args)
            if route not in (None, call.route):
                continue
            forward = jax.jit(function)
            times = (
                queued_time(forward, *args),
                queued_time(jax.jit(training_step(function)), forward(*args), args),
            )
        yield route or f"automatic: {call.route}", *times
