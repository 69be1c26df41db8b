"""Where the queries lie on the keys' grid: checks `query_offset` and `queries_per_key`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import clipped_to_int32, integer_array, is_traced
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.patterns.crops import Roll
from jax_na._attention.placed import Place
from jax_na._ops.grid_arguments import positive_integers
from jax_na._ops.neighborhood_arguments import LONGEST_AXIS
from jax_na._transform.operation import Operands

FURTHEST = 2**29  # of a traced offset, so that positions fit int32


@dataclasses.dataclass(frozen=True)
class RollingOffset:
    """An entry of `query_offset` with which a layer says that its cache rolls."""

    first: jax.Array | int
    roll: Roll


def checked_places(
    operands: Operands,
    axes: Sequence[Axis],
    mesh_axes: Sequence[tuple[Any, ...]],
    query_offset: Any,
    queries_per_key: Any,
) -> list[Place]:
    """Returns one offset for each grid axis."""
    query, key, rank, found = operands["query"], operands["key"], len(axes), []
    ratios = positive_integers(
        "queries_per_key", 1 if queries_per_key is None else queries_per_key, rank
    )
    offsets = (
        [None] * rank
        if query_offset is None
        else offsets_by_axis("query_offset", query_offset, rank)
    )
    for a, (axis, ratio, offset) in enumerate(zip(axes, ratios, offsets, strict=True)):
        queries, keys = query.shape[1 + a], key.shape[1 + a]
        sizes = f"grid axis {a} has {queries} queries and {keys} keys"
        if keys * ratio > LONGEST_AXIS:
            raise ValueError(f"{sizes}; with queries_per_key {ratio} it passes the limit of 2^28.")
        if offset is None and queries != keys * ratio:
            raise ValueError(
                f"{sizes}, but queries_per_key is {ratio} there, which needs {keys * ratio} "
                "queries. For a part of those, pass query_offset too."
            )
        if isinstance(offset, RollingOffset):
            found.append(Place(offset.first, roll=offset.roll))
            continue
        has_whole_blocks = axis.stride == 1 or queries % (axis.stride * axis.dilation) == 0
        can_move = bool(axis.is_causal and has_whole_blocks and queries > 0)
        can_move &= ratio == 1 and not mesh_axes[a]
        if can_move and axis.stride > 1 and offset is not None and not is_traced(offset):
            can_move = bool(np.all(axis.starts_block(np.asarray(offset))))
        first = 0 if offset is None else _checked_offset(offset, can_move, query.shape[0], sizes)
        if isinstance(first, int) and not 0 <= first < first + queries <= keys * ratio:
            raise ValueError(
                f"{sizes}; with query_offset {first} the queries must be at least one, and lie "
                f"within positions 0 to {keys * ratio - 1}."
            )
        if mesh_axes[a] and queries != keys * ratio:
            raise ValueError(
                f"{sizes}, and grid_axis_names splits it. Only a whole axis takes a query_offset."
            )
        if can_move and isinstance(first, int) and queries != keys and not is_traced(operands):
            first = jnp.int32(first)  # or an eager loop would compile at every position
        found.append(Place(first, ratio))
    return found


def offsets_by_axis(name: str, value: Any, rank: int) -> list[Any]:
    """In one dimension an array has an offset for each batch item, and otherwise for each axis."""
    if not isinstance(value, tuple | list) and (rank == 1 or np.ndim(value) == 0):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} has {len(value)} entries, but the grid has {rank} axes; pass one "
            "integer, or one for each axis. An axis's offsets for each batch item go in an array."
        )
    return list(value)


def _checked_offset(offset: Any, can_move: bool, batch: int, sizes: str) -> int | jax.Array:
    if isinstance(offset, int | np.integer) and not isinstance(offset, bool):
        return int(offset)
    if not isinstance(offset, jax.Array | np.ndarray | list | tuple):
        raise TypeError(f"query_offset has the entry {offset!r}; pass integers.")
    array = integer_array("query_offset", offset)
    if array.ndim:
        array = broadcast_checked(
            "query_offset", array, "a scalar or [batch] on one axis", (batch,)
        )
    if can_move:
        return clipped_to_int32(array, FURTHEST)
    if array.ndim or isinstance(offset, jax.core.Tracer):
        raise ValueError(
            f"{sizes}, and its query_offset is traced or differs between batch items. Only a "
            "causal axis that is not split takes that, with one query for each key, and with whole "
            "blocks of queries if it has a stride; "
            "give the others Python integers, as in query_offset=(position, 0, 0)."
        )
    return int(offset)  # type: ignore[arg-type]
