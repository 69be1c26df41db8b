"""The shapes that are timed, and random inputs for them."""

import dataclasses
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_na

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
    def table_shape(self) -> tuple[int, ...]:
        return (self.heads, *(2 * k - 1 for k in self.kernel_size))

    @property
    def window(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("kernel_size", "stride", "dilation", "is_causal")}

    def attend(self, query: Any, key: Any, value: Any, table: Any, **options: Any) -> Any:
        return jax_na.neighborhood_attention(query, key, value, **self.window, rpb=table, **options)

    def random_arrays(self) -> list[jax.Array]:
        """Query, key, value and the output's gradient in bfloat16, and a float32 table."""
        keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
        arrays = [jax.random.normal(key, self.shape, jnp.bfloat16) for key in keys[:4]]
        return [*arrays, jax.random.normal(keys[4], self.table_shape)]


def load(names: Sequence[str] = ()) -> list[Workload]:
    """The workloads with these names or regimes; all if none is given."""
    listed = json.loads(pathlib.Path(__file__).with_name("workloads.json").read_text())
    workloads = [Workload(**fields) for fields in listed]
    known = {label for w in workloads for label in (w.name, w.regime)}
    if unknown := set(names) - known:
        raise SystemExit(f"Unknown workload {sorted(unknown)}; choose from {sorted(known)}.")
    return [w for w in workloads if not names or w.name in names or w.regime in names]
