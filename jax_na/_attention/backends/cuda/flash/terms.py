"""Lists a pass's terms. Each is a type in csrc/attention/terms, and perhaps a record for it."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash import blocks, masks, records, rpb
from jax_na._attention.backends.cuda.flash.plan import Plan, skips_masked_boxes
from jax_na._attention.backends.cuda.flash.records import Term
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import ExactSums
from jax_na._attention.functions.names import ORIGINS
from jax_na._attention.native.launcher import Launcher
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import TensorMap
from jax_na._runtime.cuda.source import element_type
from jax_na._runtime.cuda.vectors import Divisor
from jax_na._runtime.custom_call import round_up
from jax_na._transform.operation import Operands, among

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Terms:
    call: Call
    launcher: Launcher
    problem: Problem
    plan: Plan
    tangents: Operands
    rpb_sums: ExactSums | None = None
    d_bias: records.BiasGradient | None = None

    def __iter__(self) -> Iterator[Term]:
        problem, inputs = self.problem, self.launcher.inputs
        if problem.has_rpb:
            yield self._rpb()
        if self._stages_bias:
            given = self._with_tangent("bias", self.launcher.pairs["bias"])
            entry, matrix = element_type(given[0].dtype), self.bias_matrix(given)
            if problem.hides_keys and not (problem.rows_are_keys or self._hides_columns):
                matrix = dataclasses.replace(matrix, of_keys=self._key_bounds(given[0].dtype))
            name = f"PairBias<{entry}, {len(given)}, {str(bool(matrix.of_keys)).lower()}>"
            yield Term("pair_bias", name, {"bias": matrix})
            if self.d_bias:
                yield Term(
                    "own_bias_gradient", f"OwnBiasGradient<{entry}>", {"d_bias": self.d_bias}
                )
        if self._hides_columns or problem.additional_keys:
            yield Term("key_mask", "KeyMask")
        if inputs.column_segments is not None:
            yield Term("segments", "Segments")
        if problem.has_dropout:
            yield Term("dropout", "HashedDropout")
        if self.launcher.squares:
            numbers, words = self.launcher.squares[problem.rows_are_keys]
            arrays = self.call.read(numbers, jnp.int32), self.call.read(words, jnp.uint32)
            yield Term(
                "tiled_mask",
                "MaskInTiles",
                {"tiled_mask": records.TiledMask(*arrays, *numbers.shape)},
            )
        for name, bits in self._bits.items():
            kind = "PairMask" if name == "mask" else "DropoutMask"
            planes = records.Planes.of(self.call, bits)
            yield Term("pair_mask", f"{kind}<&TermArguments::{name}>", {name: planes})

    @property
    def masks_pairs(self) -> bool:
        """Whether a term may hide pairs inside the windows."""
        has_masks = "mask" in self.launcher.pairs or bool(self.problem.functions.masks)
        return self._hides_columns or has_masks or self.problem.has_squares

    def occupancy(self) -> records.Occupancy | None:
        problem, box, functions = self.problem, self.plan.extents.box, self.problem.functions
        extents = self.plan.extents._replace(box=masks.sorted_extents(problem, box))
        found = [*among(self._bits, ["mask"]).values()]
        sorts_keys = problem.hides_keys and blocks.is_line(problem) and skips_masked_boxes(problem)
        found += [self._by_rows(self._visible_keys)] if sorts_keys else []
        kinds = [masks.kinds_of_array(x, extents) for x in found]
        if functions.blocks:
            kinds.append(masks.kinds_of_blocks(problem, extents, self.launcher.values))
        if not kinds:
            return None
        is_unsorted = functions.mask and (functions.list or not functions.blocks)
        knows_every_mask = not is_unsorted and (sorts_keys or not self._hides_columns)
        boxes, bits = (
            [-(-problem.lengths(a)[1] // n) for a, n in enumerate(x)] for x in (box, extents.box)
        )
        words = masks.occupancy(kinds, math.prod(bits), knows_every_mask)
        sizes = words.shape[2], math.prod(boxes), [*map(Divisor.of, boxes)]
        return records.Occupancy(records.Planes.of(self.call, words), *sizes)

    def bias_matrix(self, given: Sequence[Array]) -> records.BiasMatrix:
        problem, block = self.problem, self.plan.block
        items, heads, *tokens = problem.bias
        of_block = block[:2][:: -1 if problem.rows_are_keys else 1]
        queries, keys = (own if n == 1 else n for n, own in zip(tokens, of_block, strict=True))
        spread = (jnp.broadcast_to(x, (items, heads, queries, keys)) for x in given)
        padded = (jnp.pad(x, [(0, 0)] * 3 + [(0, -keys % 8)]) for x in spread)
        arrays = [self.call.read(x, given[0].dtype) for x in padded]
        line = round_up(keys, 8) * problem.bias_bytes
        maps = [
            TensorMap(
                address,
                (line // 2, queries, heads, items, 1),
                [*itertools.accumulate((line, queries, heads, items), operator.mul)],
                (blocks.bias_pitch(problem) // 2, of_block[0], 1, 1, 1),
                128 if problem.bias_bytes == 2 else 0,
            )
            for address in arrays
            if address and blocks.uses_wgmma(problem)
        ]
        shared = tokens[0] == 1, tokens[1] == 1
        return records.BiasMatrix(maps, arrays, heads, queries, round_up(keys, 8), *shared)

    def _key_bounds(self, dtype: Any) -> records.Planes:
        """Returns the key mask as `PairBias` takes it, in whole boxes."""
        visible = self._visible_keys
        visible = jnp.pad(
            visible, [(0, 0)] * 3 + [(0, -visible.shape[3] % self.plan.block.columns)]
        )
        return records.Planes.of(self.call, jnp.where(visible, jnp.nan, -jnp.inf).astype(dtype))

    @property
    def _hides_columns(self) -> bool:
        """Beside a bias a key mask goes into that, unless a score function could undo it."""
        as_bias = self._stages_bias and not self.problem.functions.score
        return self.problem.hides_keys and not (self.problem.rows_are_keys or as_bias)

    @property
    def _stages_bias(self) -> bool:
        return bool(self.problem.bias) and self.problem.kind is not Pass.BIAS_GRADIENT

    @property
    def _visible_keys(self) -> Array:
        codes = self.launcher.inputs.key_codes
        assert codes is not None
        return codes.reshape(self.launcher.batch, 1, 1, -1) != 0

    @functools.cached_property
    def _bits(self) -> Operands:
        given = among(self.launcher.pairs, ("mask", "keep"))
        return {
            n: masks.as_bits(self._by_rows(x), self.plan.block.columns) for n, x in given.items()
        }

    def _by_rows(self, pairs: Array) -> Array:
        return pairs.swapaxes(2, 3) if self.problem.rows_are_keys else pairs

    def _with_tangent(self, name: str, x: Array) -> list[Array]:
        return [x, *among(self.tangents, [name]).values()]

    def _rpb(self) -> Term:
        problem, given = self.problem, self.launcher.inputs.rpb
        assert given is not None
        # The patch kernels keep it in base 2, and a huge logit must round alike in both.
        most = jnp.finfo(jnp.float32).max
        in_base_2 = jnp.where(
            jnp.isinf(given), given, (given * math.log2(math.e)).clip(-most, most)
        )
        arrays = self._with_tangent("rpb", in_base_2 * math.log(2))
        entries = problem.copies * problem.heads * problem.rpb_size
        addresses = [self.call.read(x, jnp.float32, entries) for x in arrays]
        name, lead = f"Rpb<{len(arrays)}>", None
        if self.rpb_sums:
            has_slopes = str(not problem.functions.only_adds).lower()
            name = "DifferentiatedRpb" if self.plan.sums_rpb else f"AtomicRpb<{has_slopes}>"
        if ORIGINS[0] in (values := self.launcher.values):
            lead = self.call.read(values[ORIGINS[1]][:1] - values[ORIGINS[0]][:1], jnp.int32)
        plan = rpb.record(problem, *self.plan.extents[:2], self.plan.sums_rpb)
        plan = dataclasses.replace(plan, arrays=addresses, sums=self.rpb_sums, lead=lead)
        return Term("rpb", name, {"rpb": plan})
