"""Indexed attention on a CPU, and the dense calls that its kernels suit."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.backends.cpu.launcher import COLUMNS_OF_A_JOB, LINE, MOST_JOBS, CpuLauncher
from jax_na._attention.machine import Machine
from jax_na._attention.native.launcher import Given, Launcher
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.lists import Lists
from jax_na._attention.results import Results
from jax_na._attention.score import VECTORS
from jax_na._transform.operation import RESULTS, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_FEW_ROWS = 2  # queries times the query heads of a key head
_OF_FEW_QUERIES = {*VECTORS, *RESULTS, "scale", "sinks"}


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


class CpuFewQueries(Cpu):
    """Gives each query a list of all keys, since one or two would leave a patch nearly empty."""

    @staticmethod
    def suits(band: Band, operands: Operands, _: Machine) -> bool:
        query, key = operands["query"], operands["key"]
        if not band.is_full or band.ring or operands.keys() - _OF_FEW_QUERIES:
            return False
        is_plain = query.dtype == jnp.float32 and not why_symbolic(operands)
        return is_plain and query.shape[1] * query.shape[2] <= _FEW_ROWS * key.shape[2]

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        return self._on_lists.forward(_with_all_keys(operands), results)

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        return self._on_lists.backward(_with_all_keys(operands), *given)

    @property
    def _on_lists(self) -> CpuLists:
        return CpuLists(Lists(), self.score, self.machine)


def _with_all_keys(operands: Operands) -> Operands:
    shape = 1, operands["query"].shape[1], operands["key"].shape[1]
    return operands | {"neighbors": jax.lax.broadcasted_iota(jnp.int32, shape, 2)}
