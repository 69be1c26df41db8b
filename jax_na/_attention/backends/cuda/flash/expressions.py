"""Writes a function as C++, in the operations of csrc/attention/terms/operations.cuh.

Nothing of the user's reaches the text but the names of those operations, and the bits of numbers.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.functions import nodes
from jax_na._attention.functions.evaluation import evaluate
from jax_na._attention.functions.nodes import ELEMENTWISE, INPUT, LITERAL, SCORE, TAKE, Node
from jax_na._attention.functions.simplify import simplified, total
from jax_na._attention.functions.split import addends
from jax_na._attention.functions.tracing import array_input, inline, trace

_NARROW = {"float16": "Float16", "bfloat16": "Bfloat16"}
_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | dict.fromkeys(_NARROW, "float")
_TYPES |= {f"{u}int{n}": f"{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)}
_RENAMED = {name: f"{name}_" for name in ("and", "or", "xor", "not")} | {"fmuladd": "fma"}
_APPROXIMATED = {"exp", "exp2", "log", "tanh", "div", "logistic"}


class Program(NamedTuple):
    result: Node  # of a score function that only adds, what it adds
    slope: Node | None = None  # by the score
    slopes: tuple[tuple[Node, Node], ...] = ()  # by the entries that it reads

    @property
    def results(self) -> list[Node]:
        return [self.result, *filter(None, [self.slope]), *(x for _, x in self.slopes)]


def stored_type(dtype: Any) -> str:
    return (_TYPES | _NARROW | {"bool": "uint8_t"})[str(dtype)]


def _array_of(node: Node) -> Node | None:
    """If the node reads an entry of a value, returns that value."""
    table = node.inputs[0] if node.op == TAKE else node
    return table if table.op == INPUT and not node.shape and SCORE not in table.needs else None


@functools.lru_cache(maxsize=256)
def program_of(function: Node, varied: frozenset[str] | None = None) -> Program:
    """Includes the derivatives by the score and by the `varied` values, unless those are None."""
    terms = addends(function) if SCORE in function.needs else None
    result = function if terms is None else total(terms or [nodes.literal(0, function.dtype)])
    if varied is None:
        return Program(_opened(result))
    reads = [x for x in nodes.in_order([result]) if _array_of(x) or (x.op == INPUT and not x.shape)]
    names = [(_array_of(x) or x).params["name"] for x in reads]
    chosen = [n for n, name in enumerate(names) if name in {*varied, SCORE}]

    def slopes(*entries: jax.Array) -> Any:
        def apply(*own: jax.Array) -> jax.Array:
            return evaluate([result], dict(zip(reads, own, strict=True)), 0)[0]

        return jax.grad(apply, chosen)(*entries) if chosen else ()

    found = {reads[n]: _opened(x) for n, x in zip(chosen, trace(slopes, reads)[0], strict=True)}
    slope = (
        found.pop(next((x for x in reads if not _array_of(x)), result), None)
        if SCORE in names
        else None
    )
    return Program(_opened(result), slope, tuple((_opened(x), y) for x, y in found.items()))


def _opened(result: Node) -> Node:
    """Replaces each function that has a derivative of its own by its body."""

    def body(node: Node) -> Node:
        if node.name not in nodes.CUSTOM_DERIVATIVES:
            return node
        name = functools.partial(array_input, "")
        return _opened(inline(node.params["call_jaxpr"], node.inputs, name)[node.result])

    return simplified(nodes.replaced(result, {}, body), {})


def why_not(program: Program) -> str | None:
    """Completes a sentence that starts with the function's name."""
    for node in nodes.in_order(program.results):
        if str(node.dtype) not in _TYPES:
            return f"computes in {node.dtype} for each pair"
        is_named = node.op == INPUT and node.params["name"]
        is_known = _array_of(node) or (node.name in {*ELEMENTWISE, LITERAL} and not node.shape)
        if node.name == "bitcast_convert_type" and node.dtype.itemsize < 4:
            is_known = False
        if not (is_named or (is_known and node.op != INPUT)):
            name = {TAKE: "gather", nodes.ELEMENT: "slice"}.get(node.name, node.name)
            shape = next((x.shape for x in (node, *node.inputs) if x.shape), None)
            return f"applies {name}{f' to shape {shape}' * bool(shape)} for each pair"
    return None


def mask_struct(name: str, program: Program) -> str:
    """Each value is a type with its operand's name."""
    text = _Text(program.results, is_score=False)
    return (
        f"struct {name} {{\n  template <typename Read>\n"
        "  __device__ __forceinline__ static bool evaluate(Read read) {\n"
        f"{text.lines}    return {text.names[program.result]};\n  }}\n}};\n"
    )


def score_struct(name: str, program: Program, noted: Mapping[str, str], approximates: bool) -> str:
    """`noted` has the type that stands for a value whose slope is reported."""
    text = _Text(program.results, True, approximates)
    notes = ""
    for read, slope in program.slopes:
        array = _array_of(read)
        assert array
        own = "1" if slope.value == 1 else f"float({text.names[slope]})"
        notes += f"    note({noted[array.params['name']]}{{}}, {text.index(read)}, {own});\n"
    of_score = text.names[program.slope] if program.slope else "0"
    return (
        f"struct {name} {{\n  template <typename Read, typename Note>\n"
        "  __device__ __forceinline__ static float2 evaluate(float s, Read read, Note note) {\n"
        f"{text.lines}{notes}    return {{{text.names[program.result]}, {of_score}}};\n  }}\n}};\n"
    )


class _Text:
    def __init__(self, results: Sequence[Node], is_score: bool, approximates: bool = False) -> None:
        self.is_score, self.approximates = is_score, approximates
        self.names: dict[Node, str] = {}
        self.lines = ""
        for node in (x for x in nodes.in_order(results) if not x.shape):
            expression, kind = self._expression(node), _TYPES[str(node.dtype)]
            if (narrow := _NARROW.get(str(node.dtype))) and node.name in ELEMENTWISE:
                expression = f"op::rounded<{narrow}>({expression})"
            self.names[node] = f"x{len(self.names)}"
            self.lines += (
                f"    [[maybe_unused]] const auto {self.names[node]} = {kind}({expression});\n"
            )

    def index(self, read: Node) -> str:
        return self.names[read.inputs[1]] if read.op == TAKE else "0"

    def _expression(self, node: Node) -> str:
        if array := _array_of(node):
            return f"read({array.params['name']}{{}}, {self.index(node)})"
        if node.op in (INPUT, LITERAL):
            return "s" if node.op == INPUT else _number(node.value)
        name, own, kind = node.name, [self.names[x] for x in node.inputs], _TYPES[str(node.dtype)]
        if name == "select_n":
            choices = (f"{own[0]} == {n} ? {x} : " for n, x in enumerate(own[1:-1]))
            return "".join(choices) + own[-1]
        if name in ("mul", "pow"):  # whose operands may have other types
            own = [f"{kind}({x})" for x in own]
        if self.is_score and node.dtype == jnp.float32 and (quick := self._quick(node, own)):
            return quick
        if (
            name == "round"
            and node.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        ):
            name = "rint"
        arguments = dict.fromkeys(("convert_element_type", "bitcast_convert_type"), f"<{kind}>")
        arguments["integer_pow"] = f"<{node.params.get('y')}>"
        return f"op::{_RENAMED.get(name, name)}{arguments.get(name, '')}({', '.join(own)})"

    def _quick(self, node: Node, own: Sequence[str]) -> str | None:
        """Returns a faster, inexact form of a node that depends on the score.

        What depends only on positions stays exact, since it may decide a comparison.
        """
        if SCORE not in node.needs:
            return None
        if node.name == "add":
            for product, other in zip(node.inputs, own[::-1], strict=True):
                if product.name == "mul" and all(x.dtype == node.dtype for x in product.inputs):
                    left, right = (self.names[x] for x in product.inputs)
                    return f"op::fma({left}, {right}, {other})"
        if not self.approximates or node.name not in _APPROXIMATED:
            return None
        if node.name == "div" and (divisor := node.inputs[1].value) and 1e-30 < abs(divisor) < 1e30:
            return f"op::mul({own[0]}, {_number(np.float32(1) / divisor)})"
        return f"op::fast::{node.name}({', '.join(own)})"


def _number(value: Any) -> str:
    wide = np.float32(value) if str(value.dtype) in _NARROW else value
    bits = int(wide.view(f"u{wide.dtype.itemsize}"))
    return f"op::from_bits<{_TYPES[str(value.dtype)]}>({bits:#x}u)"
