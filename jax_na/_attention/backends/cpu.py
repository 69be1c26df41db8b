"""The backend and the plans of the CPU kernels. xla_ffi/attention_binding.h is the other side."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention import parts
from jax_na._attention.native.backend import NativeBackend
from jax_na._attention.native.launcher import ADDITIONAL, Given, Inputs, Launcher, Unfused
from jax_na._attention.native.rows import RowsAsBand
from jax_na._attention.patterns.axes import PATCH_SHAPES, AnyAxis, spans, window_table
from jax_na._attention.patterns.band import PER_PAIR
from jax_na._attention.patterns.rows import mean_in_empty_rows
from jax_na._attention.patterns.slots import slot_steps
from jax_na._attention.patterns.window import Window
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, RowSums
from jax_na._attention.score import VECTORS
from jax_na._runtime import extension
from jax_na._runtime.custom_call import call_kernel, or_empty
from jax_na._transform.operation import REMAINDER, RESULTS, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct
Reuse = int | None  # the operand, counted from the query, whose buffer the first result takes

INSTRUCTIONS = ("portable", "avx2", "avx512")  # `enum class Instructions`

# The jobs depend on the shapes alone, so that the rpb's gradient does not depend on the threads.
_MOST_JOBS = 256
_COLUMNS_OF_A_JOB = 2048  # at least; less would not pay for waking a thread
_CHANNELS_OF_A_JOB, _ENTRIES_OF_A_JOB = 256, 1024  # at most, to stay in the L2 cache
_START_OF_A_PATCH = 16  # in columns
_LINE = 1, 1, 16


def _columns(axes: Sequence[AnyAxis], rows_are_keys: bool, patch: Sequence[int]) -> int:
    """What one head of one batch item costs."""
    along = [spans(x, rows_are_keys, p) for x, p in zip(axes, patch, strict=True)]
    return math.prod(s.total for s in along) + _START_OF_A_PATCH * math.prod(s.runs for s in along)


class CpuLauncher(Launcher):
    """The kernels take one set of keys, so additional keys get calls of their own."""

    @property
    def patches_at_once(self) -> int:
        return 32

    def forward(self, results: Collection[str]) -> Results:
        dtype = self.inputs.query.dtype
        if self.additional_keys:
            halves = self.of_windows(), self.of_additional_keys()
            near, far = (x.forward({*results, *RESULTS[:3]}).widened() for x in halves)
            return parts.with_part(near, far).rounded(dtype)
        if _held_as(dtype) == dtype:
            return Results(*self._call("forward", self.forward_results(results)))
        wide = dataclasses.replace(self, inputs=self._held_inputs())
        return wide.forward(set(results) - {REMAINDER}).rounded(dtype)

    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        given = self.with_remainder(given)
        if self.additional_keys:
            return self._query_pass_in_halves(given, wanted)
        query, d_rpb = self.inputs.query, self.flat_gradient("rpb", wanted)
        results = [
            Shape(query.shape, query.dtype),
            Shape((len(query), self.heads.heads, 3), jnp.float32),
            self.summaries(wanted),
            self.flat_gradient("slots", wanted),
            d_rpb,
            Shape((d_rpb.size * self._shapes(False)[2],), jnp.float32),
        ]
        d_query, statistics, *more = self._call("query_gradient", results, *given)
        named = zip((ROW_SUMS, "slots", "rpb"), more, strict=False)
        found = {name: x for name, x in named if name in wanted}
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

    def _query_pass_in_halves(
        self, given: Given, wanted: Collection[str]
    ) -> tuple[Operands, Array]:
        """In float32, since the halves' gradients may be far larger than their sum."""
        inputs, (heads, kv_heads, first_key, _) = self.inputs, self.heads
        if given.remainder is not None:
            vectors = (*VECTORS, *ADDITIONAL)
            wide: Any = {name: getattr(inputs, name).astype(jnp.float32) for name in vectors}
            given = Given.of(given.found.widened(), given.d_out.astype(jnp.float32), given.d_lse)
            own = dataclasses.replace(self, inputs=inputs._replace(**wide))
            found, statistics = own.query_pass(given, wanted)
            return found | {"query": found["query"].astype(inputs.query.dtype)}, statistics
        assert inputs.additional_key is not None
        near, statistics = self.of_windows().query_pass(given, {*wanted, ROW_SUMS})
        far = self.of_additional_keys().query_pass(given, {ROW_SUMS})[0]
        keys = inputs.key[:, first_key : first_key + kv_heads], inputs.additional_key
        halves = (
            RowSums.of(x.pop(ROW_SUMS), own, given.lse.shape)
            for x, own in zip((near, far), keys, strict=True)
        )
        sums = jax.tree.map(jnp.add, *halves)
        excess = sums.excess(inputs.sinks, given.out, given.lse, given.d_out, given.d_lse)
        both: Any = sum(x["query"][:, :heads] for x in (near, far))
        d_query = sums.corrected(both, excess, inputs.scale)
        near["query"] = near["query"].at[:, :heads].set(d_query)
        return near, statistics.at[..., 2].add(excess)

    def _shapes(self, rows_are_keys: bool) -> tuple[tuple[int, ...], int, int]:
        """The patch, the heads of a job, and the jobs for each copy and each such set of heads."""
        cost = {patch: _columns(self.axes, rows_are_keys, patch) for patch in PATCH_SHAPES}
        patch = _LINE if self.pairs else min(PATCH_SHAPES, key=cost.__getitem__)
        heads = self.heads.kv_heads if rows_are_keys else self.heads.heads
        dim, copies = self.inputs.query.shape[2], len(self.inputs.scale)
        entries = or_empty(self.inputs.rpb).size // (copies * heads)
        most = max(min(_CHANNELS_OF_A_JOB // dim, _ENTRIES_OF_A_JOB // max(entries, 1)), 1)
        together = max(n for n in range(1, most + 1) if heads % n == 0)
        if rows_are_keys and "bias" in self.pairs and self.pairs["bias"].shape[1] == 1:
            together = heads  # which all add to the same entries of its gradient
        # A job also goes through its own sums of the rpb once.
        least = max(_COLUMNS_OF_A_JOB // together, 4 * entries)
        sets = copies * heads // together
        jobs = min(-(-_MOST_JOBS // sets), self.batch_of_copy * cost[patch] // least)
        return patch, together, max(jobs, 1)

    def _plan(self, rows_are_keys: bool) -> tuple[Any, Any]:
        """The words of `struct Plan`, and each row's window."""
        patch, heads, jobs = self._shapes(rows_are_keys)
        windows = [window_table(axis, rows_are_keys) for axis in self.axes]
        plan, first = [], 0
        for axis, extent, step in zip(self.axes, patch, slot_steps(self.axes), strict=True):
            rows, columns = (axis.length, axis.key_length)[:: -1 if rows_are_keys else 1]
            rpb = axis.rpb_size, axis.rpb_origin, step
            plan += [rows, columns, axis.dilation, extent.bit_length() - 1, first, *rpb]
            first += rows
        forced = self.machine.forced if self.machine.forced in INSTRUCTIONS else INSTRUCTIONS[-1]
        plan += [self.batch_of_copy, heads, jobs, INSTRUCTIONS.index(forced)]
        if of_items := self.item_windows(rows_are_keys):
            return np.array([*plan, first], np.int32), jnp.concatenate(of_items, 1)
        return np.array([*plan, 0], np.int32), np.concatenate(windows)

    def _held_inputs(self) -> Inputs:
        held = jax.tree.map(lambda x: x.astype(_held_as(x.dtype)), self.inputs)
        slots = jax.tree.map(lambda x: x.astype(_held_as(x.dtype, True)), self.inputs.slots)
        return Inputs(*held)._replace(slots=slots)

    def _call(
        self, name: str, results: Sequence[Shape], *more: Array | None, reuse: Reuse = None
    ) -> list[Array]:
        found = self._call_handler(
            name,
            self._plan(name == "key_gradient"),
            [Shape(x.shape, _held_as(x.dtype, x.ndim == 1)) for x in results],
            self._held_inputs(),
            *jax.tree.map(lambda x: x.astype(_held_as(x.dtype)), more),
            reuse=reuse,
        )
        return [x.astype(like.dtype) for x, like in zip(found, results, strict=True)]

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
        given = [or_empty(x) for x in (words, *inputs, bias, *masks, *more)]
        aliases = {} if reuse is None else {range(1, len(given))[reuse]: 0}
        heads = np.array(self.heads, np.int32)
        attributes = {"plan": record, "heads": heads, "constants": self.score.constants()}
        options = {"input_output_aliases": aliases}
        return call_kernel(f"jax_na_cpu_{name}", results, *given, options=options, **attributes)


class Cpu(NativeBackend):
    platform = "cpu"
    launcher_type = CpuLauncher
    terms = NativeBackend.terms | PER_PAIR
    refusal = "the CPU kernels take no {}"

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if reason := super().why_not(operands, wanted):
            return reason
        if "rpb" in operands and isinstance(self.pattern, Window) and self.pattern.ratios:
            return "the CPU kernels take no rpb on a call that was traced for a GPU's finer queries"
        if (dtype := operands["query"].dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the CPU kernels take float32, bfloat16 or float16, and the inputs are {dtype}"
        for name, x in operands.items():
            if max(x.shape, default=0) >= 2**30:
                return (
                    f"{name} has shape {x.shape}, and the CPU kernels take axes shorter than 2^30"
                )
        return extension.why_not_loaded()


class CpuRows(RowsAsBand):
    platform, terms, refusal, band_type = Cpu.platform, Cpu.terms, Cpu.refusal, Cpu

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        found = super().forward(operands, results)
        return found._replace(out=_with_means(operands, operands["value"], found.out))

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        found, (_, _, d_out, *_) = super().backward(operands, *given), given
        if "value" in found:
            found["value"] = _with_means(operands, d_out, found["value"])
        return found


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
        of_queries = min(max(pairs // _COLUMNS_OF_A_JOB, 1), _MOST_JOBS)
        return _LINE, 1, self.batch_of_copy if rows_are_keys else of_queries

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


def _with_means(operands: Operands, source: Array, found: Array) -> Array:
    """Few calls have a row that is masked whole, and the others skip this."""
    if (mask := operands.get("key_mask")) is None:
        return found
    with_means = functools.partial(mean_in_empty_rows, mask, source)
    return jnp.asarray(jax.lax.cond(mask.any(-1).all(), lambda x: x, with_means, found))


def _held_as(dtype: jnp.dtype, in_slots: bool = False) -> jnp.dtype:
    """The kernels read no float16, and bfloat16 only in vectors."""
    widened = dtype == jnp.float16 or (in_slots and dtype == jnp.bfloat16)
    return jnp.dtype(jnp.float32) if widened else dtype
