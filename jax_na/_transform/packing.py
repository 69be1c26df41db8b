"""Lets kernels read several operands in place from one array, and write their gradients as one.

The parts lie side by side on the axis before the last, and the first part is the lead.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._transform.operation import (
    Direction,
    KernelPair,
    Labels,
    Operands,
    Operation,
    Run,
    Tangent,
)

Array = jax.Array

PACKED = "packed"


@dataclasses.dataclass(frozen=True)
class Packed(Operation):
    """`inner`, with the operand `PACKED` in the place of those that it `packs`.

    The kernels of `inner` get the parts and the whole, and XLA drops what they do not read. They
    give the gradient of either. Only the batch can be split, since other shards are not contiguous.
    """

    inner: Operation
    sizes: tuple[int, ...]

    like: ClassVar[Mapping[str, str]] = {"out": PACKED, "aux": PACKED}

    def labels(self, name: str) -> Labels:
        own = self.inner.labels(self.inner.packs[0] if name == PACKED else name)
        return tuple(label if label == "batch" else None for label in own)

    def can_share(self, name: str) -> bool:
        return self.inner.can_share(name)

    def shape_like(self, result: str, operands: Mapping[str, Any]) -> tuple[int, ...]:
        *leading, _, last = operands[PACKED].shape
        return (*leading, self.sizes[0], last)

    @property
    def saved(self) -> tuple[str, ...]:
        return self.inner.saved

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return self.inner.reference(self.unpack(operands))

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        inner = self.inner.kernels(platform, self._shapes(operands), self.part_names(wanted))
        if isinstance(inner, str):
            return inner

        def forward(operands: Operands, results: Collection[str]) -> Any:
            return inner.forward(operands | self.unpack(operands), results)

        def backward(operands: Operands, *given: Any) -> Operands:
            *results, wanted = given
            arguments: Any = operands | self.unpack(operands), *results, self.part_names(wanted)
            found = inner.backward(*arguments)
            return self.pack(found) if PACKED in wanted and PACKED not in found else found

        return KernelPair(forward, backward)

    def tangent_kernel(
        self, platform: str, operands: Operands, varied: Sequence[str]
    ) -> Tangent | str:
        inner = self.inner.tangent_kernel(platform, self._shapes(operands), self.part_names(varied))
        if isinstance(inner, str):
            return inner

        def tangent(
            operands: Operands, out: Array, aux: Array, tangents: Operands
        ) -> tuple[Array, Array]:
            tangents = (
                tangents
                if PACKED in tangents
                else tangents | {PACKED: jnp.zeros_like(operands[PACKED])}
            )
            return inner(
                operands | self.unpack(operands), out, aux, tangents | self.unpack(tangents)
            )

        return tangent

    def _shapes(self, operands: Operands) -> Operands:
        parts: Operands = jax.eval_shape(self.unpack, {PACKED: operands[PACKED]})
        return operands | parts

    def part_names(self, names: Sequence[str], prefix: str = "") -> tuple[str, ...]:
        parts = [prefix + part for part in self.inner.packs]
        return tuple(itertools.chain(*(parts if n == prefix + PACKED else [n] for n in names)))

    def unpack(self, arrays: Operands, prefix: str = "") -> Operands:
        """`prefix` is "d_" for gradients and "t_" for tangents."""
        rest = dict(arrays)
        if (whole := rest.pop(prefix + PACKED, None)) is None:
            return rest
        parts = jax.lax.split(whole, self.sizes, whole.ndim - 2)
        return dict(zip(self.part_names([prefix + PACKED], prefix), parts, strict=True)) | rest

    def pack(self, arrays: Operands, prefix: str = "") -> Operands:
        rest, names = dict(arrays), self.part_names([prefix + PACKED], prefix)
        if names[0] not in rest:
            return rest
        return {prefix + PACKED: jnp.concatenate([rest.pop(name) for name in names], -2)} | rest


def without_packed(operands: Operands) -> Operands:
    return {name: x for name, x in operands.items() if name != PACKED}


def choose_form(
    operation: Operation, operands: Operands, is_split: bool
) -> tuple[Operation, Operands]:
    """Keeps `PACKED` in the place of its parts, unless more than the batch is split.

    `is_split` says that the caller's own shard_map has split more.
    """
    if PACKED not in operands:
        return operation, operands
    parts = without_packed(operands)
    if is_split or any(
        label != "batch" and axes is not None
        for name, x in parts.items()
        for label, axes in zip(operation.labels(name), jax.typeof(x).sharding.spec, strict=False)
    ):
        return operation, parts
    sizes = tuple(operands[name].shape[-2] for name in operation.packs)
    rest = {name: x for name, x in operands.items() if name not in operation.packs}
    return Packed(operation.route, operation.named, operation, sizes), rest


def partition_by_parts(
    partition: Callable[[Direction, Run, Operands], Operands],
    direction: Direction,
    run: Run,
    arrays: Operands,
) -> Operands:
    """Lets the partitioner see the parts, so that it can split any axis.

    Where it splits only the batch, each shard packs them again. XLA then cancels that
    concatenation against the slices.
    """
    packed = direction.operation
    if not isinstance(packed, Packed):
        return partition(direction, run, arrays)
    parts = packed.unpack(packed.unpack(arrays), "t_")
    after_batch = slice(direction.depth + 1, None)
    whole = {name: parts[name].shape[after_batch] for name in packed.inner.packs}

    def run_shard(of_parts: Direction, own: Operands) -> Operands:
        if any(own[name].shape[after_batch] != shape for name, shape in whole.items()):
            return run(of_parts, own)
        return packed.unpack(run(direction, packed.pack(packed.pack(own), "t_")), "d_")

    of_parts = Direction(packed.inner, packed.part_names(direction.results, "d_"), direction.depth)
    return packed.pack(partition(of_parts, run_shard, parts), "d_")
