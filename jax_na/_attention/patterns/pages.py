"""The pattern of paged attention: each sequence's last tokens see its keys, which lie in pages.

| Operand | Shape |
|---|---|
| "query" | [batch, queries, heads, dim] |
| "key", and "value" unless that is the key's first channels | [pages, page size, kv heads, dim] |
| "page_table" | [batch, sequences of an item, most pages] |
| "key_lengths", and the `SIDES` that are traced | [batch, sequences of an item] |
| "first_queries", if the one item has its sequences packed | [1, sequences + 1] |
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.band import FAR
from jax_na._attention.patterns.sequence import SIDES
from jax_na._transform.operation import Labels, Operands

Array = jax.Array

SMALLEST_PAGE = 16
# For the stored keys and the stored values: a scalar, or else an array [kv heads].
SCALES = (("key_scale", "key_scales"), ("value_scale", "value_scales"))
LABELS: Mapping[str, Labels] = {
    **dict.fromkeys(("key", "value"), (None, None, "kv_heads", None)),
    "page_table": ("batch", None, None),
    **dict.fromkeys(("key_lengths", "first_queries", *SIDES), ("batch", None)),
    **{names[0]: () for names in SCALES},
    **{names[1]: ("kv_heads",) for names in SCALES},
}


@dataclasses.dataclass(frozen=True)
class Pages:
    """The static part of a paged call. The sides are as in a `Band`."""

    left: int | None = None
    right: int | None = 0
    value_dim: int | None = None  # if the values are the keys' first channels
    is_batch_invariant: bool = False

    def out_size(self, operands: Mapping[str, Any]) -> int:
        return self.value_dim or int(operands["value"].shape[-1])

    def sides(self, operands: Operands, sequence: Array) -> list[Array | int]:
        """Returns how far these sequences' tokens see to the left and to the right."""
        return [
            operands[name].ravel()[sequence] if name in operands else FAR if side is None else side
            for name, side in zip(SIDES, (self.left, self.right), strict=True)
        ]


class Runs(NamedTuple):
    """For each sequence: where its new tokens lie among all, and where in the sequence."""

    first: Array
    tokens: Array
    position: Array  # of the first; tokens at negative positions are padding

    @classmethod
    def of(cls, operands: Operands, tokens: int) -> "Runs":
        """`tokens` is how many an item has."""
        lengths = operands["key_lengths"].ravel()
        bounds = jnp.arange(len(lengths) + 1, dtype=jnp.int32) * tokens
        bounds = operands.get("first_queries", bounds).ravel()
        return cls(bounds[:-1], jnp.diff(bounds), lengths.clip(0, FAR) - jnp.diff(bounds))

    def of_tokens(self, total: int) -> tuple[Array, Array]:
        """Returns each token's sequence and its position there, or a negative one."""
        token = jnp.arange(total, dtype=jnp.int32)
        sequence = jnp.searchsorted(self.first[1:], token, "right", method="compare_all")
        within = token - self.first[sequence]
        is_inside = (within >= 0) & (within < self.tokens[sequence])
        return sequence.astype(jnp.int32), jnp.where(
            is_inside, self.position[sequence] + within, -1
        )


def places(pool: Array, table: Array, sequence: Array, position: Array) -> tuple[Array, Array]:
    """Returns the index of these tokens in the pool. Its page is past the last if there is none."""
    pages, size = pool.shape[:2]
    page = table.at[sequence, position // size].get(mode="fill", fill_value=-1)
    return jnp.where((position >= 0) & (page >= 0), page, pages), position % size
