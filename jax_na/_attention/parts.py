"""Attention over a part of the keys, and how such parts make up the whole."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention.results import Results
from jax_na._transform.operation import RESULTS, Operands

Array = jax.Array


def weight_of(lse: Array, top: Array) -> Array:
    """A part's sum of weights beside the shift `top`. Both may be `-inf`."""
    return jnp.exp(lse - jnp.where(top == -jnp.inf, 0, top))


def weighted(out: Array, weight: Array) -> Array:
    dtype = compute_dtype(out)
    return out.astype(dtype) * weight[..., None].astype(dtype)


def normalized(out: Array, total: Array, top: Array) -> tuple[Array, Array]:
    """The output and the log-sum-exp, from the sums of the parts' `weighted` and `weight_of`."""
    total = jnp.where(top == -jnp.inf, 1, total)
    return weighted(out, 1 / total), top + jnp.log(total)


def with_part(whole: tuple[Array, Array], part: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each is an output and its log-sum-exp. The resulting output is at least float32."""
    lse = jnp.logaddexp(whole[1], part[1])
    earlier, added = (weighted(out, weight_of(own, lse)) for out, own in (whole, part))
    return earlier + added, lse


def joined(part: Operands, mesh_axes: tuple[Any, ...]) -> Operands:
    """The results over all keys, from each device's "out" and "aux" over its own."""
    top = jax.lax.pmax(jax.lax.stop_gradient(part["aux"]), mesh_axes)
    weight = weight_of(part["aux"], top)
    out, total = jax.lax.psum((weighted(part["out"], weight), weight), mesh_axes)
    return dict(
        zip(RESULTS, Results.rounded(*normalized(out, total, top), part["out"].dtype), strict=True)
    )


def cotangents_of(part: Operands, whole: Operands, mesh_axes: tuple[Any, ...]) -> Operands:
    """The transpose of `joined`: a device's "d_out" and "d_aux", from those of the whole."""
    weight, d_out = weight_of(part["aux"], whole["aux"]), whole["d_out"]
    own, wide = (x.astype(compute_dtype(x)) for x in (part["out"], d_out))
    delta = (own * wide).sum(-1).astype(weight.dtype)
    # The whole's rounded output would leave the parts' changes a sum that the keys multiply.
    sums, total = jax.lax.psum((weight * delta, weight), mesh_axes)
    change = delta - sums / jnp.where(total == 0, 1, total) + whole.get("d_aux", 0)
    return {"d_out": weighted(d_out, weight).astype(d_out.dtype), "d_aux": weight * change}
