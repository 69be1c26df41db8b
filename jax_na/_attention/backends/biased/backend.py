"""The limits of the biased kernels, and the order of their passes."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.problem import PADDING, TILE, WIDEST_HEAD, Problem
from jax_na._attention.backends.biased.sm80 import Sm80, bias_pass_bytes
from jax_na._attention.backends.biased.sm90 import Sm90
from jax_na._attention.patterns.band import BAND_TERMS, PER_PAIR, Band
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, SUMMARY_WORDS, RowSums
from jax_na._attention.score import VECTORS
from jax_na._runtime.custom_call import call_kernel, or_empty, pad_head_size, round_up
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import REMAINDER, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

_LONGEST_ROW = 2**28
_MOST_TILES = 2**30


class Biased(Backend[Band | Rows]):
    terms = BAND_TERMS | PER_PAIR | {"key_mask", "query_seeds", "key_seeds"}
    refusal = "beside a bias, a mask or Flax's dropout, the fused kernels take no {}"
    has_row_sums = True

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if isinstance(card := self.machine.card, str):
            return card
        query, key, value = (operands[name] for name in VECTORS)
        if reason := why_not_dtype(query) or why_symbolic(operands):
            return reason
        dim, itemsize = max(query.shape[-1], value.shape[-1]), query.dtype.itemsize
        if dim > WIDEST_HEAD:
            return f"the head size is {dim}, and the biased kernels take at most {WIDEST_HEAD}"
        if "bias" in wanted and dim > 64 and bias_pass_bytes(128, itemsize) > card.shared_bytes:
            return (
                "this card lacks the shared memory for the bias's gradient at float32 heads over 64"
            )
        queries, keys = query.shape[-3], key.shape[-3]
        tiles = (
            query.size // max(queries * query.shape[-1], 1) * -(-queries // TILE) * -(-keys // TILE)
        )
        if max(queries, keys) > _LONGEST_ROW or tiles > _MOST_TILES:
            return "the biased kernels take 2^28 tokens in a row and 2^30 tiles of 64 x 64 at most"
        return why_too_large("query", query.shape, dim, itemsize) or why_too_large(
            "key", key.shape, dim, itemsize
        )

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        rows, size = operands["query"].shape[:-1], operands["value"].shape[-1]
        out = Shape((*rows, round_up(size, 8)), operands["query"].dtype)
        shapes = [out, Shape(rows if "aux" in results else (0,), jnp.float32)]
        shapes.append(out if REMAINDER in results else Shape((0,), out.dtype))
        found = Results(*self._call(self._family(operands), Pass.FORWARD, shapes))
        return found.with_vectors(lambda x: x[..., :size])

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        family = self._family(operands)
        rows, heads, queries, _ = family.problem.pairs
        if isinstance(self.pattern, Band) and "query" in family.problem.used:
            lse = jnp.where(family.problem.used["query"], lse, -jnp.inf)  # or else it is the sink
        vectors = d_out, out, or_empty(operands.get(REMAINDER))
        d_out, out, remainder = (pad_head_size(x, x.shape[-1]) for x in vectors)
        results = [
            _padded(operands["query"]),
            Shape((rows, heads, 2, round_up(queries, PADDING)), jnp.float32),
            Shape((*lse.shape, SUMMARY_WORDS * (ROW_SUMS in wanted)), jnp.int32),
        ]
        found: dict[str, Any] = {}
        found["query"], statistics, summaries = self._call(
            family, Pass.QUERY_GRADIENT, results, d_out, out, remainder, lse, or_empty(d_lse)
        )
        if "key" in wanted or "value" in wanted:
            results = [_padded(operands["key"]), _padded(operands["value"])]
            found["key"], found["value"] = self._call(
                family, Pass.KEY_GRADIENT, results, d_out, statistics
            )
        found = {name: x[..., : operands[name].shape[-1]] for name, x in found.items()}
        if ROW_SUMS in wanted:
            found[ROW_SUMS] = RowSums.of(summaries, operands["key"], lse.shape)
        if "bias" in wanted:
            (sums,) = self._call(family, Pass.BIAS_GRADIENT, [family.sums()], d_out, statistics)
            shape, bias = family.problem.bias.shape, operands["bias"]
            own, others = (TILE if n == 1 else n for n in shape[2:])
            each = family.gradient(sums[0] if len(sums) == 1 else sums.sum(0))[..., :own, :others]
            found["bias"] = sum_to(shape, each).astype(bias.dtype).reshape(bias.shape)
        return found

    def _family(self, operands: Operands) -> Family:
        card = self.machine.card
        assert isinstance(card, Card)
        takes_sm90 = card.is_hopper and operands["query"].dtype.itemsize == 2
        return (Sm90 if takes_sm90 else Sm80)(Problem.of(self.pattern, operands), card)

    def _call(
        self, family: Family, kind: Pass, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        problem = family.problem
        return call_kernel(
            f"jax_na_biased_{family.name}_{kind}",
            results,
            *problem.arrays(family.bias(kind), owns_keys=kind is Pass.KEY_GRADIENT),
            *more,
            settings=problem.settings(self.score, self.machine),
            plan=np.array(family.plan(kind), np.int32),
        )


def _padded(x: Array) -> Shape:
    return Shape((*x.shape[:-1], round_up(x.shape[-1], 8)), x.dtype)
