"""The decomposed route: plain jnp for any dtype and platform, differentiable to any order.

Gathering every query's window would cost `window` times the input. Here a block of queries meets
the box of keys that covers all their windows in one matrix product, and blocks go through in
rematerialized chunks, so memory stays a small multiple of the inputs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._core.kernel_pair import Operands
from jax_na._neighborhood.window import Axis, Indices

Array = jax.Array

_LARGEST_BLOCK = 128
# A chunk's working memory, forward plus backward: so many times the query, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 3, 64 << 20


class _Blocks(NamedTuple):
    """One axis cut into blocks of queries: [block of a group, group], flattened."""

    size: int
    box: int
    origin: Indices  # [blocks]: the box's first key, as an index in the group
    lead: Indices  # [blocks]: that index minus the first query's
    window: Indices  # [blocks, size, 2]: each query's first key and end, in the box


def _cut(axis: Axis, size: int) -> _Blocks:
    count = -(-axis.length // (axis.dilation * size))
    rows = np.arange(count * size).reshape(count, size)
    bounds = np.empty((count, axis.dilation, size, 2), np.int64)
    for groups in axis.groups():
        # Rows past the group's end repeat its last window, and are dropped from the result.
        window = np.stack([groups.start, groups.end], 1)[np.minimum(rows, groups.keys - 1)]
        bounds[:, groups.numbers.start : groups.numbers.stop] = window[:, None]
    origin = bounds[:, :, 0, 0]
    window = (bounds - origin[..., None, None]).reshape(-1, size, 2)
    return _Blocks(size, int(window.max()), origin.ravel(), (origin - rows[:, :1]).ravel(), window)


def _block_bytes(operands: Operands, size: int, box: int, itemsize: int) -> int:
    """Roughly the working memory of one block, forward plus backward."""
    batch, *_, heads, dim = operands["query"].shape
    *_, kv_heads, value_dim = operands["value"].shape
    keys = box + (operands["additional_keys"].shape[1] if "additional_keys" in operands else 0)
    scores = (6 * batch + 3) * heads * size * keys
    return itemsize * (scores + 4 * batch * (kv_heads * box + heads * size) * (dim + value_dim))


def _plan(operands: Operands, axes: Sequence[Axis], itemsize: int) -> tuple[list[_Blocks], int]:
    """Blocks that waste the least work, and how many chunks they need."""
    budget = _CHUNK_QUERIES * operands["query"].nbytes + _CHUNK_BYTES
    groups = [-(-x.length // x.dilation) for x in axes]

    def cost(sizes: tuple[int, ...]) -> tuple[bool, int]:
        size = math.prod(sizes)
        count = math.prod(-(-n // b) for n, b in zip(groups, sizes, strict=True))
        box = math.prod(
            min(x.kernel_size + -(-(b - math.gcd(b, x.stride)) // x.stride) * x.stride, n)
            for x, n, b in zip(axes, groups, sizes, strict=True)
        )
        too_large = size > 1 and _block_bytes(operands, size, box, itemsize) > budget
        return too_large, count * (box + 8) * (size + 24)  # gathering a key costs about 24 scores

    options = [sorted({min(1 << power, n) for power in range(8)}) for n in groups]
    sizes = min((s for s in itertools.product(*options) if math.prod(s) <= _LARGEST_BLOCK), key=cost)
    blocks = [_cut(x, size) for x, size in zip(axes, sizes, strict=True)]
    count = math.prod(len(b.origin) for b in blocks)
    each = _block_bytes(operands, math.prod(sizes), math.prod(b.box for b in blocks), itemsize)
    return blocks, -(-count // max(budget // each, 1))


# [batch, (block, row, group) x 3, heads, dim] to [(block, group) x 3, batch, heads, row x 3, dim]
_BLOCKED_ORDER = (1, 3, 4, 6, 7, 9, 0, 10, 2, 5, 8, 11)


def _split_grid(axes: Sequence[Axis], blocks: Sequence[_Blocks]) -> list[tuple[int, int, int]]:
    pairs = zip(axes, blocks, strict=True)
    return [(len(b.origin) // x.dilation, b.size, x.dilation) for x, b in pairs]


def _to_blocks(x: Array, axes: Sequence[Axis], blocks: Sequence[_Blocks]) -> Array:
    """[batch, *grid, heads, dim] to [blocks, batch, heads, rows, dim]."""
    batch, *_, heads, dim = x.shape
    split = _split_grid(axes, blocks)
    padding = [(0, math.prod(parts) - a.length) for a, parts in zip(axes, split, strict=True)]
    x = x.reshape(batch, *(a.length for a in axes), heads, dim)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0), (0, 0)])
    x = x.reshape(batch, *itertools.chain(*split), heads, dim).transpose(_BLOCKED_ORDER)
    return x.reshape(math.prod(x.shape[:6]), batch, heads, math.prod(x.shape[8:11]), dim)


def _from_blocks(x: Array, axes: Sequence[Axis], blocks: Sequence[_Blocks]) -> Array:
    _, batch, heads, _, dim = x.shape
    split = _split_grid(axes, blocks)
    shape = (batch, *itertools.chain(*split), heads, dim)
    x = x.reshape([shape[i] for i in _BLOCKED_ORDER]).transpose(np.argsort(_BLOCKED_ORDER))
    x = x.reshape(batch, *map(math.prod, split), heads, dim)
    return x[:, : axes[0].length, : axes[1].length, : axes[2].length]


def _flat_index(parts: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Row-major index [n, product of extents] from each axis's index [n, extent]."""
    z, y, x = parts
    index = (z[:, :, None, None] * sizes[1] + y[:, None, :, None]) * sizes[2] + x[:, None, None, :]
    return index.reshape(len(index), -1)


def _pairs(parts: Sequence[Array]) -> list[Array]:
    """Aligns each axis's [..., row, key] to [..., row x 3, key x 3]."""
    return [
        jnp.expand_dims(part, [i - 6 for i in range(6) if i % 3 != a])
        for a, part in enumerate(parts)
    ]


def _key_tokens(axes: Sequence[Axis], blocks: Sequence[_Blocks], at: Sequence[Array]) -> Array:
    """[blocks, keys]. Keys past a group's end are masked, and repeat the group's first."""
    positions = []
    for x, b, i in zip(axes, blocks, at, strict=True):
        group = (i % x.dilation)[:, None]
        position = (jnp.asarray(b.origin)[i][:, None] + jnp.arange(b.box)) * x.dilation + group
        positions.append(jnp.where(position < x.length, position, group))
    return _flat_index(positions, [x.length for x in axes])


def _visible(blocks: Sequence[_Blocks], at: Sequence[Array]) -> Array:
    """[blocks, rows, keys]."""
    inside = []
    for b, i in zip(blocks, at, strict=True):
        window, key = jnp.asarray(b.window)[i], jnp.arange(b.box)
        inside.append((window[..., :1] <= key) & (key < window[..., 1:]))
    z, y, x = _pairs(inside)
    return (z & y & x).reshape(len(z), math.prod(b.size for b in blocks), -1)


def _bias(
    table: Array, axes: Sequence[Axis], blocks: Sequence[_Blocks], at: Sequence[Array]
) -> Array:
    """[blocks, heads, rows, keys] from the flat table [entries, heads].

    Two gathers, because the second is the same for every block: its gradient adds whole rows of
    blocks and heads, where a single gather's would add one score at a time.
    """
    entries, diagonals = [], []
    for x, b, i in zip(axes, blocks, at, strict=True):
        offset = jnp.asarray(b.lead)[i][:, None] + jnp.arange(1 - b.size, b.box)
        entries.append(jnp.clip(offset + x.kernel_size - 1, 0, x.table_size - 1))
        diagonals.append(jnp.arange(b.box) - jnp.arange(b.size)[:, None] + b.size - 1)
    nearby = table[_flat_index(entries, [x.table_size for x in axes]).T]
    z, y, x = _pairs(diagonals)
    diagonal = (z * entries[1].shape[1] + y) * entries[2].shape[1] + x
    return nearby[diagonal.reshape(math.prod(b.size for b in blocks), -1)].transpose(2, 3, 0, 1)


@functools.partial(jax.jit, static_argnames=("axes", "precision"))
def attend(
    operands: Operands, scale: float | Array, axes: tuple[Axis, ...], precision: Any
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `axes` has three entries."""
    query = operands["query"]
    batch, *_, heads, dim = query.shape
    *_, kv_heads, value_dim = operands["value"].shape
    dtype = jnp.dtype(jnp.float64 if query.dtype == jnp.float64 else jnp.float32)
    blocks, chunks = _plan(operands, axes, dtype.itemsize)
    counts = [len(b.origin) for b in blocks]
    count, tokens = math.prod(counts), math.prod(x.length for x in axes)
    einsum = functools.partial(jnp.einsum, precision=precision)

    # Widened here rather than in the loop, so that their gradients add up in full precision.
    wide = {name: x.astype(dtype) for name, x in operands.items() if name != "query"}
    key = wide["key"].reshape(batch, tokens, kv_heads, dim).swapaxes(0, 1)
    value = wide["value"].reshape(batch, tokens, kv_heads, value_dim).swapaxes(0, 1)
    scale = jnp.asarray(scale, dtype)

    @functools.partial(jax.checkpoint, prevent_cse=chunks == 1)
    def attend_to_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, numbers = chunk
        at = jnp.unravel_index(numbers, counts)
        near = _key_tokens(axes, blocks, at)
        grouped = (len(numbers), batch, kv_heads, heads // kv_heads, queries.shape[3])
        queries = queries.astype(dtype).reshape(*grouped, dim) * scale

        logits = einsum("cbhgqd,ckbhd->cbhgqk", queries, key[near])
        if "rpb" in wide:
            bias = _bias(wide["rpb"].reshape(heads, -1).T, axes, blocks, at)
            logits += bias.reshape(len(numbers), 1, *logits.shape[2:])
        logits = jnp.where(_visible(blocks, at)[:, None, None, None], logits, -jnp.inf)
        parts = [(logits, "cbhgqk,ckbhd->cbhgqd", value[near])]
        if "additional_keys" in wide:
            logits = einsum("cbhgqd,bkhd->cbhgqk", queries, wide["additional_keys"])
            parts.append((logits, "cbhgqk,bkhd->cbhgqd", wide["additional_values"]))

        top = functools.reduce(jnp.maximum, (x.max(-1, keepdims=True) for x, _, _ in parts))
        top = jax.lax.stop_gradient(top)
        empty = top == -jnp.inf
        top = jnp.where(empty, 0, top)
        out, total = jnp.zeros((), dtype), empty.astype(dtype)
        for logits, product, values in parts:
            weights = jnp.exp(logits - top)
            out, total = out + einsum(product, weights, values), total + weights.sum(-1, keepdims=True)
        lse = jnp.where(empty, -jnp.inf, top + jnp.log(total))
        shape = chunk[0].shape[:-1]
        out = (out / total).astype(query.dtype).reshape(*shape, value_dim)
        return out, lse.astype(jnp.float32).reshape(*shape, 1)

    length = -(-count // chunks)
    queries = _to_blocks(query, axes, blocks)
    queries = jnp.pad(queries, [(0, chunks * length - count)] + [(0, 0)] * 4)
    numbers = jnp.minimum(jnp.arange(chunks * length), count - 1)
    if chunks == 1:
        results = attend_to_chunk((queries, numbers))
    else:
        stacked = queries.reshape(chunks, length, *queries.shape[1:]), numbers.reshape(chunks, -1)
        results = [jax.lax.collapse(x, 0, 2) for x in jax.lax.map(attend_to_chunk, stacked)]
    out, lse = (_from_blocks(x[:count], axes, blocks) for x in results)
    return out.reshape(*query.shape[:-1], value_dim), lse.reshape(query.shape[:-1])
