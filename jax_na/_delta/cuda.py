"""Sizes the workspaces of the kernels of csrc/delta, and calls them."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._delta.packing import CHUNK, chunk_count
from jax_na._runtime.custom_call import call_kernel, or_empty, round_up
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_too_large
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

# These mirror csrc/delta/params.h.
_WIDEST_KEY = 128
_VALUE_SLAB = 32
_CHUNK_TERMS_BYTES = 7 * 4 * CHUNK + 30 * 512
SCAN_CHANNELS = 64  # of the value, for each block
_WIDE_CHANNEL_GATES_BYTES = 124 * 1024  # of shared memory, for the gradients with keys over 64

_FLOATS = ("query", "key", "value", "g", "beta", "state")


class Mode(enum.Enum):
    """Of the forward pass, by its handler's name."""

    CHUNKED = "forward"
    TOKEN_BY_TOKEN = "recurrence"
    STEP = "step"


def why_not(operands: Operands, card: Card | str, backward: bool = False) -> str | None:
    if isinstance(card, str):
        return card
    value, key_dim = operands["value"], operands["key"].shape[-1]
    if value.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 or bfloat16, and the inputs are {value.dtype}"
    if key_dim > _WIDEST_KEY or key_dim % 8 or value.shape[-1] % 8:
        return (
            f"the head sizes are {key_dim} and {value.shape[-1]}; the kernels take multiples of 8, "
            f"and keys of at most {_WIDEST_KEY}"
        )
    is_wide = _gates_channels(operands) and key_dim > 64
    if backward and is_wide and card.shared_bytes < _WIDE_CHANNEL_GATES_BYTES:
        return (
            "the gradient of a gate for each channel of a key over 64 needs more shared memory "
            f"than the {card.name} has"
        )
    return why_too_large("value", value.shape, max(key_dim, value.shape[-1]), 2)


@dataclasses.dataclass(frozen=True)
class Launcher:
    mode: Mode
    scale: float
    qk_l2norm: bool
    card: Card
    forks: bool = dataclasses.field(default=False, kw_only=True)  # as in `DeltaRule`

    def with_terms(self, operands: Operands) -> Operands:
        """Adds what each chunk contributes, whatever state it meets."""
        if "terms" in operands:
            return operands
        return operands | {"terms": self._call("terms", operands, [_terms(operands)], [])[0]}

    def forward(self, operands: Operands, _results: Any) -> tuple[Array, Array]:
        results = [_like(operands["value"]), _like(operands["state"])]
        more: list[Array] = []
        options = {}
        if self.mode is Mode.CHUNKED:
            more = [self.with_terms(operands)["terms"]]
        if self.mode is Mode.STEP:
            more = [operands["slots"], operands["initial_slots"]]
            results += self._state_copies(operands)
            options = {"input_output_aliases": {_FLOATS.index("state"): 1}}
        out, final, *_ = self._call(self.mode.value, operands, results, more, options)
        return out, final

    def backward(
        self,
        operands: Operands,
        _out: Array,
        _final: Array,
        d_out: Array,
        d_final: Array | None,
        _wanted: Sequence[str],
    ) -> Operands:
        """Recomputes the states. XLA may keep the forward pass's terms, which are the same."""
        key_dim, value_dim = operands["state"].shape[-2:]
        row_bytes = 2 * round_up(value_dim, _VALUE_SLAB)
        history = [row_bytes * round_up(key_dim, 64), row_bytes * CHUNK] * 2
        results = [_like(operands[name]) for name in _FLOATS]
        results += [_for_chunks(operands, size) for size in history]
        more = [self.with_terms(operands)["terms"], d_out, or_empty(d_final)]
        return dict(zip(_FLOATS, self._call("backward", operands, results, more), strict=False))

    def maps(self, operands: Operands, d_out: Array | None = None) -> list[Array]:
        """The `A`, `B` and `C` of split.py for each sequence. `C` is empty without `d_out`."""
        b = _like(operands["state"])
        a = Shape((*b.shape[:-1], b.shape[-2]), b.dtype)
        c = Shape((0,), b.dtype) if d_out is None else b
        return self._call("maps", operands, [a, b, c], [operands["terms"], or_empty(d_out)])

    def _state_copies(self, operands: Operands) -> list[Shape]:
        """The workspaces of `struct Paging`."""
        batch, sequences = operands["initial_slots"].shape
        flags = Shape((batch, sequences * self.forks), jnp.int32)
        return [Shape((*flags.shape, *operands["state"].shape[2:]), jnp.float32), flags]

    def _call(
        self,
        name: str,
        operands: Operands,
        results: Sequence[Shape],
        more: Sequence[Array],
        options: Any = None,
    ) -> list[Array]:
        card, scale = self.card, np.float32(self.scale).view(np.int32)
        words = [self.qk_l2norm, card.shared_bytes, card.processors, card.is_hopper, scale]
        given = *(operands[n] for n in _FLOATS), or_empty(operands.get("offsets"), jnp.int32), *more
        settings = np.array(words, np.int32)
        return call_kernel(
            f"jax_na_delta_{name}", results, *given, options=options, settings=settings
        )


def _like(x: Array) -> Shape:
    return Shape(x.shape, x.dtype)


def _gates_channels(operands: Operands) -> bool:
    return operands["g"].shape[-1] > 1


def _terms(operands: Operands) -> Shape:
    key_dim = round_up(operands["key"].shape[-1], 64)
    for_channels = (3 * CHUNK * 2 + 4) * key_dim + 10 * 512
    return _for_chunks(operands, _CHUNK_TERMS_BYTES + for_channels * _gates_channels(operands))


def _for_chunks(operands: Operands, size: int) -> Shape:
    """So many bytes for each chunk and head."""
    batch, length, heads, _ = operands["value"].shape
    return Shape((batch, chunk_count(length, operands.get("offsets")), heads, size), jnp.uint8)
