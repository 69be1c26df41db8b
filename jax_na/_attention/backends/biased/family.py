"""What the backend asks of the kernels for one generation of cards."""

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import ClassVar

import jax

from jax_na._attention.backends.biased.problem import Problem
from jax_na._runtime.device import Card


class Pass(enum.StrEnum):
    FORWARD = enum.auto()
    QUERY_GRADIENT = enum.auto()
    KEY_GRADIENT = enum.auto()
    BIAS_GRADIENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    problem: Problem
    card: Card

    name: ClassVar[str]  # in the names of its custom calls

    @abc.abstractmethod
    def plan(self, kind: Pass) -> Sequence[int]:
        """The words of its `struct Plan`."""

    @abc.abstractmethod
    def bias(self, kind: Pass) -> jax.Array:
        """The bias in the layout that a pass reads."""

    @abc.abstractmethod
    def sums(self) -> jax.ShapeDtypeStruct:
        """What the bias pass writes: for each part of the summands, an array like its bias."""

    @abc.abstractmethod
    def gradient(self, sums: jax.Array) -> jax.Array:
        """From the sum of the parts to [items, heads, queries, keys], with any padding.

        A token axis that shares the bias has one tile's entries first.
        """
