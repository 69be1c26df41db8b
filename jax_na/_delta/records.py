"""The arrays of one call of the delta rule's kernels. docs/delta.md has the design."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from jax_na._delta.packing import CHUNK
from jax_na._runtime.cuda.records import (
    Address,
    ConstFloats,
    ConstInts,
    CType,
    Floats,
    Length,
    Record,
    TensorMap,
    Uint32,
    pointer,
    pointer_to,
)
from jax_na._runtime.cuda.vectors import COMMON, Vectors

NAMESPACE = "jax_na::delta"

VALUE_SLAB = 32  # workspaces pad the value's size to a multiple
SCAN_CHANNELS = 64  # of the value, for each warpgroup
_TRIANGLE_TILES = 10  # of 4 x 4, on and below the diagonal

OfTokens = Annotated[Sequence[float], Length(CHUNK)]


class Packing(Record, namespace=NAMESPACE):
    """How the tokens of a batch divide into sequences, and those into chunks."""

    batch: int
    length: int
    sequences: int  # of each batch item
    chunks: int  # of each; sequence n starts at chunk offsets[n] / CHUNK + n, so some stay unused
    offsets: ConstInts  # [batch, sequences + 1]; null if each item is one sequence


class Problem(Packing, namespace=NAMESPACE):
    """Vectors are [batch * length, heads, dim], and states [batch, states, heads, *both dims]."""

    normalizes: bool  # query and key
    states: int  # of each batch item
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    value_slabs: int
    scale: float
    query: Vectors
    key: Vectors
    value: Vectors
    g: ConstFloats  # [batch * length, heads], and with a gate for each channel an axis of key_dim
    beta: ConstFloats
    initial: ConstFloats
    # A workspace [batch * chunks, heads] for gates of each channel, or null.
    channel_terms: Annotated[Address | None, pointer("void")] = None


class StoredTile(Record, namespace=NAMESPACE, alignment=16):
    """16 x 16 elements, as the four 8 x 8 matrices of an mma operand."""

    words: Annotated[Sequence[Uint32], Length(4, 32)]


Triangle = Annotated[Sequence[StoredTile], Length(_TRIANGLE_TILES)]
Tiles = Annotated[Address | None, pointer_to(StoredTile)]


class TokenFactors(Record, namespace=NAMESPACE, alignment=16):
    """Queries and keys are never rewritten: their norms are factors."""

    log_decay: OfTokens  # in base 2, from the chunk's start through the token
    beta: OfTokens
    query_norm: OfTokens  # the inverse of the length, or 1
    key_norm: OfTokens
    query_from_start: OfTokens  # decay times norm times scale
    key_from_start: OfTokens
    key_to_end: OfTokens


class ChunkTerms(Record, namespace=NAMESPACE):
    """What a chunk contributes for one value head, whatever state it meets."""

    factors: TokenFactors
    # Of 1 + L, with each tile transposed, and then what rounding took from it. Equal keys would
    # make that error add up over the chunk.
    inverse: Annotated[Sequence[StoredTile], Length(2, _TRIANGLE_TILES)]
    mixing: Triangle  # scale * D * (Q K^T)


@functools.cache
def channel_terms(dim: int) -> Any:
    """Returns the record of what a chunk contributes besides, with a gate for each channel."""

    class ChannelTerms(Record, namespace=NAMESPACE):
        # What the scans multiply in place of the queries, the keys and their factors. The first two
        # are decayed from the chunk's start, and the last to its end. Queries include the scale.
        vectors: Annotated[Sequence[Annotated[Any, CType("uint4", 16)]], Length(3, CHUNK, dim // 8)]
        decay: Annotated[Sequence[float], Length(dim)]  # over the whole chunk
        key_key: Triangle  # L without its factor beta

    return ChannelTerms


class History(Record, namespace=NAMESPACE):
    """Each is [batch * chunks, heads, tiles along the value, tiles along the key or the chunk]."""

    states: Tiles  # that enter each chunk
    updates: Tiles  # U
    d_states: Tiles  # of the state that leaves the chunk
    d_targets: Tiles  # of (1 + L) U


class Gradients(Record, namespace=NAMESPACE):
    d_out: Vectors
    d_final: ConstFloats  # or null
    d_query: Vectors
    d_key: Vectors
    d_value: Vectors
    d_g: Floats
    d_beta: Floats
    d_initial: Floats


class Outputs(Record, namespace=NAMESPACE):
    out: Vectors
    final: Floats


class Backward(Record, namespace=NAMESPACE):
    """The scans write the history, d_value and d_initial, and the chunks' pass the rest."""

    history: History
    gradients: Gradients


class Maps(Record, namespace=NAMESPACE):
    """`A`, `B` and `C` of split.py. All are [batch * sequences, heads, key_dim, ...]."""

    a: Floats
    b: Floats
    d_out: Vectors  # its data is null unless C is wanted
    c: Floats


class Paging(Record, namespace=NAMESPACE):
    """For decoding, where sequences are equally long and the states are a pool.

    A slot that lies outside the pool stands for padding, or for an initial state of zeros.
    """

    slots: ConstInts = None  # [batch, length]: for the state after each token
    initial_slots: ConstInts = None  # [batch, sequences]
    # Workspaces, or null if each sequence starts from a slot of its own. An initial state that
    # another sequence overwrites is copied first.
    copies: Floats = None  # [batch, sequences, heads, key_dim, value_dim]
    is_copied: Annotated[Address | None, pointer("int32_t")] = None  # [batch, sequences]


class Schedule(Record, namespace=NAMESPACE):
    """The tensor maps of the scans on Hopper."""

    runs: int  # of blocks along the state's columns
    vectors: Annotated[Sequence[TensorMap], Length(3)]  # by `enum Array` of channels.cuh
    value: TensorMap | None
    d_out: TensorMap | None


PACKING = COMMON.plus(Packing, kChunk=CHUNK)
RULE = PACKING.plus(
    Problem,
    ChunkTerms,
    Outputs,
    Backward,
    Maps,
    Paging,
    Schedule,
    kValueSlab=VALUE_SLAB,
    kScanChannels=SCAN_CHANNELS,
    kTriangleTiles=_TRIANGLE_TILES,
)
