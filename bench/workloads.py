"""The shapes that are timed, and random inputs for them."""

import dataclasses
import json
import math
import pathlib
import random
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import timer

AGAINST_NATTEN = ("small", "large")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    regime: str
    batch: int
    grid: Sequence[int]
    heads: int
    head_dim: int
    kernel_size: Sequence[int]
    stride: Sequence[int] | int = 1
    dilation: Sequence[int] | int = 1
    is_causal: Sequence[bool] | bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.batch, *self.grid, self.heads, self.head_dim)

    @property
    def rpb_shape(self) -> tuple[int, ...]:
        return (self.heads, *(2 * k - 1 for k in self.kernel_size))

    @property
    def window(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("kernel_size", "stride", "dilation", "is_causal")}

    def attend(self, query: Any, key: Any, value: Any, rpb: Any, **options: Any) -> Any:
        return jax_na.neighborhood_attention(query, key, value, **self.window, rpb=rpb, **options)

    def random_arrays(self) -> list[jax.Array]:
        """Returns query, key and value in bfloat16, and a float32 rpb."""
        rpb = timer.normal(self.rpb_shape, dtype=jnp.float32, seed=4)
        return timer.normal(*[self.shape] * 3) + rpb


def load(names: Sequence[str] = ()) -> list[Workload]:
    """Returns the workloads with these names or regimes, or all if none is given."""
    listed = json.loads(pathlib.Path(__file__).with_name("workloads.json").read_text())
    workloads = [Workload(**fields) for fields in listed]
    known = {label for w in workloads for label in (w.name, w.regime)}
    if unknown := set(names) - known:
        raise SystemExit(f"Unknown workload {sorted(unknown)}; choose from {sorted(known)}.")
    return [w for w in workloads if not names or w.name in names or w.regime in names]


def at_random(seed: int) -> Workload:
    """Returns a window that suits the patch kernels, on up to about 50 million channels."""
    rng = random.Random(seed)
    rank, dim = rng.choice([1, 2, 2, 2, 3, 3]), rng.choice([32, 32, 32, 64, 64, 128])
    widest, longest = {1: (129, 20000), 2: (15, 260), 3: (7, 70)}[rank]
    channels = 50e6 / 1000 ** rng.random() ** 3
    if rng.random() < 0.1:  # larger, as with a mask for each slot
        widest, channels = {1: 3000, 2: 60, 3: 16}[rank], channels / 10
    window = rng.randint(3, widest) | (rng.random() < 0.8)
    dilation, stride = rng.choice([(1, 1)] * 5 + [(2, 1), (4, 1), (1, 2)])
    least = 2 * window if rank < 3 else window
    members = [round(least * (longest / least) ** rng.random() / dilation) for _ in range(rank)]
    grid = [max(count, window) * dilation for count in members]
    heads = rng.choice([1, 2, 3, 4, 6, 8, 12, 16])
    while math.prod(grid) * heads * dim > 2 * channels and max(grid) >= 2 * window * dilation:
        grid[grid.index(max(grid))] = max(grid) // (2 * dilation) * dilation
    while math.prod(grid) * heads * dim > 2 * channels and heads > 1:
        heads //= 2
    batch = max(round(channels / (math.prod(grid) * heads * dim)), 1)
    return Workload(str(seed), "random", batch, grid, heads, dim, [window] * rank, stride, dilation)
