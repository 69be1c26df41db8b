"""GPU kernel time from CUPTI, which leaves out launch overhead on the host; and wall time."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from bench import turns
from jax_na._tools.timing import training_step

Times = dict[str, float]  # milliseconds, by pass
Race = dict[str, Times]  # by contender

PASSES = ("forward", "training")
OURS = "jax_na"


class Call(NamedTuple):
    """`function(*varied, *fixed)`. Training differentiates `varied`; without any there is none."""

    function: Callable[..., Any]
    varied: Sequence[Any]
    fixed: Sequence[Any] = ()


@functools.cache
def _profiler() -> Any:
    """Starts CUPTI and cuBLAS, which takes seconds, while the other workers still run."""
    cupti = profiler.Cupti(finalize=False)
    cupti.measure(jnp.matmul)(*[jnp.ones((64, 64))] * 2)
    return cupti


@functools.cache
def _round_trip() -> Callable[[], None]:
    """Returns a function that runs a tiny kernel and waits for it, and allocates nothing."""
    held = [jnp.zeros(1)]
    negate = jax.jit(jnp.negative, donate_argnums=0).lower(*held).compile()

    def run() -> None:
        held[0] = negate(*held).block_until_ready()

    return run


@contextlib.contextmanager
def _on_an_idle_card() -> Iterator[None]:
    round_trip = _round_trip()
    with turns.alone():
        turns.drain(round_trip)
        yield


class Program(NamedTuple):
    compiled: Any
    arguments: Sequence[Any]

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Program":
        compiled = jax.jit(function).lower(*arguments).compile()
        return cls(compiled, jax.block_until_ready(arguments))

    def kernel_times(self, repeats: int) -> list[list[tuple[str, float]]]:
        """Returns each kernel's name and milliseconds, for each of some calls after a warm-up."""
        measure = _profiler().measure(self.compiled, aggregate=False, iterations=repeats)
        with _on_an_idle_card():
            runs: Any = measure(*self.arguments)[1]
        return list(runs)

    def time(self, repeats: int = 7, named: str = "") -> float:
        """Returns the median milliseconds of a call, in the kernels whose names contain `named`."""
        runs = self.kernel_times(repeats)
        totals = (sum(ms for name, ms in run if named in name) for run in runs)
        return round(statistics.median(totals), 4)

    def megabytes(self) -> int:
        """Returns the size of the inputs, the results and the workspace."""
        m = self.compiled.memory_analysis()
        held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
        return round(int(held + m.temp_size_in_bytes) / 1e6)


def normal(*shapes: Sequence[int], dtype: Any = jnp.bfloat16, seed: int = 0) -> list[jax.Array]:
    keys = (jax.random.key(seed + n, impl="rbg") for n in range(len(shapes)))
    return [jax.random.normal(key, x, dtype) for key, x in zip(keys, shapes, strict=True)]


def kernel_time(function: Callable[..., Any], *args: Any, repeats: int = 7) -> float:
    return Program.of(function, *args).time(repeats)


def wall_time(function: Callable[..., Any], *args: Any, seconds: float = 1.0) -> float:
    """Returns the median milliseconds of a call, after a warm-up call."""
    jax.block_until_ready(function(*args))
    times: list[float] = []
    with _on_an_idle_card():
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            jax.block_until_ready(function(*args))
            times.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(times), 4)


def program(call: Call, part: str) -> Program:
    function, varied, fixed = call
    if part == "forward":
        return Program.of(function, *varied, *fixed)
    out = jax.eval_shape(function, *varied, *fixed)
    (d_out,) = normal(out.shape, dtype=out.dtype, seed=9)
    return Program.of(training_step(function), d_out, varied, fixed)


def passes(call: Call) -> Sequence[str]:
    return PASSES if call.varied else PASSES[:1]


def both_passes(
    function: Callable[..., Any], varied: Sequence[Any], fixed: Sequence[Any] = (), repeats: int = 7
) -> Times:
    """Returns each pass's milliseconds, and as `<pass>_mb` its megabytes."""
    call, row = Call(function, varied, fixed), {}
    for part in passes(call):
        own = program(call, part)
        row[part], row[f"{part}_mb"] = own.time(repeats), own.megabytes()
    return row


def race(contenders: Iterable[tuple[str, Call]], rounds: int = 4) -> Race:
    """Times contenders in turn, because a card slows down as it warms up.

    A peer with several calls gets its fastest for each pass. A pass that it refuses is left out.
    """
    programs: dict[str, list[tuple[str, Program]]] = {part: [] for part in PASSES}
    for name, call in contenders:
        for part in passes(call):
            try:
                programs[part].append((name, program(call, part)))
            except Exception as error:
                if name == OURS:
                    raise
                print(f"{name} refuses a {part} pass: {error!r:.300}", file=sys.stderr)
    found: Race = {}
    for part, entrants in programs.items():
        times: list[list[float]] = [[] for _ in entrants]
        for n in range(rounds):
            for own, (_, each) in [*zip(times, entrants, strict=True)][:: (-1) ** n]:
                own.append(each.time(repeats=3))
        for own, (name, each) in zip(times, entrants, strict=True):
            row, median = found.setdefault(name, {}), round(statistics.median(own), 4)
            if median <= row.get(part, median):
                row[part], row[f"{part}_mb"] = median, each.megabytes()
    return found
