"""Launches a step: new queries against a cache, which is contiguous or lies in pages.

csrc/attention/flash/step.cuh describes its tiles. The lengths reach the kernel as they are.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda import records as shared
from jax_na._attention.backends.cuda.flash import blocks, kernels, records, sources
from jax_na._attention.backends.cuda.flash.blocks import Block
from jax_na._attention.backends.cuda.flash.functions import FunctionTerms
from jax_na._attention.backends.cuda.problem import Element, Pass, Problem
from jax_na._attention.dropout import Dropout
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.machine import Machine
from jax_na._attention.native.few_queries import hull_of
from jax_na._attention.patterns.axes import Axis, DenseAxis
from jax_na._attention.patterns.band import FAR, LENGTHS, Band
from jax_na._attention.patterns.pages import SCALES, Pages
from jax_na._attention.patterns.sequence import SIDES
from jax_na._attention.results import Results
from jax_na._attention.score import Score
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import WIDEST_SUMS, Divisor, ForwardArrays, Vectors, kernel_dim
from jax_na._runtime.custom_call import round_up
from jax_na._runtime.device import Card
from jax_na._transform.operation import RESULTS, Operands, among

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_FEWEST_KEYS = 256  # of a part
_TILE_BYTES = 64  # of a `StepTile`, at most


@dataclasses.dataclass(frozen=True)
class StepCall:
    """The operands are a band's or those of `Pages`. Their vectors have whole units of 16 bytes."""

    pattern: Band | Pages
    score: Score
    machine: Machine
    operands: Operands

    @property
    def members(self) -> int:
        """The heads that share a tile."""
        if self.score.differs_by_head(self.operands):
            return 1
        return int(self.operands["query"].shape[-2] // self.operands["key"].shape[-2])

    @property
    def sequences(self) -> int:
        lengths = self.operands.get("key_lengths")
        return len(self.operands["query"]) if lengths is None else lengths.size

    @property
    def keys(self) -> int:
        """The most keys that a sequence can have."""
        pages = self.operands["page_table"].shape[-1] if isinstance(self.pattern, Pages) else 1
        return int(pages * self.operands["key"].shape[-3])

    @property
    def is_batch_invariant(self) -> bool:
        return isinstance(self.pattern, Pages) and self.pattern.is_batch_invariant

    @property
    def is_decoding(self) -> bool:
        """Whether one group of rows holds a sequence of the mean length."""
        rows = math.prod(self.operands["query"].shape[:2]) * self.members
        return rows <= records.GROUP_ROWS * self.sequences

    def problem(self) -> Problem:
        query, card = self.operands["query"], self.machine.card
        assert isinstance(card, Card)
        batch, queries, heads, dim = query.shape
        values = self.pattern.out_size(self.operands)
        value_dim = kernel_dim(values, query.dtype.itemsize)
        dim = round_up(dim, 64) if dim > WIDEST_SUMS else kernel_dim(dim, query.dtype.itemsize)
        is_latent = isinstance(self.pattern, Pages) and bool(self.pattern.value_dim)
        return Problem(
            kind=Pass.FORWARD,
            axes=(Axis(), Axis(), DenseAxis(queries * self.members, self.keys)),
            batch=batch,
            heads=heads,
            kv_heads=self.operands["key"].shape[-2],
            kernel_dim=max(dim, value_dim),
            has_rpb=False,
            card=card,
            element=Element(element_type(query.dtype, self.machine.exact_float32)),
            hides_keys="key_mask" in self.operands,
            is_capped=bool(self.score.soft_cap),
            functions=self.score.functions,
            narrower_value=value_dim * (value_dim < dim),
            values_are_in_keys=is_latent and value_dim < dim,
        )

    def plan(self) -> Block | None:
        """Returns None if the card lacks the shared memory."""
        is_decoding = self.is_decoding and not self.is_batch_invariant
        return blocks.for_step(self.problem(), is_decoding)

    def forward(self, results: Collection[str]) -> Results:
        problem, block, query = self.problem(), self.plan(), self.operands["query"]
        assert block
        call, rows = Call("jax_na_flash_step", problem.card), query.shape[:-1]
        arrays = self._results(call.write, math.prod(rows), {"out", *results})
        step, tiles = self._step(call, problem, block)
        inputs = self._inputs(call)
        terms = [*FunctionTerms(call, problem, self._values(), {})]
        terms += [records.Term("key_mask", "KeyMask")] * problem.hides_keys
        box = Divisor.of(block.columns)
        axis = records.AxisPlan(0, 0, 1, 0, 0, 0, 0, 0, box, box, box, box)
        schedule = records.Schedule(
            [axis] * 3,
            tile_rows=block.rows,
            members=Divisor.of(problem.heads // problem.kv_heads),
            batch_of_copy=Divisor.of(len(query) // inputs.copies),
            tiles=tiles,
            step=step,
        )
        whole = kernels.call_record(
            sources.of_step(problem, inputs, self.operands["key"]), terms, arrays, schedule, inputs
        )
        is_float8 = self.operands["key"].dtype != query.dtype
        constants: Any = {
            "kIsStep": True,
            "kMasks": problem.hides_keys or bool(problem.functions.masks),
        }
        constants |= {"StoredElement": "Float8"} if is_float8 else {}
        prelude = kernels.prelude(problem, block, type(whole), constants)
        call.launch(kernels.pass_kernel(problem, prelude, terms), tiles, whole)
        if parts := step.most_parts * step.sets.by:
            call.launch(prelude.kernel("attention/flash/merge"), parts, step, arrays)
        found = Results(*call.run()).with_vectors(lambda x: x.reshape(*rows, -1))
        return found.with_scalars(lambda x: x.reshape(rows))

    def _results(self, add: Any, rows: int, names: Collection[str]) -> ForwardArrays:
        dtype, dim = self.operands["query"].dtype, self.pattern.out_size(self.operands)
        counts = [rows * (name in names) for name in RESULTS]
        out, remainder = (
            Shape((n, 1, round_up(dim, 16 // dtype.itemsize)), dtype) for n in counts[::3]
        )
        return ForwardArrays(
            Vectors.of(add(out), out),
            add(Shape((counts[1],), jnp.float32)),
            add(Shape((counts[2],), jnp.float32)),
            Vectors.of(add(remainder), remainder),
        )

    def _step(self, call: Call, problem: Problem, block: Block) -> tuple[records.Step, int]:
        """Also returns the most tiles that it can have."""
        operands, members, sequences = self.operands, self.members, self.sequences
        (batch, queries), sets = operands["query"].shape[:2], problem.heads // members
        tiles = batch * -(-queries * members // block.rows)
        tiles += sequences + 1 if "first_queries" in operands else 0
        left, right = (FAR if x is None else x for x in (self.pattern.left, self.pattern.right))
        span = min(self.keys, max(left + right + queries, 0))
        at_once = block.resident * problem.card.processors // sets
        most_parts = min(at_once, tiles * (span // _FEWEST_KEYS))
        if self.is_batch_invariant or min(most_parts, span // _FEWEST_KEYS) < 2:
            most_parts = 0
        rows_of_part = min(block.rows, queries * members)
        table, page_size = operands.get("page_table"), operands["key"].shape[-3]
        scales = ([*among(operands, names).values()] for names in SCALES)
        bounds: Any = {
            name: call.read(x, jnp.int32, sequences) for name, x in self._bounds().items()
        }
        step = records.Step(
            sequences,
            queries,
            self.keys,
            call.read(operands.get("first_queries"), jnp.int32, sequences + 1),
            **bounds,
            left=left,
            right=right,
            table=call.read(table, jnp.int32, sequences * self.keys // page_size),
            most_pages=self.keys // page_size,
            page_bits=page_size.bit_length() - 1,
            pages=operands["key"].shape[-4],
            scales=[
                records.Planes.of(call, x[0].reshape(1, -1, 1, 1)) if x else None for x in scales
            ],
            members=Divisor.of(members),
            sets=Divisor.of(sets),
            most_parts=most_parts,
            most_parts_of_a_key=1 / _FEWEST_KEYS,
            # The order matters if there are a few rounds of tiles.
            last_rank=4 if most_parts and at_once < tiles < 8 * at_once else 1,
            rows_of_part=rows_of_part,
            first_tiles=call.workspace(Shape((most_parts * sets, _TILE_BYTES), jnp.uint8)),
            of_parts=self._results(call.workspace, most_parts * sets * rows_of_part, RESULTS),
        )
        return step, sets * (tiles + most_parts)

    def _bounds(self) -> dict[str, Array | None]:
        """Returns each sequence's bounds, by the fields of `Step`.

        A key mask narrows the keys to the hull of the visible ones.
        """
        names = zip((*LENGTHS, "lefts", "rights"), (*LENGTHS, *SIDES), strict=True)
        found = {field: self.operands.get(name) for field, name in names}
        if (visible := self._visible_keys()) is None:
            return found | {"first_keys": None}
        first, end = hull_of(visible)
        return found | {
            "first_keys": first,
            "key_lengths": jnp.minimum(end, self.operands.get("key_lengths", end)),
        }

    def _visible_keys(self) -> Array | None:
        mask = self.operands.get("key_mask")
        return None if mask is None else jnp.broadcast_to(mask, (self.sequences, self.keys))

    def _inputs(self, call: Call) -> shared.Inputs:
        operands, (query, key) = self.operands, (self.operands[x] for x in ("query", "key"))
        sinks, scale = operands.get("sinks"), operands.get("scale")
        copies = max(map(len, among(operands, ("sinks", "scale")).values()), default=1)
        scale = jnp.full(copies, self.score.scale or 0, jnp.float32) if scale is None else scale
        visible = self._visible_keys()
        terms = shared.ScoreInputs(
            Dropout.at(0),
            self.score.soft_cap or 0,
            scale.size // copies,
            call.read(scale, jnp.float32),
            call.read(sinks, jnp.float32, copies * query.shape[-2]),
            None if visible is None else call.read(visible.astype(jnp.uint32), jnp.uint32),
        )
        value = operands.get("value", key)
        return shared.Inputs(
            math.prod(query.shape[:2]),
            query.shape[-2],
            key.shape[-2],
            copies,
            call.read_vectors(
                query, Shape((query.size // query.shape[-1], 1, query.shape[-1]), query.dtype)
            ),
            call.read_vectors(key, key),
            call.read_vectors(value, Shape((*key.shape[:-1], value.shape[-1]), key.dtype)),
            None,
            terms,
        )

    def _values(self) -> Operands:
        """Each head of a query counts as a token."""
        heads = self.operands["query"].shape[-2]

        def by_rows(x: Array) -> Array:
            x = jnp.broadcast_to(x, (*x.shape[:2], heads, x.shape[3]))
            return x.reshape(len(x), -1, 1, x.shape[3])

        values = among(self.operands, OWNERS)
        return {name: by_rows(x) if OWNERS[name] == "query" else x for name, x in values.items()}
