"""Splits a function into the values that XLA computes, and what is left for each pair."""

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_na._attention.functions import nodes
from jax_na._attention.functions.names import MOST_VALUES, Owner, Role, value_name
from jax_na._attention.functions.nodes import COMPARISONS, ELEMENTWISE, FLOATS, INPUT, SCORE, Node
from jax_na._attention.functions.simplify import call, take, total

# Each of these costs a pair less than reading its result from a table.
_CHEAP = COMPARISONS | {"add", "sub", "mul", "neg", "abs", "min", "max", "and", "or", "xor", "not"}
_CHEAP |= {"select_n", "convert_element_type", "square"}


class Coordinates(NamedTuple):
    """A function's inputs for the positions, one for each axis of the grid."""

    queries: tuple[Node, ...]
    keys: tuple[Node, ...]

    def differences(self, node: Node) -> list[range]:
        """For each axis, the values of key less query. It has just one if the node ignores it."""
        return [
            range(1 - q.params["size"], k.params["size"]) if k.needs <= node.needs else range(1)
            for q, k in zip(self.queries, self.keys, strict=True)
        ]


class Split(NamedTuple):
    function: Node  # of the score and the values
    # By their operands' names. One that needs both tokens is a table over their differences.
    values: tuple[tuple[str, Node], ...]


@functools.lru_cache(maxsize=256)
def split(result: Node, role: Role, coordinates: Coordinates) -> Split:
    values: dict[Node, Node] = {}
    counts: collections.Counter[Owner] = collections.Counter()
    has_sizes = all(x.params["size"] for x in (*coordinates.queries, *coordinates.keys))

    def value(node: Node, shape: Sequence[int], owner: Owner) -> Node:
        if node not in values:
            if counts[owner] == MOST_VALUES:
                raise ValueError(
                    f"{role}_mod combines more than {MOST_VALUES} values of one {owner} with those "
                    "of others; put them into one vector."
                )
            needs = {"query": ["q"], "key": ["k"], "head": []}[owner] + [nodes.ARRAY]
            name, like = (
                value_name(role, owner, counts[owner]),
                jax.ShapeDtypeStruct(shape, node.dtype),
            )
            values[node] = nodes.given(name, like, *needs, *(node.needs & {FLOATS}))
            counts[owner] += 1
        return values[node]

    @functools.cache
    def rest(node: Node) -> Node:
        if (node.needs == {SCORE} and node.op == INPUT) or _is_constant(node):
            return node
        if not node.is_pairwise and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
            kind = jax.random.key_impl(jax.numpy.zeros((), node.dtype))
            words = rest(call(jax.random.key_data, node))
            return call(functools.partial(jax.random.wrap_key_data, impl=kind), words)
        if not node.is_pairwise:
            owner: Owner = "query" if "q" in node.sides else "key" if node.sides else "head"
            return value(node, node.shape, owner)
        if has_sizes and node.is_relative and not node.shape and not is_cheap(node):
            sizes = [*map(len, coordinates.differences(node))]
            table = value(node, (math.prod(sizes),), "head")
            return take(table, rest(_place_in_table(coordinates, sizes)))
        return node.with_inputs(map(rest, node.inputs))

    function = rest(result)
    return Split(function, tuple((x.params["name"], node) for node, x in values.items()))


def _is_constant(node: Node) -> bool:
    """Whether the kernel's compiler can work it out."""
    return not node.needs and all(
        not x.shape and x.name in {*ELEMENTWISE, nodes.LITERAL} for x in nodes.in_order([node])
    )


def is_cheap(node: Node) -> bool:
    """Whether a node that `is_relative` is computed for each pair, and gets no table."""
    return all(x.name in _CHEAP for x in nodes.in_order([node]) if x.is_pairwise)


def _place_in_table(coordinates: Coordinates, sizes: Sequence[int]) -> Node:
    """The sum of a share of the query's and one of the key's, neither of which is negative."""
    steps = [math.prod(sizes[a + 1 :]) * (size > 1) for a, size in enumerate(sizes)]
    lasts = [x.params["size"] - 1 for x in coordinates.queries]
    of_query = call(
        lambda *q: sum(map(operator.mul, map(operator.sub, lasts, q), steps)), *coordinates.queries
    )
    return total([of_query, call(lambda *k: sum(map(operator.mul, k, steps)), *coordinates.keys)])


@functools.lru_cache(maxsize=256)
def addends(result: Node) -> Sequence[Node] | None:
    """If a score function only adds to the score, returns what it adds."""

    def terms(node: Node) -> list[Node]:
        if node.name not in ("add", "sub") or not node.is_pairwise or node.is_relative:
            return [node]
        left, right = map(terms, node.inputs)
        return left + (right if node.name == "add" else [call(operator.neg, x) for x in right])

    found = terms(result)
    scores = [x for x in found if SCORE in x.needs]
    is_additive = len(scores) == 1 and scores[0].op == INPUT
    return [x for x in found if x not in scores] if is_additive else None
