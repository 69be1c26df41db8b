"""Calls the CUDA kernels on arrays of shape [tokens, heads, dim].

The patch and box kernels exchange the same arrays, so each pass takes whichever is faster. The
table's gradient comes from the query pass of the first or the key pass of the second.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._core.arguments import pad_head_size
from jax_na._core.custom_call import call_kernel, or_empty
from jax_na._core.device import Card
from jax_na._core.limits import why_not_dtype, why_too_large
from jax_na._core.operation import Operands
from jax_na._core.softmax import in_base_2
from jax_na._neighborhood.box import plan as box
from jax_na._neighborhood.choice import prefers_box
from jax_na._neighborhood.kernels import Kernels, Part, QueryGradient, why_too_many_slots
from jax_na._neighborhood.patch.plan import Plan, make_plan
from jax_na._neighborhood.patch.problem import KERNEL_DIMS, Element, Pass, Problem
from jax_na._neighborhood.patch.tiling import choose_tiling

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_COUNTER_WORDS = 2 * 17  # for each table entry: kExactSumBins counters of 64 bits
_MOST_COPIES = 65535
_WIDEST_VALUE = 1024  # each slice of it is a launch


def widest_value(dim: int) -> int:
    """That one launch takes, beside queries of this size."""
    return 128 if dim <= 128 else 256


def why_not(operands: Operands, card: Card | str) -> str | None:
    if isinstance(card, str):
        return card
    query, value = operands["query"], operands["value"]
    if reason := why_not_dtype(query):
        return reason
    for name, x, most in (("query", query, KERNEL_DIMS[-1]), ("value", value, _WIDEST_VALUE)):
        if not 1 <= x.shape[-1] <= most:
            return f"{name}'s head size is {x.shape[-1]}, and the kernels take 1 to {most}"
    widest = max(query.shape[-1], value.shape[-1])
    for name in operands.keys() & {"query", "key", "additional_keys"}:
        if reason := why_too_large(name, operands[name].shape, widest, query.dtype.itemsize):
            return reason
    for name in operands.keys() & {"rpb", "scale"}:
        x = operands[name]
        if x.size >= 2**31 or max(x.shape[:1], default=0) > _MOST_COPIES:
            return (
                f"{name} has shape {x.shape}; the kernels take {_MOST_COPIES} of them, and "
                "2^31 entries, at most"
            )
    return why_too_many_slots(operands)


class CudaKernels(Kernels):
    head_size_step = 8  # the kernels read 16 bytes at a time

    @property
    def card(self) -> Card:
        assert isinstance(self.machine.card, Card)
        return self.machine.card

    @property
    def patches_at_once(self) -> int:
        return 16 * self.card.processors

    def forward(self, with_lse: bool) -> tuple[Array, Array]:
        call = self._call_box if self._prefers_box(Pass.FORWARD) else self._call_patch
        out, lse = call("forward", Pass.FORWARD, self.forward_results(with_lse))
        return out, lse

    @property
    def sums_table_by_keys(self) -> bool:
        # The box kernels would take over the patch kernels' table pass with both of their passes.
        can_take_keys = prefers_box(self.problem(Pass.KEY_GRADIENT), "box")
        return can_take_keys and self._prefers_box(Pass.TABLE_GRADIENT)

    def query_gradient(
        self,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        with_table: bool = False,
        with_slots: bool = False,
    ) -> QueryGradient:
        tokens, heads, _ = self.query.shape
        results = [
            Shape(self.query.shape, self.query.dtype),
            Shape((heads, tokens, 4), jnp.float32),
            self.slot_gradient(with_slots),
        ]
        given = out, lse, d_out, or_empty(d_lse)
        kind = Pass.TABLE_GRADIENT if with_table else Pass.QUERY_GRADIENT
        if not with_table and self._prefers_box(kind):
            return QueryGradient(*self._call_box("query_gradient", kind, results, *given))
        record = self.plan(kind).record
        parks = with_table and record.most_slabs > 1
        results += self._table_sums(with_table)
        results.append(Shape((tokens * parks, heads, record.kernel_dim), jnp.float32))
        found = self._call_patch("query_gradient", kind, results, *given)
        return QueryGradient(found[0], found[1], found[2], found[3] if with_table else None)

    def key_gradient(
        self, d_out: Array, statistics: Array, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        results = [Shape(x.shape, x.dtype) for x in (self.key, self.value)]
        call = self._call_patch
        if with_table or self._prefers_box(Pass.KEY_GRADIENT):
            call, results = self._call_box, results + self._table_sums(with_table)
        found = call("key_gradient", Pass.KEY_GRADIENT, results, d_out, statistics)
        return found[0], found[1], found[2] if with_table else None

    def part(self, which: Part, keep_empty_slots: bool) -> Array:
        plan = self.plan(Pass.KEY_GRADIENT if which is Part.SUM_FOR_KEYS else Pass.FORWARD)
        return self.call_part(
            "jax_na_patch_part",
            self.operands(plan.words),
            which,
            keep_empty_slots,
            [Shape((plan.pattern_floats,), jnp.float32)],
            **self.attributes(plan.attribute),
        )

    def problem(self, kind: Pass) -> Problem:
        _, heads, dim = self.query.shape
        _, kv_heads, value_dim = self.value.shape
        element = Element.FLOAT32 if self.machine.exact_float32 else Element.TF32
        return Problem(
            kind=kind,
            axes=self.axes,
            batch=self.batch_of_copy,
            heads=heads,
            kv_heads=kv_heads,
            kernel_dim=min(size for size in KERNEL_DIMS if size >= max(dim, value_dim)),
            has_table=self.table is not None,
            card=self.card,
            copies=len(self.scale),
            element=element if self.query.dtype == jnp.float32 else Element.HALF,
            has_key_codes=self.pairs.key_codes is not None,
            has_slots=self.pairs.slots is not None,
            has_dropout=self.pairs.query_seeds is not None,
        )

    def plan(self, kind: Pass) -> Plan:
        problem = self.problem(kind)
        return make_plan(problem, choose_tiling(problem))

    def _prefers_box(self, kind: Pass) -> bool:
        return prefers_box(self.problem(kind), self.machine.forced)

    def _table_sums(self, wanted: bool) -> list[Shape]:
        """The table's gradient and its workspace."""
        entries = self.table.size if wanted and self.table is not None else 0
        return [Shape((entries,), jnp.float32), Shape((_COUNTER_WORDS * entries,), jnp.uint32)]

    def _call_patch(
        self, name: str, kind: Pass, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        plan = self.plan(kind)
        with_patterns = [Shape((plan.pattern_floats,), jnp.float32), *results]
        operands, attributes = self.operands(plan.words).values(), self.attributes(plan.attribute)
        found = call_kernel(f"jax_na_patch_{name}", with_patterns, *operands, *more, **attributes)
        return found[1:]

    def _call_box(
        self, name: str, kind: Pass, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        """These kernels take only the head sizes that they are compiled for; others are padded."""
        problem, dtype = self.problem(kind), self.query.dtype
        dim = problem.kernel_dim
        record, windows = box.make_plan(
            self.axes, problem.rows_are_keys, problem.has_table, problem.batch, problem.copies
        )
        operands = self.operands(windows) | {"table": in_base_2(or_empty(self.table))}
        padded = (
            pad_head_size(x, dim) if x.dtype == dtype else x for x in (*operands.values(), *more)
        )
        wide = [Shape((*x.shape[:2], dim), dtype) if x.dtype == dtype else x for x in results]
        found = call_kernel(f"jax_na_box_{name}", wide, *padded, **self.attributes(record))
        return [x[..., : like.shape[-1]] for x, like in zip(found, results, strict=True)]
