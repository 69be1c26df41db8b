"""Which keys a query sees in dense attention. Every route takes its meaning from here."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_na._core.operation import Operands

Array = jax.Array

# Below this, float32 cannot tell a row's logits apart: every key's bias is a stand-in for -inf,
# such as -1e9. Such a row averages its values, as in jax.nn, and passes on no gradient.
LOWEST_LIVE_LSE = -(2.0**24)


@dataclasses.dataclass(frozen=True)
class Band:
    """Query `i` sees keys `i - left` to `i + right`. None is no bound; causal is `right == 0`."""

    left: int | None = None
    right: int | None = None

    @staticmethod
    def of(window: tuple[int, int] | None, is_causal: bool, queries: int, keys: int) -> "Band":
        """Drops bounds that hide nothing."""
        left, right = window or (queries, keys)
        right = 0 if is_causal else right
        return Band(left if left < queries - 1 else None, right if right < keys - 1 else None)


def has_lengths(operands: Operands) -> bool:
    return "query_lengths" in operands or "key_lengths" in operands


def visible(operands: Operands, band: Band, positions: Array) -> Array | None:
    """Broadcastable to [batch, heads, queries at `positions`, keys]; None if all are visible."""
    query = positions.reshape(1, 1, -1, 1)
    key = jnp.arange(operands["key"].shape[1]).reshape(1, 1, 1, -1)
    conditions = [operands["mask"]] if "mask" in operands else []
    if band.left is not None:
        conditions.append(key >= query - band.left)
    if band.right is not None:
        conditions.append(key <= query + band.right)
    for name, position in (("query_lengths", query), ("key_lengths", key)):
        if name in operands:
            conditions.append(position < operands[name].reshape(-1, 1, 1, 1))
    return functools.reduce(jnp.logical_and, conditions) if conditions else None
