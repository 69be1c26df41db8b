"""Works out at run time which columns each row of a band sees: csrc/attention/ranges.h."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.patterns.axes import LONGEST_RUN
from jax_na._attention.patterns.band import BAND_TERMS, FAR, SEGMENTS, Band
from jax_na._transform.operation import Operands

Array = jax.Array

_SLOTS_FOR_A_COLUMN = 2


def needs_ranges(operands: Operands, band: Band) -> bool:
    """Whether the band is known only at run time. Otherwise it is planned like a window."""
    if operands.keys() & BAND_TERMS:
        return True
    is_square = operands["query"].shape[1] == operands["key"].shape[1]
    return not band.is_full and (band.may_be_empty or not is_square)


def of_rows(operands: Operands, band: Band, rows_are_keys: bool) -> Operands:
    """Returns the fields "ranges" and "column_segments" of `Inputs`."""
    order = -1 if rows_are_keys else 1
    own, other = ("query", "key")[::order]
    left, right = band.sides(operands)[::order]
    (batch, rows), columns = operands[own].shape[:2], operands[other].shape[1]
    row = jnp.arange(rows, dtype=jnp.int32)[None]

    start = jnp.maximum(row - (FAR if left is None else left), 0)
    end = jnp.minimum(row + (FAR if right is None else right) + 1, columns)
    if (lengths := operands.get(f"{other}_lengths")) is not None:
        end = jnp.minimum(end, lengths[:, None])
    if (lengths := operands.get(f"{own}_lengths")) is not None:
        end = jnp.where(row < lengths[:, None], end, 0)
    found, segment, is_mixed = {}, jnp.int32(0), jnp.bool_(False)
    if SEGMENTS[0] in operands:
        segment, of_columns = _in_32_bits(*(operands[name] for name in SEGMENTS))[::order]
        first, last, is_mixed = jax.vmap(_hulls)(segment, of_columns)
        start, end = jnp.maximum(start, first), jnp.minimum(end, last)
        found["column_segments"] = of_columns
    fields = *tidied(start, end, columns), segment, is_mixed.astype(jnp.int32)
    return found | {"ranges": jnp.stack([jnp.broadcast_to(x, (batch, rows)) for x in fields], -1)}


def tidied(start: Array, end: Array, columns: int) -> tuple[Array, Array]:
    """Writes each empty range as (columns, 0), the form that the kernels expect."""
    return jnp.where(start < end, start, columns), jnp.where(start < end, end, 0)


def longest_detours(of_queries: Array, of_keys: Array) -> Array:
    """Returns for each tile of queries its widest range that holds other segments' keys too."""
    first, last, is_mixed = jax.vmap(_hulls)(*_in_32_bits(of_queries, of_keys))
    widths = jnp.where(is_mixed, last - first, 0)
    tile = 1, LONGEST_RUN
    return jnp.asarray(jax.lax.reduce_window(widths, 0, jax.lax.max, tile, tile, "SAME"))


def _hulls(of_rows: Array, of_columns: Array) -> tuple[Array, Array, Array]:
    """Returns for each row a range with its segment's columns, and whether that may hold others.

    Each run of columns enters two hash tables under its id, which is far cheaper than sorting. A
    slot with one run is exact. Several runs, of one id or of ids that collide, share their hull.
    """
    size = _SLOTS_FOR_A_COLUMN * len(of_columns) + 1
    index = jnp.arange(len(of_columns), dtype=jnp.int32)
    changes = of_columns[1:] != of_columns[:-1]
    opens, closes = (jnp.pad(changes, ends, constant_values=True) for ends in ((1, 0), (0, 1)))

    def slots(ids: Array) -> Array:
        ids = ids.astype(jnp.uint32)
        return jnp.stack([ids % size, ids % (size + 1) + size]).astype(jnp.int32)

    # Each slot keeps the least of each of these.
    empty = jnp.iinfo(jnp.int32).max
    entries = jnp.stack([index, jnp.where(opens, -index, empty), -index - 1, of_columns], -1)
    table = jnp.full((2 * size + 1, 4), empty, jnp.int32)
    places = jnp.where((opens | closes)[None], slots(of_columns), len(table))
    table = table.at[places].min(entries[None], mode="drop")
    found = table.at[slots(of_rows)].get(mode="promise_in_bounds")
    first, last_opening, end, least_id = jnp.unstack(found, axis=-1)
    is_mixed = first < -last_opening
    end = jnp.where(is_mixed | (least_id == of_rows[None]), -end, 0)
    return first.max(0), end.min(0), is_mixed.all(0)


def _in_32_bits(of_queries: Array, of_keys: Array) -> Any:
    """Wider ids are replaced by their ranks."""
    if of_queries.dtype == jnp.int32:
        return of_queries, of_keys
    known = jnp.sort(jnp.concatenate([of_queries, of_keys], 1))
    return tuple(
        jax.vmap(jnp.searchsorted)(known, x).astype(jnp.int32) for x in (of_queries, of_keys)
    )
