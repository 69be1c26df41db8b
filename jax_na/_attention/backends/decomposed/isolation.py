"""Keeps a NaN or an infinity from the queries that do not see it.

A weight of zero does not cancel such an entry in a matrix product. So it becomes zero, and its
token is marked as spoiled. A visible pair with such a token gets the logit `SPOILED`, which shows
in the query's log-sum-exp, and that query's results become NaN at the end.

A NaN in the output's gradient would pass through the same zeros. So it becomes zero too, and goes
back through the query's log-sum-exp instead, which only the visible pairs feed.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jax_na._attention.score import SPOILED
from jax_na._runtime.custom_call import varying_like
from jax_na._transform.lowering import new_primitive
from jax_na._transform.operation import Operands

Array = jax.Array

_MARKS = {
    "spoiled_queries": ("query",),
    "spoiled_keys": ("key", "value"),
    "spoiled_additional": ("additional_keys", "additional_values"),
}


def quarantined(operands: Operands) -> Operands:
    """Returns finite vectors, and their marks, each [batch, *tokens, heads]."""
    found = dict(operands)
    for mark, names in _MARKS.items():
        for name in filter(operands.__contains__, names):
            is_finite = jnp.isfinite(operands[name])
            found[name] = jnp.where(is_finite, operands[name], 0)
            found[mark] = found.get(mark, False) | ~is_finite.all(-1)
    return found


def with_nan_where_spoiled(query: Array, out: Array, lse: Array) -> tuple[Array, Array]:
    """The NaN depends on the query, so that the query's gradient shows it too."""
    is_spoiled = lse == SPOILED
    nan = jnp.where(is_spoiled, jnp.nan, 0).astype(lse.dtype) * query.sum(-1, lse.dtype)
    out = jnp.where(is_spoiled[..., None], nan[..., None].astype(out.dtype), out)
    return out, jnp.where(is_spoiled, nan, lse)


def with_isolated_gradients(
    attend: Callable[[Operands], tuple[Array, Array]], operands: Operands
) -> tuple[Array, Array]:
    """Calls `attend`. A value's gradient is NaN wherever that of its key is not finite."""
    linked = dict(operands)
    for key, value in (_MARKS["spoiled_keys"], _MARKS["spoiled_additional"]):
        if key in operands:
            linked[key] = _forwarding_nan(operands[key], operands[value].sum(-1), clears=False)
    out, lse = with_nan_where_spoiled(operands["query"], *attend(linked))
    return _forwarding_nan(out, lse, clears=True), lse


def _forwarding_nan(x: Array, to: Array, clears: bool) -> Array:
    """Returns `x`. Each vector of its gradient that is not finite makes that of `to` NaN."""
    return _forward_nan.bind(*varying_like((x, to), (x, to)), clears=clears)[0]  # type: ignore[no-any-return]


def _transpose(cotangents: list[Any], x: Any, to: Any, clears: bool) -> list[Any]:
    d_x = ad.instantiate_zeros(cotangents[0])
    is_finite = jnp.isfinite(d_x).all(-1)
    found = [jnp.where(is_finite[..., None], d_x, 0) if clears else d_x, None]
    if ad.is_undefined_primal(to):
        found[1] = jnp.where(is_finite, 0, jnp.nan).astype(to.aval.dtype)
    return found if ad.is_undefined_primal(x) else [None, found[1]]


def _batch(axis: Any, arrays: Any, axes: Any, clears: bool) -> Any:
    if all(at is None for at in axes):
        return _forward_nan.bind(*arrays, clears=clears), [None]
    mapped = (batching.bdim_at_front(*x, axis.size) for x in zip(arrays, axes, strict=True))
    return _forward_nan.bind(*mapped, clears=clears), [0]


_forward_nan = new_primitive("jax_na_forward_nan")
_forward_nan.def_abstract_eval(lambda x, to, clears: [x])
mlir.register_lowering(_forward_nan, lambda _, x, to, clears: [x])
ad.deflinear2(_forward_nan, _transpose)
batching.fancy_primitive_batchers[_forward_nan] = _batch
