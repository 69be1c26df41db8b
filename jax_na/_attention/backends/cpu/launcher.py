"""Plans and calls the CPU kernels. xla_ffi/attention_binding.h is the other side."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.functions.blocks import Blocks
from jax_na._attention.functions.names import ORIGINS
from jax_na._attention.native.launcher import Given, Inputs, Launcher, Unfused
from jax_na._attention.patterns.axes import PATCH_SHAPES, AnyAxis, spans, window_table
from jax_na._attention.patterns.slots import slot_steps
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._runtime.custom_call import call_kernel, or_empty
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct
Reuse = int | None  # the operand, counted from the query, whose buffer the first result takes

INSTRUCTIONS = ("portable", "avx2", "avx512")  # `enum class Instructions`

# The jobs depend on the shapes alone, so that the rpb's gradient does not depend on the threads.
MOST_JOBS = 256
COLUMNS_OF_A_JOB = 2048  # at least, of 32 channels; less would not pay for waking a thread
_CHANNELS_OF_A_JOB, _ENTRIES_OF_A_JOB = 256, 1024  # at most, to stay in the L2 cache
_START_OF_A_PATCH = 16  # in columns
LINE = 1, 1, 16


def _columns(axes: Sequence[AnyAxis], rows_are_keys: bool, patch: Sequence[int]) -> int:
    """Returns the columns that one head of one batch item visits, with a charge for each patch."""
    along = [spans(x, rows_are_keys, p) for x, p in zip(axes, patch, strict=True)]
    return math.prod(s.total for s in along) + _START_OF_A_PATCH * math.prod(s.runs for s in along)


class CpuLauncher(Launcher):
    @property
    def patches_at_once(self) -> int:
        return 32

    def forward(self, results: Collection[str]) -> Results:
        return Results(*self._call("forward", self.forward_results(results)))

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        given = self.with_remainder(given)
        query, d_rpb = self.inputs.query, self.flat_gradient("rpb", wanted)
        d_slots = self.flat_gradient("slots", wanted)
        results = [
            Shape(query.shape, query.dtype),
            Shape((len(query), self.heads.heads, 3), jnp.float32),
            self.summaries(wanted),
            d_slots.update(dtype=jnp.float32),
            d_rpb,
            Shape((d_rpb.size * self._shapes(False)[2],), jnp.float32),
        ]
        d_query, statistics, *more = self._call("query_gradient", results, *given)
        named = zip((ROW_SUMS, "slots", "rpb"), more, strict=False)
        found = {name: x for name, x in named if name in wanted}
        if "slots" in found:
            found["slots"] = found["slots"].astype(d_slots.dtype)
        return found | {"query": d_query}, statistics

    def key_pass(
        self, given: Given, statistics: Array, wanted: Collection[str], d_query: Array | None = None
    ) -> Operands:
        more, reuse = (given.d_out, statistics, d_query), -1 if self.is_packed else None
        shape: tuple[int, ...] = (0,)
        if "bias" in wanted:  # no job serves two copies, so each has sums of its own
            bias = self.pairs["bias"]
            shape = (math.lcm(len(bias), len(self.inputs.scale)), *bias.shape[1:])
        results = [*self.key_pass_results(), Shape(shape, jnp.float32)]
        d_key, d_value, d_bias = self._call("key_gradient", results, *more, reuse=reuse)
        found = {"key": d_key, "value": d_value}
        if "bias" in wanted:
            found["bias"] = d_bias.reshape(len(bias), -1, *shape[1:]).sum(1).astype(bias.dtype)
        return found

    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        inputs = self._held_inputs()
        written = getattr(inputs, which.value)
        unread = ["value"] + [which.value] * (not keep_empty_slots)
        inputs = inputs._replace(**{name: getattr(inputs, name).ravel()[:0] for name in unread})
        reuse = Inputs._fields.index(which.value) if keep_empty_slots else None
        plan = self._plan(which is Unfused.SUM_FOR_KEYS)
        results = [Shape(written.shape, written.dtype)]
        (found,) = self._call_handler(which.name.lower(), plan, results, inputs, reuse=reuse)
        return found.astype(self.inputs.query.dtype)

    def _shapes(self, rows_are_keys: bool) -> tuple[tuple[int, ...], int, int]:
        """Returns the patch, the heads of a job, and the jobs for each copy and each such set of
        heads.
        """
        cost = {patch: _columns(self.axes, rows_are_keys, patch) for patch in PATCH_SHAPES}
        is_a_line = self.pairs or self.inputs.ranges is not None
        patch = (
            LINE if is_a_line else min(PATCH_SHAPES, key=lambda x: cost[x] * self._blocks_met(x))
        )
        heads = self.heads.kv_heads if rows_are_keys else self.heads.heads
        dim, copies = self.inputs.query.shape[2], len(self.inputs.scale)
        entries = or_empty(self.inputs.rpb).size // (copies * heads)
        most = max(min(_CHANNELS_OF_A_JOB // dim, _ENTRIES_OF_A_JOB // max(entries, 1)), 1)
        together = max(n for n in range(1, most + 1) if heads % n == 0)
        if rows_are_keys and "bias" in self.pairs and self.pairs["bias"].shape[1] == 1:
            together = heads  # which all add to the same entries of its gradient
        # A job also goes through its own sums of the rpb once.
        least = max(32 * COLUMNS_OF_A_JOB // (together * max(dim, 32)), 4 * entries, 1)
        sets = copies * heads // together
        jobs = min(-(-MOST_JOBS // sets), self.batch_of_copy * cost[patch] // least)
        return patch, together, max(jobs, 1)

    @property
    def _blocks(self) -> Blocks | None:
        return self.score.functions.blocks if self.score.functions.list else None

    @property
    def _block(self) -> tuple[int, ...]:
        """The size of a listed block along each axis, or zeros without lists of blocks."""
        return (1, 1, *self._blocks.size)[-3:] if self._blocks else (0, 0, 0)

    def _blocks_met(self, patch: Sequence[int]) -> float:
        """Returns how many listed blocks a patch overlaps on average.

        Each has a list of its own.
        """
        sizes = zip(patch, self._block, strict=True)
        return math.prod(1 + (n - math.gcd(n, size)) / size for n, size in sizes if size)

    def _schedule(self) -> list[Array | None]:
        """Returns the listed blocks, the positions of a shard's first query and key, and a page
        table.
        """
        if not (blocks := self._blocks):
            return [None] * 3
        first = jnp.zeros((2, 3), jnp.int32)
        for side, (name, plane) in enumerate(zip(ORIGINS, blocks.planes, strict=True)):
            if name in self.values:
                first = first.at[side, 2 - len(plane)].set(self.values[name][0] // math.prod(plane))
        return [self.values["blocks"], first, None]

    def _plan(self, rows_are_keys: bool) -> tuple[Any, Any]:
        """Returns the words of `struct Plan`, and each row's window."""
        patch, heads, jobs = self._shapes(rows_are_keys)
        windows = [window_table(axis, rows_are_keys) for axis in self.axes]
        plan, first = [], 0
        along = self.axes, patch, slot_steps(self.axes), self._block
        for axis, extent, step, block in zip(*along, strict=True):
            rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
            rpb = axis.rpb_size, axis.rpb_origin, step
            plan += [rows, columns, axis.dilation, extent.bit_length() - 1, first, *rpb, block]
            first += rows
        forced = self.machine.forced if self.machine.forced in INSTRUCTIONS else INSTRUCTIONS[-1]
        plan += [self.batch_of_copy, heads, jobs, INSTRUCTIONS.index(forced)]
        if of_items := self.item_windows(rows_are_keys):
            return np.array([*plan, first], np.int32), jnp.concatenate(of_items, 1)
        return np.array([*plan, 0], np.int32), np.concatenate(windows)

    def _held_inputs(self) -> Inputs:
        """The kernels take slots in bool or float32."""
        slots = self.inputs.slots
        is_held = slots is None or slots.dtype == bool
        return self.inputs if is_held else self.inputs._replace(slots=jnp.float32(slots))

    def _call(
        self, name: str, results: Sequence[Shape], *more: Array | None, reuse: Reuse = None
    ) -> list[Array]:
        plan = self._plan(name == "key_gradient")
        return self._call_handler(name, plan, results, self._held_inputs(), *more, reuse=reuse)

    def _call_handler(
        self,
        name: str,
        plan: tuple[Any, Any],
        results: Sequence[Shape],
        inputs: Inputs,
        *more: Array | None,
        reuse: Reuse,
    ) -> list[Array]:
        """`plan` is a record, which becomes an attribute, and its tables."""
        record, words = plan
        bias, *masks = map(self.pairs.get, ("bias", "mask", "keep"))
        bias = None if bias is None else bias.astype(jnp.float32)
        given = [or_empty(x) for x in (words, *inputs, bias, *masks, *self._schedule(), *more)]
        aliases = {} if reuse is None else {range(1, len(given))[reuse]: 0}
        heads = np.array(self.heads, np.int32)
        attributes = {"plan": record, "heads": heads, "constants": self.score.constants()}
        options = {"input_output_aliases": aliases}
        return call_kernel(f"jax_na_cpu_{name}", results, *given, options=options, **attributes)
