"""The arrays of one call of the biased kernels. docs/biased.md has the design.

A row is one sequence of queries with its keys. The rows of an item share a bias. The forward, query
and bias passes own queries and stream keys, and the key pass does the opposite.
"""

from typing import Annotated

from jax_na._attention.dropout import Dropout
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstWords,
    Floats,
    Record,
    Uint32,
    pointer,
    pointer_to,
)
from jax_na._runtime.cuda.vectors import COMMON, Divisor, Vectors

_NAMESPACE = "jax_na::attention::biased"

WIDEST_HEAD, TILE = 128, 64
PADDING = 128  # terms, seeds and statistics are padded to a multiple


class Side(Record, namespace=_NAMESPACE):
    """The queries of each row, or its keys."""

    tokens: int
    padded: int
    heads: int
    shares_bias: bool  # the bias is the same for all these tokens, and holds one tile of them
    tiles: int
    bias_tiles: int
    bias_size: int  # along this side, in the family's layout


class Bounds(Record, namespace=_NAMESPACE, alignment=16):
    """An own token i < `own` sees the other tokens from i - before to i + after, below `others`.

    No field lies further than 2^29 from zero.
    """

    before: int
    after: int
    own: int
    others: int


class PairBits(Record, namespace=_NAMESPACE):
    """One bit for each pair: [rows, heads, own tokens, tiles of the others]. Size 1 is shared."""

    words: Annotated[Address | None, pointer("const uint64_t")]
    rows: int
    heads: int
    tokens: int
    tiles: int


class Problem(Record, namespace=_NAMESPACE):
    """Vectors are [items * rows * tokens, heads, dim]."""

    averages_empty_rows: bool  # as triangle attention does
    items: int
    rows: int
    bias_heads: int
    term_heads: int
    queries: Side
    keys: Side
    group: Divisor  # of the query heads that share a key head
    scale: float  # positive
    dropout: Dropout
    query: Vectors
    key: Vectors
    value: Vectors
    bias: Annotated[Address | None, pointer("const void")]  # as each family lays it out
    key_terms: ConstFloats  # [all rows, term_heads, padded]: 0, or -inf for a key that none sees
    # The rest may be absent.
    bounds: Annotated[Address | None, pointer_to(Bounds)]  # [all rows]
    visible: PairBits | None
    kept: PairBits | None
    query_seeds: ConstWords  # [all rows, heads, padded]
    key_seeds: ConstWords  # [all rows, padded]


class Backward(Record, namespace=_NAMESPACE):
    """The statistics, [all rows, heads, 2, padded], hold two numbers for each query.

    The first is minus its log-sum-exp in a unit of the family's choosing, or -inf if the query is
    dead. The second is d_lse - out . d_out. The query pass writes them.
    """

    d_out: Vectors
    statistics: Floats


class QueryArrays(Backward, namespace=_NAMESPACE):
    out: Vectors
    remainder: Vectors
    lse: ConstFloats
    d_lse: ConstFloats  # or null
    d_query: Vectors
    # [tokens, heads] if the call has a part of the keys, or else null.
    summaries: Annotated[Address | None, pointer("RowSummary")]


class KeyArrays(Backward, namespace=_NAMESPACE):
    d_key: Vectors
    d_value: Vectors


class BiasArrays(Backward, namespace=_NAMESPACE):
    """A tile of the bias's gradient is a sum over rows, and over whatever else shares that tile.

    The summands are cut into `parts` runs, and `sums` holds an array like the bias for each run.
    """

    sums: Annotated[Address | None, pointer("void")]
    is_float32: bool
    parts: int
    heads: Divisor  # that share a tile, like the next two
    query_tiles: Divisor
    key_tiles: Divisor
    summands: Uint32


BIASED = COMMON.including("attention/row_summary.h").plus(
    Bounds,
    Problem,
    QueryArrays,
    KeyArrays,
    BiasArrays,
    kWidestHead=WIDEST_HEAD,
    kTileTokens=TILE,
    kPadding=PADDING,
)
