"""The pattern of dense attention: a band around the diagonal, cut short by lengths."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.patterns.pattern import Pattern
from jax_na._transform.operation import Labels, Operands

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Band(Pattern):
    """Query `i` sees keys `i - left` to `i + right`. None is no bound; causal is `right == 0`."""

    left: int | None = None
    right: int | None = None

    @staticmethod
    def of(window: tuple[int, int] | None, is_causal: bool, queries: int, keys: int) -> "Band":
        """Drops bounds that are known to hide nothing."""
        left, right = window or (None, None)
        if is_causal:
            right = min(right or 0, 0)

        def bound(side: int | None, length: int) -> int | None:
            return side if side is None or is_symbolic(length) or side < length - 1 else None

        return Band(bound(left, queries), bound(right, keys))

    @property
    def may_be_empty(self) -> bool:
        """A negative side leaves out the query's own position."""
        return min(self.left or 0, self.right or 0) < 0

    @property
    def token_labels(self) -> Labels:
        return (None,)

    def describe(self, operands: Operands) -> list[str]:
        found = [f"{operands['key'].shape[1]} keys"]
        found += [name for name in ("bias", "mask") if name in operands]
        found += ["lengths"] * has_lengths(operands) + ["dropout"] * ("keep" in operands)
        if self != Band():
            found.append(
                "causal" if self == Band(None, 0) else f"window ({self.left}, {self.right})"
            )
        return found

    def can_share(self, name: str) -> bool:
        return name in ("bias", "mask")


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


def in_use(operands: Operands) -> dict[str, Array]:
    """For "query", "key" and "value", False where lengths or the mask make a token padding.

    Each is broadcastable to [batch, tokens, heads]. An array without such tokens is left out.
    """
    found: dict[str, list[Array]] = {"query": [], "key": []}
    for name, other, summed in (("query", "key", 3), ("key", "query", 2)):
        _, tokens, heads, _ = operands[name].shape
        if (own := operands.get(f"{name}_lengths")) is not None:
            found[name].append(jnp.arange(tokens).reshape(1, -1, 1) < own.reshape(-1, 1, 1))
        if (others := operands.get(f"{other}_lengths")) is not None:
            found[name].append(others.reshape(-1, 1, 1) > 0)
        if (mask := operands.get("mask")) is not None:
            used = mask.any(summed).swapaxes(1, 2)
            if used.shape[2] > heads:  # a key head serves a group of query heads
                used = used.reshape(*used.shape[:2], heads, used.shape[2] // heads).any(3)
            found[name].append(used)
    used_by = {name: functools.reduce(jnp.logical_and, x) for name, x in found.items() if x}
    return used_by | ({"value": used_by["key"]} if "key" in used_by else {})


def without_padding(
    operands: Operands, names: Collection[str] = ("query", "key", "value")
) -> Operands:
    """Padding may hold anything, but a weight of zero does not cancel a NaN. So this zeroes it."""
    used = {name: x for name, x in in_use(operands).items() if name in names}
    return operands | {name: jnp.where(x[..., None], operands[name], 0) for name, x in used.items()}
