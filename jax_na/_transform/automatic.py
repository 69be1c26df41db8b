"""Lets XLA partition plain jnp code whose arguments lie on an explicit mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def axes_of(x: jax.Array) -> tuple[Any, ...]:
    """Returns the explicit mesh axes that split each of its axes."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def check_manual_axes(name: str, given: Any, axes: Sequence[Any]) -> None:
    """Checks the mesh axes that the argument `name` has named."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if len(set(axes)) < len(axes) or not set(axes) <= set(manual):
        raise ValueError(
            f"{name} is {given!r}; it takes different axes of an enclosing shard_map, here "
            f"{manual}. Under plain jit, sharded arrays need no argument."
        )


def explicit_mesh(*arguments: Any) -> Any:
    """Returns the mesh with explicit axes on which one of these arrays lies, or None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def call_partitioned(
    function: Callable[..., Any], results: Sequence[Sequence[Any]], *arguments: Any
) -> Any:
    """`function` returns a tuple, and `results` has the mesh axes of each of its arrays."""
    if (mesh := explicit_mesh(*arguments)) is None:
        return function(*arguments)
    shardings = tuple(NamedSharding(mesh, PartitionSpec(*axes)) for axes in results)
    return call_on(mesh, function, shardings, *arguments)


def call_on(mesh: Any, function: Callable[..., Any], shardings: Any, *arguments: Any) -> Any:
    """Axes that the caller's shard_map has made manual stay so."""
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=shardings
        )
        # JAX cannot pass a residual with automatic axes out of the caller's shard_map.
        return (jax.checkpoint(automatic) if mesh.manual_axes else automatic)(*arguments)


def placed(results: Sequence[jax.Array], axes: Sequence[Sequence[Any]]) -> Any:
    """Returns the same arrays, split over these explicit mesh axes."""
    if all(
        axes_of(x) == (*own, *[None] * (x.ndim - len(own)))
        for x, own in zip(results, axes, strict=True)
    ):
        return results
    return call_partitioned(lambda *same: same, axes, *results)
