"""Indexed attention on a GPU: known lists go to the flash kernels, and any others are gathered."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.backends.cuda import records
from jax_na._attention.backends.cuda.arguments import PassCall
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.backends.cuda.launcher import CudaLauncher
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.functions.blocks import PARTIAL, Blocks
from jax_na._attention.functions.remains import Functions
from jax_na._attention.native.launcher import Given
from jax_na._attention.patterns import lists
from jax_na._attention.results import Results
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstInts,
    ConstWords,
    Record,
    Uint32,
    pointer,
    pointer_to,
    size_of,
)
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import UNIT, Divisor, Vectors
from jax_na._runtime.custom_call import next_power_of_two
from jax_na._transform.operation import HINT, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_NAMESPACE = "jax_na::attention::lists"
_THREADS = 256
_RESIDENT = {"forward": 3, "query_gradient": 2, "key_gradient": 2}
_SHORTEST_CHUNK, _CHUNKS_TO_FILL = 128, 4096


class Rows(Record, namespace=_NAMESPACE):
    count: Uint32  # batch items times tokens times heads
    tokens: Divisor
    heads: Divisor


class Lists(Record, namespace=_NAMESPACE):
    neighbors: ConstInts  # [batch or 1, queries, length]
    is_shared: Uint32
    queries: Uint32
    keys: Uint32
    length: Divisor
    members: Divisor  # the query heads of a key head
    batch_of_copy: Divisor


class Statistics(Record, namespace=_NAMESPACE, alignment=16):
    """A query's weights are exp(logit - shift) * inverse, and delta is out . d_out - d_lse."""

    shift: float
    inverse: float
    delta: float
    seed: Uint32


class Gradients(Record, namespace=_NAMESPACE):
    d_out: Vectors
    d_lse: ConstFloats  # or null for zeros
    statistics: Annotated[Address | None, pointer_to(Statistics)]  # [tokens, heads]
    d_query: Vectors
    d_key: Vectors
    d_value: Vectors
    d_slots: Annotated[Address | None, pointer("void")]  # or null


class Sorted(Record, namespace=_NAMESPACE):
    """The lists' entries in the order of their keys. Each item has one more key, for no key."""

    keys: ConstWords
    entries: ConstWords  # their places in `Lists.neighbors`
    starts: ConstWords  # of each key's
    chunk: Divisor  # entries
    chunks: Uint32  # whole ones, of a batch item
    sums: Annotated[Address | None, pointer("void")]  # [batch, chunks, key heads, lanes]


class ListCall(PassCall):
    family = "lists"

    def __init__(self, name: str, launcher: "ListLauncher") -> None:
        super().__init__(name, launcher, launcher.problem(Pass.FORWARD), 0)
        self.neighbors, (queries, keys) = launcher.neighbors, self.problem.lengths()
        self.lists = Lists(
            self.call.read(self.neighbors, jnp.int32),
            len(self.neighbors) == 1,
            queries,
            keys,
            Divisor.of(self.neighbors.shape[2]),
            Divisor.of(self.heads.heads // self.heads.kv_heads),
            Divisor.of(launcher.batch_of_copy),
        )
        units = [x.shape[2] * self.dtype.itemsize // UNIT for x in self.given[1:3]]
        self.lanes = min(next_power_of_two(max(units)), 32)
        self.units = [-(-n // self.lanes) for n in units]  # of a lane: of a key, and of a value
        slots = self.given.slots
        self.prelude = records.ATTENTION.plus(
            Rows,
            Lists,
            Statistics,
            Gradients,
            Sorted,
            Element=self.problem.element.value,
            Slot="float" if slots is None else element_type(slots.dtype),
            kBiased=slots is not None,
            kCapped=self.problem.is_capped,
            kDrops=self.problem.has_dropout,
            kThreads=_THREADS,
            kLanes=self.lanes,
            kKeyUnits=self.units[0],
            kValueUnits=self.units[1],
            kFillsLanes=not any(n % self.lanes for n in units),
        )

    def launch(self, inputs: records.Inputs, arrays: Record) -> None:
        self._launch("forward", self.lists.queries, inputs, arrays)

    def backward(self, given: Given, wanted: Collection[str]) -> Operands:
        call, inputs = self.call, self.inputs(given)
        statistics = Shape((self.query_rows, size_of(Statistics) // 4), jnp.float32)
        arrays = Gradients(
            call.read_vectors(given.d_out, self.launcher.forward_results(())[0]),
            call.read(given.d_lse, jnp.float32, self.query_rows),
            call.workspace(statistics),
            call.write_vectors(self.given.query),
            call.write_vectors(self.given.key),
            call.write_vectors(self.given.value),
            call.write(self.launcher.flat_gradient("slots", wanted), zeroed=True),
        )
        self._launch("query_gradient", self.lists.queries, inputs, arrays)
        if set(wanted) - {"query"}:
            by_keys = self._sorted()
            for of_chunks, tokens in (True, by_keys.chunks), (False, self.lists.keys):
                self._launch("key_gradient", tokens, inputs, arrays, by_keys, kOfChunks=of_chunks)
        found = zip(("query", "key", "value", "slots"), self.run(), strict=True)
        return {name: x for name, x in found if name in wanted}

    def _sorted(self) -> Sorted:
        """One sort serves the whole batch. Chunks are long enough for their sums to be small."""
        neighbors, keys, call = self.neighbors.astype(jnp.uint32), self.lists.keys, self.call
        first_keys = (keys + 1) * jax.lax.broadcasted_iota(jnp.uint32, neighbors.shape, 0)
        numbers = (first_keys + jnp.minimum(neighbors, keys)).ravel()
        numbers, entries = jax.lax.sort_key_val(numbers, jnp.arange(len(numbers), dtype=jnp.uint32))
        every = jnp.arange(len(neighbors) * (keys + 1), dtype=jnp.uint32)
        starts = jnp.searchsorted(numbers, every, method="scan_unrolled").astype(jnp.uint32)
        of_item = len(numbers) // len(neighbors)
        chunk = max(_SHORTEST_CHUNK, of_item // max(keys // 4, _CHUNKS_TO_FILL))
        floats = self.lanes * sum(self.units) * UNIT // self.dtype.itemsize
        sums = Shape(
            (self.launcher.batch, of_item // chunk, self.heads.kv_heads, floats), jnp.float32
        )
        tables = (call.read(x, jnp.uint32) for x in (numbers, entries, starts))
        fields: Any = *tables, Divisor.of(chunk), of_item // chunk, call.workspace(sums)
        return Sorted(*fields)

    def _launch(self, name: str, tokens: int, *arguments: Record, **constants: Any) -> None:
        heads = self.heads.kv_heads if name == "key_gradient" else self.heads.heads
        if count := self.launcher.batch * tokens * heads:
            resident = _RESIDENT[name] if sum(self.units) <= 2 else 1
            kernel = self.prelude.plus(kResident=resident, **constants).kernel(
                f"attention/lists/{name}"
            )
            rows = Rows(count, Divisor.of(tokens), Divisor.of(heads))
            self.call.launch(
                kernel, -(-count * self.lanes // _THREADS), rows, self.lists, *arguments
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListLauncher(CudaLauncher):
    neighbors: Array

    def forward(self, results: Collection[str]) -> Results:
        return ListCall("forward", self).forward(set(results) - {HINT})

    def backward(self, given: Given, wanted: Collection[str]) -> Operands:
        return ListCall("backward", self).backward(given, wanted)


class CudaLists(Cuda):
    pattern: Any
    terms = Cuda.terms | {"neighbors"}

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if not self.pattern.known and (count := operands["neighbors"].size) >= 2**31:
            return f"the lists have {count} entries, and the kernels index 2^31"
        return super().why_not(operands, wanted)

    def why_no_tangent(self, operands: Operands, varied: Sequence[str]) -> str | None:
        if not self.pattern.known:
            return "the kernels that gather have no tangent"
        return super().why_no_tangent(operands, varied)

    def launcher(self, operands: Operands, with_ranges: bool = False) -> CudaLauncher:
        launcher = super().launcher(operands, with_ranges)
        if not self.pattern.known:
            return ListLauncher(**vars(launcher), neighbors=operands["neighbors"])
        squares = lists.as_squares(self.pattern.known)
        assert squares
        kinds = np.uint8(PARTIAL) * (squares[0].numbers > 0)
        score = dataclasses.replace(self.score, functions=Functions(blocks=Blocks()))
        values = {"blocks": jnp.asarray(kinds[None, None])}
        return dataclasses.replace(launcher, score=score, values=values, squares=squares)
