"""Runs a direction's kernels once, with the axes from `vmap` folded into the batch."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_na._transform.operation import (
    HINT,
    RESULTS,
    Direction,
    KernelPair,
    Operands,
    Tangent,
    among,
)

Array = jax.Array
Shape = tuple[int, ...]


def add_mapped_axis(
    arrays: Operands, axes: Mapping[str, int | None], axis: Any, never_shared: Collection[str]
) -> Operands:
    """Brings one more mapped axis to the front of every array. `axis` is vmap's own record."""

    def lead(name: str, x: Array) -> Array:
        if axes[name] is None and name not in never_shared:
            return x[None]
        mapped: Array = batching.bdim_at_front(x, axes[name], axis.size, axis.explicit_mesh_axis)
        return mapped

    return {name: lead(name, x) for name, x in arrays.items()}


def run_on(platform: str, direction: Direction, arrays: Operands) -> Operands:
    """Runs one device's work. If it has no kernels, an automatic route takes the reference."""
    operation, depth = direction.operation, direction.depth
    if not operation.has_kernels:
        return direction.reference(arrays)
    kernels = find_kernels(platform, direction, arrays)
    if arrays[direction.lead].size == 0:
        types = direction.result_types(arrays)
        return {
            name: jnp.zeros_like(arrays[direction.lead], x.dtype, x.shape)
            for name, x in types.items()
        }
    if not isinstance(kernels, str):
        return _run_folded(kernels, direction, arrays)
    one = {n: jax.ShapeDtypeStruct(x.shape[depth:], x.dtype) for n, x in arrays.items()}
    unmapped = dataclasses.replace(direction, depth=0)
    if not isinstance(find_kernels(platform, unmapped, one), str):
        return _run_in_turn(platform, direction, arrays)  # too large for one call
    if operation.named and not direction.is_tangent:
        raise NotImplementedError(
            f"implementation={operation.route!r} cannot be compiled for {platform}: {kernels}. "
            "implementation=None picks a route that works."
        )
    return direction.reference(arrays)


def _shapes(direction: Direction, arrays: Mapping) -> dict[str, tuple[Shape, Shape]]:
    """Returns the shape to which each array is broadcast, and the one that the kernels then see."""
    depth = direction.depth
    mapped, batch = arrays[direction.lead].shape[:depth], arrays[direction.lead].shape[depth]
    unbatched = [n for n in arrays if direction.labels(n)[depth : depth + 1] != ("batch",)]
    differ = any(math.prod(arrays[name].shape[:depth]) != 1 for name in unbatched)
    shapes = {}
    for name, x in arrays.items():
        count, own = depth + (name not in unbatched), name.removeprefix("t_")
        if name in unbatched:
            leading = mapped if differ else x.shape[:count]
        elif direction.operation.can_share(own) and math.prod(x.shape[:count]) == 1:
            leading = x.shape[:count]
        elif direction.operation.can_share_in_runs(own):
            leading = (*mapped, x.shape[depth])
        else:
            leading = (*mapped, batch)
        shapes[name] = (*leading, *x.shape[count:]), (math.prod(leading), *x.shape[count:])
    return shapes


def find_kernels(
    platform: str, direction: Direction, arrays: Mapping
) -> KernelPair | Tangent | str:
    folded: dict = {
        name: jax.ShapeDtypeStruct(shape, arrays[name].dtype)
        for name, (_, shape) in _shapes(direction, arrays).items()
    }
    operation, operands = direction.operation, direction.operands(folded)
    if direction.is_tangent:
        return operation.tangent_kernel(platform, operands, tuple(direction.tangents(folded)))
    return operation.kernels(platform, operands, direction.wanted)


def _run_folded(kernels: KernelPair | Tangent, direction: Direction, arrays: Operands) -> Operands:
    shapes, types = _shapes(direction, arrays), direction.result_types(arrays)
    folded = {n: jnp.broadcast_to(x, shapes[n][0]).reshape(shapes[n][1]) for n, x in arrays.items()}
    operands = direction.operands(folded)
    operands |= among(folded, RESULTS[2:])
    if not isinstance(kernels, KernelPair):
        found: Any = kernels(operands, folded["out"], folded["aux"], direction.tangents(folded))
        return {name: x.reshape(types[name].shape) for name, x in zip(types, found, strict=True)}
    if not direction.wanted:
        found = dict(zip(types, kernels.forward(operands, direction.results), strict=False))
        if HINT in types and found.get(HINT) is None:
            found[HINT] = jnp.zeros_like(found["aux"])
        return {name: x.reshape(types[name].shape) for name, x in found.items()}
    given = folded["out"], folded["aux"], folded["d_out"], folded.get("d_aux")
    gradients = kernels.backward(operands, *given, direction.wanted)
    return {
        f"d_{name}": sum_to(arrays[name].shape, gradients[name].reshape(shapes[name][0]))
        for name in direction.wanted
    }


def _run_in_turn(platform: str, direction: Direction, arrays: Operands) -> Operands:
    inner = dataclasses.replace(direction, depth=direction.depth - 1)
    size = arrays[direction.lead].shape[0]
    shared = {name: x[0] for name, x in arrays.items() if x.shape[0] != size}
    mapped = {name: x for name, x in arrays.items() if name not in shared}
    found = jax.lax.map(lambda x: run_on(platform, inner, shared | x), mapped)
    return {n: sum_to(x.shape, found[n]) for n, x in direction.result_types(arrays).items()}


def sum_to(shape: Shape, x: Array) -> Array:
    repeated = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return x.sum(repeated, jnp.float32, keepdims=True).astype(x.dtype) if repeated else x
