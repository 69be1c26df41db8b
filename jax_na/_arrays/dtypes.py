"""The dtypes and precisions in which arrays are combined."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def compute_dtype(x: jax.Array) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def promoted_dtype(*arrays: Any) -> jnp.dtype:
    """Mixed float dtypes are documented to promote, so they do under the strict mode too.

    JAX never promotes float8, such as a cache may hold. Here it takes the others' dtype.
    """
    wider = [x for x in arrays if jnp.result_type(x).itemsize > 1]
    is_one_dtype = len({jnp.result_type(x) for x in arrays}) == 1
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(arrays if is_one_dtype else wider or [jnp.bfloat16]))


def apply_norm(norm: Callable[[jax.Array], jax.Array] | None, x: jax.Array) -> jax.Array:
    """Runs a Flax norm, if there is one. On 16-bit inputs those rely on standard promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return norm(x) if norm else x


def broadcast(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Goes through float32, so that a 16-bit array's gradient is not summed in 16 bits."""
    is_narrow = x.dtype in (jnp.float16, jnp.bfloat16) and x.shape != tuple(shape)
    return jnp.broadcast_to(x.astype(jnp.float32) if is_narrow else x, shape).astype(x.dtype)


def needs_exact_float32(precision: Any) -> bool:
    """Whether `precision`, or JAX's default in its place, rules out TF32."""
    own = tuple(precision) if isinstance(precision, list) else precision
    return _needs_exact_float32(own, jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


@functools.cache
def _needs_exact_float32(precision: Any, _default: Any) -> bool:
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    program = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(vector)
    chosen = program.eqns[-1].params["precision"]
    if isinstance(chosen, tuple) and all(isinstance(x, jax.lax.Precision) for x in chosen):
        return jax.lax.Precision.HIGHEST in chosen
    presets = jax.lax.DotAlgorithmPreset
    return chosen not in (None, presets.DEFAULT, presets.TF32_TF32_F32)
