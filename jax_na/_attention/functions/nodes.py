"""A function as a graph, in which each node knows what it depends on.

Nodes with equal structure are one object, so a function that is traced again compiles nothing.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# The operations that are no JAX primitives. TAKE reads along a table's first axis, within bounds.
INPUT, LITERAL, TAKE, ELEMENT = "input", "literal", "take", "element"
# What a node may need, besides the coordinates "q0" to "q2" and "k0" to "k2".
SCORE, BATCH, HEAD, ARRAY, FLOATS = "s", "b", "h", "array", "floats"

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# csrc/attention/terms/operations.cuh has each of these, and the kernels take no others.
ELEMENTWISE = COMPARISONS | {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("population_count", "clz", "select_n", "convert_element_type", "stop_gradient"),
    *("floor", "ceil", "round", "is_finite", "square", "integer_pow", "pow", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh", "erf", "erfc", "cbrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh"),
    *("atanh", "one_minus_square", "fma", "fmuladd", "polynomial", "bitcast_convert_type"),
}
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Affine(NamedTuple):
    """`start` plus a multiple of each of some indices. An unknown start depends on no token."""

    steps: Mapping["Node", int]
    start: int | None

    def plus(self, other: "Affine", times: int = 1) -> "Affine":
        both = {**self.steps, **other.steps}
        steps = {x: self.steps.get(x, 0) + times * other.steps.get(x, 0) for x in both}
        known = self.start is not None and other.start is not None
        start = (self.start or 0) + times * (other.start or 0) if known else None
        return Affine({x: step for x, step in steps.items() if step}, start)

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The least and the greatest value, if they are known and fit 32 bits."""
        if self.start is None or any(x.params["size"] is None for x in self.steps):
            return None
        ends = [step * (x.params["size"] - 1) for x, step in self.steps.items()]
        low, high = (self.start + sum(pick(end, 0) for end in ends) for pick in (min, max))
        return (low, high) if -(2**31) <= low <= high < 2**31 else None

    @property
    def is_relative(self) -> bool:
        steps = {x.params["name"]: step for x, step in self.steps.items()}
        return all(steps.get(f"q{a}", 0) == -steps.get(f"k{a}", 0) for a in range(3))


_ZERO = Affine({}, 0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Any  # a primitive, or one of the strings above
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: Any
    params: Mapping[str, Any]
    result: int  # which of the primitive's it is

    def __post_init__(self) -> None:
        _ = self.needs, self.affine, self.is_relative  # now, so that none of them recurses deeply

    def __repr__(self) -> str:
        return f"<{self.name} of {', '.join(sorted(self.needs))}>"

    @property
    def name(self) -> str:
        return str(self.op)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @functools.cached_property
    def needs(self) -> frozenset[str]:
        return frozenset(self.params["needs"] if self.op == INPUT else ()).union(
            *(x.needs for x in self.inputs)
        )

    @property
    def sides(self) -> set[str]:
        """Which of the score, the query and the key it needs, as "s", "q" and "k"."""
        return {name[0] for name in self.needs} & {"s", "q", "k"}

    @property
    def is_pairwise(self) -> bool:
        return "s" in self.sides or len(self.sides) > 1

    @property
    def value(self) -> Any:
        """The value of a literal, or None for any other node."""
        if self.op != LITERAL:
            return None
        return np.frombuffer(self.params["bytes"], self.dtype).reshape(self.shape)[()]

    @functools.cached_property
    def affine(self) -> Affine | None:
        """Floats count too, for as long as they hold whole numbers."""
        if self.shape or str(self.dtype) not in ("int32", "int64", "float32", "float64"):
            return None
        if self.op == LITERAL and float(self.value).is_integer():
            return Affine({}, int(self.value))
        if self.op == INPUT and "size" in self.params:
            return Affine({self: 1}, 0)
        found = _combined(self.name, [x.affine for x in self.inputs])
        if self.is_float:
            bounds = found and found.bounds
            return found if bounds and max(map(abs, bounds)) <= 2**24 else None
        return found or (None if self.sides else Affine({}, None))

    @functools.cached_property
    def is_relative(self) -> bool:
        """Whether it needs the positions only through their differences."""
        if not self.sides or self.affine:
            return not self.affine or self.affine.is_relative
        if self.name in COMPARISONS and (difference := self.difference):
            return difference.is_relative
        return self.op != INPUT and all(x.is_relative for x in self.inputs)

    @property
    def difference(self) -> Affine | None:
        """The first input less the second, if that is affine."""
        return _combined("sub", [x.affine for x in self.inputs])

    def with_inputs(self, inputs: Iterable["Node"], shape: Sequence[int] | None = None) -> "Node":
        shape = self.shape if shape is None else shape
        return make(self.op, inputs, shape, self.dtype, self.params, self.result)


def _combined(name: str, terms: Sequence[Any]) -> Affine | None:
    if not terms or None in terms:
        return None
    first, last = terms[0], terms[-1]
    if name == "mul":
        factor, other = (last, first) if first.steps else (first, last)
        return None if factor.steps or factor.start is None else _ZERO.plus(other, factor.start)
    if name in ("add", "sub", "neg"):
        return (_ZERO if name == "neg" else first).plus(last, 1 if name == "add" else -1)
    return first if name == "convert_element_type" else None


_known: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make(
    op: Any,
    inputs: Iterable[Node],
    shape: Sequence[int],
    dtype: Any,
    params: Mapping[str, Any] | None = None,
    result: int = 0,
) -> Node:
    inputs, shape, params = tuple(inputs), tuple(shape), params or {}
    key = op, inputs, shape, dtype, tuple(params.items()), result
    return _known.get(key) or _known.setdefault(key, Node(op, inputs, shape, dtype, params, result))


def literal(value: Any, dtype: Any) -> Node:
    array = np.asarray(value, dtype)
    return make(LITERAL, (), array.shape, array.dtype, {"bytes": array.tobytes()})


def index(name: str, size: int | None = None) -> Node:
    """Returns the batch item, the head or a coordinate. A known `size` bounds it."""
    return make(INPUT, (), (), np.dtype("int32"), {"name": name, "needs": (name,), "size": size})


def given(name: str, like: Any, *needs: str) -> Node:
    """Returns an input that is no index. `like` has its shape and dtype."""
    return make(INPUT, (), like.shape, like.dtype, {"name": name, "needs": needs})


def in_order(results: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Lists the nodes behind the results, each after its inputs. It stops at those in `known`."""
    found: dict[Node, None] = {}
    stack = [(x, False) for x in reversed([*results])]
    while stack:
        node, has_inputs = stack.pop()
        if has_inputs:
            found[node] = None
        elif node not in found and node not in known:
            stack += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return [*found]


def inputs_of(*results: Node) -> dict[str, Node]:
    return {x.params["name"]: x for x in in_order(results) if x.op == INPUT}


def replaced(
    result: Node, replacements: Mapping[Node, Node], finish: Callable[[Node], Node] = lambda x: x
) -> Node:
    """Builds the graph again with some nodes replaced. `finish` may rewrite each new node."""
    new = dict(replacements)
    for node in in_order([result], replacements):
        new[node] = finish(node.with_inputs(new[x] for x in node.inputs))
    return new[result]
