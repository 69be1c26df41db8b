"""Plans and calls the CPU kernels of csrc/neighborhood/cpu."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core import extension
from jax_na._core.custom_call import call_kernel, or_empty
from jax_na._core.operation import Operands
from jax_na._neighborhood.kernels import Kernels, Part, QueryGradient, why_too_many_slots
from jax_na._neighborhood.slots import slot_steps
from jax_na._neighborhood.window import PATCH_SHAPES, AnyAxis, spans, window_table

Array = jax.Array
Shape = jax.ShapeDtypeStruct

INSTRUCTIONS = ("portable", "avx2", "avx512")  # `enum class Instructions`

# The jobs depend on the shapes alone, so that the table's gradient does not depend on the threads.
_MOST_JOBS = 256
_COLUMNS_OF_A_JOB = 2048  # at least; less would not pay for waking a thread
_CHANNELS_OF_A_JOB, _ENTRIES_OF_A_JOB = 256, 1024  # at most, to stay in the L2 cache
_START_OF_A_PATCH = 16  # in columns


def why_not(operands: Operands) -> str | None:
    query = operands["query"]
    if query.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return (
            f"the CPU kernels take float32, bfloat16 or float16, and the inputs are {query.dtype}"
        )
    for name, x in operands.items():
        if max(x.shape, default=0) >= 2**30:
            return f"{name} has shape {x.shape}, and the CPU kernels take axes shorter than 2^30"
    return why_too_many_slots(operands) or extension.why_not_loaded()


def _columns(axes: Sequence[AnyAxis], rows_are_keys: bool, patch: Sequence[int]) -> int:
    """What one head of one batch item costs."""
    along = [spans(x, rows_are_keys, p) for x, p in zip(axes, patch, strict=True)]
    return math.prod(s.total for s in along) + _START_OF_A_PATCH * math.prod(s.runs for s in along)


class CpuKernels(Kernels):
    @property
    def patches_at_once(self) -> int:
        return 32

    def forward(self, with_lse: bool) -> tuple[Array, Array]:
        out, lse = self._call("forward", self.forward_results(with_lse))
        return out, lse

    def query_gradient(
        self,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        with_table: bool = False,
        with_slots: bool = False,
    ) -> QueryGradient:
        entries = or_empty(self.table).size * with_table
        results = [
            Shape(self.query.shape, self.query.dtype),
            Shape((*self.query.shape[:2], 2), jnp.float32),
            self.slot_gradient(with_slots),
            Shape((entries,), jnp.float32),
            Shape((entries * self._shapes(False)[2],), jnp.float32),
        ]
        found = self._call("query_gradient", results, out, lse, d_out, or_empty(d_lse))
        return QueryGradient(found[0], found[1], found[2], found[3] if with_table else None)

    def key_gradient(
        self, d_out: Array, statistics: Array, with_table: bool
    ) -> tuple[Array, Array, None]:
        results = [Shape(x.shape, x.dtype) for x in (self.key, self.value)]
        d_key, d_value = self._call("key_gradient", results, d_out, statistics)
        return d_key, d_value, None

    def part(self, which: Part, keep_empty_slots: bool) -> Array:
        operands, attributes = self._plan(which is Part.SUM_FOR_KEYS)
        found = self.call_part("jax_na_cpu_part", operands, which, keep_empty_slots, **attributes)
        return found.astype(self.query.dtype)

    def _shapes(self, rows_are_keys: bool) -> tuple[tuple[int, ...], int, int]:
        """The patch, the heads of a job, and the jobs for each copy and each such set of heads."""
        cost = {patch: _columns(self.axes, rows_are_keys, patch) for patch in PATCH_SHAPES}
        patch = min(PATCH_SHAPES, key=cost.__getitem__)
        _, heads, dim = (self.key if rows_are_keys else self.query).shape
        entries = or_empty(self.table).size // (len(self.scale) * heads)
        most = max(min(_CHANNELS_OF_A_JOB // dim, _ENTRIES_OF_A_JOB // max(entries, 1)), 1)
        together = max(n for n in range(1, most + 1) if heads % n == 0)
        # A job also goes through its own sums of the table once.
        least = max(_COLUMNS_OF_A_JOB // together, 4 * entries)
        sets = len(self.scale) * heads // together
        jobs = min(-(-_MOST_JOBS // sets), self.batch_of_copy * cost[patch] // least)
        return patch, together, max(jobs, 1)

    def _plan(self, rows_are_keys: bool) -> tuple[Operands, dict[str, Any]]:
        """The operands, in the types that the kernels read, and the attributes."""
        patch, heads, jobs = self._shapes(rows_are_keys)
        windows = [window_table(axis, rows_are_keys) for axis in self.axes]
        plan, first = [], 0
        for axis, extent, step in zip(self.axes, patch, slot_steps(self.axes), strict=True):
            rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
            table = axis.table_size, axis.table_origin, step
            plan += [rows, columns, axis.dilation, extent.bit_length() - 1, first, *table]
            first += rows
        forced = self.machine.forced if self.machine.forced in INSTRUCTIONS else INSTRUCTIONS[-1]
        record = np.array([*plan, self.batch_of_copy, heads, jobs], np.int32)
        operands = self.operands(np.concatenate(windows))
        return (
            {name: x.astype(_held_as(x.dtype, name == "slots")) for name, x in operands.items()},
            self.attributes(record) | {"instructions": np.int32(INSTRUCTIONS.index(forced))},
        )

    def _call(self, name: str, results: Sequence[Shape], *more: Array) -> list[Array]:
        operands, attributes = self._plan(name == "key_gradient")
        found = call_kernel(
            f"jax_na_cpu_{name}",
            [Shape(x.shape, _held_as(x.dtype, x.ndim == 1)) for x in results],
            *operands.values(),
            *(x.astype(_held_as(x.dtype)) for x in more),
            **attributes,
        )
        return [x.astype(like.dtype) for x, like in zip(found, results, strict=True)]


def _held_as(dtype: jnp.dtype, in_slots: bool = False) -> jnp.dtype:
    """The kernels read no float16, and bfloat16 only in vectors."""
    widened = dtype == jnp.float16 or (in_slots and dtype == jnp.bfloat16)
    return jnp.dtype(jnp.float32) if widened else dtype
