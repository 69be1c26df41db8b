"""Makes one differentiable function of a forward and a backward CUDA kernel."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Array = jax.Array
# An operation's arrays by name. Absent ones are left out.
Operands = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class KernelPair:
    """The two halves of a route, and what runs instead if the call is compiled for no GPU.

    forward(operands, with_lse) -> out, lse or None
    backward(operands, out, lse, d_out, d_lse or None, wanted) -> a gradient for each wanted name
    fallback(operands) -> out, lse
    """

    forward: Callable[[Operands, bool], tuple[Array, Array | None]]
    backward: Callable[[Operands, Array, Array, Array, Array | None, Sequence[str]], Operands]
    fallback: Callable[[Operands], tuple[Array, Array]] | None

    def __call__(self, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        @jax.custom_vjp
        def attend(operands: Operands) -> tuple[Array, Array | None]:
            return self._forward(operands, with_lse)

        def forward_rule(primals: dict[str, Any]) -> tuple[Any, Any]:
            operands = {name: primal.value for name, primal in primals.items()}
            # Residuals must be arrays, so the differentiated names travel as a tree's structure.
            wanted = {name: () for name, primal in primals.items() if primal.perturbed}
            out, lse = self._forward(operands, True)
            return (out, lse if with_lse else None), (operands, out, lse, wanted)

        def backward_rule(residuals: Any, cotangents: Any) -> tuple[dict[str, Array | None]]:
            operands, out, lse, wanted = residuals
            d_out, d_lse = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
            if d_out is None:
                d_out = jnp.zeros_like(out)
            gradients = self._backward(tuple(wanted), operands, out, lse, d_out, d_lse)
            return ({name: gradients.get(name) for name in operands},)

        attend.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
        # Inside shard_map, the transpose of this cast sums a shared operand's gradient.
        varying = frozenset().union(*map(varying_axes, operands.values()))
        return attend({name: vary_over(varying, x) for name, x in operands.items()})

    # The platform is chosen inside the rules. Outside them, the fallback's residuals would be
    # saved on a GPU too.
    def _forward(self, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        if (fallback := self.fallback) is None:
            return self.forward(operands, with_lse)

        def elsewhere(operands: Operands) -> tuple[Array, Array | None]:
            out, lse = fallback(operands)
            return out, lse if with_lse else None

        return jax.lax.platform_dependent(
            operands, cuda=lambda operands: self.forward(operands, with_lse), default=elsewhere
        )

    def _backward(self, wanted: Sequence[str], *arrays: Any) -> Operands:
        def on_cuda(*arrays: Any) -> Operands:
            operands, out, lse, d_out, d_lse = arrays
            gradients = self.backward(operands, out, lse, d_out, d_lse, wanted)
            return {name: gradients[name] for name in wanted}

        if (fallback := self.fallback) is None:
            return on_cuda(*arrays)

        def elsewhere(*arrays: Any) -> Operands:
            operands, _, lse, d_out, d_lse = arrays
            varied = {name: operands[name] for name in wanted}
            _, pull_back = jax.vjp(lambda varied: fallback(operands | varied), varied)
            gradients: Operands = pull_back(
                (d_out, jnp.zeros_like(lse) if d_lse is None else d_lse)
            )[0]
            return gradients

        return jax.lax.platform_dependent(*arrays, cuda=on_cuda, default=elsewhere)


def varying_axes(x: Array) -> frozenset[Any]:
    """The mesh axes over which `x` differs, inside shard_map."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def vary_over(axes: frozenset[Any], x: Array) -> Array:
    missing = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def call_kernel(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> list[Array]:
    """An FFI call whose results vary over the same mesh axes as its first operand."""
    varying = varying_axes(operands[0])
    given = (vary_over(varying, jnp.asarray(x)) for x in operands)
    outputs = jax.ffi.ffi_call(target, results, vmap_method="sequential", **(options or {}))(
        *given, **attributes
    )
    return [vary_over(varying, x) for x in outputs]
