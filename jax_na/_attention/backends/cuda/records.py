"""The arrays of one attention call, as the patch and flash kernels receive them."""

from typing import Annotated

from jax_na._attention.dropout import Dropout
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstInts,
    ConstWords,
    Floats,
    Record,
    Uint32,
    pointer,
    pointer_to,
)
from jax_na._runtime.cuda.vectors import COMMON, Vectors

_NAMESPACE = "jax_na::attention"
EXACT_SUM_BINS = 17  # counters for each sum: 16 ranges of exponents, and a flag for NaN


class ScoreInputs(Record, namespace=_NAMESPACE):
    """The terms of the logits, except the rpb. Each array but `scale` may be null."""

    dropout: Dropout
    soft_cap: float
    scales: int  # for each copy: one, or one for each head
    scale: ConstFloats  # [copies, scales]
    sinks: ConstFloats  # [copies, heads]: one more logit for each query, with no value
    key_codes: ConstWords = None  # [key tokens]: zero hides the key, and other values seed dropout
    query_seeds: ConstWords = None  # [query tokens, heads], with dropout
    # A pair's entry of `slots` is its query's origin, plus along each axis the plan's slot_step
    # times the key's index in its dilation group minus the query's.
    slot_origins: ConstWords = None  # [query tokens, heads]
    slots: Annotated[Address | None, pointer("void")] = None
    own_slot_bytes: Uint32 = 0  # the array's share for each query


class AdditionalKeys(Record, namespace=_NAMESPACE):
    """Keys that all queries of a batch item see besides their windows.

    The vectors of a hidden one must be finite. The key pass ignores them.
    """

    count: int  # for each batch item
    key: Vectors
    value: Vectors
    codes: ConstWords = None  # like `ScoreInputs.key_codes`


class Ranges(Record, namespace=_NAMESPACE):
    """Columns at or past the end of every range are never read. Both arrays may be null."""

    of_rows: Annotated[Address | None, pointer("const RowRange")]  # [row tokens]
    column_segments: ConstInts  # [column tokens]


class Inputs(Record, namespace=_NAMESPACE):
    query_tokens: int
    heads: int
    kv_heads: int
    copies: int  # equal parts of the batch, each with an rpb and a scale of its own
    query: Vectors
    key: Vectors
    value: Vectors
    rpb: ConstFloats  # [copies, heads, rpb size], or null
    score: ScoreInputs
    additional: AdditionalKeys | None = None
    ranges: Ranges | None = None
    lse: ConstFloats = None  # [query tokens, heads], after the forward pass
    lse_remainder: ConstFloats = None  # may be null


class QueryStatistics(Record, namespace=_NAMESPACE, alignment=16):
    """A query's shift, as in csrc/common/backward.cuh, and its delta = out . d_out - d_lse.

    The rest of each is what TF32 cuts off, so that tensor cores can subtract it. With slots or
    dropout, the patch kernels keep the slot origin and the seed there instead.
    """

    shift: float
    rest_of_shift: float
    delta: float
    rest_of_delta: float


Statistics = Annotated[Address | None, pointer_to(QueryStatistics)]  # [heads, tokens]


class QueryGradientArrays(Record, namespace=_NAMESPACE):
    out: Vectors
    remainder: Vectors
    d_out: Vectors
    d_lse: ConstFloats  # or null for zeros
    d_query: Vectors
    statistics: Statistics
    # [tokens, heads] if the call has a part of the keys, or else null. A pass that finds mean keys
    # writes them behind these, as floats [tokens, heads, kernel dim].
    summaries: Annotated[Address | None, pointer("RowSummary")]
    d_slots: Annotated[Address | None, pointer("void")]  # or null
    # Each patch's terms of the additional values' and keys' gradients, or null:
    # [batch, tiles, warps, heads, 2, count, kernel dim] in the query's type.
    d_additional: Annotated[Address | None, pointer("uint4")]


class ExactSums(Record, namespace=_NAMESPACE):
    """The sums of csrc/attention/exact_sum.cuh."""

    counters: Annotated[Address | None, pointer("unsigned long long")]  # [bins, count], from zero
    count: Uint32


class KeyGradientArrays(Record, namespace=_NAMESPACE):
    d_out: Vectors
    statistics: Statistics
    d_key: Vectors
    d_value: Vectors


class Tangents(Record, namespace=_NAMESPACE):
    """The tangents of `Inputs`. Only `rpb` may be null."""

    query: Vectors
    key: Vectors
    value: Vectors
    rpb: ConstFloats
    additional: AdditionalKeys  # without codes


class TangentArrays(Record, namespace=_NAMESPACE):
    given: Tangents
    out: Vectors
    remainder: Vectors
    t_out: Vectors
    t_lse: Floats


ATTENTION = COMMON.including("attention/ranges.h", "attention/row_summary.h").plus(
    Inputs,
    QueryStatistics,
    QueryGradientArrays,
    ExactSums,
    KeyGradientArrays,
    TangentArrays,
    kAxes=3,
    kExactSumBins=EXACT_SUM_BINS,
)
