"""Checks the arguments of dense attention, and brings them into the engine's form."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked, broadcast_vectors, with_all_axes
from jax_na._arrays.checks import (
    any_array,
    bool_array,
    check_heads,
    clipped_to_int32,
    float_array,
    id_array,
    integer_array,
    is_traced,
)
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.patterns.band import FAR, PER_PAIR, SEGMENTS, Band, whole_lengths
from jax_na._attention.patterns.sequence import SIDES
from jax_na._transform.automatic import check_manual_axes
from jax_na._transform.operation import Operands

_MOST = 2**31 - 1


def vectors(query: Any, key: Any, value: Any) -> Operands:
    """Returns query, key and value as [batch, length, heads, dim], in one dtype."""
    given = {"query": query, "key": key, "value": value}
    arrays = {name: float_array(name, x) for name, x in given.items()}
    for name, x in arrays.items():
        if not 1 <= x.ndim <= 4 or is_symbolic(*x.shape[-2:]):
            raise ValueError(
                f"{name} has shape {x.shape}; it must be [batch, length, heads, dim], or the end "
                "of that. Only the batch and the length may be symbolic."
            )
    dtype = promoted_dtype(*arrays.values())
    batched = {name: x[(None,) * (4 - x.ndim)].astype(dtype) for name, x in arrays.items()}
    batched = broadcast_vectors(batched)
    query, key, value = (x.shape for x in arrays.values())
    if batched["key"].shape[0] != batched["query"].shape[0]:
        raise ValueError(f"key has shape {key} and query has shape {query}; their batches differ.")
    if batched["value"].shape[:2] != batched["key"].shape[:2]:
        raise ValueError(
            f"value has shape {value} and key has shape {key}; their batches or lengths differ."
        )
    check_heads(*(x.shape for x in batched.values()))
    return batched


def per_pair(name: str, x: jax.Array, full: tuple[int, ...]) -> jax.Array:
    return with_all_axes(name, x, "[batch, heads, query length, key length]", full)


def bias_and_mask(operands: Operands, bias: Any, mask: Any) -> Operands:
    batch, queries, heads, _ = operands["query"].shape
    arrays = {}
    if bias is not None:
        bias = any_array("bias", jnp.asarray(bias) if np.isscalar(bias) else bias)
        integers = jnp.issubdtype(bias.dtype, jnp.integer)
        arrays["bias"] = bias.astype(jnp.float32) if integers else float_array("bias", bias)
    if mask is not None:
        arrays["mask"] = any_array("mask", jnp.asarray(mask) if np.isscalar(mask) else mask)
        if arrays["mask"].dtype != jnp.bool_:
            raise TypeError(
                f"mask has dtype {arrays['mask'].dtype}; pass bool, True where a key is visible, "
                "or pass an additive mask as bias."
            )
    full = batch, heads, queries, operands["key"].shape[1]
    return {name: per_pair(name, x, full) for name, x in arrays.items()}


def with_key_mask(operands: Operands, key_mask: Any, batch: tuple[int, ...]) -> Operands:
    """A mask that all heads and queries share joins the key mask, `[batch or 1, keys]`."""
    operands, keys, masks = dict(operands), operands["key"].shape[1], []
    if key_mask is not None:
        given = bool_array("key_mask", key_mask)
        spread = _of_each_item("key_mask", given, "[batch, keys]", batch, keys)
        masks.append(given.reshape(1, keys) if math.prod(given.shape[:-1]) == 1 else spread)
    if "mask" in operands and operands["mask"].shape[1:3] == (1, 1):
        mask = operands.pop("mask")
        masks.append(jnp.broadcast_to(mask[:, 0, 0], (mask.shape[0], keys)))
    return operands | {"key_mask": functools.reduce(operator.and_, masks)} if masks else operands


def _of_each_item(
    name: str, x: jax.Array, axes: str, batch: tuple[int, ...], *rest: int
) -> jax.Array:
    """Broadcasts to `(*batch, *rest)`, and merges the batch's axes into one."""
    spread = broadcast_checked(name, x, axes, (*batch, *rest), range(len(batch)))
    return spread.reshape(math.prod(batch), *rest)


def lengths(name: str, value: Any, batch: int) -> jax.Array:
    array = broadcast_checked(name, integer_array(name, value), "[batch]", (batch,))
    return jnp.clip(in_int32(array), 0, FAR)


def segments(
    operands: Operands, segment_ids: Any, key_segment_ids: Any, batch: tuple[int, ...]
) -> Operands:
    """`batch` is the shape of the caller's axes before the length."""
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    if segment_ids is None:
        if key_segment_ids is not None:
            raise ValueError("key_segment_ids is given without segment_ids; pass the queries' too.")
        return {}
    if key_segment_ids is None and queries != keys:
        raise ValueError(
            f"there are {queries} queries and {keys} keys, so segment_ids cannot serve both; pass "
            "key_segment_ids too."
        )
    of_queries = id_array("segment_ids", segment_ids)
    of_keys = of_queries = _of_each_item(
        "segment_ids", of_queries, "[batch, queries]", batch, queries
    )
    if key_segment_ids is not None:
        of_keys = id_array("key_segment_ids", key_segment_ids)
        of_keys = _of_each_item("key_segment_ids", of_keys, "[batch, keys]", batch, keys)
    dtype = "int64" if 8 in (of_queries.dtype.itemsize, of_keys.dtype.itemsize) else "int32"
    return {name: x.astype(dtype) for name, x in zip(SEGMENTS, (of_queries, of_keys), strict=True)}


def mesh_axes(sequence_axis_name: Any, operands: Operands) -> tuple[Any, ...]:
    """Returns the axes of the caller's shard_map that split the sequence."""
    given = sequence_axis_name
    names = tuple(given) if isinstance(given, tuple | list) else () if given is None else (given,)
    check_manual_axes("sequence_axis_name", given, names)
    if names and (arrays := operands.keys() & PER_PAIR):
        raise ValueError(
            f"sequence_axis_name and {min(arrays)} are both given, but a shard's {min(arrays)} has "
            "only its own keys. Write it as a mask_mod or a score_mod, or gather the keys and pass "
            "the shard's query_offset."
        )
    return names


def band(
    operands: Operands,
    window: Any,
    is_causal: Any,
    query_offset: Any,
    batch: tuple[int, ...],
    split: tuple[Any, ...] = (),
) -> tuple[Band, Operands]:
    """Returns the band's static sides, and as operands those that are known only at run time.

    `split` is the result of `mesh_axes`.
    """
    left, right = window_sides(window, is_causal)
    offset = checked_offset(query_offset, batch)
    if isinstance(offset, int) and offset and not is_traced(operands):
        offset = in_int32(offset)  # or an eager loop would compile at every position
    static: list[int | None] = []
    traced, items = {}, operands["query"].shape[0]
    for name, side, sign in zip(SIDES, (left, right), (-1, 1), strict=True):
        if side is not None and (isinstance(side, jax.Array) or isinstance(offset, jax.Array)):
            moved = _saturated_sum(in_int32(side), sign * in_int32(offset))
            traced[name], side = jnp.broadcast_to(moved.ravel(), items), None
        static.append(None if side is None else side + sign * offset)
    found = Band.of(static[0], static[1], *whole_lengths(operands, split))
    return dataclasses.replace(found, mesh_axes=split), traced


def window_sides(window: Any, is_causal: Any) -> tuple[Any, Any]:
    """Each side is None, an integer or an int32 scalar."""
    if not isinstance(is_causal, int | np.bool_ | np.integer | None):
        raise TypeError(f"is_causal is {is_causal!r}; pass True or False, as a static value.")
    left, right = _window(window)
    if is_causal:
        right = jnp.minimum(right, 0) if isinstance(right, jax.Array) else min(right or 0, 0)
    # FlashAttention writes -1 for no bound, and here that would silently give zeros.
    if (
        isinstance(left, int)
        and isinstance(right, int)
        and left + right < 0
        and -1 in (left, right)
    ):
        raise ValueError(
            f"local_window_size is {window!r}, which holds no key here: query i sees keys "
            "i - left to i + right. For a side with no bound, pass None."
        )
    return left, right


def _window(window: Any) -> tuple[Any, Any]:
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or not all(x is None or (_is_integer(x) and np.ndim(x) == 0) for x in sides):
        raise TypeError(
            f"local_window_size is {window!r}; pass an integer or (left, right), which may be "
            "traced scalars, or None for no bound."
        )
    left, right = (
        x if x is None else in_int32(x) if isinstance(x, jax.Array) else int(x) for x in sides
    )
    return left, right


def checked_offset(offset: Any, batch: tuple[int, ...]) -> Any:
    """Returns a known value as an integer, and a traced one as an array."""
    if offset is None:
        return 0
    if isinstance(offset, list | tuple):
        offset = jnp.asarray(offset) if is_traced(offset) else np.array(offset)
    if not _is_integer(offset):
        raise TypeError(f"query_offset is {offset!r}; pass an integer, or integers [batch].")
    if np.ndim(offset) == 0:
        return offset if isinstance(offset, jax.Array) else int(offset)
    return _of_each_item("query_offset", in_int32(offset), "a scalar or [batch]", batch)


def _is_integer(x: Any) -> bool:
    return type(x) is int or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer))


def in_int32(x: Any) -> jax.Array:
    """Clips, so that the result can be negated too."""
    if isinstance(x, int):
        return jnp.int32(min(max(x, -_MOST), _MOST))
    return clipped_to_int32(x, _MOST)


def _saturated_sum(scalar: jax.Array, x: jax.Array) -> jax.Array:
    fitting = jnp.clip(x, -_MOST - jnp.minimum(scalar, 0), _MOST - jnp.maximum(scalar, 0))
    return jnp.clip(fitting + scalar, -FAR, FAR)
