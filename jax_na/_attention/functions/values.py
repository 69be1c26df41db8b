"""Computes the values that a function needs of each query, key and head, or of their distance."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.functions import nodes
from jax_na._attention.functions.evaluation import evaluate
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.functions.nodes import BATCH, HEAD, Node
from jax_na._attention.functions.split import Coordinates, Split
from jax_na._transform.operation import Operands

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Domain:
    """The pairs of a call, on which a function is evaluated."""

    batch: int
    heads: int
    queries: tuple[int, ...]  # grids
    keys: tuple[int, ...]
    coordinates: Coordinates
    mesh_axes: tuple[tuple[Any, ...], ...]  # that split each axis in the caller's shard_map

    def values(self, split: Split, arrays: Operands) -> Operands:
        """Returns the operands that `names.py` describes."""
        found = {}
        for name, node in split.values:
            owner = OWNERS[name]
            grid = {"query": self.queries, "key": self.keys, "head": ()}[owner]
            if node.is_pairwise:
                x = self.at_differences(node, arrays, self.coordinates.differences(node))
            else:
                axes = self.coordinates.queries if owner == "query" else self.coordinates.keys
                x = self.on_axes(node, arrays, [BATCH, *axes[: len(grid)], HEAD])
            leading = x.shape[0], *grid, x.shape[1 + len(grid)]
            x = jnp.broadcast_to(x, (*leading, *x.shape[len(leading) :]))
            found[name] = x.reshape(*leading, -1)
        return found

    def at_differences(self, node: Node, arrays: Operands, differences: Sequence[range]) -> Array:
        """Returns [batch or 1, heads or 1, *differences], for a node that `is_relative`."""
        depth = 2 + len(differences)
        at = {q: jnp.zeros((1,) * depth, jnp.int32) for q in self.coordinates.queries}
        for a, (k, own) in enumerate(zip(self.coordinates.keys, differences, strict=True)):
            at[k] = own.start + own.step * _counting(len(own), 2 + a, depth)
        x = self.on_axes(node, arrays, [BATCH, HEAD, *[None] * len(differences)], at)
        return jnp.broadcast_to(x, (*x.shape[:2], *map(len, differences)))

    def on_axes(
        self,
        node: Node,
        arrays: Operands,
        axes: Sequence[Node | str | None],
        at: Mapping[Node, Array] | None = None,
    ) -> Array:
        """Evaluates with each listed index along an axis of its own, and any others as in `at`."""
        inputs, depth = nodes.inputs_of(node), len(axes)
        given = {
            x: jnp.expand_dims(arrays[n], range(depth)) for n, x in inputs.items() if n in arrays
        }
        sizes = {inputs.get(BATCH): self.batch, inputs.get(HEAD): self.heads}
        splits: dict[Node, tuple[Any, ...]] = {}
        for own, grid in zip(self.coordinates, (self.queries, self.keys), strict=True):
            sizes |= dict(zip(own, grid, strict=True))
            splits |= dict(zip(own, self.mesh_axes, strict=False))
        counting = {}
        for axis, name in enumerate(axes):
            if index := inputs.get(name) if isinstance(name, str) else name:
                given[index] = _counting(sizes[index], axis, depth)
                if mesh_axes := splits.get(index):
                    given[index] += jax.lax.axis_index(mesh_axes) * sizes[index]
                else:
                    counting[index] = axis
        return evaluate([node], given | dict(at or {}), depth, counting)[0]


def _counting(size: int, axis: int, depth: int) -> Array:
    shape = [size if a == axis else 1 for a in range(depth)]
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)
