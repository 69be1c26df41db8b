"""Packs arrays of pairs into bits, and tells a pass which boxes the masks leave each tile."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cuda.flash.extents import Extents, group_extents
from jax_na._attention.backends.cuda.problem import Problem
from jax_na._attention.functions.blocks import EMPTY, FULL, PARTIAL, kind_of
from jax_na._transform.operation import Operands

Array = jax.Array


def as_bits(pairs: Array, columns: int) -> Array:
    """Turns bool [batch, heads, rows, all columns] into words [batch, heads, rows, boxes, n]."""
    *leading, length = pairs.shape
    if length == 1:
        pairs = jnp.broadcast_to(pairs, (*leading, columns))
    words = _in_runs(pairs, 3, columns).reshape(*leading, -1, columns // 32, 32)
    places = jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 1, 1, 1, 32)
    return (words.astype(jnp.uint32) << places).sum(-1, jnp.uint32)


def sorted_extents(problem: Problem, box: Sequence[int]) -> tuple[int, ...]:
    """Returns the columns that a bit of the occupancy stands for: on a line, half a wide box."""
    return (1, 1, 64) if problem.first_axis == 2 and box[2] == 128 else tuple(box)


def kinds_of_array(mask: Array, extents: Extents) -> Array:
    """Returns uint8 [batch, heads, groups of rows, boxes], for a line.

    A mask is bool [batch, heads, rows, all columns], or else its `as_bits`.
    """
    full = jnp.uint32(2**32 - 1)
    if mask.dtype == jnp.bool_:
        mask, full = _in_runs(mask, 3, extents.box[2]), jnp.bool_(True)
    else:
        mask = mask.reshape(*mask.shape[:3], -1, extents.box[2] // 32)
    groups = _in_runs(mask, 2, group_extents(extents.tile)[2])
    return kind_of(groups.astype(bool).any((3, 5)), (groups == full).all((3, 5)))


def kinds_of_blocks(problem: Problem, extents: Extents, operands: Operands) -> Array:
    """Like `kinds_of_array`, from the operand "blocks". On a grid, the groups come tile by tile."""
    blocks, order = problem.functions.blocks, -1 if problem.rows_are_keys else 1
    assert blocks
    rank = len(blocks.size)
    rows, columns = zip(*map(problem.lengths, range(3 - rank, 3)), strict=True)
    tile, group, box = (x[-rank:] for x in (extents.tile, group_extents(extents.tile), extents.box))
    tiles = [-(-n // extent) for n, extent in zip(rows, tile, strict=True)]
    whole = rows if rank == 1 else [n * extent for n, extent in zip(tiles, tile, strict=True)]
    kinds = blocks.regrouped(operands, (whole, columns)[::order], (group, box)[::order])
    if problem.rows_are_keys:
        kinds = jnp.moveaxis(kinds, range(2, 2 + rank), range(2 + rank, 2 + 2 * rank))
    leading, boxes = kinds.shape[:2], math.prod(kinds.shape[2 + rank :])
    if rank > 1:
        kinds = kinds.reshape(
            *leading,
            *(x for n, t, g in zip(tiles, tile, group, strict=True) for x in (n, t // g)),
            boxes,
        )
        kinds = jnp.moveaxis(kinds, range(2, 2 + 2 * rank, 2), range(2, 2 + rank))
    return kinds.reshape(*leading, -1, boxes)


def occupancy(kinds: Sequence[Array], boxes: int, knows_every_mask: bool) -> Array:
    """Returns words [batch, heads, groups, n, 2]: a bit for each box that a group must visit, and
    one for each in which it must apply the masks.
    """
    most = jnp.uint8(FULL if knows_every_mask else PARTIAL)
    # An array that the columns share has one box, which may come in two halves.
    kinds = [x[..., : boxes if x.shape[3] >= boxes else 1] for x in kinds]
    kind = functools.reduce(jnp.minimum, kinds, most)
    kind = jnp.broadcast_to(kind, (*kind.shape[:3], boxes))
    kind = jnp.pad(kind, [(0, 0)] * 3 + [(0, -boxes % 32)]).reshape(*kind.shape[:3], -1, 32)
    flags = jnp.stack([kind != EMPTY, kind == PARTIAL], 4).astype(jnp.uint32)
    return (flags << jax.lax.broadcasted_iota(jnp.uint32, flags.shape, 5)).sum(5, jnp.uint32)


def _in_runs(x: Array, axis: int, size: int) -> Array:
    """Splits an axis into runs of `size`, and pads the last with zeros. A shared axis stays so."""
    size = 1 if x.shape[axis] == 1 else size
    x = jnp.pad(x, [(0, -n % size * (a == axis)) for a, n in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
