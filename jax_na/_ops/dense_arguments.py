"""Checks the arguments of dense attention, and brings them into the engine's form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.checks import any_array, check_heads, check_shape, float_array, integer_array
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.patterns.band import Band
from jax_na._transform.operation import Operands


def vectors(query: Any, key: Any, value: Any) -> Operands:
    """Query, key and value as [batch, length, heads, dim], in one dtype."""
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
    """`x` with as many axes as `full`, to which it must broadcast."""
    shape = (1,) * (len(full) - x.ndim) + x.shape
    if len(shape) > len(full) or any(a not in (1, b) for a, b in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}; it must broadcast to [batch, heads, query length, key "
            f"length], here {full}."
        )
    return x.reshape(shape)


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


def lengths(name: str, value: Any, batch: int) -> jax.Array:
    array = integer_array(name, value)
    check_shape(name, array, "[batch]", (batch,))
    return array.astype(jnp.int32)


def band(operands: Operands, local_window_size: Any, is_causal: Any) -> Band:
    if not isinstance(is_causal, int | np.bool_ | np.integer | None):
        raise TypeError(f"is_causal is {is_causal!r}; pass True or False, as a static value.")
    window = None
    if local_window_size is not None:
        sides = local_window_size
        sides = tuple(sides) if isinstance(sides, tuple | list) else (sides, sides)
        are_integers = all(isinstance(x, int | np.integer) and type(x) is not bool for x in sides)
        if len(sides) != 2 or not are_integers:
            raise TypeError(
                f"local_window_size is {local_window_size!r}; pass an integer or (left, right)."
            )
        window = int(sides[0]), int(sides[1])
    return Band.of(window, bool(is_causal), operands["query"].shape[1], operands["key"].shape[1])
