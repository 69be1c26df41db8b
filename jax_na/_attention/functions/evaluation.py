"""Evaluates a graph with `jnp`, for many batch items, heads and positions at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.functions import nodes, ordered
from jax_na._attention.functions.nodes import CUSTOM_DERIVATIVES, ELEMENTWISE, FLOATS, SCORE, Node
from jax_na._attention.functions.simplify import plain_position
from jax_na._runtime.custom_call import varying_like
from jax_na._transform.operation import Operands

Array = jax.Array

_LINEAR = {"add", "sub", "neg", "select_n", "convert_element_type", "stop_gradient"}
_CURVED = (ELEMENTWISE | CUSTOM_DERIVATIVES | {"dot_general"}) - _LINEAR


def evaluate(
    results: Sequence[Node],
    given: Mapping[Node, Array],
    depth: int,
    counting: Mapping[Node, int] | None = None,
) -> list[Array]:
    """Each array has `depth` leading axes before its node's own shape. Any of them may be 1.

    `counting` has the axis of each index that just counts from 0 along it.
    """
    found = dict(given)
    for node in nodes.in_order(results, given):
        inputs = [found[x] for x in node.inputs]
        inputs = varying_like(inputs, inputs)
        if node.op == nodes.LITERAL:
            found[node] = jnp.asarray(node.value).reshape((1,) * depth + node.shape)
        elif node.op == nodes.ELEMENT:
            found[node] = inputs[0][(..., *node.params["at"])]
        elif node.op == nodes.TAKE:
            position, start = plain_position(node.inputs[1]) or (None, 0)
            along = counting.get(position) if counting and position else None
            found[node] = _take(inputs[0], inputs[1], depth, along, start)
        elif node.name in ELEMENTWISE and not node.shape:
            found[node] = _operation(node, depth)(*jnp.broadcast_arrays(*inputs))
        else:
            found[node] = _mapped(_operation(node, depth), depth, *inputs)
    return [found[x] for x in results]


def apply_to_pairs(function: Node, values: Operands, depth: int, score: Any = None) -> Array:
    """Evaluates what `split` has left. Each value is flat behind its `depth` axes."""
    given = {
        x: (score if name == SCORE else values[name].reshape(*values[name].shape[:depth], *x.shape))
        for name, x in nodes.inputs_of(function).items()
    }
    return evaluate([function], {x: own.astype(x.dtype) for x, own in given.items()}, depth)[0]


def _operation(node: Node, depth: int) -> Callable[..., Array]:
    def apply(*inputs: Array) -> Array:
        found = node.op.bind(*inputs, **node.op.get_bind_params(node.params))
        return found[node.result] if node.op.multiple_results else found  # type: ignore[no-any-return]

    may_be_hidden = depth and node.sides and node.needs & {SCORE, FLOATS}
    needs_care = may_be_hidden and node.is_float and node.name in _CURVED
    return functools.partial(_with_finite_slopes, apply) if needs_care else apply


def _with_finite_slopes(apply: Callable[..., Array], *inputs: Array) -> Array:
    """A hidden pair has a gradient of zero, and zero times an infinite slope would be NaN."""
    fixed = jax.lax.stop_gradient(inputs)
    out, pull_back = jax.vjp(apply, *fixed)
    return apply(
        *(
            x if slope.dtype == jax.dtypes.float0 else jnp.where(jnp.isfinite(slope), x, still)
            for x, still, slope in zip(inputs, fixed, pull_back(jnp.ones_like(out)), strict=True)
        )
    )


def _mapped(function: Callable[..., Array], depth: int, *inputs: Array) -> Array:
    if depth == 0:
        return function(*inputs)
    inner = functools.partial(_mapped, function, depth - 1)
    axes = [None if x.shape[0] == 1 else 0 for x in inputs]
    own = [x[0] if axis is None else x for x, axis in zip(inputs, axes, strict=True)]
    return jax.vmap(inner, axes)(*own) if 0 in axes else inner(*own)[None]


def _take(table: Array, index: Array, depth: int, along: int | None, start: int = 0) -> Array:
    """If the index counts from `start` along one leading axis, nothing is gathered."""
    if along is not None and table.shape[along] == 1:
        run = jax.lax.slice_in_dim(table, start, start + index.shape[along], axis=depth)
        return run.swapaxes(along, depth).squeeze(depth)
    axis = next((a for a in range(depth) if table.shape[a] != 1), None)
    if axis is None:
        return ordered.take(table.reshape(table.shape[depth:]), index)
    is_shared = index.shape[axis] == 1
    inner = functools.partial(_take, depth=depth - 1, along=None)
    own = index.squeeze(axis) if is_shared else index
    return jax.vmap(inner, (axis, None if is_shared else axis), axis)(table, own)
