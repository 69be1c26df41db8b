"""Arithmetic whose bits depend neither on the shapes nor on the code around it.

XLA picks the order of a reduction by the array's size. Depending on what it has fused, it also
skips a cast to 16 bits and back, or merges a product into the sum that follows. It does keep an
explicit rounding to fewer bits, so these functions give up one bit of float32.
"""

import jax
import jax.numpy as jnp

from jax_na._runtime.custom_call import next_power_of_two

Array = jax.Array

NORM_EPSILON = 1e-6


def _rounded(x: Array, mantissa_bits: int) -> Array:
    info = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, info.nexp, min(mantissa_bits, info.nmant - 1))


def widened(x: Array, dtype: jnp.dtype) -> Array:
    return _rounded(x.astype(dtype), jnp.finfo(x.dtype).nmant)


def as_float32(x: Array) -> Array:
    """Widens a kernel's operand, and keeps the rounding that a narrower dtype has given it."""
    return widened(x, jnp.dtype("float32")) if x.dtype.itemsize < 4 else x.astype(jnp.float32)


def product(a: Array, b: Array) -> Array:
    """Multiplies with a rounding that XLA keeps. `b` may have fewer axes than `a`."""
    x = a * jnp.expand_dims(b, range(a.ndim - b.ndim))
    return _rounded(x, jnp.finfo(x.dtype).nmant)


def invariant_sum(x: Array, axis: int) -> Array:
    """Adds halves until one term is left. Keeps the axis."""
    axis %= x.ndim
    missing = next_power_of_two(x.shape[axis]) - x.shape[axis]
    x = jnp.pad(x, [(0, missing * (a == axis)) for a in range(x.ndim)])
    while x.shape[axis] > 1:
        x = jnp.add(*jnp.split(x, 2, axis))
    # On a GPU, XLA would fuse such sums into one kernel with a later reduction, and that kernel
    # takes time to compile in proportion to the product of their lengths.
    return jax.lax.optimization_barrier(x)


def normalized(x: Array, eps: float | Array = NORM_EPSILON) -> Array:
    return product(x, jax.lax.rsqrt(invariant_sum(product(x, x), -1) + jnp.asarray(eps, x.dtype)))
