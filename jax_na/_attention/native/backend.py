"""Brings a window, a band or lists into the form that a `Launcher` takes, and its results back."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.functions.names import ORIGINS, OWNERS
from jax_na._attention.native import few_queries, ranges, shared_slots
from jax_na._attention.native.launcher import Given, Heads, Inputs, Launcher
from jax_na._attention.patterns import slots
from jax_na._attention.patterns.axes import Axis, BandAxis, DenseAxis, RangeAxis
from jax_na._attention.patterns.band import BAND_TERMS, PER_PAIR, Band
from jax_na._attention.patterns.lists import Lists
from jax_na._attention.patterns.window import Window
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, RowSums
from jax_na._attention.score import KERNEL_TERMS, PARAMETERS, VECTORS
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import AUX_REMAINDER, HINT, REMAINDER, Operands, among
from jax_na._transform.packing import PACKED

Array = jax.Array

# The operands whose names differ in `Inputs`.
_ADDITIONAL = {"additional_keys": "additional_key", "additional_values": "additional_value"}


class NativeBackend(Backend[Window | Band | Lists]):
    terms = KERNEL_TERMS | BAND_TERMS
    refusal = "the fused kernels take no {}"
    takes_any_scale = True
    has_row_sums = True

    launcher_type: ClassVar[type[Launcher]]

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        return why_symbolic(operands) or _why_too_many_slots(operands, wanted)

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        may_fold = isinstance(self.pattern, Band) and not self.score.functions.arguments
        fold = few_queries.choose_fold(operands, self.tiles_at_once) if may_fold else None
        launcher = self.launcher(operands, with_ranges=bool(fold))
        found = few_queries.forward(launcher, fold, results) if fold else launcher.forward(results)
        rows = operands["query"].shape[:-1]
        found = found.with_vectors(lambda x: restore(x, (*rows, operands["value"].shape[-1])))
        return found.with_scalars(lambda x: x.reshape(rows))

    def flat_results(self, operands: Operands, out: Array, lse: Array) -> Results:
        """Returns what the forward pass has given, as a `Launcher` takes it."""
        found = Results(out, lse, operands.get(AUX_REMAINDER), operands.get(REMAINDER))
        return found.with_vectors(self.flatten).with_scalars(lambda x: jax.lax.collapse(x, 0, -1))

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        own = dict(operands)
        if "slot_bias" in wanted:  # whose gradient the kernels write for each query
            batch = 1 if self.sums_shared_slots(operands) else len(lse)
            if (items := shared_slots.items_at_once(operands)) < batch:
                backward = functools.partial(NativeBackend.backward, self, wanted=wanted)
                return shared_slots.in_pieces(backward, operands, (out, lse, d_out, d_lse), items)
            sizes = operands["slot_bias"].shape[lse.ndim :]
            own["slot_bias"] = jnp.broadcast_to(
                operands["slot_bias"], (batch, *lse.shape[1:], *sizes)
            )
        window = dataclasses.replace(self.launcher(own).varying(wanted), heavy_keys=own.get(HINT))
        d_lse = None if d_lse is None else jax.lax.collapse(d_lse, 0, -1)
        given = Given.of(self.flat_results(operands, out, lse), self.flatten(d_out), d_lse)

        names = [({"slot_bias": "slots"} | _ADDITIONAL).get(name, name) for name in wanted]
        known = *Inputs._fields, "bias", ROW_SUMS, *window.varied
        flat = window.backward(given, [name for name in names if name in known])
        flat |= {full: flat.pop(name) for full, name in _ADDITIONAL.items() if name in flat}
        if window.is_packed:
            flat[PACKED] = flat.pop("query")

        found: dict[str, Any] = {}
        if ROW_SUMS in wanted:
            found[ROW_SUMS] = RowSums.of(flat.pop(ROW_SUMS), operands["key"], lse.shape)
        if "slot_bias" in wanted:
            each = flat.pop("slots").reshape(own["slot_bias"].shape)
            found["slot_bias"] = sum_to(operands["slot_bias"].shape, each)
        return found | {name: restore(x, operands[name].shape) for name, x in flat.items()}

    def sums_shared_slots(self, operands: Operands) -> bool:
        """Whether its kernels sum a bias's gradient over a batch that shares the bias."""
        return False

    @property
    def tiles_at_once(self) -> int:
        """How many tiles of 128 rows it takes to keep the machine busy."""
        return 1

    def launcher(self, operands: Operands, with_ranges: bool = False) -> Launcher:
        axes, visible = self._axes(operands, with_ranges), operands.get("additional_key_mask")
        given, lengths = self.flat_vectors(operands, visible), operands.get("grid_lengths")
        if (codes := _key_codes(operands.get("additional_seeds"), visible)) is not None:
            given["additional_codes"] = codes.ravel()
        heads, kv_heads = operands["query"].shape[-2], operands["key"].shape[-2]
        packed = Heads(heads, kv_heads, heads, heads + kv_heads) if PACKED in operands else None
        parameters = {name: operands[name] for name in PARAMETERS if name in operands}
        if self.score.scale is not None:
            copies = max(map(len, parameters.values()), default=1)
            parameters["scale"] = jnp.full(copies, self.score.scale, jnp.float32)
        parameters["scale"] = parameters["scale"].reshape(len(parameters["scale"]), -1)
        codes = _key_codes(operands.get("key_seeds"), operands.get("key_mask"))
        codes = None if codes is None else jnp.broadcast_to(codes, operands["key"].shape[:-2])
        inputs = Inputs(
            **given, **parameters, key_codes=codes, query_seeds=operands.get("query_seeds")
        )
        if (terms := slots.terms_of(operands)) is not None:
            origins = slots.slot_origins(terms, operands["query"].shape[:-1], axes, lengths)
            inputs = inputs._replace(slot_origins=origins, slots=terms)
        of_keys = {}
        if isinstance(self.pattern, Band) and isinstance(axes[2], RangeAxis):
            inputs = inputs._replace(**ranges.of_rows(operands, self.pattern, False))
            of_keys = ranges.of_rows(operands, self.pattern, True)
        settings = axes, self.score, self.machine
        options: Any = {
            "some_heads": packed,
            "hides_keys": "key_mask" in operands,
            "lengths": lengths,
        }
        options["values"] = among(operands, OWNERS) | among(operands, ("blocks", *ORIGINS))
        return self.launcher_type(
            *settings, inputs, **options, of_keys=of_keys, pairs=among(operands, PER_PAIR)
        )

    def flat_vectors(self, arrays: Operands, additional_key_mask: Array | None) -> Operands:
        """Returns the vectors among the operands or their tangents, by the names of `Inputs`."""
        found = {name: arrays.get(PACKED, arrays[name]) for name in VECTORS}
        for full in filter(arrays.__contains__, _ADDITIONAL):
            x, visible = arrays[full], additional_key_mask
            found[_ADDITIONAL[full]] = (
                x if visible is None else jnp.where(visible[..., None, None], x, 0)
            )
        return {name: self.flatten(x) for name, x in found.items()}

    def flatten(self, x: Array) -> Array:
        """Turns [batch, ..., heads, dim] into [tokens, heads, dim], as the kernels read it."""
        return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])

    def _axes(self, operands: Operands, with_ranges: bool) -> tuple[Any, ...]:
        if isinstance(self.pattern, Window):
            return self.pattern.axes
        length, keys = operands["query"].shape[1], operands["key"].shape[1]
        if isinstance(self.pattern, Lists):
            return Axis(), Axis(), DenseAxis(length, keys)
        if (blocks := self.score.functions.blocks) and len(blocks.size) > 1:
            return (Axis(), *map(DenseAxis, *blocks.grids(operands)))[-3:]
        if with_ranges or ranges.needs_ranges(operands, self.pattern):
            return Axis(), Axis(), RangeAxis(length, keys)
        if self.pattern.is_full:
            return Axis(), Axis(), DenseAxis(length, keys)
        left, right = (length if n is None else n for n in (self.pattern.left, self.pattern.right))
        return Axis(), Axis(), BandAxis(length, left, right)


def _key_codes(seeds: Array | None, visible: Array | None) -> Array | None:
    if visible is None:
        return seeds
    return jnp.where(visible, jnp.uint32(1) if seeds is None else seeds, 0)


def restore(x: Array, shape: Sequence[int]) -> Array:
    """Undoes `NativeBackend.flatten`."""
    return (x[..., : shape[-1]] if x.ndim > 1 else x).reshape(shape)


def _why_too_many_slots(operands: Operands, wanted: Sequence[str]) -> str | None:
    """A bias's gradient has an entry for each query and slot of some batch items at first."""
    if (terms := slots.terms_of(operands)) is None:
        return None
    count = terms.size
    if "slot_bias" in wanted:
        count = max(
            count, shared_slots.items_at_once(operands) * shared_slots.slots_of_an_item(operands)
        )
    return (
        f"there are {count} slots, and the kernels index 2^32"
        if count > shared_slots.MOST_SLOTS
        else None
    )
