"""Sizes the workspaces of the kernels of csrc/delta, and calls them."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._delta.packing import CHUNK, chunk_count
from jax_na._runtime.custom_call import call_kernel, or_empty
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_too_large
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

# These mirror csrc/delta/params.h.
_WIDEST_KEY = 128
_VALUE_SLAB = 32
_CHUNK_TERMS_BYTES = 7 * 4 * CHUNK + 30 * 512

_FLOATS = ("query", "key", "value", "g", "beta", "state")


class Mode(enum.Enum):
    """Of the forward pass, by its handler's name."""

    CHUNKED = "forward"
    TOKEN_BY_TOKEN = "recurrence"
    STEP = "step"


def why_not(operands: Operands, card: Card | str) -> str | None:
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
    return why_too_large("value", value.shape, max(key_dim, value.shape[-1]), 2)


@dataclasses.dataclass(frozen=True)
class Launcher:
    mode: Mode
    scale: float
    qk_l2norm: bool
    card: Card

    def forward(self, operands: Operands, _with_state: bool) -> tuple[Array, Array]:
        results = [_like(operands["value"]), _like(operands["state"])]
        more: list[Array] = []
        options = {}
        if self.mode is Mode.CHUNKED:
            results.append(_for_chunks(operands, _CHUNK_TERMS_BYTES))
        if self.mode is Mode.STEP:
            more = [operands["slots"], operands["has_state"]]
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
        """Recomputes the states, so the forward pass keeps nothing but its inputs."""
        key_dim, value_dim = operands["state"].shape[-2:]
        row_bytes = 2 * (value_dim + -value_dim % _VALUE_SLAB)
        history = [row_bytes * (64 if key_dim <= 64 else _WIDEST_KEY), row_bytes * CHUNK] * 2
        results = [_like(operands[name]) for name in _FLOATS]
        results += [_for_chunks(operands, size) for size in (_CHUNK_TERMS_BYTES, *history)]
        found = self._call("backward", operands, results, [d_out, or_empty(d_final)])
        return dict(zip(_FLOATS, found, strict=False))

    def _call(
        self,
        name: str,
        operands: Operands,
        results: Sequence[Shape],
        more: Sequence[Array],
        options: Any = None,
    ) -> list[Array]:
        words = [self.qk_l2norm, self.card.shared_bytes, np.float32(self.scale).view(np.int32)]
        given = *(operands[n] for n in _FLOATS), or_empty(operands.get("offsets"), jnp.int32), *more
        settings = np.array(words, np.int32)
        return call_kernel(
            f"jax_na_delta_{name}", results, *given, options=options, settings=settings
        )


def _like(x: Array) -> Shape:
    return Shape(x.shape, x.dtype)


def _for_chunks(operands: Operands, size: int) -> Shape:
    """So many bytes for each chunk and head."""
    batch, length, heads, _ = operands["value"].shape
    return Shape((batch, chunk_count(length, operands.get("offsets")), heads, size), jnp.uint8)
