"""Runs a routed call, with each device of an explicit mesh on its own shard."""

import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from jax_na._runtime.custom_call import vary_together
from jax_na._transform import automatic, derivatives, lowering, packing, shards
from jax_na._transform.operation import Direction, Operands, Operation, Split

Array = jax.Array


def execute(
    operation: Operation, operands: Operands, with_aux: bool, manual: Split | None = None
) -> tuple[Array, Array | None]:
    """Returns the output and the aux result.

    `manual` is what the caller's own shard_map has split.
    """
    operation, operands = packing.choose_form(operation, operands, bool(manual))
    found = _execute(operation, with_aux, tuple((manual or {}).items()), operands)
    return found["out"], found.get("aux")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _execute(operation: Operation, with_aux: bool, manual: Any, operands: Operands) -> Operands:
    forward = Direction(operation, ("out", "aux")[: 1 + with_aux])
    shardings = {name: jax.typeof(x).sharding for name, x in operands.items()}
    mesh = next((s.mesh for s in shardings.values() if s.mesh.explicit_axes), None)
    if mesh is None:
        return _on_shard(forward, dict(manual), operands)
    given = {name: tuple(sharding.spec) for name, sharding in shardings.items()}
    split = shards.choose_split(forward, operands, given, mesh)
    specs, result_specs = shards.partition_specs(forward, operands, split)
    on_shard = functools.partial(_on_shard, forward, dict(manual))
    if mesh.auto_axes and not mesh.manual_axes:
        # XLA cannot be told how to partition inside a shard_map, so it gets all the axes.
        results = {name: NamedSharding(mesh, spec) for name, spec in result_specs.items()}
        return dict(automatic.call_on(mesh, on_shard, results, operands))
    operands = shards.place(operands, mesh, specs)
    # With no split, a shard_map would ask for the axes that vmap has left, and there may be none.
    # JAX cannot differentiate one inside the caller's, so there the primitive splits each pass.
    if mesh.manual_axes or not split:
        with jax.sharding.use_abstract_mesh(mesh):
            return on_shard(operands, binds_reference=bool(split))
    found: Operands = jax.shard_map(
        functools.partial(_on_shard, forward, dict(manual) | dict(split)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=result_specs,
        axis_names=set(shards.mesh_axes(split)),
    )(operands)
    return found


def _on_shard(
    forward: Direction, split: Split, operands: Operands, binds_reference: bool = False
) -> Operands:
    parts = forward.operation.partial_over(split)
    results = ("out", "aux") if parts else forward.results

    def attend(operation: Operation, operands: Operands) -> Operands:
        if operation.has_kernels or binds_reference:
            return lowering.run(Direction(operation, results), operands)
        found = dict(zip(results, operation.reference(operands), strict=False))
        return dict(checkpoint_name(found, derivatives.RESIDUAL_NAME))

    # The transpose of this cast sums a shared operand's gradient, outside the shards' branches.
    operands = vary_together(operands, shards.mesh_axes(split))
    operands = shards.complete(forward.operation, operands, split)
    found = shards.on_own_shard(forward.operation, split, attend, operands)
    found = parts.join(found) if parts else found
    return {name: found[name] for name in forward.results}
