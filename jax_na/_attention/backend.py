"""What the engine asks of a backend."""

import abc
import dataclasses
from collections.abc import Collection, Sequence
from typing import ClassVar, Generic, TypeVar

import jax

from jax_na._attention.machine import Machine
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.results import Results
from jax_na._attention.score import Score
from jax_na._transform.operation import Operands

Array = jax.Array
AnyPattern = TypeVar("AnyPattern", bound=Pattern)


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC, Generic[AnyPattern]):
    """Computes one call on one device. The operands are as `KernelPair` describes them.

    All backends agree on the output and the log-sum-exp, so the backward of one can follow the
    forward of another.
    """

    pattern: AnyPattern
    score: Score
    machine: Machine

    platform: ClassVar[str] = "cuda"
    # Those of `Score.terms` that it computes. The engine refuses any other with `refusal`.
    terms: ClassVar[frozenset[str]]
    refusal: ClassVar[str]
    # Whether it takes a traced, zero or negative scale. If not, the engine scales the query.
    takes_any_scale: ClassVar[bool] = False
    # Whether its backward corrects the query's gradient, and gives `ROW_SUMS` if they are wanted.
    has_row_sums: ClassVar[bool] = False

    @abc.abstractmethod
    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        """Returns why it cannot give the gradients in `wanted`, or the forward pass if that is
        empty.

        Only the shapes and dtypes of the operands may be read.
        """

    @abc.abstractmethod
    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        """Gives at least those of `RESULTS` that are named. "aux" is the log-sum-exp."""

    @abc.abstractmethod
    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        """Returns a gradient for each name in `wanted`, and perhaps for others."""

    def why_no_tangent(self, operands: Operands, varied: Sequence[str]) -> str | None:
        """Like `why_not`, for tangents of the operands in `varied`. A backend may have none."""
        return "these kernels have no tangent"

    def tangent(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        """Returns the tangents of the output and the log-sum-exp, except for the sinks' share."""
        raise NotImplementedError
