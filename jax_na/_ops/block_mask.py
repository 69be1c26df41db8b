"""A mask function together with the blocks of pairs that it leaves empty, partial or full."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from jax_na._arrays.checks import is_traced
from jax_na._attention import function_terms
from jax_na._attention.function_terms import Traced
from jax_na._attention.functions import nodes
from jax_na._attention.functions.blocks import EMPTY, FULL, MASK_BLOCK
from jax_na._attention.functions.nodes import BATCH, HEAD, Node
from jax_na._ops.function_arguments import MaskMod, checked_mask

_WIDEST_PICTURE = 32  # cells


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockMask:
    """What `create_block_mask` returns. It is a pytree, and printing it shows its pattern.

    Attributes:
      blocks: uint8 `[batch or 1, heads or 1, query blocks, key blocks]`, for blocks of 64 x 64
        pairs: 0 if the function hides all of them, 2 if it hides none, and 1 otherwise.
      shape: `(batch, heads, queries, keys)`, with 1 in the place of None.
    """

    blocks: jax.Array
    arrays: dict[str, jax.Array]  # that the function closes over
    function: Node = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int, int, int] = dataclasses.field(metadata={"static": True})

    @property
    def density(self) -> jax.Array:
        """Returns the share of the blocks that attention must visit."""
        return (self.blocks != EMPTY).mean()

    def __repr__(self) -> str:
        title = f"BlockMask(shape={self.shape}"
        if is_traced(self.blocks) or not isinstance(self.blocks, jax.Array | np.ndarray):
            return title + ")"
        kinds = np.asarray(self.blocks)
        step = -(-max(kinds.shape[2:]) // _WIDEST_PICTURE)
        lines = [
            f"{title}, {np.mean(kinds != EMPTY):.1%} of its blocks visited, "
            f"{np.mean(kinds == FULL):.1%} full)",
            f"Batch item 0, head 0; a cell is {step * MASK_BLOCK} x {step * MASK_BLOCK} pairs:",
        ]
        for rows in np.split(kinds[0, 0], range(step, kinds.shape[2], step)):
            cells = np.split(rows, range(step, kinds.shape[3], step), 1)
            shades = (int(x.max() > EMPTY) + int(x.min() == FULL) for x in cells)
            lines.append("".join(("· ", "░░", "██")[shade] for shade in shades))
        return "\n".join(lines)


def create_block_mask(
    mask_mod: MaskMod, batch: int | None, heads: int | None, queries: int, keys: int
) -> BlockMask:
    """Finds the blocks of pairs that a mask function leaves, so that many calls can share them.

    Pass the result as `block_mask` to `dot_product_attention`, in place of `mask_mod`. It may be
    made inside `jit` or outside, and holds the arrays that the function closes over.

    Args:
      mask_mod: `mask_mod(b, h, q, k)` is True where query `q` of batch item `b` and head `h` may
        see key `k`.
      batch: The batch size, or None if the function ignores `b`. A size of 1 serves any batch.
      heads: The number of query heads, or None if it ignores `h`. Again, 1 serves any number.
      queries: The length of the queries.
      keys: The length of the keys.

    Raises:
      ValueError, TypeError: An argument is wrong, or the function does not return one bool.
    """
    traced = checked_mask(mask_mod)
    if traced is None:
        raise TypeError("mask_mod is None; pass a function mask_mod(b, h, q, k).")
    for name, size, index in ("batch", batch, BATCH), ("heads", heads, HEAD):
        if size is None and index in traced.result.needs:
            raise ValueError(f"{name} is None, but mask_mod uses {index}; pass that axis's size.")
    given = {"batch": batch, "heads": heads}
    sizes = {n: 1 if x is None else x for n, x in given.items()} | {
        "queries": queries,
        "keys": keys,
    }
    shape: Any = tuple(_checked_size(*item) for item in sizes.items())
    shared = (index for index, size in zip((BATCH, HEAD), shape, strict=False) if size == 1)
    zeros = {nodes.index(name): nodes.literal(0, "int32") for name in shared}
    traced = Traced(nodes.replaced(traced.result, zeros), traced.arrays)
    domain = function_terms.domain_of(shape[0], shape[1], [shape[2:3], shape[3:]])
    kinds = function_terms.classified(function_terms.placed(traced, domain), domain)["blocks"]
    return BlockMask(kinds, traced.arrays, traced.result, shape)


def _checked_size(name: str, size: Any) -> int:
    if not isinstance(size, numbers.Integral) or isinstance(size, bool):
        raise TypeError(f"{name} is {size!r}; pass an integer that is not traced.")
    if size < 1:
        raise ValueError(f"{name} is {size}; it must be at least 1.")
    return int(size)


def checked_block_mask(mask: Any, full: tuple[int, ...], has_offset: bool) -> Traced:
    """Returns its function. With an offset, the queries may be any run of those it was made for."""
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask is a {type(mask).__name__}; pass the result of create_block_mask. A "
            "function goes in mask_mod, and an array in mask."
        )
    (batch, heads, queries, keys), blocks = mask.shape, mask.blocks.shape
    fits = batch in (1, full[0]) and heads in (1, full[1]) and keys == full[3]
    if not (fits and (has_offset or queries == full[2])):
        raise ValueError(
            f"block_mask was made for (batch, heads, queries, keys) = {mask.shape}, and this call "
            f"has {full}; create it for these sizes."
        )
    counts = -(-queries // MASK_BLOCK), -(-keys // MASK_BLOCK)
    if blocks[2:] != counts or blocks[0] not in (1, batch) or blocks[1] not in (1, heads):
        raise ValueError(f"block_mask has blocks of shape {blocks}, which do not fit {mask.shape}.")
    inputs = nodes.inputs_of(mask.function)
    for name in inputs.keys() & mask.arrays.keys():
        x, like = mask.arrays[name], inputs[name]
        if (x.shape, x.dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"block_mask holds {x.dtype}{list(x.shape)} where its function closed over "
                f"{like.dtype}{list(like.shape)}; create it again, inside any shard_map."
            )
    return Traced(mask.function, jax.lax.stop_gradient(mask.arrays))
