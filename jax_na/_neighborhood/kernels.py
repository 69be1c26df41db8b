"""What the fused route asks of a platform's kernels."""

import abc
import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core.custom_call import call_kernel, or_empty
from jax_na._core.device import Card
from jax_na._core.operation import Operands
from jax_na._neighborhood.window import AnyAxis

Array = jax.Array
Shape = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the choice among kernels depends on, noted while tracing."""

    card: Card | str  # or why there is none
    forced: str | None = None  # see `choice.force_kernel`
    exact_float32: bool = False  # no TF32


class Pairs(NamedTuple):
    """`struct PairInputs` of csrc/neighborhood/pairs.h."""

    key_codes: Array | None = None
    query_seeds: Array | None = None
    slot_origins: Array | None = None
    slots: Array | None = None
    dropout_rate: float = 0.0


def why_too_many_slots(operands: Operands) -> str | None:
    """A bias counts at full size, which its gradient has at first."""
    if (terms := operands.get("bias", operands.get("mask"))) is None:
        return None
    rows = operands["query"].shape[:-1]
    count = math.prod((*rows, *terms.shape[len(rows) :])) if "bias" in operands else terms.size
    return f"there are {count} slots, and the kernels index 2^32" if count >= 2**32 - 1 else None


class Part(enum.IntEnum):
    """An unfused operation. Its value is `enum class Part` of the same header."""

    PRODUCTS = 0
    SUM_FOR_QUERIES = 1
    SUM_FOR_KEYS = 2


class QueryGradient(NamedTuple):
    query: Array
    statistics: Array  # for `key_gradient`
    slots: Array  # flat; empty unless asked for
    table: Array | None = None  # flat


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
    pairs: Pairs = dataclasses.field(default_factory=Pairs, kw_only=True)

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
        self,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        with_table: bool = False,
        with_slots: bool = False,
    ) -> QueryGradient:
        """For `with_slots`, no two queries may share their slots."""

    @abc.abstractmethod
    def key_gradient(
        self, d_out: Array, statistics: Array, with_table: bool
    ) -> tuple[Array, Array, Array | None]:
        """d_key, d_value, and the flat d_table if asked for."""

    @abc.abstractmethod
    def part(self, which: Part, keep_empty_slots: bool) -> Array:
        """New slots, or a new query or key, from the other two, times the scale."""

    def forward_results(self, with_lse: bool) -> list[Shape]:
        tokens, heads, _ = self.query.shape
        return [
            Shape((tokens, heads, self.value.shape[2]), self.query.dtype),
            Shape((tokens * with_lse, heads), "float32"),
        ]

    def slot_gradient(self, wanted: bool) -> Shape:
        slots = or_empty(self.pairs.slots)
        return Shape((slots.size * wanted,), slots.dtype)

    def operands(self, words: Any) -> dict[str, Array]:
        """`struct Operands` of xla_ffi/neighborhood_arguments.h."""
        given = {"query": self.query, "key": self.key, "value": self.value, "scale": self.scale}
        given |= {"words": jnp.asarray(words), "table": or_empty(self.table)}
        for name in ("key_codes", "query_seeds", "slot_origins"):
            given[name] = or_empty(getattr(self.pairs, name), jnp.uint32)
        return given | {"slots": or_empty(self.pairs.slots)}

    def attributes(self, plan: Any) -> dict[str, Any]:
        return {"plan": plan, "dropout_rate": np.float64(self.pairs.dropout_rate)}

    @staticmethod
    def call_part(
        target: str,
        operands: dict[str, Array],
        which: Part,
        keep_empty_slots: bool,
        workspaces: Sequence[Shape] = (),
        **attributes: Any,
    ) -> Array:
        written = ("slots", "query", "key")[which]
        results = [*workspaces, Shape(operands[written].shape, operands[written].dtype)]
        unread = ("value",) if keep_empty_slots else ("value", written)
        given = (x.ravel()[:0] if name in unread else x for name, x in operands.items())
        aliases = {list(operands).index(written): len(workspaces)} if keep_empty_slots else {}
        options = {"input_output_aliases": aliases}
        return call_kernel(
            target, results, *given, options=options, part=np.int32(which), **attributes
        )[-1]
