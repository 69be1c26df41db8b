"""The backend of the kernels in csrc/attention/triangle, and their layout of the bias."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.patterns.rows import Rows, bias_without_padding
from jax_na._attention.softmax import in_base_2
from jax_na._runtime.custom_call import call_kernel, pad_head_size
from jax_na._runtime.device import Card
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._transform.operation import Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct

# These mirror csrc/attention/triangle/params.h.
_WIDEST_HEAD = 64
_PADDING = 128

_START_OF_A_SQUARE = 4  # in rows: loading the bias and storing its gradient
_WORKSPACE_BYTES = 32 << 20  # for the bias's partial gradients, besides the query's size


def to_fragments(bias: Array) -> Array:
    """Cuts [batch, heads, own, other] into padded 16 x 16 fragments, in the registers' order."""
    missing = -bias.shape[-1] % _PADDING
    steps = (bias.shape[-1] + missing) // 16
    padded = jnp.pad(bias, [(0, 0), (0, 0), (0, missing), (0, missing)])
    return padded.reshape(-1, steps, 2, 8, steps, 2, 4, 2).transpose(0, 1, 4, 5, 3, 6, 2, 7)


def from_fragments(fragments: Array, shape: Sequence[int]) -> Array:
    side, tokens = 16 * fragments.shape[1], shape[-1]
    padded = fragments.transpose(0, 1, 6, 4, 2, 3, 5, 7).reshape(-1, side, side)
    return padded[:, :tokens, :tokens].reshape(shape)


def _square(operands: Operands) -> tuple[int, int]:
    """The side of a block's square in the bias pass, and the blocks on a multiprocessor."""
    dim = max(operands[name].shape[-1] for name in ("query", "value"))
    vector_bytes = (32 if dim <= 32 else 64) * operands["query"].dtype.itemsize
    return 128 if vector_bytes == 64 else 64, 2 if vector_bytes == 128 else 1


def choose_parts(operands: Operands, card: Card) -> int:
    """Into how many runs the bias pass cuts the rows, so that its blocks fill the card evenly."""
    query, (side, resident) = operands["query"], _square(operands)
    batch, rows, tokens, heads, _ = query.shape
    squares, slots = batch * heads * (-(-tokens // side)) ** 2, card.processors * resident
    part_bytes = 4 * batch * heads * (tokens + -tokens % _PADDING) ** 2
    room = (query.size * query.dtype.itemsize + _WORKSPACE_BYTES) // part_bytes

    def time(parts: int) -> int:
        return -(-squares * parts // slots) * (-(-rows // parts) + _START_OF_A_SQUARE)

    return min(range(1, max(min(rows, room, slots), 1) + 1), key=time)


class Triangle(Backend[Rows]):
    terms = frozenset({"bias", "key_mask"})
    refusal = "the triangle kernels take no {}"

    @property
    def card(self) -> Card:
        assert isinstance(self.machine.card, Card)
        return self.machine.card

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if isinstance(self.machine.card, str):
            return self.machine.card
        query, value = operands["query"], operands["value"]
        if reason := why_not_dtype(query) or why_symbolic(operands):
            return reason
        dim = max(query.shape[-1], value.shape[-1])
        if dim > _WIDEST_HEAD:
            return f"the head size is {dim}, and the kernels take at most {_WIDEST_HEAD}"
        return why_too_large("query", query.shape, dim, query.dtype.itemsize)

    def forward(self, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        value = operands["value"]
        results = [_padded(value), Shape(value.shape[:-1] if with_lse else (0,), jnp.float32)]
        out, lse = self._call("forward", operands, results)
        return out[..., : value.shape[-1]], lse if with_lse else None

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        query, bias = operands["query"], operands["bias"]
        batch, rows, tokens, heads, _ = query.shape
        out, d_out = (pad_head_size(x, x.shape[-1]) for x in (out, d_out))
        statistics_shape = batch * rows, heads, 2, tokens + -tokens % _PADDING
        results = [_padded(query), Shape(statistics_shape, jnp.float32)]
        found: Operands = {}
        found["query"], statistics = self._call(
            "query_gradient", operands, results, d_out, out, lse
        )
        if "key" in wanted or "value" in wanted:
            results = [_padded(operands["key"]), _padded(operands["value"])]
            found["key"], found["value"] = self._call(
                "key_gradient", operands, results, d_out, statistics
            )
        found = {name: x[..., : operands[name].shape[-1]] for name, x in found.items()}
        if "bias" in wanted:
            fragments = jax.eval_shape(to_fragments, bias[:, 0]).shape
            results = [
                Shape((choose_parts(operands, self.card), math.prod(fragments)), jnp.float32)
            ]
            (sums,) = self._call("bias_gradient", operands, results, d_out, statistics)
            found["bias"] = from_fragments(sums.sum(0).reshape(fragments), bias.shape).astype(
                bias.dtype
            )
        return found

    def _call(
        self, name: str, operands: Operands, results: Sequence[Shape], *more: Array
    ) -> list[Array]:
        vectors = [operands[name] for name in ("query", "key", "value")]
        bias = in_base_2(bias_without_padding(operands["bias"], operands.get("key_mask"))[:, 0])
        fragments = to_fragments(bias.swapaxes(2, 3) if name == "key_gradient" else bias).ravel()
        mask = operands.get("key_mask", jnp.ones(vectors[0].shape[:3], bool))
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % _PADDING)])
        terms = jnp.where(mask, jnp.float32(0), -jnp.inf)
        words = [self.machine.exact_float32, "key_mask" in operands, self.card.shared_bytes]
        settings = np.array([*words, np.float32(self.score.scale).view(np.int32)], np.int32)
        given = *(pad_head_size(x, x.shape[-1]) for x in vectors), fragments, terms, *more
        return call_kernel(f"jax_na_triangle_{name}", results, *given, settings=settings)


def _padded(x: Array) -> Shape:
    return Shape((*x.shape[:-1], x.shape[-1] + -x.shape[-1] % 8), x.dtype)
