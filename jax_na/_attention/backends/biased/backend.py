"""The limits of the biased kernels, and the order of their passes."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.biased.call import PassCall
from jax_na._attention.backends.biased.family import Family, Pass
from jax_na._attention.backends.biased.problem import Problem
from jax_na._attention.backends.biased.records import TILE, WIDEST_HEAD
from jax_na._attention.backends.biased.sm80 import Sm80, bias_pass_bytes
from jax_na._attention.backends.biased.sm90 import Sm90
from jax_na._attention.patterns.band import BAND_TERMS, PAIR_TERMS, Band
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, RowSums
from jax_na._attention.score import VECTORS
from jax_na._runtime.cuda.vectors import kernel_dim
from jax_na._runtime.custom_call import pad_head_size
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import REMAINDER, Operands

Array = jax.Array

_LONGEST_ROW = 2**28
_MOST_TILES = 2**30


class Biased(Backend[Band | Rows]):
    terms = BAND_TERMS | PAIR_TERMS | {"query_seeds", "key_seeds"}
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
        needed = bias_pass_bytes(kernel_dim(dim, itemsize) * itemsize)
        if "bias" in wanted and needed > card.shared_bytes:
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
        call = PassCall(self._family(operands), Pass.FORWARD, self.score, operands)
        found = Results(*call.forward(results))
        return found.with_vectors(lambda x: x[..., : operands["value"].shape[-1]])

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
        if isinstance(self.pattern, Band) and "query" in family.problem.used:
            lse = jnp.where(family.problem.used["query"], lse, -jnp.inf)  # or else it is the sink

        def call(kind: Pass) -> PassCall:
            return PassCall(family, kind, self.score, operands)

        vectors = d_out, out, operands.get(REMAINDER)
        vectors = jax.tree.map(lambda x: pad_head_size(x, x.shape[-1]), vectors)
        found: dict[str, Any] = {}
        found["query"], statistics, summaries = call(Pass.QUERY_GRADIENT).query_pass(
            vectors, lse, d_lse, ROW_SUMS in wanted
        )
        if "key" in wanted or "value" in wanted:
            found["key"], found["value"] = call(Pass.KEY_GRADIENT).key_pass(vectors[0], statistics)
        found = {name: x[..., : operands[name].shape[-1]] for name, x in found.items()}
        if ROW_SUMS in wanted:
            found[ROW_SUMS] = RowSums.of(summaries, operands["key"], lse.shape)
        if "bias" in wanted:
            sums = call(Pass.BIAS_GRADIENT).bias_pass(vectors[0], statistics)
            shape, bias = family.problem.bias.shape, operands["bias"]
            own, others = (TILE if n == 1 else n for n in shape[2:])
            each = family.gradient(sums[0] if len(sums) == 1 else sums.sum(0))[..., :own, :others]
            found["bias"] = sum_to(shape, each).astype(bias.dtype).reshape(bias.shape)
        return found

    def _family(self, operands: Operands) -> Family:
        card = self.machine.card
        assert isinstance(card, Card)
        takes_sm90 = card.is_hopper and operands["query"].dtype.itemsize == 2
        problem = Problem.of(self.pattern, operands)
        return (Sm90 if takes_sm90 else Sm80)(problem, card, self.machine.exact_float32)
