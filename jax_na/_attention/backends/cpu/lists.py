"""Indexed attention on a CPU."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.backends.cpu.launcher import COLUMNS_OF_A_JOB, LINE, MOST_JOBS, CpuLauncher
from jax_na._attention.native.launcher import Given, Launcher
from jax_na._attention.results import Results
from jax_na._attention.score import VECTORS
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ListLauncher(CpuLauncher):
    """Its kernels take float32, and the backward is one pass."""

    neighbors: Array

    def forward(self, results: Collection[str]) -> Results:
        out, *lse, _ = self.forward_results(results)
        found = Results(*self._call_on_lists("forward", [Shape(out.shape, jnp.float32), *lse]))
        return found.rounded(out.dtype) if out.dtype != jnp.float32 else found

    def backward(self, given: Given, wanted: Collection[str]) -> Operands:
        like: Any = dict(
            zip(VECTORS, self.inputs, strict=False), slots=self.flat_gradient("slots", wanted)
        )
        results = [Shape(x.shape, jnp.float32) for x in like.values()]
        found = self._call_on_lists("backward", results, given.d_out, given.d_lse)
        return {n: x.astype(like[n].dtype) for n, x in zip(like, found, strict=True) if n in wanted}

    def _shapes(self, rows_are_keys: bool) -> tuple[tuple[int, ...], int, int]:
        pairs = self.batch_of_copy * self.queries * self.neighbors.shape[2]
        of_queries = min(max(pairs // COLUMNS_OF_A_JOB, 1), MOST_JOBS)
        return LINE, 1, self.batch_of_copy if rows_are_keys else of_queries

    def _call_on_lists(
        self, name: str, results: Sequence[Shape], *more: Array | None
    ) -> list[Array]:
        def widened(x: Array) -> Array:
            return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

        inputs, more = jax.tree.map(widened, (self.inputs, more))
        plan = self._plan(name == "backward")
        return self._call_handler(
            f"lists_{name}", plan, results, inputs, self.neighbors, *more, reuse=None
        )


class CpuLists(Cpu):
    pattern: Any
    terms = Cpu.terms | {"neighbors"}

    def launcher(self, operands: Operands, with_ranges: bool = False) -> Launcher:
        fields = vars(super().launcher(operands, with_ranges))
        return _ListLauncher(**fields, neighbors=self.pattern.neighbors(operands))
