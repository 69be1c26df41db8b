"""Keeps the kernels' float16 intermediates inside that type's narrow range.

Results are linear in some arrays, so a power of two can multiply those and divide the results.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

Array = jax.Array


def largest_finite(x: Array, axes: Sequence[int] | None = None) -> Array:
    return jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes).astype(jnp.float32)


def gain_for(largest: Array, log_target: int) -> Array:
    """Returns the power of two that brings `largest` just below `2 ** log_target`."""
    exponent = jnp.clip(log_target - jnp.frexp(largest)[1], -100, 100)
    return jnp.ldexp(jnp.ones_like(largest), exponent)


def times(x: Array, factor: Array) -> Array:
    return (x.astype(jnp.float32) * factor).astype(x.dtype)
