"""The primitive that runs a direction. It looks for kernels only once the platform is known."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jax_na._transform import folding, packing, partitioning
from jax_na._transform.operation import Direction, Operands, unprefixed

Array = jax.Array


def new_primitive(name: str) -> Primitive:
    """Makes a primitive with several results, which is compiled even if it is called eagerly."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def run_eagerly(*arrays: Array, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **parameters))(*arrays)

    primitive.def_impl(run_eagerly)
    return primitive


def result_avals(direction: Direction, avals: Mapping[str, Any]) -> list[Any]:
    """Each result is sharded like the operand that it resembles, or whose gradient it is."""

    def aval(name: str, x: jax.ShapeDtypeStruct) -> Any:
        name = unprefixed(name)
        like = avals[name if direction.wanted else direction.operation.like[name]]
        sharding = like.sharding.update(spec=PartitionSpec(*tuple(like.sharding.spec)[: x.ndim]))
        return like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)

    return [aval(name, x) for name, x in direction.result_types(avals).items()]


kernels = new_primitive("jax_na_kernels")


def run(direction: Direction, arrays: Operands) -> Operands:
    """Binds the primitive, whose derivatives are in derivatives.py."""
    if not partitioning.may_be_sharded_automatically(arrays[direction.lead]):
        return _bind(direction, arrays)

    def partitioned(*flat: Array) -> list[Array]:
        given = direction, _bind, dict(zip(arrays, flat, strict=True))
        found = packing.partition_by_parts(partitioning.partition_automatically, *given)
        return [found[name] for name in direction.results]

    return _bind(direction, arrays, jax.make_jaxpr(partitioned)(*arrays.values()))


def _bind(direction: Direction, arrays: Operands, partitioned: Any = None) -> Operands:
    parameters = {"direction": direction, "names": tuple(arrays), "partitioned": partitioned}
    return dict(zip(direction.results, kernels.bind(*arrays.values(), **parameters), strict=True))


@kernels.def_abstract_eval
def _abstract_eval(*avals: Any, direction: Direction, names: Sequence[str], **_: Any) -> list[Any]:
    return result_avals(direction, dict(zip(names, avals, strict=True)))


def _lower(
    platform: str,
    context: Any,
    *values: Any,
    direction: Direction,
    names: Sequence[str],
    partitioned: Any,
) -> Any:
    # An exported program cannot call back into Python to be partitioned. On a CPU it also stays
    # free of custom calls, unless the caller named the route.
    exported = context.module_context.lowering_parameters.for_export
    operation = direction.operation
    portable = exported and platform == "cpu" and not operation.named and operation.route != "xla"

    run_here = Direction.reference if portable else functools.partial(folding.run_on, platform)

    def unpartitioned(*flat: Array) -> list[Array]:
        arrays = dict(zip(names, flat, strict=True))
        found = partitioning.partition_explicitly(direction, run_here, arrays)
        return [found[name] for name in direction.results]

    function: Callable[..., Any] = unpartitioned
    has_devices = getattr(context.module_context.axis_context, "device_assignment", True)
    if partitioned is not None and has_devices and not exported:
        function = jaxpr_as_fun(partitioned)
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _batch(
    axis: Any,
    flat: Sequence[Array],
    axes: Sequence[Any],
    *,
    direction: Direction,
    names: Sequence[str],
    **_: Any,
) -> tuple[list[Array], Sequence[int | None]]:
    arrays, mapped = dict(zip(names, flat, strict=True)), dict(zip(names, axes, strict=True))
    if all(place is None for place in axes):
        return list(run(direction, arrays).values()), [None] * len(direction.results)
    arrays = folding.add_mapped_axis(arrays, mapped, axis, direction.never_shared)
    found = run(dataclasses.replace(direction, depth=direction.depth + 1), arrays)
    return list(found.values()), [0] * len(found)


mlir.register_lowering(kernels, functools.partial(_lower, "this platform"))
mlir.register_lowering(kernels, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(kernels, functools.partial(_lower, "cuda"), platform="cuda")
batching.fancy_primitive_batchers[kernels] = _batch
