"""Checks and conversions of the arguments that every operation takes."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_OF_MASKS = " True keeps a key. Terms to add to the logits go in bias."


def any_array(name: str, value: Any) -> jax.Array:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a JAX or NumPy array.")
    return jnp.asarray(value)


def float_array(name: str, value: Any) -> jax.Array:
    array = any_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} has dtype {array.dtype}; cast it to a float dtype such as float32 or bfloat16."
        )
    return array


def _array_or_list(name: str, value: Any) -> jax.Array:
    return any_array(name, jnp.asarray(value) if isinstance(value, list | tuple | bool) else value)


def bool_array(name: str, value: Any) -> jax.Array:
    """Takes a list or a single bool too."""
    array = _array_or_list(name, value)
    if array.dtype != bool:
        raise TypeError(
            f"{name} has dtype {array.dtype}; pass bool." + _OF_MASKS * name.endswith("mask")
        )
    return array


def integer_array(name: str, value: Any) -> jax.Array:
    """Takes a list too. A NumPy integer that JAX would wrap around stops at the limit instead."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        value = value.clip(limits.min, limits.max)
    array = _array_or_list(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}; pass integers.")
    return array


def is_traced(value: Any) -> bool:
    """Whether an array, or any entry of nested lists or dictionaries, has no known value."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))


def clipped_to_int32(x: Any, most: int) -> jax.Array:
    """Returns an array of any integer dtype, held between `-most` and `most`."""
    limits = jnp.iinfo(x.dtype)
    return jnp.asarray(x.clip(max(limits.min, -most), min(limits.max, most)), jnp.int32)


def id_array(name: str, value: Any) -> jax.Array:
    """Checks integer ids, which must stay distinct when JAX narrows their dtype."""
    array = integer_array(name, value)
    if isinstance(value, np.ndarray) and (value.astype(array.dtype) != value).any():
        raise ValueError(
            f"{name} has values that {array.dtype} cannot hold, so two ids could become one; "
            "number them with np.unique(..., return_inverse=True), or enable x64."
        )
    return array


def random_key(name: str, value: Any) -> jax.Array:
    """Checks that the value is one random key, typed or raw."""
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", ())
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not (is_typed or (dtype == jnp.uint32 and len(shape) == 1)):
        raise TypeError(f"{name} is {value!r}; pass one key, such as jax.random.key(0).")
    return jnp.asarray(value)


def check_shape(name: str, x: jax.Array, axes: str, expected: tuple[int, ...]) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} has shape {x.shape}; it must be {axes}, here {expected}.")


def check_on_a_grid(name: str, shape: tuple[int, ...], heads: str = "heads") -> None:
    if not 4 <= len(shape) <= 6:
        raise ValueError(
            f"{name} has shape {shape}; it must be [batch, *grid, {heads}, dim] with 1 to 3 grid "
            "axes."
        )


def check_heads(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> None:
    """Takes the shapes of arrays that end in [heads, dim]."""
    if key[-1] != query[-1] or query[-1] == 0:
        raise ValueError(
            f"key has shape {key} and query has shape {query}; their head sizes must be equal, "
            "and at least 1."
        )
    if value[-1] == 0:
        raise ValueError(f"value has shape {value}; its head size must be at least 1.")
    if value[-2] != key[-2]:
        raise ValueError(
            f"value has shape {value} and key has shape {key}; they must have equally many heads."
        )
    if key[-2] == 0 or query[-2] % key[-2]:
        raise ValueError(
            f"key has {key[-2]} heads and query has {query[-2]}; key's heads must divide query's."
        )


def scale_or_default(scale: Any, dim: int) -> float | jax.Array:
    """Returns a Python float, unless the scale is a JAX array, which may be traced or
    differentiated.
    """
    if scale is None:
        return float(dim**-0.5)
    is_array = isinstance(scale, jax.Array | np.ndarray | np.generic)
    is_real = isinstance(scale, numbers.Real) and not isinstance(scale, bool)
    if is_array:
        is_real = any(jnp.issubdtype(scale.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real:
        raise TypeError(f"scale is {scale!r}; pass a real number, a scalar array or None.")
    if np.ndim(scale) != 0:
        raise ValueError(
            f"scale has shape {scale.shape}; pass a scalar, or multiply query by it instead."
        )
    if isinstance(scale, jax.Array):
        return scale if jnp.issubdtype(scale.dtype, jnp.floating) else scale.astype(jnp.float32)
    if not np.isfinite(float(scale)):
        raise ValueError(f"scale is {scale}; pass a finite number.")
    return float(scale)


def checked_precision(precision: Any) -> Any:
    """Returns `precision` in a hashable form, and raises unless `jnp.dot` accepts it."""
    if precision is None:
        return None
    if isinstance(precision, list):
        precision = tuple(precision)
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        jax.eval_shape(lambda x: jnp.dot(x, x, precision=precision), vector)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision is {precision!r}; pass what jnp.dot takes, such as None, 'default', "
            "'highest' or a jax.lax.Precision."
        ) from error
    return precision
