"""What the backend asks of the kernels for one generation of cards."""

import abc
import dataclasses
import enum
from typing import Any, ClassVar

import jax

from jax_na._attention.backends.biased import records
from jax_na._attention.backends.biased.problem import Problem
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.source import Prelude, element_type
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
    exact_float32: bool = False

    name: ClassVar[str]  # in the names of its custom calls
    lets_padding_reach_empty_rows: ClassVar[bool]  # in the forward pass

    @property
    def prelude(self) -> Prelude:
        """The type and the terms of the call. A kernel has no code for the others."""
        problem = self.problem
        return records.BIASED.plus(
            Element=element_type(problem.operands["query"].dtype, self.exact_float32),
            kHasPadding=bool(problem.used),  # a hidden key or a dead query, which may hold anything
            kBounded=problem.has_bounds,
            kMasked=problem.visible is not None,
            kDrops=problem.drops,
            kHasKeptBits="keep" in problem.operands,  # and no seeds
        )

    @abc.abstractmethod
    def launch(self, call: Call, kind: Pass, record: records.Problem, arrays: Any) -> None:
        """Adds the launch of a pass. `arrays` is that pass's record."""

    @property
    @abc.abstractmethod
    def bias_sizes(self) -> tuple[int, int]:
        """The queries and the keys of the bias in this family's layout."""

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
