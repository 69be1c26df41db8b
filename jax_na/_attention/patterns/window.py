"""The pattern of neighborhood attention: a sliding window on a grid of up to three axes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.functions.names import KEY_VALUES, OWNERS, QUERY_VALUES
from jax_na._attention.patterns import halo
from jax_na._attention.patterns.axes import Axis, queries_of_a_key, three_axes, wraps
from jax_na._attention.patterns.pattern import Pattern
from jax_na._transform.operation import Labels, Operands, Split
from jax_na._transform.packing import PACKED

_GRID_LABELS = ("grid0", "grid1", "grid2")
ON_THE_KEYS_GRID = ("key", "value", "key_mask", "key_seeds", *KEY_VALUES)
PER_SLOT = ("slot_bias", "slot_mask")
OF_EACH_QUERY = ("query", "query_seeds", *PER_SLOT, *QUERY_VALUES)
_ARGUMENTS = {
    PACKED: "packed",
    "grid_lengths": "grid_lengths",
    "key_mask": "key_mask",
    "slot_mask": "mask",
    "slot_bias": "bias",
    "query_seeds": "dropout",
}


@dataclasses.dataclass(frozen=True)
class Window(Pattern):
    """Besides its window, each query sees all of "additional_keys", if that operand is there."""

    axes: tuple[Any, ...]  # three: an Axis, a ShardAxis for a run of the queries, or a FineAxis
    rank: int  # the arrays have only the last so many of those
    mesh_axes: tuple[tuple[Any, ...], ...] = ()  # of the caller's shard_map, for each grid axis
    may_be_split: bool = True

    @classmethod
    def of(cls, axes: tuple[Any, ...], mesh_axes: Sequence[tuple[Any, ...]] = ()) -> Self:
        # Any dilation from the length on leaves each token alone in its group.
        own = (
            dataclasses.replace(x, dilation=min(x.dilation, x.length)) if isinstance(x, Axis) else x
            for x in axes
        )
        return cls(three_axes(tuple(own)), len(axes), tuple(mesh_axes))

    @property
    def token_labels(self) -> Labels:
        both = zip(_GRID_LABELS[-self.rank :], self.axes[-self.rank :], strict=True)
        return tuple(
            x if self.may_be_split and isinstance(axis, Axis) else None for x, axis in both
        )

    def describe(self, operands: Operands) -> list[str]:
        axes = [x.whole for x in self.axes[-self.rank :]]
        size = f"window {'x'.join(str(x.kernel_size) for x in axes)}"
        given = (word for name, word in _ARGUMENTS.items() if name in operands)
        keys = operands["key"].shape[1:-2]
        other_grid = [f"{'x'.join(map(str, keys))} keys"] * (keys != operands["query"].shape[1:-2])
        borders = sorted({x.boundary for x in axes} - {"shift"})
        blocks = ["block-causal"] * any(x.is_causal == "block" for x in axes)
        return [*other_grid, size, *borders, *blocks, *given]

    @property
    def manual_split(self) -> Split:
        both = zip(_GRID_LABELS[-self.rank :], self.mesh_axes, strict=False)
        return {label: names for label, names in both if names}

    def can_share(self, name: str) -> bool:
        return name in PER_SLOT or name in OWNERS

    def exchange(self, operands: Operands, split: Split) -> Operands:
        # One axis after another, which also brings the corners.
        operands = dict(operands)
        for a, name in itertools.product(range(3), ON_THE_KEYS_GRID):
            if name in operands and (mesh_axes := split.get(_GRID_LABELS[a])):
                x = operands[name]
                axis = x.ndim - 3 + a - 2 * (name not in ("key_mask", "key_seeds"))
                operands[name] = halo.with_halo(x, axis, self.axes[a], mesh_axes)
        return operands

    def on_shards(self, split: Split) -> tuple[Sequence[Self], jax.Array | int]:
        options = []
        own: jax.Array | int = 0
        for label, axis in zip(_GRID_LABELS, self.axes, strict=True):
            kinds = [axis]
            if mesh_axes := split.get(label):
                shards = halo.shard_axes(axis, jax.lax.axis_size(mesh_axes))
                kinds = list(dict.fromkeys(shards))
                numbers = jnp.array([kinds.index(shard) for shard in shards])
                own = own * len(kinds) + numbers[jax.lax.axis_index(mesh_axes)]
            options.append(kinds)
        return [dataclasses.replace(self, axes=axes) for axes in itertools.product(*options)], own

    @property
    def ratios(self) -> list[int]:
        """The queries for each key along each grid axis. It is empty unless some axis is fine."""
        ratios = [queries_of_a_key(x) for x in self.axes[-self.rank :]]
        return ratios if max(ratios) > 1 else []

    @property
    def is_whole(self) -> bool:
        """Whether one device has the whole grid."""
        return not self.manual_split and all(isinstance(x, Axis) for x in self.axes)

    def unwrapped(self, operands: Operands) -> tuple[Self, Operands]:
        """Returns the same call, in which no window that goes all the way round its axis wraps.

        Every query sees its whole dilation group either way, and only the rpb's index differs. A
        wrapped halo would hold each key nearly twice along that axis.
        """
        if operands.keys() & PER_SLOT:
            return self, operands  # their slots are in the wrapped order
        operands, axes = dict(operands), list(self.axes)
        for a, axis in enumerate(self.axes):
            size = axis.whole.kernel_size
            if not wraps(axis) or axis.stride > 1 or axis.length != size * axis.dilation:
                continue
            axes[a] = dataclasses.replace(axis, boundary="shift")
            if "rpb" in operands and size > 1:
                offsets = (np.arange(1 - size, size) + size // 2) % size - size // 2
                operands["rpb"] = operands["rpb"].take(offsets + axis.rpb_origin, a - 3)
        return dataclasses.replace(self, axes=tuple(axes)), operands
