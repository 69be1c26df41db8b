"""Scales small float16 cotangents up for a backward, and its gradients down again."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp

from jax_na._arrays.float16 import gain_for, largest_finite, times
from jax_na._transform.operation import Operands

Array = jax.Array

_LOG_OF_A_COTANGENT = -3  # leaves room above for sums over many queries, and below for weights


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
