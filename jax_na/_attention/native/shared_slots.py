"""Sums the gradient of a bias that the batch shares over a few items at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.score import PARAMETERS
from jax_na._runtime.custom_call import varying_like
from jax_na._transform.operation import Operands

Array = jax.Array

MOST_SLOTS = 2**32 - 2  # that the kernels can index
# The gradients for each query and slot may take so many times the query's bytes, plus so many.
_QUERIES, _BYTES = 1, 32 << 20


def slots_of_an_item(operands: Operands) -> int:
    rows, bias = operands["query"].shape[:-1], operands["slot_bias"]
    return math.prod((*rows[1:], *bias.shape[len(rows) :]))


def items_at_once(operands: Operands) -> int:
    """Returns a divisor of the batch. Parameters that differ within the batch keep it whole."""
    query, bias, slots = operands["query"], operands["slot_bias"], slots_of_an_item(operands)
    room = (_QUERIES * query.size * query.dtype.itemsize + _BYTES) // bias.dtype.itemsize
    most = max(min(max(room, bias.size), MOST_SLOTS) // slots, 1)
    if any(len(operands[name]) > 1 for name in PARAMETERS if name in operands):
        return len(query)
    return max(n for n in range(1, min(most, len(query)) + 1) if len(query) % n == 0)


def in_pieces(
    backward: Callable[..., Operands],
    operands: Operands,
    given: Sequence[Any],
    items: int,
) -> Operands:
    """Calls backward(operands, *given) on so many batch items at a time."""
    batch = len(operands["query"])

    def has_batch(name: str) -> bool:
        return name not in PARAMETERS and len(operands[name]) == batch

    def of_piece(first: Any) -> Operands:
        def cut(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, first, items)

        own = {name: cut(x) if has_batch(name) else x for name, x in operands.items()}
        return backward(own, *jax.tree.map(cut, given))

    def add_piece(piece: Any, sums: Operands) -> Operands:
        return {
            name: jax.lax.dynamic_update_slice_in_dim(sums[name], x, piece * items, 0)
            if has_batch(name)
            else sums[name] + x.astype(jnp.float32)
            for name, x in of_piece(piece * items).items()
        }

    names = jax.eval_shape(of_piece, 0)
    zeros = {
        name: jnp.zeros(
            operands[name].shape, operands[name].dtype if has_batch(name) else jnp.float32
        )
        for name in names
    }
    sums = jax.lax.fori_loop(0, batch // items, add_piece, varying_like(operands, zeros))
    return {name: x.astype(operands[name].dtype) for name, x in sums.items()}
