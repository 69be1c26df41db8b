"""The softmax of the decomposed routes, in which a row may have no visible key."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

Array = jax.Array

# float32 still holds this times log2(e), and without rounding.
LOWEST_BIAS = -(2.0**126)


def softmax_parts(logits: Sequence[Array]) -> tuple[list[Array], Array, Array]:
    """One softmax over the last axes of all `logits`: unnormalized weights, their sum, and lse.

    A row of -inf gets weights 0, sum 1 and log-sum-exp -inf, with zero gradients.
    """
    top = functools.reduce(jnp.maximum, (x.max(-1, keepdims=True) for x in logits))
    top = jax.lax.stop_gradient(top)
    empty = top == -jnp.inf
    top = jnp.where(empty, 0, top)
    # The minimum keeps a compiler from fusing a logit's multiplication with this subtraction. A
    # huge logit would then differ from its own maximum by enough to overflow.
    weights = [jnp.exp(jnp.minimum(x, jnp.finfo(x.dtype).max) - top) for x in logits]
    total = sum((x.sum(-1, keepdims=True) for x in weights), empty.astype(top.dtype))
    return weights, total, jnp.where(empty, -jnp.inf, top + jnp.log(total))


def at_least(bias: Array, lowest: float) -> Array:
    """Raises finite entries to `lowest`, and leaves `-inf`, which hides a key."""
    return jnp.where(bias == -jnp.inf, bias, jnp.maximum(bias, lowest))
