"""Checks and conversions of the arguments that every operation takes."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def float_array(name: str, value: Any) -> jax.Array:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a JAX or NumPy array.")
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} has dtype {array.dtype}; cast it to a float dtype such as float32 or bfloat16."
        )
    return array


def scale_or_default(scale: Any, dim: int) -> float | jax.Array:
    """A Python float, unless the scale is a JAX array, which may be traced or differentiated."""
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
    """`precision`, hashable, if `jnp.dot` accepts it."""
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


def describe(x: jax.Array) -> str:
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"
