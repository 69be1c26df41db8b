"""Calls a kernel, inside `shard_map` or outside it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array


def varying_axes(x: Array) -> frozenset[Any]:
    """Returns the mesh axes over which `x` differs, inside shard_map."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def summable(x: Array) -> Array:
    """XLA's CPU compiler aborts on a bfloat16 sum over some of an explicit mesh's axes."""
    device = jax.typeof(x).sharding.mesh.abstract_device
    is_on_cpu = device is not None and device.device_kind == "cpu"
    return x.astype(jnp.float32) if is_on_cpu and x.dtype == jnp.bfloat16 else x


def vary_over(axes: frozenset[Any], x: Array) -> Array:
    missing = axes - varying_axes(x)
    if not missing:
        return x
    return jax.lax.pcast(summable(x), tuple(sorted(missing, key=str)), to="varying").astype(x.dtype)


def varying_like(others: Any, arrays: Any) -> Any:
    """Makes a tree of arrays vary over each mesh axis over which one of the others does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: vary_over(axes, x), arrays)


def vary_together(arrays: dict[str, Array], axes: Sequence[Any]) -> dict[str, Array]:
    """Makes all arrays vary over `axes`, and over any that one of them does."""
    varying = frozenset(axes).union(*map(varying_axes, arrays.values()))
    return {name: vary_over(varying, x) for name, x in arrays.items()}


def call_kernel(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> list[Array]:
    """An FFI call whose results vary over the same mesh axes as any of its operands."""
    given = varying_like(operands, [*map(jnp.asarray, operands)])
    outputs = jax.ffi.ffi_call(target, results, **(options or {}))(*given, **attributes)
    return list(varying_like(operands, outputs))


def or_empty(x: Array | None, dtype: Any = jnp.float32) -> Array:
    """Handlers take an empty array for an absent one."""
    return jnp.zeros(0, dtype) if x is None else x


def round_up(size: int, step: int) -> int:
    return size + -size % step


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pad_head_size(x: Array, size: int) -> Array:
    """Pads the last axis with zeros to `size` and on to a multiple of 8, as kernels read it."""
    missing = round_up(size, 8) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x
