"""Checks the arguments of the functions whose tokens lie on a grid."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked, broadcast_vectors
from jax_na._arrays.checks import bool_array, check_heads, check_on_a_grid, float_array
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._arrays.symbolic import check_known
from jax_na._attention.score import VECTORS
from jax_na._transform.operation import Operands, among
from jax_na._transform.packing import PACKED


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; it must be static, e.g. with jit's static_argnames.")
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if not isinstance(value, tuple | list):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} is {value!r}, but the grid has {rank} axes; pass one value, or {rank}."
        )
    return tuple(
        per_axis(name, x, 1)[0] if hasattr(x, "shape") and not x.shape else x for x in value
    )


def integers_from(least: int, name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = per_axis(name, value, rank)
    if any(isinstance(x, bool) or not isinstance(x, int | np.integer) for x in values):
        raise TypeError(f"{name} is {value!r}; pass an integer, or one for each axis.")
    if min(values) < least:
        raise ValueError(f"{name} is {value!r}; it must be at least {least} on every axis.")
    return tuple(map(operator.index, values))


def positive_integers(name: str, value: Any, rank: int) -> tuple[int, ...]:
    return integers_from(1, name, value, rank)


def checked_grid(grid: Any, shortest: int) -> tuple[int, ...]:
    rank = len(grid) if jnp.ndim(jnp.asarray(grid)) else 1
    if not 1 <= rank <= 3:
        raise ValueError(f"grid is {grid!r}; pass the lengths of 1 to 3 axes.")
    return integers_from(shortest, "grid", grid, rank)


class PackedQuery(NamedTuple):
    """A query, with the array from which it, the key and the value were sliced."""

    query: jax.Array
    packed: jax.Array


def attention_operands(
    query: Any,
    key: Any,
    value: Any,
    additional_keys: Any,
    additional_values: Any,
    additional_key_mask: Any,
    rank: int | None,
    grids_may_differ: bool = False,
) -> Operands:
    """Returns the arrays by name, with consistent shapes and one dtype."""
    if (additional_keys is None) != (additional_values is None):
        raise ValueError("additional_keys and additional_values go together; pass both or neither.")
    if additional_keys is None and additional_key_mask is not None:
        raise ValueError("additional_key_mask is given, but there are no additional_keys.")
    given = {"query": query, "key": key, "value": value}
    if isinstance(query, PackedQuery):
        given |= {"query": query.query, PACKED: query.packed}
    if additional_keys is not None:
        given |= {"additional_keys": additional_keys, "additional_values": additional_values}
    arrays = {name: float_array(name, x) for name, x in given.items()}
    arrays |= broadcast_vectors(among(arrays, VECTORS))
    _check_shapes({name: x.shape for name, x in arrays.items()}, rank, grids_may_differ)
    if additional_keys is not None:
        arrays |= _checked_additional(arrays)
    dtype = promoted_dtype(*arrays.values())
    arrays = {name: x.astype(dtype) for name, x in arrays.items()}
    if additional_key_mask is not None:
        tokens = arrays["additional_keys"].shape[:2]
        arrays["additional_key_mask"] = checked_token_mask(
            "additional_key_mask", additional_key_mask, "[batch, n]", tokens
        )
    if additional_keys is not None and arrays["additional_keys"].shape[1] == 0:
        return {name: x for name, x in arrays.items() if not name.startswith("additional")}
    return arrays


def _check_shapes(
    shapes: dict[str, tuple[int, ...]], rank: int | None, grids_may_differ: bool
) -> None:
    query, key, value = shapes["query"], shapes["key"], shapes["value"]
    if rank is not None and len(query) != rank + 3:
        raise ValueError(
            f"query has shape {query}, but na{rank}d takes {rank + 3} axes: "
            f"[batch, {rank} grid axes, heads, dim]."
        )
    check_on_a_grid("query", query)
    for name, shape in shapes.items():
        check_known(name, shape)
    if not grids_may_differ and key[:-2] != query[:-2]:
        raise ValueError(
            f"key has shape {key} and query has shape {query}; their batch and grid axes must be "
            "equal. For queries on another grid, neighborhood_attention takes query_offset and "
            "queries_per_key; keys that all queries see go in additional_keys."
        )
    if (len(key), key[0]) != (len(query), query[0]):
        raise ValueError(
            f"key has shape {key} and query has shape {query}; their batches and their numbers of "
            "grid axes must be equal."
        )
    if value[:-2] != key[:-2]:
        raise ValueError(
            f"value has shape {value} and key has shape {key}; their batch and grid axes must be "
            "equal."
        )
    check_heads(query, key, value)


def _checked_additional(arrays: Operands) -> Operands:
    keys, found = arrays["additional_keys"], {}
    count = keys.shape[1] if keys.ndim > 1 else 1
    for name, like in ("additional_keys", arrays["key"]), ("additional_values", arrays["value"]):
        expected = (like.shape[0], count, *like.shape[-2:])
        found[name] = broadcast_checked(
            name, arrays[name], "[batch, n, kv_heads, dim]", expected, (0, 2)
        )
    return found


def checked_key_mask(key_mask: Any, tokens: tuple[int, ...]) -> jax.Array:
    return checked_token_mask("key_mask", key_mask, "[batch, *grid]", tokens)


def checked_token_mask(name: str, mask: Any, axes: str, tokens: tuple[int, ...]) -> jax.Array:
    return broadcast_checked(name, bool_array(name, mask), axes, tokens, range(len(tokens)))
