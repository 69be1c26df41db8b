"""Calls the three patch kernels on arrays of shape [tokens, heads, dim]."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._core.device import Card
from jax_na._core.kernel_pair import call_kernel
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
        out, lse = self._call("forward", self.plan(Pass.FORWARD), results)
        return out, lse

    def query_gradient(
        self, out: Array, lse: Array, d_out: Array, d_lse: Array | None, with_table: bool
    ) -> tuple[Array, Array, Array]:
        """d_query, the statistics that `key_gradient` needs, and the flat d_table if asked for."""
        tokens, heads, _ = self.query.shape
        plan = self.plan(Pass.TABLE_GRADIENT if with_table else Pass.QUERY_GRADIENT)
        entries = heads * plan.record.table_size * with_table
        parks = with_table and plan.record.most_slabs > 1
        results = [
            Shape(self.query.shape, self.query.dtype),
            Shape((heads, tokens, 4), jnp.float32),
            Shape((entries,), jnp.float32),
            Shape((_COUNTER_WORDS * entries,), jnp.uint32),
            Shape((tokens * parks, heads, plan.record.kernel_dim), jnp.float32),
        ]
        d_query, statistics, d_table, _, _ = self._call(
            "query_gradient", plan, results, out, lse, d_out, _or_empty(d_lse)
        )
        return d_query, statistics, d_table

    def key_gradient(self, d_out: Array, statistics: Array) -> tuple[Array, Array]:
        results = [Shape(x.shape, x.dtype) for x in (self.key, self.value)]
        plan = self.plan(Pass.KEY_GRADIENT)
        d_key, d_value = self._call("key_gradient", plan, results, d_out, statistics)
        return d_key, d_value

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

    def _call(self, name: str, plan: Plan, results: Sequence[Shape], *more: Array) -> list[Array]:
        patterns = Shape((plan.pattern_floats,), jnp.float32)
        inputs = self.query, self.key, self.value, _or_empty(self.table), self.scale, plan.words
        target = f"jax_na_patch_{name}"
        return call_kernel(target, [patterns, *results], *inputs, *more, plan=plan.attribute)[1:]


def _or_empty(x: Array | None) -> Array:
    return jnp.zeros(0, jnp.float32) if x is None else x
