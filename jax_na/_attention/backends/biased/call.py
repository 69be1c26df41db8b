"""Puts the arrays of a pass into the records of the biased kernels, and launches it."""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jax_na._attention.backends.biased import records
from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.problem import as_bits, padded_tokens
from jax_na._attention.backends.biased.records import PADDING, TILE
from jax_na._attention.dropout import Dropout
from jax_na._attention.row_sums import SUMMARY_WORDS
from jax_na._attention.score import VECTORS, Score
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import Divisor, ForwardArrays, Vectors
from jax_na._runtime.custom_call import pad_head_size, round_up
from jax_na._transform.operation import REMAINDER, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct


class PassCall:
    """One pass as one custom call.

    Its results have the leading axes of `operands`, and head sizes padded to a multiple of 8.
    """

    def __init__(self, family: Family, kind: Pass, score: Score, operands: Operands) -> None:
        self.family, self.kind, self.problem = family, kind, family.problem
        self.call = Call(f"jax_na_biased_{family.name}_{kind}", family.card)
        given = (operands[name] for name in VECTORS)
        self.query, self.key, self.value = (pad_head_size(x, x.shape[-1]) for x in given)
        self.out = Shape((*self.query.shape[:-1], self.value.shape[-1]), self.query.dtype)
        self.lse = Shape(self.out.shape[:-1], jnp.float32)
        rows, heads, queries, _ = self.problem.pairs
        self.statistics = Shape((rows, heads, 2, round_up(queries, PADDING)), jnp.float32)
        self.record = self._record(score)

    def forward(self, results: Collection[str]) -> list[Array]:
        call, empty = self.call, Shape((0,), self.out.dtype)
        arrays = ForwardArrays(
            call.write_vectors(self.out),
            call.write(self.lse if "aux" in results else Shape((0,), jnp.float32)),
            call.write_vectors(self.out if REMAINDER in results else empty),
        )
        self.family.launch(call, self.kind, self.record, arrays)
        if self.problem.averages_empty_rows or self.family.lets_padding_reach_empty_rows:
            self._fill_empty_rows(self.record.value, arrays)
        return call.run()

    def query_pass(
        self, vectors: Sequence[Array | None], lse: Array, d_lse: Array | None, reports: bool
    ) -> list[Array]:
        """Takes d_out, out and its remainder. Returns dQ, the statistics and the summaries."""
        call = self.call
        d_out, out, remainder = (call.read_vectors(x, self.out) for x in vectors)
        d_query, statistics = call.write_vectors(self.query), call.write(self.statistics)
        arrays = records.QueryArrays(
            d_out,
            statistics,
            out,
            remainder,
            call.read(lse, jnp.float32, self.lse.size),
            call.read(d_lse, jnp.float32, self.lse.size),
            d_query,
            call.write(Shape((*self.lse.shape, SUMMARY_WORDS * reports), jnp.int32)),
        )
        self.family.launch(call, self.kind, self.record, arrays)
        return call.run()

    def key_pass(self, d_out: Array, statistics: Array) -> list[Array]:
        arrays = records.KeyArrays(
            **vars(self._backward(d_out, statistics)),
            d_key=self.call.write_vectors(self.key),
            d_value=self.call.write_vectors(self.value),
        )
        self.family.launch(self.call, self.kind, self.record, arrays)
        if self.problem.averages_empty_rows:
            self._fill_empty_rows(arrays.d_out, ForwardArrays(arrays.d_value))
        return self.call.run()

    def bias_pass(self, d_out: Array, statistics: Array) -> Array:
        sums, queries, keys = self.family.sums(), self.record.queries, self.record.keys
        arrays = records.BiasArrays(
            **vars(self._backward(d_out, statistics)),
            sums=self.call.write(sums),
            is_float32=sums.dtype == jnp.float32,
            parts=sums.shape[0],
            heads=Divisor.of(queries.heads // self.record.bias_heads),
            query_tiles=Divisor.of(queries.tiles // queries.bias_tiles),
            key_tiles=Divisor.of(keys.tiles // keys.bias_tiles),
            summands=self.problem.summands,
        )
        self.family.launch(self.call, self.kind, self.record, arrays)
        return self.call.run()[0]

    def _backward(self, d_out: Array, statistics: Array) -> records.Backward:
        return records.Backward(
            self.call.read_vectors(d_out, self.out),
            self.call.read(statistics, jnp.float32, self.statistics.size),
        )

    def _fill_empty_rows(self, source: Vectors, to: ForwardArrays) -> None:
        if self.problem.used:
            prelude = records.BIASED.plus(Element=element_type(self.out.dtype))
            kernel = prelude.kernel("attention/biased/empty_rows")
            self.call.launch(kernel, math.prod(self.problem.pairs[:2]), self.record, source, to)

    def _record(self, score: Score) -> records.Problem:
        call, problem, given = self.call, self.problem, self.problem.operands
        rows, heads, *tokens = problem.pairs
        items, bias_heads, *own = problem.bias.shape
        owns_keys, bias = self.kind is Pass.KEY_GRADIENT, self.family.bias(self.kind)
        queries, keys = map(_side, tokens, (heads, problem.key_heads), own, self.family.bias_sizes)
        seeds: list[Array | None] = [None, None]
        if "query_seeds" in given:
            seeds = [*map(padded_tokens, (given["query_seeds"].swapaxes(1, 2), given["key_seeds"]))]
        assert score.scale is not None and score.scale > 0
        return records.Problem(
            averages_empty_rows=problem.averages_empty_rows,
            items=items,
            rows=rows // items,
            bias_heads=bias_heads,
            term_heads=problem.key_terms.shape[1],
            queries=queries,
            keys=keys,
            group=Divisor.of(heads // problem.key_heads),
            scale=score.scale,
            dropout=Dropout.at(score.dropout_rate),
            query=call.read_vectors(self.query, self.query),
            key=call.read_vectors(self.key, self.key),
            value=call.read_vectors(self.value, self.value),
            bias=call.read(
                bias, bias.dtype, items * bias_heads * queries.bias_size * keys.bias_size
            ),
            key_terms=call.read(problem.key_terms, jnp.float32),
            bounds=call.read(problem.bounds(owns_keys), jnp.int32, 4 * rows),
            visible=self._bits(problem.visible, owns_keys),
            kept=self._bits(given.get("keep"), owns_keys),
            query_seeds=call.read(seeds[0], jnp.uint32, rows * heads * queries.padded),
            key_seeds=call.read(seeds[1], jnp.uint32, rows * keys.padded),
        )

    def _bits(self, x: Array | None, owns_keys: bool) -> records.PairBits | None:
        if x is None:
            return None
        bits = as_bits(x.swapaxes(2, 3) if owns_keys else x)
        return records.PairBits(self.call.read(bits, jnp.uint32), *bits.shape[:4])


def _side(tokens: int, heads: int, of_bias: int, bias_size: int) -> records.Side:
    tiles, shares_bias = -(-tokens // TILE), of_bias == 1
    padded, bias_tiles = round_up(tokens, PADDING), 1 if shares_bias else tiles
    return records.Side(tokens, padded, heads, shares_bias, tiles, bias_tiles, bias_size)
