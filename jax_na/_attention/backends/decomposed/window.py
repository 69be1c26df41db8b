"""Attention over a window, in plain jnp.

Gathering every query's window would cost `window` times the input. Here a block of queries meets
the halo of keys that covers all their windows in one matrix product, and blocks go through in
rematerialized chunks, so memory stays a small multiple of the inputs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import broadcast, compute_dtype
from jax_na._attention import dropout
from jax_na._attention.backends.decomposed.blocks import (
    Blocks,
    Chunk,
    cut,
    from_blocks,
    pad_ends,
    take,
    to_blocks,
)
from jax_na._attention.backends.decomposed.isolation import quarantined
from jax_na._attention.backends.decomposed.products import Products
from jax_na._attention.functions.names import HEAD_VALUES, KEY_VALUES, OWNERS, QUERY_VALUES
from jax_na._attention.patterns import folds, sized, slots
from jax_na._attention.patterns.axes import FineAxis, WindowAxis
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import Pairs, Score
from jax_na._transform.operation import Operands, among

Array = jax.Array

_LARGEST_BLOCK = 128
# A chunk's working memory, forward plus backward: so many times the query, plus so many bytes.
_CHUNK_QUERIES, _CHUNK_BYTES = 3, 64 << 20


def _block_bytes(operands: Operands, size: int, halo: int, itemsize: int) -> int:
    """Returns roughly the working memory of one block, forward plus backward."""
    batch, *_, heads, dim = operands["query"].shape
    *_, kv_heads, value_dim = operands["value"].shape
    keys = halo + (operands["additional_keys"].shape[1] if "additional_keys" in operands else 0)
    scores = (6 * batch + 3) * heads * size * keys
    return itemsize * (scores + 4 * batch * (kv_heads * halo + heads * size) * (dim + value_dim))


def _plan(
    operands: Operands, axes: Sequence[WindowAxis], itemsize: int
) -> tuple[list[Blocks], int]:
    """Returns the blocks that waste the least work, and how many chunks they need."""
    budget = _CHUNK_QUERIES * operands["query"].nbytes + _CHUNK_BYTES
    groups = [-(-x.length // x.dilation) for x in axes]
    wholes = [x.whole for x in axes]
    ratios = [x.ratio if isinstance(x, FineAxis) else 1 for x in axes]

    def cost(sizes: tuple[int, ...]) -> tuple[bool, int]:
        size = math.prod(sizes)
        count = math.prod(-(-n // b) for n, b in zip(groups, sizes, strict=True))
        positions = (
            -(-b // r) + (b % r > 0 and r % b > 0) for b, r in zip(sizes, ratios, strict=True)
        )
        halo = math.prod(
            min(
                x.kernel_size + -(-(b - math.gcd(b, x.stride)) // x.stride) * x.stride,
                -(-x.length // x.dilation),
            )
            for x, b in zip(wholes, positions, strict=True)
        )
        too_large = size > 1 and _block_bytes(operands, size, halo, itemsize) > budget
        return too_large, count * (halo + 8) * (size + 24)  # gathering a key costs about 24 scores

    options = [sorted({min(1 << power, n) for power in range(8)}) for n in groups]
    sizes = min(
        (s for s in itertools.product(*options) if math.prod(s) <= _LARGEST_BLOCK), key=cost
    )
    blocks = [cut(x, size) for x, size in zip(axes, sizes, strict=True)]
    count = math.prod(len(b.origin) for b in blocks)
    each = _block_bytes(operands, math.prod(sizes), math.prod(b.halo for b in blocks), itemsize)
    return blocks, -(-count // max(budget // each, 1))


def _per_query(operands: Operands, axes: Sequence[WindowAxis]) -> Operands:
    """Returns what the chunks take a share of, each [batch, *grid, heads, n]."""
    query, lengths = operands["query"], operands.get("grid_lengths")
    rank = query.ndim - 3
    found = {"query": query, "spoiled": operands["spoiled_queries"][..., None]}
    if "query_seeds" in operands:
        found["seeds"] = operands["query_seeds"][..., None]
    for name, x in among(operands, QUERY_VALUES).items():
        found[name] = broadcast(x, (*query.shape[:-1], x.shape[-1]))
    if (terms := slots.terms_of(operands)) is not None:
        rows = slots.row_numbers(terms, rank), slots.own_slots(axes[-rank:], lengths)[..., None]
        for name, x in zip(("slot_row", "own_slot"), rows, strict=True):
            found[name] = jnp.broadcast_to(x, query.shape[:-1])[..., None]
    if lengths is not None:
        for a, table in enumerate(sized.window_tables(axes, lengths, False)[-rank:]):
            table = jnp.expand_dims(table, [1 + b for b in range(rank + 1) if b != a])
            found[f"window{3 - rank + a}"] = jnp.broadcast_to(table, (*query.shape[:-1], 2))
    return found


def _per_key(operands: Operands, dtype: jnp.dtype) -> Operands:
    """Returns what the chunks gather from, each [tokens, batch, ...].

    Widened here rather than in the loop, so that their gradients add up in full precision.
    """
    found = {name: operands[name].astype(dtype) for name in ("key", "value")}
    if "key_mask" in operands:
        found = {
            n: jnp.where(operands["key_mask"][..., None, None], x, 0) for n, x in found.items()
        }
    found |= among(operands, ("key_mask", "key_seeds", "spoiled_keys", *KEY_VALUES))
    end = operands["key"].ndim - 2
    return {name: jax.lax.collapse(x, 1, end).swapaxes(0, 1) for name, x in found.items()}


@functools.partial(jax.jit, static_argnames=("window", "score"))
def attend(operands: Operands, window: Window, score: Score) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    if "rpb" in operands and (ratios := window.ratios):
        coarse = tuple(x.coarse if isinstance(x, FineAxis) else x for x in window.axes)
        out, lse = attend(
            folds.folded(operands, ratios), dataclasses.replace(window, axes=coarse), score
        )
        return folds.unfolded(out, ratios), folds.unfolded(lse, ratios)
    operands = quarantined(operands)
    query, axes = operands["query"], window.axes
    batch, *_, heads, _ = query.shape
    *_, kv_heads, value_dim = operands["value"].shape
    dtype = compute_dtype(query)
    blocks, chunks = _plan(operands, axes, dtype.itemsize)
    multiply = Products(query, score.precision)
    per_key = _per_key(operands, dtype)
    shared = ("scale", "rpb", "slot_bias", "additional_keys", "additional_values")
    wide = operands | {name: operands[name].astype(dtype) for name in shared if name in operands}
    shown = operands.get("additional_key_mask")
    if shown is not None:
        for name in ("additional_keys", "additional_values"):
            wide[name] = jnp.where(shown[..., None, None], wide[name], 0)
        shown = _as_columns(shown.T[None])

    def in_window(products: Array, own: Operands, near: Operands, geometry: Chunk) -> Pairs:
        biases = []
        if "rpb" in wide:
            bias = geometry.bias(wide["rpb"].reshape(heads, -1).T)
            biases.append(bias.reshape(len(products), 1, *products.shape[2:]))
        visible = jnp.expand_dims(geometry.visible(), (1, 2, 3))
        for a in range(3):
            if (window := own.get(f"window{a}")) is not None:
                keys = jnp.expand_dims(geometry.key_members()[:, a], (1, 2, 3, 4))
                visible &= (window[..., :1] <= keys) & (keys < window[..., 1:])
        if "key_mask" in near:
            visible &= _as_columns(near["key_mask"])
        if (terms := slots.terms_of(wide)) is not None:
            slot = own["own_slot"] + jnp.expand_dims(geometry.slot_offsets(), (1, 2, 3))
            terms = terms.reshape(math.prod(terms.shape[: query.ndim - 1]), -1)
            terms = _in_slots(terms, own["slot_row"], slot)
            if "slot_bias" in wide:
                biases.append(terms)
            else:
                visible &= terms
        spoiled = own["spoiled"] | _of_key_heads(near["spoiled_keys"])
        values = _of_pairs(among(operands, HEAD_VALUES) | own | near, kv_heads)
        return Pairs(products, biases, visible, spoiled, values)

    @functools.partial(jax.checkpoint, prevent_cse=chunks == 1)
    def attend_to_chunk(chunk: tuple[Operands, Array]) -> tuple[Array, Array]:
        own, numbers = chunk
        shape = own["query"].shape[:-1]
        grouped = (len(numbers), batch, kv_heads, heads // kv_heads, shape[-1])
        own = {name: x.reshape(*grouped, x.shape[-1]) for name, x in own.items()}
        geometry = Chunk(axes, blocks, numbers)
        tokens = geometry.key_tokens()
        near = {name: take(x, tokens) for name, x in per_key.items()}
        queries = own["query"].astype(dtype)

        products = multiply.of_vectors("cbhgqd,ckbhd->cbhgqk", queries, near["key"])
        sets = [in_window(products, own, near, geometry)]
        values = [("cbhgqk,ckbhd->cbhgqd", near["value"])]
        if "additional_keys" in wide:
            products = multiply.of_vectors("cbhgqd,bkhd->cbhgqk", queries, wide["additional_keys"])
            spoiled = _of_key_heads(wide["spoiled_additional"].swapaxes(0, 1)[None])
            sets.append(Pairs(products, (), shown, own["spoiled"] | spoiled))
            values.append(("cbhgqk,bkhd->cbhgqd", wide["additional_values"]))

        weights, lse = score.softmax(wide, sets)
        if score.dropout_rate:
            seeds = [near["key_seeds"]]
            seeds += [operands["additional_seeds"].T[None]] if len(weights) > 1 else []
            weights = [
                dropout.drop(w, own["seeds"], _as_columns(of_keys), score.dropout_rate)
                for w, of_keys in zip(weights, seeds, strict=True)
            ]
        out: Any = sum(
            multiply.weighted(product, w, v)
            for w, (product, v) in zip(weights, values, strict=True)
        )
        out, lse = out.astype(query.dtype), lse.astype(jnp.float32)
        return out.reshape(*shape, value_dim), lse.reshape(*shape, 1)

    own = {name: to_blocks(x, axes, blocks) for name, x in _per_query(operands, axes).items()}
    out, lse = (from_blocks(x, axes, blocks) for x in _in_chunks(attend_to_chunk, own, chunks))
    return out.reshape(*query.shape[:-1], value_dim), lse.reshape(query.shape[:-1])


@jax.jit  # checkify fails on an indexing that lies directly in a checkpoint
def _in_slots(terms: Array, row: Array, slot: Array) -> Array:
    return terms[row, jnp.clip(slot, 0, terms.shape[1] - 1)]


def _of_pairs(arrays: Operands, kv_heads: int) -> Operands:
    """Gives a chunk's values of the functions the axes of the logits, before their own."""

    def in_groups(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:axis], min(kv_heads, x.shape[axis]), -1, *x.shape[axis + 1 :])

    found = {}
    for name, x in among(arrays, OWNERS).items():
        if OWNERS[name] == "query":
            found[name] = x[..., None, :]
        elif OWNERS[name] == "key":
            found[name] = jnp.expand_dims(jnp.moveaxis(in_groups(x, 3), 1, 4), 4)
        else:
            found[name] = jnp.expand_dims(in_groups(x, 1), (0, 4, 5))
    return found


def _as_columns(x: Array) -> Array:
    """Lays [blocks, keys, batch] out on the axes of the logits."""
    return jnp.expand_dims(x.swapaxes(1, 2), (2, 3, 4))


def _of_key_heads(x: Array) -> Array:
    """Lays [blocks, keys, batch, key heads] out on the axes of the logits."""
    return jnp.expand_dims(jnp.moveaxis(x, 1, -1), (3, 4))


def _in_chunks(function: Callable[..., Any], blocked: Operands, chunks: int) -> list[Array]:
    """Maps function((some blocks, their numbers)) over all blocks."""
    count = len(blocked["query"])
    if chunks == 1:
        return list(function((blocked, jnp.arange(count))))
    length = -(-count // chunks)
    padded = {
        name: pad_ends(x, [chunks * length - count, 0, 0, 0, 0]) for name, x in blocked.items()
    }
    numbers = jnp.minimum(jnp.arange(chunks * length), count - 1)
    stacked = jax.tree.map(lambda x: x.reshape(chunks, length, *x.shape[1:]), (padded, numbers))
    return [jax.lax.collapse(x, 0, 2)[:count] for x in jax.lax.map(function, stacked)]
