"""Partitions one direction's kernels, where the shardings are known only after differentiation."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.backend import backends
from jax.sharding import AxisType, NamedSharding

from jax_na._runtime.custom_call import summable, vary_together
from jax_na._transform import shards
from jax_na._transform.operation import (
    Direction,
    Operands,
    Operation,
    Parts,
    Run,
    Split,
)

Array = jax.Array


def may_be_sharded_automatically(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    if mesh.manual_axes or mesh.explicit_axes:
        return False
    return any(backend.device_count() > 1 for backend in backends().values())


def partition_automatically(direction: Direction, run: Run, arrays: Operands) -> Operands:
    """Leaves it to XLA's partitioner to say on which shards `run` is called."""
    names = tuple(arrays)

    def by_name(flat: Any) -> dict[str, Any]:
        return dict(zip(names, flat, strict=True))

    def in_order(results: Mapping[str, Any]) -> list[Any]:
        return [results[name] for name in direction.results]

    def partition(mesh: Any, types: Any, _: Any) -> Any:
        given = {name: getattr(x.sharding, "spec", ()) for name, x in by_name(types).items()}
        split = shards.choose_split(direction, by_name(types), given, mesh)
        specs, result_specs = shards.partition_specs(direction, by_name(types), split)

        def on_shard(*flat: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(_manual(mesh)):
                return in_order(_run_shard(direction, run, split, result_specs, by_name(flat)))

        results = [NamedSharding(mesh, spec) for spec in in_order(result_specs)]
        return mesh, on_shard, results, tuple(NamedSharding(mesh, specs[name]) for name in names)

    function = custom_partitioning(lambda *flat: in_order(run(direction, by_name(flat))))
    function.def_partition(partition, sharding_rule=_sharding_rule(direction, arrays))
    return dict(zip(direction.results, function(*arrays.values()), strict=True))


def partition_explicitly(direction: Direction, run: Run, arrays: Operands) -> Operands:
    """Splits a sharded axis of `vmap`, which the call's own shard_map could not see."""
    shardings = {name: jax.typeof(x).sharding for name, x in arrays.items()}
    mesh, given = shardings[direction.lead].mesh, {n: tuple(s.spec) for n, s in shardings.items()}
    split = shards.choose_split(direction, arrays, given, mesh)
    if not split:
        return run(direction, arrays)
    specs, result_specs = shards.partition_specs(direction, arrays, split)
    found: Operands = jax.shard_map(
        functools.partial(_run_shard, direction, run, split, result_specs),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=result_specs,
        axis_names=set(shards.mesh_axes(split)),
    )(shards.place(arrays, mesh, specs))
    return found


def _manual(mesh: Any) -> Any:
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))


def _sharding_rule(direction: Direction, arrays: Operands) -> SdyShardingRule:
    """Axes with one label and one size should be sharded alike."""
    sizes = shards.label_sizes(direction, arrays)
    related = {**direction.operation.serves, **direction.operation.twins}
    same = {a: b for a, b in related.items() if sizes.get(a) == sizes.get(b)}

    def mapping(name: str, x: Any) -> ArrayMapping:
        factors = (
            same.get(label, label) if label and size == sizes.get(label) else f"{name}_{axis}"
            for axis, (label, size) in enumerate(zip(direction.labels(name), x.shape, strict=True))
        )
        return ArrayMapping(*factors)

    both = arrays, direction.result_types(arrays)
    return SdyShardingRule(*(tuple(mapping(*item) for item in part.items()) for part in both))


def _run_shard(
    direction: Direction, run: Run, split: Split, result_specs: Mapping[str, Any], arrays: Operands
) -> Operands:
    arrays = vary_together(arrays, shards.mesh_axes(split))
    operation, operands = direction.operation, direction.operands(arrays)

    def complete(varied: Operands) -> tuple[Operands, Operands]:
        whole = shards.complete(operation, operands | varied, split)
        return {name: whole[name] for name in varied}, whole

    def run_variant(variant: Operation, arrays: Operands) -> Operands:
        own = dataclasses.replace(direction, operation=variant)
        parts = operation.partial_over(split)
        return _run_part(own, run, parts, arrays) if parts else run(own, arrays)

    if tangents := direction.tangents(arrays):
        varied = {name: operands[name] for name in tangents}
        _, tangents, whole = jax.jvp(complete, (varied,), (tangents,), has_aux=True)
        whole |= {f"t_{name}": x for name, x in tangents.items()}
        return shards.on_own_shard(operation, split, run_variant, arrays | whole)
    varied = {name: operands[name] for name in direction.wanted}
    _, give_back, whole = jax.vjp(complete, varied, has_aux=True)
    found = shards.on_own_shard(operation, split, run_variant, arrays | whole)
    if not varied:
        return found
    (gradients,) = give_back({name: found[f"d_{name}"] for name in varied})
    return {f"d_{n}": _sum_copies(x, split, result_specs[f"d_{n}"]) for n, x in gradients.items()}


def _run_part(direction: Direction, run: Run, parts: Parts, arrays: Operands) -> Operands:
    """Every direction starts from the shard's own forward, since only the joined one was kept."""
    part = run(direction.saving(), direction.operands(arrays))
    if direction.wanted:
        return run(direction, arrays | part | parts.cotangents(part, arrays))
    if direction.is_tangent:
        changes = direction.tangents(run(direction, arrays | part))
        found = jax.jvp(parts.join, ({name: part[name] for name in changes},), (changes,))[1]
    else:
        found = parts.join(part)
    return {name: found[name.removeprefix("t_")] for name in direction.results}


def _sum_copies(x: Array, split: Split, spec: Any) -> Array:
    """The gradient of an operand that several shards hold is the sum of theirs."""
    own = jax.tree.leaves(tuple(spec))
    others = tuple(axis for axis in shards.mesh_axes(split) if axis not in own)
    return jax.lax.psum(summable(x), others).astype(x.dtype) if others else x
