"""The passes of the patch, flash and CPU kernels, and their order."""

import abc
import dataclasses
import enum
import itertools
import math
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_na._attention.functions.remains import Functions
from jax_na._attention.machine import Machine
from jax_na._attention.patterns import sized
from jax_na._attention.patterns.axes import AnyAxis, Axis, DenseAxis, FineAxis
from jax_na._attention.patterns.lists import Squares
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, SUMMARY_WORDS
from jax_na._attention.score import Score
from jax_na._runtime.custom_call import or_empty
from jax_na._transform.operation import AUX_REMAINDER, REMAINDER, WITHOUT_HINT, Operands

Array = jax.Array
Shape = jax.ShapeDtypeStruct


class Inputs(NamedTuple):
    """The operands of every pass.

    The batch consists of equal parts, the copies, each with parameters of its own.
    """

    query: Array  # [tokens, heads, dim], like the key and the value
    key: Array
    value: Array
    scale: Array  # float32 [copies, 1 or heads]
    rpb: Array | None = None  # float32 [copies, heads, ...]
    sinks: Array | None = None  # float32 [copies, heads]
    key_codes: Array | None = None  # these four are described by `ScoreInputs`
    query_seeds: Array | None = None
    slot_origins: Array | None = None
    slots: Array | None = None
    additional_key: Array | None = None  # [batch * count, heads, dim], and zero where hidden
    additional_value: Array | None = None
    additional_codes: Array | None = None
    ranges: Array | None = None  # [batch, rows, 4]; these two are in csrc/attention/ranges.h
    column_segments: Array | None = None


ADDITIONAL = ("additional_key", "additional_value")
_LEAST_HEADS_OF_A_SHARE = 32


class Heads(NamedTuple):
    """Where the heads lie in the arrays of `Inputs`. The query's come first in its own.

    Query, key and value may be one packed array. A gradient is laid out like its input.
    """

    heads: int
    kv_heads: int
    first_key: int = 0
    first_value: int = 0


class Given(NamedTuple):
    """What a backward takes besides the inputs, with one axis of tokens."""

    out: Array
    lse: Array
    lse_remainder: Array | None
    remainder: Array | None
    d_out: Array
    d_lse: Array | None

    @classmethod
    def of(cls, found: Results, d_out: Array, d_lse: Array | None = None) -> Self:
        return cls(found.out, found.lse, found.lse_remainder, found.remainder, d_out, d_lse)


class Unfused(enum.Enum):
    """Each unfused operation, and the input that it writes from the other two."""

    PRODUCTS = "slots"
    SUM_FOR_QUERIES = "query"
    SUM_FOR_KEYS = "key"


def sum_over(axes: int | tuple[int, ...], x: Array) -> Array:
    return x.sum(axes, jnp.float32).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Launcher(abc.ABC):
    """One call on a device's kernels: queries against their windows and any additional keys.

    The backward is a query pass and then a key pass. The query pass gives what it can of the wanted
    gradients, and the key pass the rest.
    """

    axes: tuple[AnyAxis, ...]
    score: Score
    machine: Machine
    inputs: Inputs
    some_heads: Heads | None = dataclasses.field(default=None, kw_only=True)  # or all of each array
    hides_keys: bool = dataclasses.field(default=False, kw_only=True)  # some key codes may be 0
    # The fields of the inputs that differ where rows are keys.
    of_keys: Operands = dataclasses.field(default_factory=dict, kw_only=True)
    # A band's `PER_PAIR` arrays. Each entry of a bias's first axis serves a run of the batch.
    pairs: Operands = dataclasses.field(default_factory=dict, kw_only=True)
    # The functions' values, their "blocks" and their `ORIGINS`; and the values that are varied.
    values: Operands = dataclasses.field(default_factory=dict, kw_only=True)
    varied: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True)
    averages_empty_rows: bool = dataclasses.field(default=False, kw_only=True)  # as `Rows` do
    heavy_keys: Array | None = dataclasses.field(default=None, kw_only=True)  # as in `Results`
    lengths: Array | None = dataclasses.field(default=None, kw_only=True)  # for sized axes
    # A mask for rows that are queries, and for rows that are keys.
    squares: tuple[Squares, Squares] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def heads(self) -> Heads:
        return self.some_heads or Heads(self.inputs.query.shape[1], self.inputs.key.shape[1])

    @property
    def is_packed(self) -> bool:
        return self.heads.first_key > 0

    @abc.abstractmethod
    def forward(self, results: Collection[str]) -> Results:
        """Returns the forward pass's results.

        Those of `RESULTS` that are not named may be empty.
        """

    def backward(self, given: Given, wanted: Collection[str]) -> Operands:
        """Returns gradients by the names of `Inputs`. For "slots", no two queries may share theirs.

        If the inputs are packed, "query" has the gradient of the whole array. `ROW_SUMS` gives the
        query pass's summaries.
        """
        found, statistics = self.query_pass(given, wanted)
        rest = set(wanted) - found.keys()
        if rest & set(ADDITIONAL):
            found |= self._additional_gradients(given, statistics)
        if not (rest := rest - found.keys()):
            return found
        by_keys = dataclasses.replace(
            self, inputs=self.inputs._replace(**self.of_keys)
        ).of_windows()
        if not self.is_packed:
            return found | by_keys._key_pass_in_shares(given, statistics, rest)
        found |= by_keys.key_pass(given, statistics, rest, found["query"])
        found["query"] = found.pop("key")
        del found["value"]
        return found

    @abc.abstractmethod
    def unfused(self, which: Unfused, keep_empty_slots: bool) -> Array:
        """Computes the slots, the query or the key from the other two, times the scale."""

    @abc.abstractmethod
    def query_pass(self, given: Given, wanted: Collection[str]) -> tuple[Operands, Array]:
        """Returns some gradients, and the statistics of each query that the key pass needs."""

    @abc.abstractmethod
    def key_pass(
        self, given: Given, statistics: Array, wanted: Collection[str], d_query: Array | None = None
    ) -> Operands:
        """Returns the gradients that the query pass has left.

        A packed `d_query` is completed as "key".
        """

    @property
    @abc.abstractmethod
    def patches_at_once(self) -> int:
        """About how many patches of 16 rows it takes to keep the machine busy."""

    @property
    def queries(self) -> int:
        """The queries of each batch item."""
        return math.prod(x.length for x in self.axes)

    @property
    def batch(self) -> int:
        """The batch items of all copies together."""
        return len(self.inputs.query) // self.queries

    @property
    def batch_of_copy(self) -> int:
        return self.batch // len(self.inputs.scale)

    @property
    def additional_keys(self) -> int:
        """The additional keys of each batch item."""
        return len(or_empty(self.inputs.additional_key)) // self.batch

    def item_windows(self, rows_are_keys: bool) -> list[Array] | None:
        """Returns each axis's windows in each batch item, or None if all items are alike."""
        if self.lengths is None:
            return None
        return sized.window_tables(self.axes, self.lengths, rows_are_keys)

    def varying(self, names: Collection[str]) -> Self:
        """Returns the same call, for the gradients or the tangents of these operands."""
        return dataclasses.replace(self, varied=frozenset(self.values.keys() & set(names)))

    def of_windows(self) -> Self:
        """Returns the same call without its additional keys."""
        none: Any = dict.fromkeys((*ADDITIONAL, "additional_codes"))
        return dataclasses.replace(self, inputs=self.inputs._replace(**none))

    def of_additional_keys(self, shares: int = 1) -> Self:
        """Returns the additional keys alone, as one window.

        Each share of the queries has its own copy.
        """
        own = self.inputs
        key, value, codes = jax.tree.map(
            lambda x: jnp.repeat(x, shares, 0),
            (own.additional_key, own.additional_value, own.additional_codes),
        )
        inputs = Inputs(own.query, key, value, own.scale)
        return dataclasses.replace(
            self,
            axes=(Axis(), Axis(), DenseAxis(self.queries, self.additional_keys, shares)),
            score=dataclasses.replace(self.score, functions=Functions()),
            inputs=inputs._replace(key_codes=codes, query_seeds=own.query_seeds),
            some_heads=Heads(*self.heads[:2]),
            hides_keys=codes is not None,
            pairs={},
            lengths=None,
        )

    def _additional_gradients(self, given: Given, statistics: Array) -> Operands:
        """Returns the additional keys' gradients, from a key pass over shares of the queries.

        A few keys would leave most of the machine idle, so each share gets a copy of them. Shares
        of one size are quicker.
        """
        patches = self.batch * self.heads.kv_heads * -(-self.additional_keys // 16)
        most = max(min(self.patches_at_once // patches, self.queries // 256), 1)
        shares = max(range(most // 2 + 1, most + 1), key=lambda n: (self.queries % n == 0, n))
        found = self.of_additional_keys(shares).key_pass(given, statistics, ("key", "value"))
        return {
            f"additional_{name}": sum_over(1, x.reshape(-1, shares, *x.shape[1:]))
            for name, x in found.items()
        }

    def _key_pass_in_shares(
        self, given: Given, statistics: Array, wanted: Collection[str]
    ) -> Operands:
        """Few keys with many queries each would leave the machine idle, so they are repeated."""
        inputs, grid = self.inputs, [x.key_length for x in self.axes]
        shares = self._shares()
        if max(shares) == 1 or self.score.functions.arguments:
            return self.key_pass(given, statistics, wanted)
        sizes = [*zip([*grid, self.heads.kv_heads], shares, strict=True)]

        def repeated(x: Array, axes: int) -> Array:
            rest = x.shape[2:] if axes == 4 else ()
            once = x.reshape(self.batch, *(n for size, _ in sizes[:axes] for n in (size, 1)), *rest)
            return jnp.broadcast_to(once, (self.batch, *itertools.chain(*sizes[:axes]), *rest))

        def summed(x: Array, like: Array) -> Array:
            x = x.reshape(self.batch, *itertools.chain(*sizes), x.shape[-1])
            return sum_over((2, 4, 6, 8), x).reshape(like.shape)

        heads, codes = math.prod(sizes[3]), inputs.key_codes
        key, value = (repeated(x, 4).reshape(-1, heads, x.shape[2]) for x in inputs[1:3])
        codes = None if codes is None else repeated(codes, 3).ravel()
        axes = (
            dataclasses.replace(x, dilation=n) if isinstance(x, FineAxis) else x
            for x, n in zip(self.axes, shares, strict=False)
        )
        inputs = inputs._replace(key=key, value=value, key_codes=codes)
        shared = dataclasses.replace(self, axes=tuple(axes), inputs=inputs)
        found = shared.key_pass(given, statistics, wanted)
        return found | {n: summed(found[n], getattr(self.inputs, n)) for n in ("key", "value")}

    def _shares(self) -> tuple[int, ...]:
        """Returns how often to repeat each key along the three axes and along the heads."""
        members = self.heads.heads // self.heads.kv_heads
        counts = [x.ratio if isinstance(x, FineAxis) else 1 for x in self.axes]
        options = [[n for n in range(1, count + 1) if count % n == 0] for count in counts]
        most = max(members // _LEAST_HEADS_OF_A_SHARE, 1)
        options.append([n for n in range(1, most + 1) if members % n == 0])
        keys = math.prod(x.key_length for x in self.axes)
        patches = self.batch * self.heads.kv_heads * -(-keys // 16)

        def preference(shares: tuple[int, ...]) -> tuple[int, ...]:
            missing = max(self.patches_at_once - patches * math.prod(shares), 0)
            return missing, math.prod(shares), -shares[2], max(shares)

        return min(itertools.product(*options), key=preference)

    def forward_results(self, results: Collection[str]) -> list[Shape]:
        query, dim = self.inputs.query, self.inputs.value.shape[2]
        tokens, heads = len(query), self.heads.heads
        return [
            Shape((tokens, heads, dim), query.dtype),
            Shape((tokens * ("aux" in results), heads), "float32"),
            Shape((tokens * (AUX_REMAINDER in results), heads), "float32"),
            Shape((tokens * (REMAINDER in results), heads, dim), query.dtype),
        ]

    def with_remainder(self, given: Given) -> Given:
        """Repeats the forward pass if tracing expected other kernels, which need no remainder."""
        if given.remainder is not None or given.out.dtype.itemsize != 2:
            return given
        return Given.of(self.forward(WITHOUT_HINT), given.d_out, given.d_lse)

    def summaries(self, wanted: Collection[str], mean_channels: int = 0) -> Shape:
        """Returns the query pass's result for `ROW_SUMS`, which is empty unless they are wanted."""
        tokens = len(self.inputs.query) * (ROW_SUMS in wanted)
        return Shape((tokens * self.heads.heads * (SUMMARY_WORDS + mean_channels),), jnp.int32)

    def key_pass_results(self) -> list[Shape]:
        key, value = self.inputs.key, self.inputs.value
        d_value = (0 if self.is_packed else len(value), *value.shape[1:])
        return [Shape(key.shape, key.dtype), Shape(d_value, value.dtype)]

    def flat_gradient(self, name: str, wanted: Collection[str]) -> Shape:
        """Returns the result for the gradient of "slots" or "rpb", which is empty unless it is
        wanted.
        """
        x = or_empty(getattr(self.inputs, name))
        return Shape((x.size * (name in wanted),), x.dtype)
