"""What an attention operation tells the code that differentiates, maps and shards it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

Array = jax.Array
# An operation's arrays by name. Absent ones are left out.
Operands = dict[str, Array]
# For each axis of an array, what it counts; None if the kernels need it whole.
Labels = tuple[str | None, ...]
# The mesh axes over which each label is sharded.
Split = Mapping[str, tuple[Any, ...]]


class KernelPair(NamedTuple):
    """forward(operands, with_side) -> out, side or None
    backward(operands, out, side, d_out, d_side or None, wanted) -> a gradient for each wanted name

    `side` is the second result: attention's log-sum-exp, or the state of a recurrence. An operand
    without a batch axis comes with a leading axis of copies, each of which belongs to an equal part
    of the batch.
    """

    forward: Callable[[Operands, bool], tuple[Array, Array | None]]
    backward: Callable[[Operands, Array, Array, Array, Array | None, Sequence[str]], Operands]


@dataclasses.dataclass(frozen=True)
class Operation:
    """The static part of a call, once it has a route."""

    route: str
    named: bool  # by the caller, so no other route may stand in
    scale: float | None  # None: it is the operand "scale"
    precision: Any

    # Operands that the kernels can share over the batch.
    broadcasts: ClassVar[tuple[str, ...]] = ()
    # The operands whose leading axes the results have. The first is the lead: it has every axis
    # that can be split, and vmap never shares it.
    like: ClassVar[Mapping[str, str]] = {"out": "query", "side": "query"}
    side_has_last_axis: ClassVar[bool] = False

    def labels(self, name: str) -> Labels:
        raise NotImplementedError

    def out_size(self, operands: Mapping[str, Any]) -> int:
        """The output has the lead's shape, but for this last axis."""
        return int(operands["value"].shape[-1])

    def side_dtype(self, operands: Mapping[str, Any]) -> Any:
        return operands[self.like["side"]].dtype if self.side_has_last_axis else jnp.float32

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        """Both results, on the decomposed route."""
        raise NotImplementedError

    def reference_backward(
        self,
        operands: Operands,
        _out: Array,
        _side: Array,
        d_out: Array,
        d_side: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        """For a pair that has only a forward kernel, and no operand without a batch axis."""
        varied = {name: operands[name] for name in wanted}
        (_, side), pull_back = jax.vjp(lambda varied: self.reference(operands | varied), varied)
        (gradients,) = pull_back((d_out, jnp.zeros_like(side) if d_side is None else d_side))
        return dict(gradients)

    def kernels(self, platform: str, operands: Operands) -> KernelPair | str:
        """Or why there are none. Reads only shapes and dtypes."""
        raise NotImplementedError

    def exchange(self, operands: Operands, split: Split) -> Operands:
        """Adds to one shard's operands what it needs of the other shards'."""
        return operands

    def on_shards(self, split: Split) -> tuple[Sequence["Operation"], Array | int]:
        """What the shards do with those operands, and which of that this shard does."""
        return [self], 0

    def without_scale(self, operands: Operands) -> tuple[Operands, Any]:
        rest = {name: x for name, x in operands.items() if name != "scale"}
        return rest, operands.get("scale", self.scale)


def shapes_of(operands: Mapping[str, Any]) -> dict[str, Any]:
    """Without their shardings, under which an explicit mesh refuses most slices and reshapes."""
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}


def no_side(out: Array) -> tuple[Array, Array]:
    """For an operation with one result. Nothing reads these zeros, so XLA drops them."""
    return out, jnp.zeros_like(out, jnp.float32)[..., 0]


_GIVEN_TO_BACKWARD = ("out", "side", "d_out", "d_side")


@dataclasses.dataclass(frozen=True)
class Direction:
    """An operation's forward or backward, as a function from named arrays to named arrays.

    The backward takes "out", "side", "d_out" and perhaps "d_side" besides the operands. Every array
    starts with `depth` axes from `vmap`, which have size 1 where it is shared.
    """

    operation: Operation
    results: tuple[str, ...]  # "out" and perhaps "side"; or "d_" before some operands' names
    depth: int = 0

    @property
    def wanted(self) -> tuple[str, ...]:
        return tuple(name[2:] for name in self.results if name.startswith("d_"))

    @property
    def lead(self) -> str:
        return self.operation.like["out"]

    @property
    def never_shared(self) -> tuple[str, ...]:
        return (*self.operation.like.values(), *_GIVEN_TO_BACKWARD, *self.wanted)

    def operands(self, arrays: Operands) -> Operands:
        return {name: x for name, x in arrays.items() if name not in _GIVEN_TO_BACKWARD}

    def labels(self, name: str) -> Labels:
        name = name.removeprefix("d_")
        own = self.operation.labels(self.operation.like.get(name, name))
        mapped = tuple(f"mapped{i}" for i in range(self.depth))
        return mapped + (own[: self._end_of_side] if name == "side" else own)

    @property
    def _end_of_side(self) -> int | None:
        return None if self.operation.side_has_last_axis else -1

    def result_types(self, arrays: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        lead, side = arrays[self.lead], arrays[self.operation.like["side"]]
        types = {f"d_{name}": (arrays[name].shape, arrays[name].dtype) for name in self.wanted}
        types["out"] = (*lead.shape[:-1], self.operation.out_size(arrays)), lead.dtype
        types["side"] = side.shape[: self._end_of_side], self.operation.side_dtype(arrays)
        return {name: jax.ShapeDtypeStruct(*types[name]) for name in self.results}

    def reference(self, arrays: Operands) -> Operands:
        operands = self.operands(arrays)
        attend = functools.partial(mapped_reference, self.operation, self.depth)
        if not self.wanted:
            return dict(zip(self.results, attend(operands), strict=False))
        varied = {name: operands[name] for name in self.wanted}
        (_, side), pull_back = jax.vjp(lambda varied: attend(operands | varied), varied)
        (gradients,) = pull_back((arrays["d_out"], arrays.get("d_side", jnp.zeros_like(side))))
        return {f"d_{name}": x for name, x in gradients.items()}


def mapped_reference(operation: Operation, depth: int, operands: Operands) -> tuple[Array, Array]:
    if depth == 0:
        return operation.reference(operands)
    size = operands[operation.like["out"]].shape[0]
    shared = {name: x[0] for name, x in operands.items() if x.shape[0] != size}
    mapped = {name: x for name, x in operands.items() if name not in shared}
    return jax.vmap(lambda x: mapped_reference(operation, depth - 1, shared | x))(mapped)
