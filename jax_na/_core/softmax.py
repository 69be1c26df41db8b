"""The softmax of the decomposed routes, in which a row may have no visible key."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

Array = jax.Array


def compute_dtype(x: Array) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def softmax_parts(logits: Sequence[Array]) -> tuple[list[Array], Array, Array]:
    """One softmax over the last axes of all `logits`: unnormalized weights, their sum, and lse.

    A row of -inf gets weights 0, sum 1 and log-sum-exp -inf, with zero gradients.
    """
    top = functools.reduce(jnp.maximum, (x.max(-1, keepdims=True) for x in logits))
    top = jax.lax.stop_gradient(top)
    empty = top == -jnp.inf
    top = jnp.where(empty, 0, top)
    weights = [jnp.exp(x - top) for x in logits]
    total = sum((x.sum(-1, keepdims=True) for x in weights), empty.astype(top.dtype))
    return weights, total, jnp.where(empty, -jnp.inf, top + jnp.log(total))
