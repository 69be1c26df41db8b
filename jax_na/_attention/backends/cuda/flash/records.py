"""The arguments of the flash kernels. docs/flash.md defines the terms."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np

from jax_na._attention.backends.cuda.records import ExactSums, Statistics
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstInts,
    Floats,
    Length,
    Record,
    TensorMap,
    Uint32,
    pointer,
)
from jax_na._runtime.cuda.vectors import Divisor, ForwardArrays, Vectors

NAMESPACE = "jax_na::attention::flash"

GROUP_ROWS = 64
BARRIER_BYTES = 384


class Planes(Record, namespace=NAMESPACE):
    """An array [batch, heads, rows, columns]. An axis that is shared has a step of zero."""

    data: Annotated[Address | None, pointer("const void")]
    step: Annotated[Sequence[Uint32], Length(4)]

    @classmethod
    def of(cls, call: Call, x: jax.Array) -> Self:
        """Any further axes of `x` are those of one entry."""
        sizes = np.array(x.shape[:4])
        return cls(call.read(x, x.dtype), sizes.prod() // sizes.cumprod() * (sizes > 1))


class AxisPlan(Record, namespace=NAMESPACE):
    """One launch covers dilation groups of one size, because TMA must know where they end."""

    rows: int  # lengths
    columns: int
    dilation: int
    period: int  # columns of a dilation group on a circular axis; else more than there are
    piece: int  # of a box; only its outermost axis may be halved
    first_window: int  # of this axis, in Schedule.windows
    first_group: int
    group_rows: int
    tile: Divisor  # extents
    box: Divisor
    groups: Divisor
    tiles: Divisor  # of each group


class Summands(Record, namespace=NAMESPACE):
    """In the bias pass, a tile stands for a block of the bias, and these add up to its gradient."""

    boxes: Divisor  # that the bias has along its keys
    sharing_boxes: Divisor  # that have the same block, like the next two
    sharing_tiles: Divisor
    sharing_heads: Divisor
    count: Uint32
    of_part: Uint32


class Occupancy(Record, namespace=NAMESPACE):
    """The boxes that the masks leave each group of rows. masks.py describes the words."""

    words: Planes
    groups: Uint32
    count: int  # of the boxes, which are numbered row by row
    boxes: Annotated[Sequence[Divisor], Length(3)]  # along each axis


class Step(Record, namespace=NAMESPACE):
    """Some sequences' new queries and their cache. Each array may be null."""

    sequences: int
    queries: int  # of each, or of all if they are packed
    keys: int  # the most that one can have
    first_queries: ConstInts  # [sequences + 1], in order
    query_lengths: ConstInts  # [sequences], like the next four
    first_keys: ConstInts
    key_lengths: ConstInts
    lefts: ConstInts
    rights: ConstInts
    left: int  # the window's sides, where those are null
    right: int
    # [sequences, most pages]. With it, the queries are a sequence's last tokens.
    table: ConstInts
    most_pages: int
    page_bits: int
    pages: Uint32
    scales: Annotated[Sequence[Planes | None], Length(2)]  # of the stored keys and values
    members: Divisor  # the heads of a set
    sets: Divisor
    most_parts: int  # of the sequences that are cut, for each set
    most_parts_of_a_key: float
    last_rank: int  # of those by which the tiles are ordered: from 1 to 4
    rows_of_part: int
    of_parts: ForwardArrays
    first_tiles: Annotated[Address | None, pointer("void")]  # all that may be parts, for the merge


class QuerySums(Record, namespace=NAMESPACE):
    """The workspace of a key pass that forms dQ. The first two arrays are [batch, heads, boxes]."""

    sums: Annotated[Address | None, pointer("void")]  # BoxSums
    next_tiles: Annotated[Address | None, pointer("uint32_t")]  # that may add to each box
    tickets: Annotated[Address | None, pointer("uint32_t")]  # one count of the blocks, from zero
    heavy_keys: ConstFloats
    windows: Annotated[Address | None, pointer("const int2")]  # of the queries, or null
    batch: int  # of each copy
    queries: int
    keys: int
    boxes: Uint32


class Schedule(Record, namespace=NAMESPACE):
    axis: Annotated[Sequence[AxisPlan], Length(3)]
    tile_rows: int  # any further ones are spare
    members: Divisor  # the query heads of a key head
    batch_of_copy: Divisor
    tiles: Uint32
    step: Step | None = None  # which has no use for the other fields
    # Each row's first column and end in its dilation group, axis after axis.
    windows: Annotated[Address | None, pointer("const int2")] = None
    windows_of_item: Uint32 = 0  # the size of that, where each batch item has its own
    occupancy: Occupancy | None = None
    summands: Summands | None = None
    query_sums: QuerySums | None = None
    box_columns: int = 0
    pieces: int = 1  # of a box: 1 or 2
    run: Divisor | None = None  # of the batch items that share a bias
    # The digits of a tile's number, fastest first, are these heads, the tiles, the dilation groups,
    # the parts of a run, the sets of heads, and the runs.
    heads_together: Divisor | None = None
    parts_of_run: Divisor | None = None
    sets_of_heads: Divisor | None = None
    is_reversed: int = 0  # the last axis's tiles go from its end
    processors: Divisor | None = None  # that many blocks take neighbouring tiles
    long_blocks: Uint32 = (
        0  # the first so many blocks take the next number of tiles, and the others one
    )
    tiles_of_block: Uint32 = 1


class Sources(Record, namespace=NAMESPACE):
    """The arrays of vectors: two of rows, four of columns, and four of additional columns."""

    maps: Annotated[Sequence[TensorMap | None], Length(10)]  # on Hopper
    vectors: Annotated[Sequence[Vectors | None], Length(10)]
    vectors_of_token: Annotated[Sequence[int], Length(10)]
    statistics: Statistics = None


class BiasMatrix(Record, namespace=NAMESPACE):
    """A pair bias [runs, heads, queries, keys], and perhaps its tangent.

    The keys are padded to a multiple of 8. A token axis that shares the bias has one block's size.
    """

    maps: Annotated[Sequence[TensorMap], Length(2)]
    arrays: Annotated[Sequence[Annotated[Address | None, pointer("const void")]], Length(2)]
    heads: int
    queries: int
    keys: int
    shares_queries: bool
    shares_keys: bool
    of_keys: Planes | None = None  # a key mask, as bounds [batch, 1, 1, keys]


class BiasGradient(Record, namespace=NAMESPACE):
    """The bias's gradient, which has its shape but for keys padded to a multiple of 8."""

    data: Annotated[Address | None, pointer("void")]
    queries: int
    keys: int


class BiasGradientArrays(Record, namespace=NAMESPACE):
    bias: BiasMatrix
    d_out: Vectors
    statistics: Statistics
    sums: Annotated[Address | None, pointer("void")]  # like the bias, for each part and each item
    items: int  # the runs


class TiledMask(Record, namespace=NAMESPACE):
    """The arrays of `Squares`, and the shape of the first."""

    squares: ConstInts
    bits: Annotated[Address | None, pointer("const uint4")]
    rows: Uint32
    columns: Uint32


class ValueArray(Record, namespace=NAMESPACE):
    """An array [batch, heads, tokens, length] that a function reads. Steps count its entries."""

    data: Annotated[Address | None, pointer("const void")]
    sums: Floats  # this and the last three fields are for its gradient, as in value_sums.cuh
    batch_step: Uint32
    head_step: Uint32
    tokens: Uint32
    length: int
    summed_rows: Uint32
    shrink: float
    exact: ExactSums | None


class Term(NamedTuple):
    """A type in csrc/attention/terms."""

    header: str
    type: str
    arguments: Mapping[str, Record] = {}  # its fields of `TermArguments`
    text: str = ""  # the code of a user's function


def record_of(name: str, **fields: Any) -> Record:
    """Returns a record with these fields, which are records or integers."""
    types: Any = tuple((field, type(x)) for field, x in fields.items())
    return _record_type(name, types)(**fields)


@functools.cache
def _record_type(name: str, fields: tuple[tuple[str, type], ...]) -> type[Record]:
    return type(name, (Record,), {"__annotations__": dict(fields)}, namespace=NAMESPACE)
