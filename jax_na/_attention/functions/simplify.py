"""Rewrites a graph so that as little as possible is left for each pair.

Indexing becomes a chain of TAKE nodes, of which only the last needs both tokens. Short vectors
that need both tokens become scalars.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.functions import nodes
from jax_na._attention.functions.nodes import COMPARISONS, ELEMENT, ELEMENTWISE, TAKE, Node
from jax_na._attention.functions.tracing import trace

_LONGEST_VECTOR = 8  # that is taken apart
_LONGEST_OWN_TABLE = 256  # entries that each token may get a copy of
_REDUCTIONS = {
    "reduce_sum": jax.lax.add,
    "reduce_prod": jax.lax.mul,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
}
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev", "concatenate"}
_MOVES |= {"stack", "unstack", "split"}
_LARGEST_MOVED = 64  # elements of an array whose moves are followed


def simplified(result: Node, replacements: Mapping[Node, Node]) -> Node:
    return nodes.replaced(result, replacements, _rewritten)


def call(function: Callable[..., Any], *inputs: Node) -> Node:
    """Applies a `jnp` function that closes over no array."""
    return simplified(trace(function, inputs)[0], {x: x for x in inputs})


def total(terms: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(call, operator.add), terms)


def _rewritten(node: Node) -> Node:
    if node.name == "dynamic_slice":
        table, *starts = node.inputs
        found = _lookup(table, dict(enumerate(starts)), node.shape)
        return call(lambda x: x.reshape(node.shape), found) if found else node
    if node.name == "gather":
        return _gathered(node)
    if not node.shape and any(x.shape for x in node.inputs):
        return _element(node, ())
    return _folded(node)


def _folded(node: Node) -> Node:
    """Drops what the ranges of the indices decide, such as the test for a negative one."""
    if node.shape or not node.inputs:
        return node
    first, affine = node.inputs[0], node.affine
    if affine and not affine.steps and affine.bounds:
        return nodes.literal(affine.start, node.dtype)
    if node.name in COMPARISONS and node.difference and (bounds := node.difference.bounds):
        compare = getattr(operator, node.name)
        found = {compare(x, 0) for x in (*bounds, min(max(0, bounds[0]), bounds[1]))}
        return nodes.literal(found.pop(), bool) if len(found) == 1 else node
    if node.name == "convert_element_type" and first.value is not None and first.value in (0, 1):
        return nodes.literal(first.value, node.dtype)
    if node.name == "select_n" and first.value is not None:
        return node.inputs[1 + int(first.value)]
    if node.name in ("and", "or") and node.dtype == bool:
        for known, other in itertools.permutations(node.inputs):
            if known.value is not None:
                return other if known.value == (node.name == "and") else known
    is_same = node.name in {*_MOVES, *_REDUCTIONS, "convert_element_type"} and not first.shape
    return first if is_same and first.dtype == node.dtype else node


def _gathered(node: Node) -> Node:
    (table, indices), params = node.inputs, node.params
    axes, sizes, modes = (
        params["dimension_numbers"],
        params["slice_sizes"],
        jax.lax.GatherScatterMode,
    )
    leading = len(indices.shape) - 1
    if axes.operand_batching_dims or min(axes.offset_dims, default=leading) < leading:
        return node
    starts = {
        axis: call(lambda x, n=n: x[..., n], indices) for n, axis in enumerate(axes.start_index_map)
    }
    if not (found := _lookup(table, starts, sizes)) or math.prod(found.shape) != math.prod(
        node.shape
    ):
        return node
    found = call(lambda x: x.reshape(node.shape), found)
    if params["mode"] in (modes.CLIP, modes.PROMISE_IN_BOUNDS):
        return found

    def filled(x: jax.Array, *own: jax.Array) -> jax.Array:
        ends = (table.shape[axis] - sizes[axis] for axis in starts)
        checks = ((i >= 0) & (i <= _within(i, end)) for i, end in zip(own, ends, strict=True))
        inside = jnp.expand_dims(functools.reduce(operator.and_, checks), range(leading, x.ndim))
        return jnp.where(inside, x, np.asarray(params["fill_value"], x.dtype)[()])

    return call(filled, found, *starts.values())


def _within(like: jax.Array, end: int) -> int:
    return min(end, jnp.iinfo(like.dtype).max)


def _lookup(table: Node, starts: Mapping[int, Node], sizes: Sequence[int]) -> Node | None:
    """Returns the slice without its indexed axes, or None if it is a window that moves."""
    if not all(
        isinstance(n, int) and 0 < n < 2**31 for n in (*table.shape, math.prod(table.shape))
    ):
        return None
    indices: list[Node | None] = []
    for axis, (size, length) in enumerate(zip(sizes, table.shape, strict=True)):
        start = starts.get(axis) or nodes.literal(0, "int32")
        if size < length and start.value is not None:
            first = min(max(int(start.value), 0), length - size)
            bounds: Any = first, first + size, 1, axis
            table = call(lambda x, bounds=bounds: jax.lax.slice_in_dim(x, *bounds), table)
        elif 1 < size < length:
            return None
        indices.append(_clamped(start, length) if size < table.shape[axis] else None)
    for pick in (_plain_index, _without_tokens, _of_one_token, _all_the_rest):
        while axes := pick(table, {a: x for a, x in enumerate(indices) if x}):
            table, indices = _taken(table, indices, axes)
    return table


def _clamped(index: Node, length: int) -> Node:
    """A kernel's spare pairs have indices too, so there the range proves nothing."""
    bounds = index.affine and index.affine.bounds
    if bounds and 0 <= bounds[0] <= bounds[1] < length and not index.is_pairwise:
        return call(lambda x: x.astype(jnp.int32), index)
    return call(lambda x: jnp.clip(x, 0, _within(x, length - 1)).astype(jnp.int32), index)


def _own_side(table: Node, indices: Mapping[int, Node]) -> set[str]:
    """Returns the token whose indices are applied first, which leaves the smaller table."""

    def entries(side: str) -> int:
        return math.prod(table.shape[a] for a, x in indices.items() if x.sides == {side})

    return table.sides or {max("qk", key=entries)}


def _plain_index(table: Node, indices: Mapping[int, Node]) -> list[int]:
    """Indexing by a position itself costs nothing, and keeps the table's sharding."""
    side = _own_side(table, indices)
    if any(x.shape for x in indices.values()):
        return []
    return [a for a, x in indices.items() if plain_position(x) and x.sides <= side][:1]


def _without_tokens(_: Node, indices: Mapping[int, Node]) -> list[int]:
    found = [a for a, x in indices.items() if not x.sides and not x.shape]
    return found if not any(x.shape for x in indices.values()) else []


def _of_one_token(table: Node, indices: Mapping[int, Node]) -> list[int]:
    """With a short table for each token, the gradient is a sum along its row or column."""
    side = _own_side(table, indices)
    found = [a for a, x in indices.items() if x.sides == side and not x.shape]
    rest = math.prod(n for a, n in enumerate(table.shape) if a not in found)
    return found if table.is_float and rest <= _LONGEST_OWN_TABLE else []


def _all_the_rest(_: Node, indices: Mapping[int, Node]) -> list[int]:
    return [*indices]


def plain_position(index: Node) -> tuple[Node, int] | None:
    """If the index is one of the function's own plus a number, returns those two."""
    if not index.affine or index.affine.start is None or [*index.affine.steps.values()] != [1]:
        return None
    return next(iter(index.affine.steps)), index.affine.start


def _taken(
    table: Node, indices: Sequence[Node | None], axes: Sequence[int]
) -> tuple[Node, list[Node | None]]:
    """Applies the indices of these axes. Each token adds up its own share of the flat index."""
    rest = [a for a in range(len(indices)) if a not in axes]
    sizes = [table.shape[a] for a in axes]
    flat = call(lambda x: jax.lax.collapse(x.transpose(*axes, *rest), 0, len(axes)), table)
    shares: dict[str, list[Node]] = {}
    for n, axis in enumerate(axes):
        own, step = indices[axis], math.prod(sizes[n + 1 :])
        assert own
        own = own if step == 1 else call(lambda x, step=step: x * step, own)
        shares.setdefault("".join(sorted(own.sides)), []).append(own)
    found = take(flat, total([*map(total, shares.values())]))
    return found, [None] * (len(found.shape) - len(rest)) + [indices[a] for a in rest]


def take(table: Node, index: Node) -> Node:
    return nodes.make(TAKE, (table, index), (*index.shape, *table.shape[1:]), table.dtype)


def _element(node: Node, at: tuple[int, ...]) -> Node:
    """Returns one entry of an array, computed from single entries of its inputs if it can be."""
    inputs, sizes = node.inputs, [math.prod(x.shape) for x in node.inputs]
    if not all(isinstance(size, int) for size in sizes):
        return nodes.make(ELEMENT, (node,), (), node.dtype, {"at": at}) if at else node
    if node.name in _MOVES and sum(sizes) <= _LARGEST_MOVED:
        return _moved_element(node, at)
    if node.name in ELEMENTWISE and (node.is_pairwise or max(sizes) <= _LONGEST_VECTOR):
        own = (_element(x, tuple(map(min, at, (n - 1 for n in x.shape)))) for x in inputs)
        return _folded(node.with_inputs(own, ())) if at else node
    if node.is_pairwise and node.op == TAKE and at and not inputs[1].shape:
        return take(call(lambda x: x[(slice(None), *at)], inputs[0]), inputs[1])
    if node.is_pairwise and 0 < max(sizes, default=0) <= _LONGEST_VECTOR and not at:
        entries = [[_element(x, i) for i in np.ndindex(x.shape)] for x in inputs]
        if node.name in _REDUCTIONS:
            return functools.reduce(functools.partial(call, _REDUCTIONS[node.name]), entries[0])
        if node.name == "dot_general" and len(inputs[0].shape) == 1:
            products = (
                call(lambda x, y: x.astype(node.dtype) * y.astype(node.dtype), *both)
                for both in zip(*entries, strict=True)
            )
            return total([*products])
    return nodes.make(ELEMENT, (node,), (), node.dtype, {"at": at}) if at else node


def _moved_element(node: Node, at: tuple[int, ...]) -> Node:
    """Runs the operation on the entries' numbers, to see which of them lands at `at`."""
    places = [(x, i) for x in node.inputs for i in np.ndindex(x.shape)]
    if len(places) == 1:
        return _element(*places[0])
    ends = np.cumsum([math.prod(x.shape) for x in node.inputs])
    numbers = np.split(np.arange(len(places), dtype=np.int32), ends[:-1])
    with jax.ensure_compile_time_eval():
        shaped = (x.reshape(own.shape) for x, own in zip(numbers, node.inputs, strict=True))
        moved = jax.tree.leaves(node.op.bind(*shaped, **node.params))[node.result]
    return _element(*places[np.asarray(moved)[at]])
