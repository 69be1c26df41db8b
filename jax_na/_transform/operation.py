"""What an operation tells the code that differentiates, maps and shards it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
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

# What rounding has taken from "aux" and from "out". An operation may keep them for its derivatives.
AUX_REMAINDER, REMAINDER = "remainder_of_aux", "remainder_of_out"
# Anything else that saves the backward some work, shaped like "aux". Zeros mean no hint.
HINT = "hint_of_aux"
WITH_EXACT_AUX = ("out", "aux", AUX_REMAINDER)
WITHOUT_HINT = (*WITH_EXACT_AUX, REMAINDER)
RESULTS = (*WITHOUT_HINT, HINT)


def among(operands: Operands, names: Collection[str]) -> Operands:
    """Keeps the operands' order. A set's order would make the program differ between processes."""
    return {name: x for name, x in operands.items() if name in names}


class KernelPair(NamedTuple):
    """The two functions that compute an operation on one device.

    `forward(operands, results)` is asked for the first few of `RESULTS`, and gives at least those.
    Only the hint may be missing.
    `aux` is the second result: attention's log-sum-exp, or the final state of a recurrence.
    `backward(operands, out, aux, d_out, d_aux or None, wanted)` gives a gradient for each name in
    `wanted`. Any remainders that the forward has kept are among its operands.

    An operand that has no batch axis arrives with a leading axis of copies, because `vmap` may have
    mapped it. Each copy belongs to an equal part of the batch.
    """

    forward: Callable[[Operands, Collection[str]], Any]
    backward: Callable[[Operands, Array, Array, Array, Array | None, Sequence[str]], Operands]


# (operands, out, aux, tangents of some operands) to the tangents of `out` and `aux`, on one device.
Tangent = Callable[[Operands, Array, Array, Operands], tuple[Array, Array]]


class Parts(NamedTuple):
    """For shards that each compute a part of the same results.

    `join(part)` gives the `RESULTS` from a shard's own. `cotangents(part, arrays)` gives its
    "d_out" and "d_aux" from the arrays of the whole backward.
    """

    join: Callable[[Operands], Operands]
    cotangents: Callable[[Operands, Operands], Operands]


@dataclasses.dataclass(frozen=True)
class Operation:
    """The static part of a call, once it has a route."""

    route: str
    named: bool  # by the caller, so no other route may stand in

    # For "out" and "aux", the operand whose leading axes that result has. The first is called the
    # lead: it has every axis that can be split, and vmap never shares it.
    like: ClassVar[Mapping[str, str]]
    aux_has_last_axis: ClassVar[bool] = False
    # Maps a label to another one if each entry of the first serves a group of the second's.
    serves: ClassVar[Mapping[str, str]] = {}
    # Maps a label to another one if both may be split over the same mesh axes.
    twins: ClassVar[Mapping[str, str]] = {}
    # The operands that a caller may hold side by side in one array, as packing.py describes.
    packs: ClassVar[tuple[str, ...]] = ()
    has_derivatives: ClassVar[bool] = True
    # What `explain` calls the route of a `tangent_kernel`.
    tangent_route: ClassVar[str] = "fused"

    @property
    def has_kernels(self) -> bool:
        """Whether `kernels` runs the call. If not, JAX itself differentiates the `reference`."""
        return self.route != "xla"

    def labels(self, name: str) -> Labels:
        raise NotImplementedError

    def can_share(self, name: str) -> bool:
        """Whether one entry of this operand may serve the whole batch."""
        return False

    def can_share_in_runs(self, name: str) -> bool:
        """Whether one entry of this operand may serve several consecutive batch items."""
        return False

    def shape_like(self, result: str, operands: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the shape from which "out" or "aux" takes its leading axes."""
        return tuple(operands[self.like[result]].shape)

    def out_size(self, operands: Mapping[str, Any]) -> int:
        """Returns the size of the output's last axis. Its other axes are the lead's."""
        return int(operands[self.like["out"]].shape[-1])

    def aux_dtype(self, operands: Mapping[str, Any]) -> Any:
        return operands[self.like["aux"]].dtype if self.aux_has_last_axis else jnp.float32

    def for_derivatives(self) -> "Operation":
        """Returns the operation whose kernels run in both directions when this one is
        differentiated.
        """
        return self

    @property
    def saved(self) -> tuple[str, ...]:
        """The first few of `RESULTS`, which the derivatives need."""
        return RESULTS[:2]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        """Computes both results in plain jnp."""
        raise NotImplementedError

    def reference_backward(
        self,
        operands: Operands,
        _out: Array,
        _aux: Array,
        d_out: Array,
        d_aux: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        """Stands in for a missing backward kernel. Every operand must have a batch axis."""
        varied = {name: operands[name] for name in wanted}
        (_, aux), pull_back = jax.vjp(lambda varied: self.reference(operands | varied), varied)
        (gradients,) = pull_back((d_out, jnp.zeros_like(aux) if d_aux is None else d_aux))
        return dict(gradients)

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        """Returns the kernels for one direction, or the reason why there are none.

        `wanted` names the gradients of a backward, and is empty for a forward. Only the shapes and
        dtypes of the operands may be read.
        """
        raise NotImplementedError

    def tangent_kernel(
        self, platform: str, operands: Operands, varied: Sequence[str]
    ) -> Tangent | str:
        """Like `kernels`, for tangents of the operands in `varied`."""
        return "this operation has no tangent kernel"

    def exchange(self, operands: Operands, split: Split) -> Operands:
        """Adds to one shard's operands what it needs of the other shards'."""
        return operands

    def on_shards(self, split: Split) -> tuple[Sequence["Operation"], Array | int]:
        """Returns the distinct operations that the shards run, and the index of this shard's."""
        return [self], 0

    def partial_over(self, split: Split) -> Parts | None:
        """Returns how to join the shards' results, or None unless each computes a part of them."""
        return None


def unprefixed(name: str) -> str:
    """Returns what a gradient, a tangent, a remainder or a hint belongs to."""
    return (
        name.rpartition("_of_")[2]
        if name in RESULTS
        else name.removeprefix("d_").removeprefix("t_")
    )


def shapes_of(operands: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the shardings too, under which an explicit mesh refuses most slices and reshapes."""
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}


def no_aux(out: Array) -> tuple[Array, Array]:
    """Gives an operation with one result zeros for its `aux`. XLA drops them, as unused."""
    return out, jnp.zeros_like(out, jnp.float32)[..., 0]


_GIVEN_TO_BACKWARD = (*RESULTS, "d_out", "d_aux")
TANGENT_RESULTS = ("t_out", "t_aux")


@dataclasses.dataclass(frozen=True)
class Direction:
    """An operation's forward, backward or tangent, as a function between named arrays.

    Besides the operands, the backward takes "out", "aux", "d_out" and perhaps "d_aux". The tangent
    takes "out", "aux", and "t_" before some operands' names. Both may take remainders. Every
    array starts with `depth` axes from `vmap`, which have size 1 where it is shared.
    """

    operation: Operation
    # The first few of RESULTS; or "d_" before some operands' names; or TANGENT_RESULTS
    results: tuple[str, ...]
    depth: int = 0

    @property
    def wanted(self) -> tuple[str, ...]:
        return tuple(name[2:] for name in self.results if name.startswith("d_"))

    @property
    def is_tangent(self) -> bool:
        return self.results == TANGENT_RESULTS

    @property
    def lead(self) -> str:
        return self.operation.like["out"]

    @property
    def never_shared(self) -> tuple[str, ...]:
        return (*self.operation.like.values(), *_GIVEN_TO_BACKWARD, *self.wanted)

    def saving(self) -> "Direction":
        """Returns the forward that gives all that a backward or a tangent takes."""
        return dataclasses.replace(self, results=self.operation.saved)

    def operands(self, arrays: Operands) -> Operands:
        return {n: x for n, x in arrays.items() if n not in _GIVEN_TO_BACKWARD and n[:2] != "t_"}

    def tangents(self, arrays: Operands) -> Operands:
        """Returns the tangents by the names of their operands."""
        return {name[2:]: x for name, x in arrays.items() if name[:2] == "t_"}

    def labels(self, name: str) -> Labels:
        name = unprefixed(name)
        own = self.operation.labels(self.operation.like.get(name, name))
        mapped = tuple(f"mapped{i}" for i in range(self.depth))
        return mapped + (own[: self._end_of_aux] if name == "aux" else own)

    @property
    def _end_of_aux(self) -> int | None:
        return None if self.operation.aux_has_last_axis else -1

    def result_types(self, arrays: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        out, aux = (self.operation.shape_like(name, arrays) for name in ("out", "aux"))
        types = {f"d_{name}": (arrays[name].shape, arrays[name].dtype) for name in self.wanted}
        types["out"] = (*out[:-1], self.operation.out_size(arrays)), arrays[self.lead].dtype
        types["aux"] = aux[: self._end_of_aux], self.operation.aux_dtype(arrays)
        return {
            name: jax.ShapeDtypeStruct(*types[name if name in types else unprefixed(name)])
            for name in self.results
        }

    def reference(self, arrays: Operands) -> Operands:
        operands = self.operands(arrays)
        attend = functools.partial(mapped_reference, self.operation, self.depth)
        if self.is_tangent:
            forward = dataclasses.replace(self, results=("out", "aux"))
            found = forward.push_forward(operands, self.tangents(arrays))
            return {name: found[unprefixed(name)] for name in self.results}
        if not self.wanted:
            out, aux = attend(operands)
            return dict(
                zip(self.results, (out, aux, *map(jnp.zeros_like, (aux, out, aux))), strict=False)
            )
        varied = {name: operands[name] for name in self.wanted}
        (_, aux), pull_back = jax.vjp(lambda varied: attend(operands | varied), varied)
        (gradients,) = pull_back((arrays["d_out"], arrays.get("d_aux", jnp.zeros_like(aux))))
        return {f"d_{name}": x for name, x in gradients.items()}

    def push_forward(self, arrays: Operands, tangents: Operands) -> Operands:
        """Returns the tangents of the reference's results, given those of some arrays."""
        varied = {name: arrays[name] for name in tangents}
        found: Operands = jax.jvp(lambda x: self.reference(arrays | x), (varied,), (tangents,))[1]
        return found


# Computes a direction's results from its arrays.
Run = Callable[[Direction, Operands], Operands]


def mapped_reference(operation: Operation, depth: int, operands: Operands) -> tuple[Array, Array]:
    if depth == 0:
        return operation.reference(operands)
    size = operands[operation.like["out"]].shape[0]
    shared = {name: x[0] for name, x in operands.items() if x.shape[0] != size}
    mapped = {name: x for name, x in operands.items() if name not in shared}
    return jax.vmap(lambda x: mapped_reference(operation, depth - 1, shared | x))(mapped)
