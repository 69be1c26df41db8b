"""Turns Python functions into graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jax_na._attention.functions import nodes
from jax_na._attention.functions.nodes import ARRAY, FLOATS, Node

# These only say where an array lies, and that is decided anew when the graph is evaluated.
_PLACEMENTS = {"pvary", "reshard", "mesh_cast", "sharding_constraint", "copy", "device_put"}
_SHARDINGS = ("sharding", "out_sharding")
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}


def array_input(name: str, x: Any) -> Node:
    """Stands for an array that a function closes over."""
    return nodes.given(name, x, ARRAY, *[FLOATS] * jnp.issubdtype(x.dtype, jnp.floating))


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], prefix: str = "array"
) -> tuple[Any, dict[str, Any]]:
    """Takes and returns trees of nodes. It also returns the closed-over arrays by their names."""
    arrays: dict[str, Any] = {}

    def name_array(x: Any) -> Node:
        name = next((n for n, known in arrays.items() if known is x), f"{prefix}{len(arrays)}")
        arrays[name] = x
        return array_input(name, jax.typeof(x))

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    results = inline(program, jax.tree.leaves(inputs), name_array)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), arrays


def inline(program: Any, inputs: Sequence[Node], name_array: Callable[[Any], Node]) -> list[Node]:
    """Returns the results of a jaxpr, which may be closed."""
    jaxpr, arrays = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip(jaxpr.constvars, map(name_array, arrays), strict=True))
    known |= dict(zip(jaxpr.invars, inputs, strict=True))

    def read(x: Any) -> Node:
        if not isinstance(x, Literal):
            return known[x]
        like: Any = x.aval
        return name_array(x.val) if like.shape else nodes.literal(x.val, like.dtype)

    for equation in jaxpr.eqns:
        primitive, own = equation.primitive, [*map(read, equation.invars)]
        if primitive.name in _CALLS:
            own = inline(equation.params[_CALLS[primitive.name]], own, name_array)
        elif primitive.name not in _PLACEMENTS:
            params = equation.params | {n: None for n in _SHARDINGS if n in equation.params}
            types: list[Any] = [x.aval for x in equation.outvars]
            own = [
                nodes.make(primitive, own, x.shape, x.dtype, params, n) for n, x in enumerate(types)
            ]
        known |= dict(zip(equation.outvars, own, strict=True))
    return [*map(read, jaxpr.outvars)]
