"""What the engine needs to know of every pattern."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import jax

from jax_na._attention.patterns.sequence import Ring
from jax_na._transform.operation import Labels, Operands, Split


class Pattern(abc.ABC):
    """Says which keys each query may see, before any mask. Subclasses are frozen dataclasses."""

    @property
    @abc.abstractmethod
    def token_labels(self) -> Labels:
        """Names the query's axes between the batch and the heads. None keeps an axis whole."""

    @property
    def key_labels(self) -> Labels:
        """Names the key's axes between the batch and the heads."""
        return self.token_labels

    @abc.abstractmethod
    def describe(self, operands: Operands) -> list[str]:
        """Returns phrases about the call, for `jax_na.explain`."""

    @property
    def manual_split(self) -> Split:
        """The axes that the caller's own shard_map has split."""
        return {}

    @property
    def ring(self) -> Ring | None:
        """The ring round which this shard passes its keys, if it must see all the other shards'."""
        return None

    def can_share(self, name: str) -> bool:
        """Whether this operand may have a batch of 1 beside a larger batch."""
        return False

    def exchange(self, operands: Operands, split: Split) -> Operands:
        """Adds to one shard's keys those of other shards that its queries see."""
        return operands

    def on_shards(self, split: Split) -> tuple[Sequence[Self], jax.Array | int]:
        """Returns the distinct patterns that the shards have, and the index of this shard's own."""
        return [self], 0

    def partial_over(self, split: Split) -> tuple[Any, ...]:
        """Returns the mesh axes whose shards have the same queries and each a part of the keys."""
        return ()
