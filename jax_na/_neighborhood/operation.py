"""Neighborhood attention as the shared transformations see it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._core.operation import KernelPair, Labels, Operands, Operation, Split
from jax_na._neighborhood import as_dense, decomposed, fused, halo
from jax_na._neighborhood.kernels import Machine
from jax_na._neighborhood.window import Axis

Array = jax.Array

_ON_THE_KEYS_GRID = ("key", "value", "key_mask", "key_seeds")


def grid_label(axis: int) -> str:
    """Of one of the three axes that routes work in."""
    return f"grid{axis}"


def describe(window: Sequence[Axis], operands: Operands) -> str:
    parts = [f"window {'x'.join(str(x.kernel_size) for x in window)}"]
    parts += sorted({x.boundary for x in window} - {"shift"})
    parts += [name for name in ("key_mask", "mask", "bias") if name in operands]
    return ", ".join(parts + ["dropout"] * ("query_seeds" in operands))


@dataclasses.dataclass(frozen=True)
class Neighborhood(Operation):
    axes: tuple[Any, ...]  # three: Axis, or ShardAxis where the grid is split
    rank: int
    machine: Machine
    dropout_rate: float = 0.0

    broadcasts = ("bias", "mask")

    def labels(self, name: str) -> Labels:
        whole = (None,) * self.rank
        grid: Labels = tuple(map(grid_label, range(3 - self.rank, 3)))
        if self.named and self.route == "cudnn":
            grid = whole
        table: dict[str, Labels] = {
            "query": ("batch", *grid, "heads", None),
            "key": ("batch", *grid, "kv_heads", None),
            "value": ("batch", *grid, "kv_heads", None),
            "additional_keys": ("batch", None, "kv_heads", None),
            "additional_values": ("batch", None, "kv_heads", None),
            "rpb": ("heads", *whole),
            "key_mask": ("batch", *grid),
            "mask": ("batch", *grid, "heads", *whole),
            "bias": ("batch", *grid, "heads", *whole),
            "query_seeds": ("batch", *grid, "heads"),
            "key_seeds": ("batch", *grid),
            "additional_seeds": ("batch", None),
            "scale": (),
        }
        return table[name]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return decomposed.attend(
            *self.without_scale(operands), self.axes, self.precision, self.dropout_rate
        )

    def kernels(self, platform: str, operands: Operands) -> KernelPair | str:
        if self.route == "cudnn":
            if platform == "cuda" and all(isinstance(x, Axis) for x in self.axes):
                return as_dense.kernels(operands, self.scale, self.axes)
            if self.named:
                return "cuDNN needs an NVIDIA GPU and the whole grid"
        return fused.kernels(
            platform, operands, self.scale, self.axes, self.machine, self.dropout_rate
        )

    def exchange(self, operands: Operands, split: Split) -> Operands:
        # One axis after another, which also brings the corners.
        operands = dict(operands)
        for a, name in itertools.product(range(3), _ON_THE_KEYS_GRID):
            if name in operands and (mesh_axes := split.get(grid_label(a))):
                x = operands[name]
                axis = x.ndim - len(self.labels(name)) + self.labels(name).index(grid_label(a))
                operands[name] = halo.with_halo(x, axis, self.axes[a], mesh_axes)
        return operands

    def on_shards(self, split: Split) -> tuple[Sequence[Operation], Array | int]:
        options = []
        own: Array | int = 0
        for a, axis in enumerate(self.axes):
            kinds = [axis]
            if mesh_axes := split.get(grid_label(a)):
                shards = halo.shard_axes(axis, jax.lax.axis_size(mesh_axes))
                kinds = list(dict.fromkeys(shards))
                numbers = jnp.array([kinds.index(shard) for shard in shards])
                own = own * len(kinds) + numbers[jax.lax.axis_index(mesh_axes)]
            options.append(kinds)
        return [dataclasses.replace(self, axes=axes) for axes in itertools.product(*options)], own
