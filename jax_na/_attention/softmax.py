"""The softmax of the decomposed routes, in which a row may have no visible key."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

Array = jax.Array

# Below this, float32 cannot tell a row's logits apart: every key's bias is a stand-in for -inf,
# such as -1e9. Such a row is dead: it averages its values, as in jax.nn, and passes on no gradient.
LOWEST_LIVE_LSE = -(2.0**24)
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
    weights = [jnp.exp(x - top) for x in logits]
    total = sum((x.sum(-1, keepdims=True) for x in weights), empty.astype(top.dtype))
    return weights, total, jnp.where(empty, -jnp.inf, top + jnp.log(total))


def freeze_dead_rows(out: Array, lse: Array) -> tuple[Array, Array]:
    """Stops the gradient of queries below `LOWEST_LIVE_LSE`. `lse` ends in an axis of size 1."""
    out, lse = (jnp.where(lse < LOWEST_LIVE_LSE, jax.lax.stop_gradient(x), x) for x in (out, lse))
    return out, lse


def at_least(bias: Array, lowest: float) -> Array:
    """Raises finite entries to `lowest`, and leaves `-inf`, which hides a key."""
    return jnp.where(bias == -jnp.inf, bias, jnp.maximum(bias, lowest))


def in_base_2(bias: Array) -> Array:
    """For kernels that exponentiate in base 2. The lowest finite bias stays finite."""
    return at_least(bias.astype(jnp.float32), LOWEST_BIAS) * math.log2(math.e)
