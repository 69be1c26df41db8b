"""Keeps one document's NaN or overflow from the others of its row.

The chunked form starts a document by multiplying the state by zero, which keeps a NaN. Any NaN that
could cross ends up in a few of the results, so a call checks those. If they are not finite, it
replaces what is spoiled with the results of the token-by-token form, in which nothing crosses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._delta.split import MeshAxes
from jax_na._transform.operation import KernelPair, Operands, Operation, Tangent

Array = jax.Array


def isolated(quick: KernelPair, careful: Operation, mesh_axes: MeshAxes) -> KernelPair:
    """Backs `quick` with the reference of `careful`. `mesh_axes` split the length."""

    def forward(operands: Operands, results: Any) -> tuple[Array, Array]:
        found = quick.forward(operands, results)
        out, final = _mended(found, [found[1]], lambda: careful.reference(operands), mesh_axes)
        return out, final

    def backward(operands: Operands, *given: Any) -> Operands:
        *results, wanted = given
        # A NaN in the gradient of the state or of a token's update reaches that token's gates.
        names: Any = tuple(dict.fromkeys([*wanted, "g", "beta"]))
        asked: Any = *results, names
        found = quick.backward(operands, *asked)
        found = {name: found[name].astype(operands[name].dtype) for name in names}

        def again() -> Operands:
            return careful.reference_backward(operands, *asked)

        # The two forms may divide the state's gradient between the shards in different ways.
        replaced = ["state"] if mesh_axes else []
        return dict(_mended(found, [found["g"], found["beta"]], again, mesh_axes, replaced))

    return KernelPair(forward, backward)


def isolated_tangent(quick: Operation, careful: Operation, mesh_axes: MeshAxes) -> Tangent:
    def tangent(operands: Operands, _out: Any, _final: Any, tangents: Operands) -> Any:
        def of(operation: Operation) -> Any:
            varied = {name: operands[name] for name in tangents}
            return jax.jvp(lambda x: operation.reference(operands | x), (varied,), (tangents,))[1]

        found = of(quick)
        return _mended(found, found, lambda: of(careful), mesh_axes)

    return tangent


def _mended(
    found: Any,
    checked: Sequence[Array],
    again: Callable[[], Any],
    mesh_axes: MeshAxes,
    replaced: Sequence[str] = (),
) -> Any:
    """Finite entries keep their bits, except in the arrays that are `replaced`."""

    def mend(found: Any) -> Any:
        careful = again()
        mended = jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(x), x, y), found, careful)
        return mended | {n: careful[n] for n in replaced if n in found} if replaced else mended

    spoiled = sum(jnp.any(~jnp.isfinite(x)).astype(jnp.int32) for x in checked)
    return jax.lax.cond(jax.lax.psum(spoiled, mesh_axes) > 0, mend, lambda found: found, found)
