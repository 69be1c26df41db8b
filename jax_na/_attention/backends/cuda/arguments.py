"""Puts the arrays of a pass into the records of the patch and flash kernels."""

import abc
import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda import records
from jax_na._attention.backends.cuda.problem import Problem
from jax_na._attention.dropout import Dropout
from jax_na._attention.native.launcher import ADDITIONAL, Given, Launcher
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._attention.score import VECTORS
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address, Record, size_of
from jax_na._runtime.cuda.vectors import UNIT, ForwardArrays, Vectors
from jax_na._runtime.custom_call import or_empty
from jax_na._transform.operation import HINT, Operands, among

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_ROUNDING_THREADS = 128


class PassCall(abc.ABC):
    """One pass as one custom call. A subclass launches its family's kernels.

    Every size follows from the axes and the heads, so an array of another size is refused.
    """

    family: ClassVar[str]

    def __init__(self, name: str, launcher: Launcher, problem: Problem, pairs: float) -> None:
        """`pairs` is how many the kernels compute for one head of one batch item."""
        self.problem = problem
        self.given = launcher.inputs._replace(
            **self.padded(among(launcher.inputs._asdict(), (*VECTORS, *ADDITIONAL)))
        )
        self.launcher = dataclasses.replace(launcher, inputs=self.given)
        self.call = Call(
            f"jax_na_{self.family}_{name}",
            problem.card,
            problem.visible_share(pairs),
            UNIT >> problem.has_half_units,
        )
        self.heads, self.dtype = launcher.heads, self.given.query.dtype
        self.queries = launcher.batch * launcher.queries
        self.keys = launcher.batch * math.prod(axis.key_length for axis in launcher.axes)
        self.query_rows = self.queries * self.heads.heads
        self.rpb_entries = problem.copies * problem.heads * problem.rpb_size
        self._rounded: dict[records.ExactSums, Address | None] = {}

    @property
    def channel_step(self) -> int:
        """The kernels read heads of a multiple of so many channels."""
        return 4 if self.problem.has_half_units else 8

    def padded(self, arrays: Any) -> Any:
        """Pads the vectors in a tree of arrays to a multiple of `channel_step`."""

        def pad(x: Array) -> Array:
            missing = -x.shape[-1] % self.channel_step if x.ndim == 3 else 0
            return jnp.pad(x, [(0, 0), (0, 0), (0, missing)]) if missing else x

        return jax.tree.map(pad, arrays)

    @abc.abstractmethod
    def launch(self, inputs: records.Inputs, arrays: Record) -> None:
        """Adds the launches of this call's pass."""

    def forward(self, results: Collection[str]) -> Results:
        call, (out, *lse, remainder) = self.call, self.launcher.forward_results(results)
        written: Any = call.write_vectors(out), *map(call.write, lse), call.write_vectors(remainder)
        heavy_keys = call.write(lse[0]) if HINT in results else None
        self.launch(
            self.inputs(None), dataclasses.replace(ForwardArrays(*written), heavy_keys=heavy_keys)
        )
        return Results(*call.run())

    def tangent(self, found: Results, tangents: Operands) -> list[Array]:
        """Returns the tangents of the output and the log-sum-exp."""
        call, (out, lse, *_) = self.call, self.launcher.forward_results(["aux"])
        given = records.Tangents(
            *self._vectors(tangents),
            call.read(tangents.get("rpb"), jnp.float32, self.rpb_entries),
            records.AdditionalKeys(self.launcher.additional_keys, *self._additional(tangents)),
        )
        arrays = records.TangentArrays(
            given,
            call.read_vectors(found.out, out),
            call.read_vectors(found.remainder, out),
            call.write_vectors(out),
            call.write(lse),
        )
        self.launch(self.inputs(found), arrays)
        return call.run()

    def query_gradient_arrays(
        self, given: Given, wanted: Collection[str], mean_channels: int = 0, additional: Any = None
    ) -> records.QueryGradientArrays:
        """`additional` is the type of `d_additional`."""
        call, out = self.call, self.launcher.forward_results(())[0]
        assert ROW_SUMS not in wanted or not self.launcher.additional_keys
        return records.QueryGradientArrays(
            call.read_vectors(given.out, out),
            call.read_vectors(given.remainder, out),
            call.read_vectors(given.d_out, out),
            call.read(given.d_lse, jnp.float32, self.query_rows),
            call.write_vectors(self.given.query),
            call.write(self._statistics),
            call.write(self.launcher.summaries(wanted, mean_channels)),
            # The kernels write the visible slots alone.
            call.write(self.launcher.flat_gradient("slots", wanted), zeroed=True),
            call.write(additional or Shape((0,), jnp.float32)),
        )

    def key_gradient_arrays(
        self, d_out: Array, statistics: Array, d_query: Array | None
    ) -> records.KeyGradientArrays:
        """A packed call completes `d_query` as its first result, and its second is empty."""
        d_key, d_value = self.launcher.key_pass_results()
        places = self.call.write(d_key, start=d_query), self.call.write(d_value)
        return records.KeyGradientArrays(
            *self.backward_sources(d_out, statistics), *self.key_gradients_at(*places)
        )

    def key_gradients_at(self, d_key: Address | None, d_value: Address | None) -> list[Vectors]:
        """Without a place of its own, dV lies in the same packed array as dK."""
        return [
            Vectors.of(d_key, self.given.key, self.heads.first_key, self.call.unit),
            Vectors.of(d_value or d_key, self.given.value, self.heads.first_value, self.call.unit),
        ]

    def backward_sources(self, d_out: Array, statistics: Array) -> tuple[Vectors, Address | None]:
        return (
            self.call.read_vectors(d_out, self.launcher.forward_results(())[0]),
            self.call.read(statistics, jnp.float32, self._statistics.size),
        )

    def exact_sums(self, count: int) -> records.ExactSums:
        """Makes room for sums that the launches add to, and that `run` rounds."""
        counters = Shape((records.EXACT_SUM_BINS * count, 2), jnp.uint32)
        sums = records.ExactSums(self.call.workspace(counters, zeroed=True), count)
        self._rounded[sums] = self.call.write(Shape((count,), jnp.float32))
        return sums

    def run(self) -> list[Array]:
        """Returns the results in the order in which they were added."""
        for sums, to in self._rounded.items():
            kernel = records.ATTENTION.kernel("attention/round_sums")
            blocks = -(-sums.count // _ROUNDING_THREADS)
            self.call.launch(kernel, blocks, sums, to, threads=_ROUNDING_THREADS)
        return self.call.run()

    def result(self, place: Address | records.ExactSums) -> Array:
        """Returns the array that `run` has left at this place."""
        address = self._rounded[place] if isinstance(place, records.ExactSums) else place
        assert address
        return self.call.results[address.buffer]

    def inputs(self, found: Given | Results | None, **written: Address | None) -> records.Inputs:
        """`found` is from the forward pass. `written` replaces "query", "key" or "slots"."""
        call, given, problem, score = self.call, self.given, self.problem, self.launcher.score
        slots, additional = or_empty(given.slots), self.launcher.additional_keys
        rows, columns = (self.queries, self.keys)[:: -1 if problem.rows_are_keys else 1]
        sharing = self.launcher.batch if problem.bakes_slots else 1  # items with equal origins
        origins = jax.tree.map(lambda x: x[: len(x) // sharing], given.slot_origins)
        terms = records.ScoreInputs(
            Dropout.at(score.dropout_rate),
            score.soft_cap or 0,
            given.scale.shape[1],
            call.read(given.scale, jnp.float32, problem.copies * given.scale.shape[1]),
            call.read(given.sinks, jnp.float32, problem.copies * problem.heads),
            call.read(given.key_codes, jnp.uint32, self.keys),
            call.read(given.query_seeds, jnp.uint32, self.query_rows),
            call.read(origins, jnp.uint32, self.query_rows // sharing),
            written.get("slots") or call.read(slots, slots.dtype),
            slots.size * slots.dtype.itemsize // self.query_rows,
        )
        codes = call.read(given.additional_codes, jnp.uint32, self.launcher.batch * additional)
        return records.Inputs(
            self.queries,
            *self.heads[:2],
            problem.copies,
            *self._vectors(given._asdict() | written),
            call.read(given.rpb, jnp.float32, self.rpb_entries),
            terms,
            records.AdditionalKeys(additional, *self._additional(given._asdict()), codes),
            records.Ranges(
                call.read(given.ranges, jnp.int32, 4 * rows),
                call.read(given.column_segments, jnp.int32, columns),
            ),
            call.read(found and found.lse, jnp.float32, self.query_rows),
            call.read(found and found.lse_remainder, jnp.float32, self.query_rows),
        )

    @property
    def _statistics(self) -> Shape:
        floats = size_of(records.QueryStatistics) // 4
        return Shape((self.heads.heads, self.queries, floats), jnp.float32)

    def _vectors(self, arrays: dict[str, Any]) -> tuple[Vectors, Vectors, Vectors]:
        """Describes the query, the key and the value, or their tangents."""

        def describe(name: str, tokens: int, first_head: int) -> Vectors:
            like = Shape((tokens, *getattr(self.given, name).shape[1:]), self.dtype)
            x = arrays[name]
            address = x if isinstance(x, Address) else self.call.read(x, self.dtype, like.size)
            return Vectors.of(address, like, first_head, self.call.unit)

        return (
            describe("query", self.queries, 0),
            describe("key", self.keys, self.heads.first_key),
            describe("value", self.keys, self.heads.first_value),
        )

    def _additional(self, arrays: dict[str, Any]) -> tuple[Vectors, Vectors]:
        leading = self.launcher.batch * self.launcher.additional_keys, self.heads.kv_heads
        key, value = (
            self.call.read_vectors(arrays.get(name), Shape((*leading, x.shape[2]), self.dtype))
            for name, x in zip(ADDITIONAL, (self.given.key, self.given.value), strict=True)
        )
        return key, value
