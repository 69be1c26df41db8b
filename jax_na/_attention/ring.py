"""Passes a band's keys round the devices that share its sequence, one shard's keys at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import parts
from jax_na._attention.patterns.sequence import OF_KEYS, moved
from jax_na._runtime.custom_call import vary_over, varying_axes
from jax_na._transform.operation import KernelPair, Operands, Tangent

Array = jax.Array
MeshAxes = tuple[Any, ...]

_FIRST = "first_key"  # the position of the keys that a device holds, which travels with them
_TRAVELLING = {*OF_KEYS, *(f"t_{name}" for name in OF_KEYS)}


def kernels_round(mesh_axes: MeshAxes, kernels: KernelPair) -> KernelPair:
    """There are no sinks. Given the whole's results, any backward is right for a part."""

    def forward(operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        def visit(whole: Any, own: Operands) -> Any:
            part: Any = kernels.forward(own, True)
            return parts.with_part(whole, part)

        out, lse = _go_round(mesh_axes, operands, visit, _no_keys(operands))
        return out.astype(operands["query"].dtype), lse if with_lse else None

    def backward(operands: Operands, *given: Any) -> Operands:
        wanted: Sequence[str] = given[-1]

        def visit(sums: Operands, own: Operands) -> Operands:
            found = kernels.backward(own, *given)
            sums = {name: x + found[name].astype(x.dtype) for name, x in sums.items()}
            # The keys' gradients follow them, and are home after a whole round.
            return sums | _pass_on(mesh_axes, {n: x for n, x in sums.items() if n in OF_KEYS})

        zeros = {name: jnp.zeros(operands[name].shape, jnp.float32) for name in wanted}
        sums = _go_round(mesh_axes, operands, visit, zeros)
        return {name: x.astype(operands[name].dtype) for name, x in sums.items()}

    return KernelPair(forward, backward)


def tangent_round(mesh_axes: MeshAxes, kernel: Tangent) -> Tangent:
    """Given the whole's results, its tangents are the sums of the parts'."""

    def tangent(
        operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        def visit(sums: Any, own: Operands) -> Any:
            present = {name: own[name] for name in operands}
            t_out, t_lse = kernel(present, out, lse, {name: own[f"t_{name}"] for name in tangents})
            return sums[0] + t_out.astype(jnp.float32), sums[1] + t_lse

        both = operands | {f"t_{name}": x for name, x in tangents.items()}
        zeros = jnp.zeros(out.shape, jnp.float32), jnp.zeros(lse.shape, jnp.float32)
        t_out, t_lse = _go_round(mesh_axes, both, visit, zeros)
        return t_out.astype(out.dtype), t_lse

    return tangent


def reference_round(
    mesh_axes: MeshAxes, attend: Callable[[Operands], tuple[Array, Array]], operands: Operands
) -> tuple[Array, Array]:
    """The same in a form that JAX can differentiate without keeping any step's keys or output.

    Each step fetches its keys straight from their owner, and the sums are linear in its results.
    """
    count, held = jax.lax.axis_size(mesh_axes), _held(mesh_axes, operands)
    fetches = [lambda x, hops=hops: _pass_on(mesh_axes, x, hops) for hops in range(count)]

    @jax.checkpoint
    def part(hop: Array, top: Array) -> tuple[Array, Array, Array]:
        own = _beside(operands, jax.lax.switch(hop, fetches, held))
        if "sinks" in own:
            own["sinks"] = jnp.where(hop == 0, own["sinks"], -jnp.inf)
        out, lse = attend(own)
        top = jnp.maximum(top, jax.lax.stop_gradient(lse))
        weight = parts.weight_of(lse, top)
        return parts.weighted(out, weight), weight, top

    def step(sums: Any, hop: Array) -> tuple[Any, None]:
        out, weight, top = part(hop, sums[2])
        shrink = parts.weight_of(sums[2], top)
        return (parts.weighted(sums[0], shrink) + out, sums[1] * shrink + weight, top), None

    out, top = _no_keys(operands)
    start = _varying_like(operands, (out, jnp.zeros_like(top), top))
    out, lse = parts.normalized(*jax.lax.scan(step, start, jnp.arange(count))[0])
    return out.astype(operands["query"].dtype), lse


def _go_round(
    mesh_axes: MeshAxes, operands: Operands, visit: Callable[[Any, Operands], Any], sums: Any
) -> Any:
    """The next keys are on their way during each visit."""

    def step(_: Array, state: tuple[Any, Operands]) -> tuple[Any, Operands]:
        sums, held = state
        return visit(sums, _beside(operands, held)), _pass_on(mesh_axes, held)

    start = _varying_like(operands, (sums, _held(mesh_axes, operands)))
    sums, held = jax.lax.fori_loop(1, jax.lax.axis_size(mesh_axes), step, start)
    return visit(sums, _beside(operands, held))


def _held(mesh_axes: MeshAxes, operands: Operands) -> Operands:
    first = jax.lax.axis_index(mesh_axes) * operands["key"].shape[1]
    return {name: x for name, x in operands.items() if name in _TRAVELLING} | {_FIRST: first}


def _beside(operands: Operands, held: Operands) -> Operands:
    return moved({name: held.get(name, x) for name, x in operands.items()}, 0, held[_FIRST])


def _pass_on(mesh_axes: MeshAxes, arrays: Operands, hops: int = 1) -> Operands:
    count = jax.lax.axis_size(mesh_axes)
    pairs = [(device, (device + hops) % count) for device in range(count)]
    return dict(jax.lax.ppermute(arrays, mesh_axes, pairs)) if hops else arrays


def _no_keys(operands: Operands) -> tuple[Array, Array]:
    query = operands["query"]
    rows, dtype = query.shape[:-1], compute_dtype(query)
    out = jnp.zeros((*rows, operands["value"].shape[-1]), dtype)
    return out, jnp.full(rows, -jnp.inf, jnp.float32)


def _varying_like(operands: Operands, arrays: Any) -> Any:
    axes = frozenset().union(*map(varying_axes, operands.values()))
    return jax.tree.map(lambda x: vary_over(axes, x), arrays)
