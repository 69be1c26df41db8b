"""Which arrays of a call are split over which mesh axes, and what one shard then does."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_na._core.operation import Direction, Operands, Operation, Split


def choose_split(
    direction: Direction, arrays: Mapping[str, Any], specs: Mapping[str, Any], mesh: Any
) -> Split:
    """Follows the arrays' own shardings, the lead's first, wherever they divide evenly."""
    sizes = label_sizes(direction, arrays)
    split: dict[str, tuple[Any, ...]] = {}
    for name in sorted(specs, key=lambda name: name != direction.lead):
        for label, entry in zip(direction.labels(name), specs[name], strict=False):
            label = "heads" if label == "kv_heads" else label
            axes = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            count = math.prod(mesh.shape[axis] for axis in axes)
            if not label or not axes or label in split or set(axes) & set(mesh_axes(split)):
                continue
            kv_heads = sizes["kv_heads"] if label == "heads" else count
            if sizes[label] % count == 0 and max(kv_heads, count) % min(kv_heads, count) == 0:
                split[label] = axes
    # Fewer key heads than shards stay whole, and each shard picks its own.
    head_shards = math.prod(mesh.shape[axis] for axis in split.get("heads", ()))
    if sizes.get("kv_heads", 0) % head_shards == 0:
        split["kv_heads"] = split.get("heads", ())
    return {label: axes for label, axes in split.items() if axes}


def label_sizes(direction: Direction, arrays: Mapping[str, Any]) -> dict[str | None, int]:
    """An array's axis has its label's size, or size 1 if the array is shared along it."""
    return {
        label: size
        for name in ("key", direction.lead)
        if name in arrays
        for label, size in zip(direction.labels(name), arrays[name].shape, strict=True)
    }


def mesh_axes(split: Split) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(itertools.chain(*split.values())))


def partition_specs(
    direction: Direction, arrays: Mapping[str, Any], split: Split
) -> tuple[dict[str, PartitionSpec], dict[str, PartitionSpec]]:
    """Of the arrays, and of the results."""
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
    """From a shard's part of the operands to what its kernels take. Linear in each operand."""
    operands = dict(operands)
    if "heads" in split and "kv_heads" not in split:
        for name, x in operands.items():
            if "kv_heads" in (labels := operation.labels(name)):
                axis = labels.index("kv_heads") - len(labels)
                shards_of_a_head = jax.lax.axis_size(split["heads"]) // x.shape[axis]
                own = jax.lax.axis_index(split["heads"]) // shards_of_a_head
                operands[name] = jax.lax.dynamic_slice_in_dim(x, own, 1, x.ndim + axis)
    return operation.exchange(operands, split)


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
