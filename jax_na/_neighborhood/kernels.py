"""Calls the CUDA kernels on arrays of shape [tokens, heads, dim].

The patch and box kernels exchange the same arrays, so each pass takes whichever is faster. The
table's gradient comes from the query pass of the first or the key pass of the second.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._core.arguments import pad_head_size
from jax_na._core.device import Card
from jax_na._core.kernel_pair import call_kernel
from jax_na._neighborhood.box import plan as box
from jax_na._neighborhood.choice import prefers_box
from jax_na._neighborhood.patch.plan import Plan, make_plan
from jax_na._neighborhood.patch.problem import KERNEL_DIMS, Pass, Problem
from jax_na._neighborhood.patch.tiling import choose_tiling
from jax_na._neighborhood.window import AnyAxis

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_COUNTER_WORDS = 2 * 17  # for each table entry: kExactSumBins counters of 64 bits


@dataclasses.dataclass(frozen=True)
class Kernels:
    """One set of queries against one set of keys. Head sizes are multiples of 8."""

    axes: tuple[AnyAxis, ...]
    card: Card
    query: Array
    key: Array
    value: Array
    table: Array | None  # float32
    scale: Array  # float32

    def forward(self, with_lse: bool) -> tuple[Array, Array]:
        """The output, and the log-sum-exp, which is empty unless asked for."""
        tokens, heads, _ = self.query.shape
        results = [
            Shape((tokens, heads, self.value.shape[2]), self.query.dtype),
            Shape((tokens * with_lse, heads), jnp.float32),
        ]
        call = self._call_box if prefers_box(self.problem(Pass.FORWARD)) else self._call_patch
        out, lse = call("forward", Pass.FORWARD, results)
        return out, lse

    @property
    def sums_table_by_keys(self) -> bool:
        """Whether to ask `key_gradient` for the table's gradient, and not `query_gradient`."""
        return prefers_box(self.problem(Pass.TABLE_GRADIENT))

    def query_gradient(
        self, out: Array, lse: Array, d_out: Array, d_lse: Array | None, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        """d_query, the statistics that `key_gradient` needs, and the flat d_table if asked for."""
        tokens, heads, _ = self.query.shape
        results = [
            Shape(self.query.shape, self.query.dtype),
            Shape((heads, tokens, 4), jnp.float32),
        ]
        given = out, lse, d_out, _or_empty(d_lse)
        kind = Pass.TABLE_GRADIENT if with_table else Pass.QUERY_GRADIENT
        if not with_table and prefers_box(self.problem(kind)):
            d_query, statistics = self._call_box("query_gradient", kind, results, *given)
            return d_query, statistics, None
        record = self.plan(kind).record
        parks = with_table and record.most_slabs > 1
        results += self._table_sums(with_table)
        results.append(Shape((tokens * parks, heads, record.kernel_dim), jnp.float32))
        found = self._call_patch("query_gradient", kind, results, *given)
        return found[0], found[1], found[2] if with_table else None

    def key_gradient(
        self, d_out: Array, statistics: Array, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        """d_key, d_value, and the flat d_table if asked for."""
        results = [Shape(x.shape, x.dtype) for x in (self.key, self.value)]
        call = self._call_patch
        if with_table or prefers_box(self.problem(Pass.KEY_GRADIENT)):
            call, results = self._call_box, results + self._table_sums(with_table)
        found = call("key_gradient", Pass.KEY_GRADIENT, results, d_out, statistics)
        return found[0], found[1], found[2] if with_table else None

    def problem(self, kind: Pass) -> Problem:
        tokens, heads, dim = self.query.shape
        _, kv_heads, value_dim = self.value.shape
        return Problem(
            kind=kind,
            axes=self.axes,
            batch=tokens // math.prod(x.length for x in self.axes),
            heads=heads,
            kv_heads=kv_heads,
            kernel_dim=min(size for size in KERNEL_DIMS if size >= max(dim, value_dim)),
            has_table=self.table is not None,
            card=self.card,
        )

    def plan(self, kind: Pass) -> Plan:
        problem = self.problem(kind)
        return make_plan(problem, choose_tiling(problem))

    def _table_sums(self, wanted: bool) -> list[Shape]:
        """The table's gradient and its workspace."""
        entries = self.table.size if wanted and self.table is not None else 0
        return [Shape((entries,), jnp.float32), Shape((_COUNTER_WORDS * entries,), jnp.uint32)]

    def _call_patch(
        self, name: str, kind: Pass, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        plan = self.plan(kind)
        with_patterns = [Shape((plan.pattern_floats,), jnp.float32), *results]
        inputs = self.query, self.key, self.value, self.scale, plan.words, _or_empty(self.table)
        target = f"jax_na_patch_{name}"
        return call_kernel(target, with_patterns, *inputs, *more, plan=plan.attribute)[1:]

    def _call_box(
        self, name: str, kind: Pass, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        """These kernels take only the head sizes that they are compiled for; others are padded."""
        problem, dtype = self.problem(kind), self.query.dtype
        dim = problem.kernel_dim
        record, windows = box.make_plan(
            self.axes, problem.rows_are_keys, problem.has_table, problem.batch
        )
        table = _or_empty(self.table) * math.log2(math.e)
        operands = self.query, self.key, self.value, self.scale, jnp.asarray(windows), table, *more
        padded = (pad_head_size(x, dim) if x.dtype == dtype else x for x in operands)
        wide = [Shape((*x.shape[:2], dim), dtype) if x.dtype == dtype else x for x in results]
        found = call_kernel(f"jax_na_box_{name}", wide, *padded, plan=record)
        return [x[..., : like.shape[-1]] for x, like in zip(found, results, strict=True)]


def _or_empty(x: Array | None) -> Array:
    return jnp.zeros(0, jnp.float32) if x is None else x
