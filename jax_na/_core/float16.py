"""Keeps the kernels' float16 intermediates inside that type's narrow range.

Results are linear in some arrays, so a power of two can multiply those and divide the results.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp

from jax_na._core.operation import Operands

Array = jax.Array

_LOG_OF_A_COTANGENT = -3  # leaves room above for sums over many queries, and below for weights


def largest_finite(x: Array, axes: Sequence[int] | None = None) -> Array:
    return jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes).astype(jnp.float32)


def gain_for(largest: Array, log_target: int) -> Array:
    """The power of two that brings `largest` just below `2 ** log_target`."""
    exponent = jnp.clip(log_target - jnp.frexp(largest)[1], -100, 100)
    return jnp.ldexp(jnp.ones_like(largest), exponent)


def times(x: Array, factor: Array) -> Array:
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def with_amplified_cotangents(
    backward: Callable[..., Operands], narrowed: Collection[str]
) -> Callable[..., Operands]:
    """`narrowed` names the operands whose float32 gradients `backward` derives from float16 terms.

    Small cotangents would leave those gradients zero, although float32 can hold them.
    """

    def amplified(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        if d_out.dtype != jnp.float16 or not any(
            name in narrowed and operands[name].dtype == jnp.float32 for name in wanted
        ):
            return backward(operands, out, lse, d_out, d_lse, wanted)
        largest = functools.reduce(
            jnp.maximum, map(largest_finite, jax.tree.leaves((d_out, d_lse)))
        )
        gain = jnp.maximum(gain_for(largest, _LOG_OF_A_COTANGENT), 1)
        cotangents = jax.tree.map(lambda x: times(x, gain), (d_out, d_lse))
        found = backward(operands, out, lse, *cotangents, wanted)
        return {name: times(x, 1 / gain) for name, x in found.items()}

    return amplified
