"""The parts as the shared transformations see them.

Each has an operand "query" on the queries' grid and an operand "key" on the keys'; for `Apply`
those are the flat weights and the value. Their log-sum-exp is zeros, which nothing reads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._core import device
from jax_na._core.operation import KernelPair, Operands, no_side
from jax_na._neighborhood import fused, slots
from jax_na._neighborhood.choice import present_machine
from jax_na._neighborhood.kernels import Kernels, Machine, Pairs, Part
from jax_na._neighborhood.operation import Neighborhood
from jax_na._neighborhood.parts import decomposed
from jax_na._neighborhood.window import WindowAxis

Array = jax.Array
# part(which, query, key, slots): the one that `which` writes gives its shape, or its empty slots.
RunPart = Callable[[Part, Array, Array, Array], Array]

_WIDEST_ON_A_GPU = 128


def _slot_count(axes: Sequence[WindowAxis]) -> int:
    return math.prod(x.whole.kernel_size for x in axes)


def _family(
    platform: str, operands: Operands, axes: Sequence[WindowAxis], machine: Machine
) -> type[Kernels] | str:
    key, rows = operands["key"], operands["query"].shape[:-1]
    if platform == "cuda" and key.shape[-1] > _WIDEST_ON_A_GPU:
        return f"the head size is {key.shape[-1]}, and these kernels take 1 to {_WIDEST_ON_A_GPU}"
    sizes = {"query": key.shape[-1], "bias": _slot_count(axes)}
    shapes: dict = {name: jax.ShapeDtypeStruct((*rows, n), key.dtype) for name, n in sizes.items()}
    return fused.family_for(platform, shapes | {"key": key, "value": key}, machine)


@dataclasses.dataclass(frozen=True)
class Unfused(Neighborhood):
    scale: float

    def on_kernels(self, part: RunPart, query: Array, key: Array) -> Array:
        raise NotImplementedError

    def gradients(self, part: RunPart, query: Array, key: Array, d_out: Array) -> Operands:
        raise NotImplementedError

    @staticmethod
    def why_not(operands: Operands, axes: Sequence[WindowAxis]) -> str | None:
        platform = "cpu" if device.expects_cpu(*operands.values()) else "cuda"
        family = _family(platform, operands, axes, present_machine())
        return family if isinstance(family, str) else None

    def kernels(self, platform: str, operands: Operands) -> KernelPair | str:
        family = _family(platform, operands, self.axes, self.machine)
        if isinstance(family, str):
            return family
        part = functools.partial(self._run_part, family)

        def forward(operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
            out, lse = no_side(self.on_kernels(part, operands["query"], operands["key"]))
            return out, lse if with_lse else None

        def backward(operands: Operands, _out: Any, _lse: Any, d_out: Array, *_: Any) -> Operands:
            return self.gradients(part, operands["query"], operands["key"], d_out)

        return KernelPair(forward, backward)

    def _run_part(
        self, family: type[Kernels], which: Part, query: Array, key: Array, terms: Array
    ) -> Array:
        rows, window = query.shape[:-1], [x.whole.kernel_size for x in self.axes[-self.rank :]]
        origins = slots.slot_origins(terms.reshape(*rows, *window), rows, self.axes)
        queries, keys = (fused.flatten(x, family.head_size_step) for x in (query, key))
        scale, pairs = jnp.full(1, self.scale, jnp.float32), Pairs(None, None, origins, terms)
        kernels = family(self.axes, self.machine, queries, keys, keys, None, scale, pairs=pairs)
        found = kernels.part(which, which is Part.PRODUCTS and slots.has_empty_slots(self.axes))
        return fused.restore(found, (terms, query, key)[which].shape)


@dataclasses.dataclass(frozen=True)
class Logits(Unfused):
    def out_size(self, operands: Mapping[str, Any]) -> int:
        return _slot_count(self.axes)

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        axes, count = self.axes[-self.rank :], _slot_count(self.axes)
        query, key = operands["query"], operands["key"]
        return no_side(decomposed.logits(query, key, axes, count, self.scale))

    def on_kernels(self, part: RunPart, query: Array, key: Array) -> Array:
        empty = jnp.full_like(query, -jnp.inf, shape=(*query.shape[:-1], _slot_count(self.axes)))
        return part(Part.PRODUCTS, query, key, empty)

    def gradients(self, part: RunPart, query: Array, key: Array, d_out: Array) -> Operands:
        return {
            "query": part(Part.SUM_FOR_QUERIES, query, key, d_out),
            "key": part(Part.SUM_FOR_KEYS, query, key, d_out),
        }


@dataclasses.dataclass(frozen=True)
class Apply(Unfused):
    def out_size(self, operands: Mapping[str, Any]) -> int:
        return int(operands["key"].shape[-1])

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        axes = self.axes[-self.rank :]
        return no_side(decomposed.apply(operands["query"], operands["key"], axes))

    def on_kernels(self, part: RunPart, query: Array, key: Array) -> Array:
        out = jnp.zeros_like(query, shape=(*query.shape[:-1], key.shape[-1]))
        return part(Part.SUM_FOR_QUERIES, out, key, query)

    def gradients(self, part: RunPart, query: Array, key: Array, d_out: Array) -> Operands:
        return {
            "query": part(Part.PRODUCTS, d_out, key, jnp.zeros_like(query)),
            "key": part(Part.SUM_FOR_KEYS, d_out, key, query),
        }
