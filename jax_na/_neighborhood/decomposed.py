"""The decomposed route: plain jnp for any dtype and platform, differentiable to any order.

Gathering every query's window would cost `window` times the input. Here a block of queries meets
the box of keys that covers all their windows in one matrix product, and blocks go through in
rematerialized chunks, so memory stays a small multiple of the inputs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._core.operation import Operands
from jax_na._core.softmax import compute_dtype, softmax_parts
from jax_na._neighborhood.blocks import (
    Blocks,
    Chunk,
    WindowAxis,
    cut,
    from_blocks,
    pad_ends,
    take,
    to_blocks,
)
from jax_na._neighborhood.window import Axis

Array = jax.Array

_LARGEST_BLOCK = 128
# A chunk's working memory, forward plus backward: so many times the query, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 3, 64 << 20


def _block_bytes(operands: Operands, size: int, box: int, itemsize: int) -> int:
    """Roughly the working memory of one block, forward plus backward."""
    batch, *_, heads, dim = operands["query"].shape
    *_, kv_heads, value_dim = operands["value"].shape
    keys = box + (operands["additional_keys"].shape[1] if "additional_keys" in operands else 0)
    scores = (6 * batch + 3) * heads * size * keys
    return itemsize * (scores + 4 * batch * (kv_heads * box + heads * size) * (dim + value_dim))


def _plan(
    operands: Operands, axes: Sequence[WindowAxis], itemsize: int
) -> tuple[list[Blocks], int]:
    """Blocks that waste the least work, and how many chunks they need."""
    budget = _CHUNK_QUERIES * operands["query"].nbytes + _CHUNK_BYTES
    groups = [-(-x.length // x.dilation) for x in axes]
    wholes = [x if isinstance(x, Axis) else x.whole for x in axes]

    def cost(sizes: tuple[int, ...]) -> tuple[bool, int]:
        size = math.prod(sizes)
        count = math.prod(-(-n // b) for n, b in zip(groups, sizes, strict=True))
        box = math.prod(
            min(
                x.kernel_size + -(-(b - math.gcd(b, x.stride)) // x.stride) * x.stride,
                -(-x.length // x.dilation),
            )
            for x, b in zip(wholes, sizes, strict=True)
        )
        too_large = size > 1 and _block_bytes(operands, size, box, itemsize) > budget
        return too_large, count * (box + 8) * (size + 24)  # gathering a key costs about 24 scores

    options = [sorted({min(1 << power, n) for power in range(8)}) for n in groups]
    sizes = min(
        (s for s in itertools.product(*options) if math.prod(s) <= _LARGEST_BLOCK), key=cost
    )
    blocks = [cut(x, size) for x, size in zip(axes, sizes, strict=True)]
    count = math.prod(len(b.origin) for b in blocks)
    each = _block_bytes(operands, math.prod(sizes), math.prod(b.box for b in blocks), itemsize)
    return blocks, -(-count // max(budget // each, 1))


@functools.partial(jax.jit, static_argnames=("axes", "precision"))
def attend(
    operands: Operands, scale: float | Array, axes: tuple[WindowAxis, ...], precision: Any
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `axes` has three entries."""
    query = operands["query"]
    batch, *_, heads, dim = query.shape
    *_, kv_heads, value_dim = operands["value"].shape
    dtype = compute_dtype(query)
    blocks, chunks = _plan(operands, axes, dtype.itemsize)
    count, tokens = math.prod(len(b.origin) for b in blocks), math.prod(x.key_length for x in axes)
    einsum = functools.partial(jnp.einsum, precision=precision)

    # Widened here rather than in the loop, so that their gradients add up in full precision.
    wide = {name: x.astype(dtype) for name, x in operands.items() if name != "query"}
    key = wide["key"].reshape(batch, tokens, kv_heads, dim).swapaxes(0, 1)
    value = wide["value"].reshape(batch, tokens, kv_heads, value_dim).swapaxes(0, 1)
    scale = jnp.asarray(scale, dtype)

    @functools.partial(jax.checkpoint, prevent_cse=chunks == 1)
    def attend_to_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, numbers = chunk
        geometry = Chunk(axes, blocks, numbers)
        near = geometry.key_tokens()
        grouped = (len(numbers), batch, kv_heads, heads // kv_heads, queries.shape[3])
        queries = queries.astype(dtype).reshape(*grouped, dim) * scale

        logits = einsum("cbhgqd,ckbhd->cbhgqk", queries, take(key, near))
        if "rpb" in wide:
            bias = geometry.bias(wide["rpb"].reshape(heads, -1).T)
            logits += bias.reshape(len(numbers), 1, *logits.shape[2:])
        logits = jnp.where(jnp.expand_dims(geometry.visible(), (1, 2, 3)), logits, -jnp.inf)
        parts = [(logits, "cbhgqk,ckbhd->cbhgqd", take(value, near))]
        if "additional_keys" in wide:
            logits = einsum("cbhgqd,bkhd->cbhgqk", queries, wide["additional_keys"])
            parts.append((logits, "cbhgqk,bkhd->cbhgqd", wide["additional_values"]))

        weights, total, lse = softmax_parts([logits for logits, _, _ in parts])
        out = sum(einsum(product, w, v) for w, (_, product, v) in zip(weights, parts, strict=True))
        shape = chunk[0].shape[:-1]
        out = (out / total).astype(query.dtype).reshape(*shape, value_dim)
        return out, lse.astype(jnp.float32).reshape(*shape, 1)

    length = -(-count // chunks)
    queries = to_blocks(query, axes, blocks)
    queries = pad_ends(queries, [chunks * length - count, 0, 0, 0, 0])
    numbers = jnp.minimum(jnp.arange(chunks * length), count - 1)
    if chunks == 1:
        results = attend_to_chunk((queries, numbers))
    else:
        stacked = queries.reshape(chunks, length, *queries.shape[1:]), numbers.reshape(chunks, -1)
        results = [jax.lax.collapse(x, 0, 2) for x in jax.lax.map(attend_to_chunk, stacked)]
    out, lse = (from_blocks(x[:count], axes, blocks) for x in results)
    return out.reshape(*query.shape[:-1], value_dim), lse.reshape(query.shape[:-1])
