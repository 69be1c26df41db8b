"""Checks the arguments of neighborhood attention, and brings them into the engine's form."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked, with_all_axes
from jax_na._arrays.checks import bool_array, check_on_a_grid, float_array
from jax_na._arrays.dtypes import broadcast, compute_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._attention.patterns.axes import Axis, Boundary, Causality
from jax_na._ops.grid_arguments import (
    PackedQuery,
    checked_key_mask,
    integers_from,
    per_axis,
    positive_integers,
)
from jax_na._transform import automatic, shards
from jax_na._transform.operation import Operands

IntPerAxis = int | Sequence[int]
CausalityPerAxis = Causality | Sequence[Causality]
BoundaryPerAxis = Boundary | Sequence[Boundary]

LONGEST_AXIS = 2**28  # planning holds a few numbers for each position of an axis


def window_axes(
    grid: Sequence[int],
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    is_causal: Any,
    boundary: Any,
    block_offset: Any = 0,
) -> tuple[Axis, ...]:
    rank = len(grid)
    causal = per_axis("is_causal", is_causal, rank)
    if not all(
        isinstance(x, bool | np.bool_) or (isinstance(x, str) and x == "block") for x in causal
    ):
        raise TypeError(
            f"is_causal is {is_causal!r}; pass True, False or 'block', or one for each axis."
        )
    boundaries = per_axis("boundary", boundary, rank)
    if not all(isinstance(x, str) and x in get_args(Boundary) for x in boundaries):
        raise ValueError(
            f"boundary is {boundary!r}; pass one of {get_args(Boundary)}, or one for each axis."
        )
    axes = tuple(
        map(
            Axis,
            grid,
            positive_integers("kernel_size", kernel_size, rank),
            positive_integers("stride", stride, rank),
            positive_integers("dilation", dilation, rank),
            ("block" if isinstance(x, str) else bool(x) for x in causal),
            map(str, boundaries),
            integers_from(0, "block_offset", block_offset, rank),
        )
    )
    for number, x in enumerate(axes):
        if x.stride > x.kernel_size:
            raise ValueError(
                f"stride is {x.stride} on grid axis {number}, where kernel_size is "
                f"{x.kernel_size}; it must not exceed kernel_size."
            )
        if x.block_offset >= x.stride:
            raise ValueError(
                f"block_offset is {x.block_offset} on grid axis {number}, where stride is "
                f"{x.stride}; it must be below stride."
            )
        may_be_short = x.length > 0 and (x.is_causal or x.boundary == "truncate")
        if x.kernel_size * x.dilation > x.length and not may_be_short:
            raise ValueError(
                f"grid axis {number} has length {x.length}, but kernel_size {x.kernel_size} with "
                f"dilation {x.dilation} needs at least {x.kernel_size * x.dilation}; pad the "
                "input, or reduce kernel_size or dilation."
            )
        if x.boundary == "circular" and x.is_causal:
            raise ValueError(
                f"grid axis {number} is both causal and circular; give is_causal or boundary a "
                "value for each axis."
            )
        if x.boundary == "circular" and x.length % x.dilation:
            raise ValueError(
                f"grid axis {number} is circular and has length {x.length}; its dilation, "
                f"{x.dilation}, must divide that."
            )
        if x.boundary == "circular" and x.block_offset and x.length % (x.stride * x.dilation):
            raise ValueError(
                f"grid axis {number} is circular, with length {x.length} and a block_offset; "
                f"stride times dilation, {x.stride * x.dilation}, must divide that length."
            )
        if x.length > LONGEST_AXIS:
            raise ValueError(f"grid axis {number} has length {x.length}; the limit is 2^28.")
    return tuple(map(_in_one_form, axes))


def _in_one_form(x: Axis) -> Axis:
    """Drops what has no effect on a causal axis: its boundary, and blocks of one query."""
    is_causal = x.is_causal if x.stride > 1 else True
    return dataclasses.replace(x, is_causal=is_causal, boundary="shift") if x.is_causal else x


def mesh_axes(grid_axis_names: Any, rank: int) -> list[tuple[Any, ...]]:
    """Returns, for each grid axis, the axes of the caller's shard_map that split it."""
    if grid_axis_names is None:
        return [()] * rank
    if not isinstance(grid_axis_names, tuple | list) or len(grid_axis_names) != rank:
        raise ValueError(
            f"grid_axis_names is {grid_axis_names!r}; pass a mesh axis or None for each of the "
            f"{rank} grid axes."
        )
    names = [x if isinstance(x, tuple) else () if x is None else (x,) for x in grid_axis_names]
    automatic.check_manual_axes("grid_axis_names", grid_axis_names, [*itertools.chain(*names)])
    return names


def unpack(qkv: Any, num_kv_heads: Any) -> tuple[PackedQuery, jax.Array, jax.Array]:
    """Returns query, key and value. XLA drops these slices if the kernels read `qkv` in place."""
    qkv = float_array("qkv", qkv)
    check_on_a_grid("qkv", qkv.shape, "heads + 2 * num_kv_heads")
    check_known("qkv", qkv.shape)
    heads, kv_heads = _packed_heads(qkv.shape, num_kv_heads)
    *others, of_heads, last = automatic.axes_of(qkv)
    if kv_heads % shards.shard_count(jax.typeof(qkv).sharding.mesh, jax.tree.leaves(of_heads)):
        (qkv,) = automatic.placed([qkv], [(*others, None, last)])  # the parts cannot be so split
    query, key, value = jnp.split(qkv, [heads, heads + kv_heads], axis=-2)
    return PackedQuery(query, qkv), key, value


def _packed_heads(shape: tuple[int, ...], num_kv_heads: Any) -> tuple[int, int]:
    *leading, count, dim = shape
    kv_heads = max(count // 3, 1)
    if num_kv_heads is not None:
        if isinstance(num_kv_heads, bool) or not isinstance(num_kv_heads, int | np.integer):
            raise TypeError(f"num_kv_heads is {num_kv_heads!r}; pass an integer, or None.")
        if (kv_heads := int(num_kv_heads)) < 1:
            raise ValueError(f"num_kv_heads is {kv_heads}; it must be at least 1.")
    heads = kv_heads * (1 if num_kv_heads is None else max(count // kv_heads - 2, 1))
    if heads + 2 * kv_heads != count:
        rule = "a multiple of num_kv_heads" if num_kv_heads else "as many, without num_kv_heads"
        raise ValueError(
            f"qkv has shape {shape}, and num_kv_heads is {num_kv_heads}. It holds the query heads "
            f"before the key and value heads, and they must be {rule}; "
            f"{(*leading, heads + 2 * kv_heads, dim)} would fit."
        )
    return heads, kv_heads


def masks_and_bias(
    operands: Operands, axes: Sequence[Axis], key_mask: Any, mask: Any, bias: Any
) -> Operands:
    """Returns the key mask, and the slots' mask or bias with all its axes and every slot."""
    found = {}
    if key_mask is not None:
        found["key_mask"] = checked_key_mask(key_mask, operands["key"].shape[:-2])
    return found | slot_terms(operands["query"], axes, mask, bias)


def slot_terms(query: jax.Array, axes: Sequence[Axis], mask: Any, bias: Any) -> Operands:
    found, window = {}, tuple(x.kernel_size for x in axes)
    if mask is not None:
        found["slot_mask"] = _per_slot("mask", bool_array("mask", mask), query, window)
    if bias is not None:
        found["slot_bias"] = _per_slot("bias", float_array("bias", bias), query, window)
    if mask is not None and bias is not None:
        given = found["slot_bias"]
        wide = given.astype(compute_dtype(given))  # for its gradient's sum
        found["slot_bias"] = jnp.where(found.pop("slot_mask"), wide, -jnp.inf).astype(given.dtype)
    return found


def _per_slot(name: str, x: jax.Array, query: jax.Array, window: tuple[int, ...]) -> jax.Array:
    full = (*query.shape[:-1], *window)
    x = with_all_axes(name, x, "[batch, *grid, heads, *kernel_size]", full)
    return broadcast(x, (*x.shape[: -len(window)], *window))


def checked_rpb(rpb: Any, heads: int, axes: Sequence[Axis]) -> jax.Array:
    array = float_array("rpb", rpb)
    expected = (heads, *(x.rpb_size for x in axes))
    return broadcast_checked("rpb", array, "[heads, *(2 * kernel_size - 1)]", expected)
