"""What the fused route asks of a platform's kernels."""

import abc
import dataclasses
import math
from typing import ClassVar

import jax

from jax_na._core.device import Card
from jax_na._neighborhood.window import AnyAxis

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the choice among kernels depends on, noted while tracing."""

    card: Card | str  # or why there is none
    forced: str | None = None  # see `choice.force_kernel`


@dataclasses.dataclass(frozen=True)
class Kernels(abc.ABC):
    """One set of queries against one set of keys, as arrays [tokens, heads, dim].

    The batch consists of equal parts, the copies, each with a scale and a table of its own.
    """

    axes: tuple[AnyAxis, ...]
    machine: Machine
    query: Array
    key: Array
    value: Array
    table: Array | None  # float32 [copies, heads, ...]
    scale: Array  # float32 [copies]

    head_size_step: ClassVar[int] = 1  # head sizes are multiples of it

    @property
    def batch_of_copy(self) -> int:
        return len(self.query) // math.prod(x.length for x in self.axes) // len(self.scale)

    @property
    @abc.abstractmethod
    def patches_at_once(self) -> int:
        """About how many patches of 16 rows it takes to keep the machine busy."""

    @property
    def sums_table_by_keys(self) -> bool:
        """Whether to ask `key_gradient` for the table's gradient, and not `query_gradient`."""
        return False

    @abc.abstractmethod
    def forward(self, with_lse: bool) -> tuple[Array, Array]:
        """The output, and the log-sum-exp, which is empty unless asked for."""

    @abc.abstractmethod
    def query_gradient(
        self, out: Array, lse: Array, d_out: Array, d_lse: Array | None, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        """d_query, the statistics that `key_gradient` needs, and the flat d_table if asked for."""

    @abc.abstractmethod
    def key_gradient(
        self, d_out: Array, statistics: Array, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        """d_key, d_value, and the flat d_table if asked for."""

    def forward_results(self, with_lse: bool) -> list[jax.ShapeDtypeStruct]:
        tokens, heads, _ = self.query.shape
        return [
            jax.ShapeDtypeStruct((tokens, heads, self.value.shape[2]), self.query.dtype),
            jax.ShapeDtypeStruct((tokens * with_lse, heads), "float32"),
        ]
