"""Differentiates a kernel route, forwards and backwards, to any order.

The route's tangent is a linear primitive. Reverse mode never evaluates it but transposes it, into
the backward kernels. Forward mode evaluates it, with the tangent kernel if there is one. The
decomposed route supplies every derivative after the first.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jax_na._transform import folding, lowering
from jax_na._transform.operation import RESULTS, TANGENT_RESULTS, Direction, Operands

Array = jax.Array

RESIDUAL_NAME = "jax_na_attention"


def _kernels_jvp(
    flat: Sequence[Array],
    tangents: Sequence[Any],
    *,
    direction: Direction,
    names: Sequence[str],
    **_: Any,
) -> tuple[list[Array], list[Array]]:
    arrays = dict(zip(names, flat, strict=True))
    varied = {
        name: x
        for name, x in zip(names, tangents, strict=True)
        if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0
    }
    changes: dict[str, Any]
    if direction.wanted:
        found, changes = lowering.run(direction, arrays), direction.push_forward(arrays, varied)
    else:
        own = dataclasses.replace(direction, operation=direction.operation.for_derivatives())
        found = checkpoint_name(lowering.run(own.saving(), arrays), RESIDUAL_NAME)
        backward = dataclasses.replace(own, results=tuple(f"d_{name}" for name in varied))
        d_out, d_aux = _bind_tangent(backward, arrays | found, list(varied.values()))
        zeros = (ad.Zero(jax.typeof(x)) for x in (d_aux, d_out, d_aux))
        changes = dict(zip(RESULTS, (d_out, d_aux, *zeros), strict=True))
    return [found[n] for n in direction.results], [changes[n] for n in direction.results]


# Takes the operands, the forward's results, and a tangent for each operand that `backward` wants.
_tangent = lowering.new_primitive("jax_na_tangent")


def _bind_tangent(backward: Direction, arrays: Operands, tangents: Sequence[Array]) -> list[Any]:
    return list(_tangent.bind(*arrays.values(), *tangents, backward=backward, names=tuple(arrays)))


def _unpack(flat: Sequence[Any], backward: Direction, names: Sequence[str]) -> tuple[dict, dict]:
    tangents = dict(zip(backward.wanted, flat[len(names) :], strict=True))
    return dict(zip(names, flat, strict=False)), tangents


@_tangent.def_abstract_eval
def _tangent_avals(*avals: Any, backward: Direction, names: Sequence[str]) -> list[Any]:
    forward = dataclasses.replace(backward, results=("out", "aux"))
    return lowering.result_avals(forward, _unpack(avals, backward, names)[0])


def _as_direction(
    flat: Sequence[Any], backward: Direction, names: Sequence[str]
) -> tuple[Direction, Operands]:
    arrays, tangents = _unpack(flat, backward, names)
    arrays |= {f"t_{name}": x for name, x in tangents.items()}
    return dataclasses.replace(backward, results=TANGENT_RESULTS), arrays


def _evaluate_tangent(*flat: Array, **parameters: Any) -> list[Array]:
    return list(lowering.run(*_as_direction(flat, **parameters)).values())


def tangents_in(jaxpr: Any) -> Iterator[tuple[Direction, Operands]]:
    """Returns the tangents that a program evaluates, each with the types of its arrays."""
    for equation in jaxpr.eqns:
        if equation.primitive is _tangent:
            yield _as_direction([x.aval for x in equation.invars], **equation.params)
        for inner in jaxprs_in_params(equation.params):
            yield from tangents_in(inner)


def _tangent_jvp(flat: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    """Differentiates the reference's tangent. Under `stop_gradient`, only the kernel is left."""
    varied = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def evaluate(replaced: dict[int, Array]) -> list[Array]:
        given = [replaced.get(i, x) for i, x in enumerate(flat)]
        return list(Direction.reference(*_as_direction(given, **parameters)).values())

    changes = jax.jvp(evaluate, ({i: flat[i] for i in varied},), (varied,))[1]
    return _tangent.bind(*flat, **parameters), changes


def _transpose_tangent(
    cotangents: Sequence[Any], *flat: Any, backward: Direction, names: Sequence[str]
) -> list[Array | None]:
    arrays, tangents = _unpack(flat, backward, names)
    arrays["d_out"] = ad.instantiate_zeros(cotangents[0])
    if not isinstance(cotangents[1], ad.Zero):
        arrays["d_aux"] = cotangents[1]
    results = tuple(f"d_{name}" for name, x in tangents.items() if ad.is_undefined_primal(x))
    gradients = lowering.run(dataclasses.replace(backward, results=results), arrays)
    return [*(None for _ in names), *(gradients.get(f"d_{name}") for name in tangents)]


def _batch_tangent(
    axis: Any,
    flat: Sequence[Array],
    axes: Sequence[Any],
    *,
    backward: Direction,
    names: Sequence[str],
) -> tuple[list[Array], Sequence[int | None]]:
    if all(place is None for place in axes):
        return list(_tangent.bind(*flat, backward=backward, names=names)), [None, None]
    given, mapped = _unpack(flat, backward, names), _unpack(axes, backward, names)
    # An operand and its tangent keep one shape.
    whole = {n for part in mapped for n in part if part[n] is not None}
    whole |= {*RESULTS, *backward.operation.like.values()}
    arrays, tangents = (
        folding.add_mapped_axis(*pair, axis, whole) for pair in zip(given, mapped, strict=True)
    )
    deeper = dataclasses.replace(backward, depth=backward.depth + 1)
    return _bind_tangent(deeper, arrays, list(tangents.values())), [0, 0]


ad.primitive_jvps[lowering.kernels] = _kernels_jvp
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate_tangent, multiple_results=True))
ad.primitive_jvps[_tangent] = _tangent_jvp
ad.primitive_transposes[_tangent] = _transpose_tangent
batching.fancy_primitive_batchers[_tangent] = _batch_tangent
