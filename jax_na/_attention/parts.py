"""Attention over a part of the keys, and how such parts make up the whole."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype, promoted_dtype
from jax_na._attention.results import Results
from jax_na._attention.softmax import softmax_parts
from jax_na._transform.operation import AUX_REMAINDER, RESULTS, Operands

Array = jax.Array


def weight_of(lse: Array, top: Array, remainder: Array | int = 0) -> Array:
    """Returns a part's sum of weights, relative to the shift `top`. Both may be `-inf`."""
    return jnp.exp(lse - jnp.where(top == -jnp.inf, 0, top) + remainder)


def weighted(out: Array, weight: Array) -> Array:
    dtype = compute_dtype(out)
    return out.astype(dtype) * weight[..., None].astype(dtype)


def shifted_sums(part: Results, top: Array) -> tuple[Array, Array]:
    """Returns a widened part's weighted output and its weight, relative to the shift `top`."""
    weight = weight_of(part.lse, top, part.lse_remainder)
    return weighted(part.out, weight), weight


def normalized(out: Array, total: Array, top: Array) -> Results:
    """Returns the whole's wide results, from the sums of `shifted_sums` over its parts."""
    is_empty = top == -jnp.inf
    total = jnp.where(is_empty, 1, total)
    lse = top + (rest := jnp.log(total))
    return Results(weighted(out, 1 / total), lse, jnp.where(is_empty, 0, top - lse + rest))


def of_no_keys(rows: tuple[int, ...], dim: int, dtype: Any) -> Results:
    return Results(jnp.zeros((*rows, dim), dtype), jnp.full(rows, -jnp.inf, jnp.float32)).widened()


def with_part(whole: Results, part: Results) -> Results:
    """Merges two widened results."""
    top = jnp.maximum(whole.lse, part.lse)
    out, total = jax.tree.map(jnp.add, shifted_sums(whole, top), shifted_sums(part, top))
    return normalized(out, total, top)


def merged(parts: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Returns the differentiable output and log-sum-exp of the whole, from those of its parts."""
    dtype = promoted_dtype(*parts)
    wide = compute_dtype(parts[0].astype(dtype))
    weights, total, lse = softmax_parts([x.astype(wide)[..., None] for x in lses])
    # A part that saw no key may hold anything.
    seen = (jnp.where(w == 0, 0, x.astype(wide)) for w, x in zip(weights, parts, strict=True))
    out = sum(w / total * x for w, x in zip(weights, seen, strict=True))
    return jnp.asarray(out, dtype), lse[..., 0].astype(jnp.float32)


def joined(part: Operands, mesh_axes: tuple[Any, ...]) -> Operands:
    """Returns the results over all keys, from each device's `RESULTS` over its own."""
    own = Results(part["out"], part["aux"], part.get(AUX_REMAINDER)).widened()
    top = jax.lax.pmax(jax.lax.stop_gradient(own.lse), mesh_axes)
    out, total = jax.lax.psum(shifted_sums(own, top), mesh_axes)
    whole = normalized(out, total, top).rounded(part["out"].dtype)
    return dict(zip(RESULTS, whole._replace(heavy_keys=jnp.zeros_like(top)), strict=True))


def cotangents_of(part: Operands, whole: Operands, mesh_axes: tuple[Any, ...]) -> Operands:
    """The transpose of `joined`: a device's "d_out" and "d_aux", from those of the whole."""
    weight, d_out = weight_of(part["aux"], whole["aux"], part.get(AUX_REMAINDER, 0)), whole["d_out"]
    own, wide = (x.astype(compute_dtype(x)) for x in (part["out"], d_out))
    delta = (own * wide).sum(-1).astype(weight.dtype)
    # The whole's rounded output would leave the parts' changes a sum that the keys multiply.
    sums, total = jax.lax.psum((weight * delta, weight), mesh_axes)
    total = jnp.where(total == 0, 1, total)
    change, weight = delta - sums / total + whole.get("d_aux", 0), weight / total
    return {"d_out": weighted(d_out, weight).astype(d_out.dtype), "d_aux": weight * change}
