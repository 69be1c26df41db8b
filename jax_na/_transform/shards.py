"""Which arrays of a call are split over which mesh axes, and what one shard then does."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_na._transform.operation import Direction, Operands, Operation, Split

Array = jax.Array


def choose_split(
    direction: Direction, arrays: Mapping[str, Any], specs: Mapping[str, Any], mesh: Any
) -> Split:
    """Follows the arrays' own shardings, the lead's first, wherever they divide evenly."""
    sizes, serves = label_sizes(direction, arrays), direction.operation.serves
    twins = direction.operation.twins.items()
    split: dict[str, tuple[Any, ...]] = {}
    for name in sorted(specs, key=lambda name: name != direction.lead):
        for label, entry in zip(direction.labels(name), specs[name], strict=False):
            axes = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            label = label and serves.get(label, label)
            if not label or not axes or label in split:
                continue
            follows_twin = any(label in pair and axes in map(split.get, pair) for pair in twins)
            if set(axes) & set(mesh_axes(split)) and not follows_twin:
                continue
            count = shard_count(mesh, axes)
            groups = [sizes[own] for own, served in serves.items() if served == label]
            if sizes[label] % count == 0 and all(n % count == 0 or count % n == 0 for n in groups):
                split[label] = axes
    # An axis with fewer entries than there are shards stays whole, and each shard picks its own.
    for own, served in serves.items():
        if served in split and sizes[own] % shard_count(mesh, split[served]) == 0:
            split[own] = split[served]
    return split


def shard_count(mesh: Any, axes: Iterable[Any]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def label_sizes(direction: Direction, arrays: Mapping[str, Any]) -> dict[str | None, int]:
    """An array's axis has its label's size, or size 1 if the array is shared along it."""
    return {
        label: size
        for name in (*arrays, direction.lead)
        for label, size in zip(direction.labels(name), arrays[name].shape, strict=True)
    }


def mesh_axes(split: Split) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(itertools.chain(*split.values())))


def partition_specs(
    direction: Direction, arrays: Mapping[str, Any], split: Split
) -> tuple[dict[str, PartitionSpec], dict[str, PartitionSpec]]:
    """Returns the specs of the arrays, and those of the results."""
    sizes = label_sizes(direction, arrays)

    def spec(name: str, x: Any) -> PartitionSpec:
        axes = zip(direction.labels(name), x.shape, strict=True)
        return PartitionSpec(*(split.get(a) if a and n == sizes.get(a) else None for a, n in axes))

    results = direction.result_types(arrays)
    return {n: spec(n, x) for n, x in arrays.items()}, {n: spec(n, x) for n, x in results.items()}


def place(arrays: Operands, mesh: Any, specs: Mapping[str, PartitionSpec]) -> Operands:
    """Reshards those arrays that an explicit mesh holds in another way."""
    wanted = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    return {
        name: x if jax.typeof(x).sharding.spec == specs[name] else jax.reshard(x, wanted[name])
        for name, x in arrays.items()
    }


def complete(operation: Operation, operands: Operands, split: Split) -> Operands:
    """Turns a shard's part of the operands into what its kernels take. This is a linear map."""
    operands = dict(operands)
    for own, served in operation.serves.items():
        for name, x in operands.items() if served in split and own not in split else ():
            if own in (labels := operation.labels(name)):
                axis = x.ndim - len(labels) + labels.index(own)
                shards_of_an_entry = jax.lax.axis_size(split[served]) // x.shape[axis]
                entry = jax.lax.axis_index(split[served]) // shards_of_an_entry
                operands[name] = jax.lax.dynamic_slice_in_dim(x, entry, 1, axis)
    return operation.exchange(operands, split)


def _places(mesh_axes: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """Returns the axes in the mesh's own order, as `ppermute` counts, and each shard's number."""
    if len(mesh_axes) == 1:
        return mesh_axes, [*range(jax.lax.axis_size(mesh_axes))]
    ordered = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in mesh_axes)
    sizes = [jax.lax.axis_size(axis) for axis in ordered]
    numbers = np.arange(np.prod(sizes)).reshape(sizes)
    return ordered, numbers.transpose([ordered.index(a) for a in mesh_axes]).ravel().tolist()


def permuted(x: Array, pairs: Iterable[tuple[int, ...]], mesh_axes: tuple[Any, ...]) -> Array:
    """Sends `x` from the first shard of each pair to the second."""
    in_mesh_order, place = _places(mesh_axes)
    return jnp.asarray(jax.lax.ppermute(x, in_mesh_order, [(place[a], place[b]) for a, b in pairs]))


def borrow(x: Array, hop: int, mesh_axes: tuple[Any, ...], goes_round: bool = False) -> Array:
    """Returns what the shard that lies `hop` further on has as `x`. Past an end there are zeros."""
    count = jax.lax.axis_size(mesh_axes)
    hop = hop % count if goes_round else hop
    senders = ((to + hop) % count if goes_round else to + hop for to in range(count))
    pairs = [(by, to) for to, by in enumerate(senders) if 0 <= by < count]
    if not pairs or not x.size:
        return jnp.zeros_like(x)
    return permuted(x, pairs, mesh_axes) if hop else x


def on_own_shard(
    operation: Operation,
    split: Split,
    function: Callable[[Operation, Operands], Operands],
    arrays: Operands,
) -> Operands:
    """All devices run one program, so shards at a border take another branch of it."""
    variants, own = operation.on_shards(split)
    if len(variants) == 1:
        return function(variants[0], arrays)
    branches = [lambda arrays, variant=variant: function(variant, arrays) for variant in variants]
    found: Operands = jax.lax.switch(own, branches, arrays)
    return found
