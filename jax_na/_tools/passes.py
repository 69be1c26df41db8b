"""Finds the kernels that each direction of a traced call launches, and what they need copied."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params

from jax_na._runtime import device
from jax_na._runtime.cuda import launch
from jax_na._runtime.router import describe_arguments
from jax_na._transform import folding, lowering
from jax_na._transform.derivatives import tangents_in
from jax_na._transform.operation import Direction, shapes_of

_VIEWS = {"reshape", "squeeze", "pad", "broadcast_in_dim", "pvary"}  # if they keep the size
_SMALL = 8  # a copy is left out if the call's first array is this many times as large


@dataclasses.dataclass(frozen=True)
class Pass:
    """One direction of one call."""

    arguments: str
    direction: str  # "forward", "backward" or "tangent"
    kernels: tuple[str, ...]  # none if it runs in jnp
    copies: tuple[str, ...]  # the arrays that are copied on their way to the kernels
    # Of the pairs that the first kernel computes. None if masks decide it, or it is unknown.
    visible_share: float | None
    refusal: str | None = None  # why it runs in jnp


def passes_in(jaxpr: Any) -> tuple[Pass, ...]:
    """A call that the program does not differentiate is listed with the backward it would have."""
    bound = [*_directions_in(jaxpr), *tangents_in(jaxpr)]
    if not any(direction.wanted or direction.is_tangent for direction, _ in bound):
        bound = [each for forward in bound for each in (forward, *_backward_of(*forward))]
    distinct = dict.fromkeys((d, tuple(shapes_of(types).items())) for d, types in bound)
    return tuple(_describe(direction, dict(types)) for direction, types in distinct)


def _directions_in(jaxpr: Any) -> Iterator[tuple[Direction, dict[str, Any]]]:
    for equation in jaxpr.eqns:
        if equation.primitive is lowering.kernels:
            types = (x.aval for x in equation.invars)
            yield (
                equation.params["direction"],
                dict(zip(equation.params["names"], types, strict=True)),
            )
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from _directions_in(inner)


def _backward_of(forward: Direction, types: dict[str, Any]) -> Iterator[Any]:
    if not forward.operation.has_derivatives:
        return
    own = dataclasses.replace(forward, operation=forward.operation.for_derivatives())
    saved = own.saving().result_types(types)
    wanted = tuple(f"d_{n}" for n, x in types.items() if jnp.issubdtype(x.dtype, jnp.floating))
    yield dataclasses.replace(own, results=wanted), types | saved | {"d_out": saved["out"]}


def _describe(direction: Direction, types: Mapping[str, Any]) -> Pass:
    platform = "cpu" if device.expects_cpu() else "cuda"
    automatic = dataclasses.replace(direction.operation, named=False)
    run = functools.partial(folding.run_on, platform)
    kernels = folding.find_kernels(platform, direction, types)
    if refusal := kernels if isinstance(kernels, str) else None:
        direction = dataclasses.replace(direction, operation=automatic)  # or it would raise
    with launch.without_compiling():
        program = jax.make_jaxpr(functools.partial(run, direction))(dict(types)).jaxpr
    least = types[direction.lead].size / _SMALL
    named = zip(program.invars, sorted(types), strict=True)
    sources = {x: (name, False) for x, name in named if types[name].size > least}
    calls = [*_kernel_calls(program, sources)]
    name = "tangent" if direction.is_tangent else "backward" if direction.wanted else "forward"
    return Pass(
        describe_arguments(types[direction.lead], ""),
        name,
        tuple(dict.fromkeys(kernel for kernel, _, _ in calls)),
        tuple(dict.fromkeys(array for _, copies, _ in calls for array in copies)),
        next((share for _, _, share in calls), None),
        refusal,
    )


def _kernel_calls(
    jaxpr: Any, sources: dict[Any, tuple[str, bool]]
) -> Iterator[tuple[str, list[str], float | None]]:
    """`sources` tells for some variables which array they hold, and whether as a copy."""
    for equation in jaxpr.eqns:
        given = {
            i: sources[x]
            for i, x in enumerate(equation.invars)
            if isinstance(x, Var) and x in sources
        }
        program, inner = equation.params.get("program"), [*jaxprs_in_params(equation.params)]
        if name := program.name if program else equation.params.get("target_name"):
            copies = [array for array, is_copy in given.values() if is_copy]
            yield (
                name.removeprefix("jax_na_").removeprefix("__"),
                copies,
                program and program.visible_share,
            )
        elif inner:
            for body in inner[:1]:  # the first branch of a choice is the usual one
                skipped = len(equation.invars) - len(body.invars)
                sources |= {x: given[i] for i, x in enumerate(body.invars, skipped) if i in given}
                yield from _kernel_calls(body, sources)
                results = zip(equation.outvars, body.outvars, strict=False)
                sources |= {
                    x: sources[y] for x, y in results if isinstance(y, Var) and y in sources
                }
        elif given:
            i, result = max(given, key=lambda i: equation.invars[i].aval.size), equation.outvars[0]
            size, (array, is_copy) = equation.invars[i].aval.size, given[i]
            moves = equation.primitive.name not in _VIEWS or result.aval.size > size
            if result.aval.size >= size:
                sources[result] = array, is_copy or moves
