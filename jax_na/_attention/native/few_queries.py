"""A few queries against many keys, forward: as given, they would leave most of a card idle.

The query heads that share a key head become rows of one head, so that each key is read once. The
rows are then repeated, and each repeat takes a share of the keys that are visible at run time.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_na._attention import parts
from jax_na._attention.native.launcher import Launcher
from jax_na._attention.native.ranges import tidied
from jax_na._attention.patterns.axes import LONGEST_RUN, Axis, RangeAxis
from jax_na._attention.patterns.band import PER_PAIR
from jax_na._attention.results import Results
from jax_na._attention.sinks import with_sink_part
from jax_na._runtime.custom_call import next_power_of_two, round_up
from jax_na._transform.operation import AUX_REMAINDER, Operands

Array = jax.Array

_FEWEST_KEYS, _MOST_KEYS = 256, 4096  # of a share, in a full cache
_STEP = 128  # shares hold whole boxes


class Fold(NamedTuple):
    run: int  # rows of a tile
    rows: int  # of a share, in whole tiles
    shares: int


def are_few(operands: Operands) -> bool:
    return bool(operands["key"].shape[1] >= max(4 * operands["query"].shape[1], _FEWEST_KEYS))


def choose_fold(operands: Operands, tiles_at_once: int) -> Fold | None:
    """Returns None if the call is better left as it is."""
    batch, queries, heads, _ = operands["query"].shape
    _, keys, kv_heads, _ = operands["key"].shape
    differs_by_head = heads > kv_heads and "scale" in operands and operands["scale"].size > 1
    if not are_few(operands) or differs_by_head:
        return None
    if operands.keys() & {"query_seeds", *PER_PAIR}:
        return None
    rows = queries * heads // kv_heads
    run = min(max(next_power_of_two(rows), 16), LONGEST_RUN)
    shares = tiles_at_once // (batch * kv_heads * -(-rows // run))
    if rows <= run:  # so that one long item among short ones does not decide the time
        shares = max(shares, -(-keys // _MOST_KEYS))
    shares = max(min(shares, keys // _FEWEST_KEYS), 1)
    helps = shares > 1 or (heads > kv_heads and queries < LONGEST_RUN)
    return Fold(run, round_up(rows, run), shares) if helps else None


def forward(launcher: Launcher, fold: Fold, results: Collection[str]) -> Results:
    """Runs the forward pass of a launcher that has ranges, with its queries folded."""
    inputs, batch, queries = launcher.inputs, launcher.batch, launcher.queries
    (heads, kv_heads), keys = launcher.heads[:2], launcher.axes[2].key_length
    members = heads // kv_heads
    assert inputs.ranges is not None

    def for_each_share(x: Array) -> Array:
        """Repeats [batch, queries * members, ...]. Spare rows repeat the last, to stay finite."""
        spare = [(0, 0), (0, fold.rows - x.shape[1])] + [(0, 0)] * (x.ndim - 2)
        return jnp.repeat(jnp.pad(x, spare, "edge")[:, None], fold.shares, 1)

    def of_each_head(x: Array) -> Array:
        """Turns the folded results into [batch, shares, queries, heads, ...]."""
        x = x.reshape(batch, fold.shares, fold.rows, *x.shape[1:])[:, :, : queries * members]
        x = x.reshape(batch, fold.shares, queries, members, *x.shape[3:]).swapaxes(3, 4)
        return x.reshape(batch, fold.shares, queries, heads, *x.shape[5:])

    query = inputs.query.reshape(batch, queries, kv_heads, members, -1).swapaxes(2, 3)
    query = for_each_share(query.reshape(batch, queries * members, kv_heads, -1))
    ranges = _within_key_mask(inputs.ranges, inputs.key_codes, keys)
    ranges = _in_shares(for_each_share(jnp.repeat(ranges, members, 1)), ranges, keys)
    folded = dataclasses.replace(
        launcher,
        axes=(Axis(), Axis(), RangeAxis(fold.shares * fold.rows, keys, run=fold.run)),
        inputs=inputs._replace(query=jax.lax.collapse(query, 0, 3), ranges=ranges, sinks=None),
    )
    shares = jax.tree.map(of_each_head, folded.forward({*results, "aux", AUX_REMAINDER}).widened())
    top = shares.lse.max(1)
    out, total = (x.sum(1) for x in parts.shifted_sums(shares, top[:, None]))
    found = (
        parts.normalized(out, total, top)
        if fold.shares > 1
        else jax.tree.map(lambda x: x[:, 0], shares)
    )
    if inputs.sinks is not None:
        found = with_sink_part(found, inputs.sinks)
    return Results(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)).rounded(query.dtype)


def _within_key_mask(ranges: Array, codes: Array | None, keys: int) -> Array:
    """Narrows the ranges to the hull of the visible keys, so that the shares divide those."""
    if codes is None:
        return ranges
    first, until = hull_of(codes.reshape(-1, 1, keys) != 0)
    start, end, *rest = jnp.unstack(ranges, axis=-1)
    return jnp.stack([*tidied(jnp.maximum(start, first), jnp.minimum(end, until), keys), *rest], -1)


def hull_of(visible: Array) -> tuple[Array, Array]:
    """Returns the first True along the last axis, and the end of the last."""
    index = jax.lax.broadcasted_iota(jnp.int32, visible.shape, visible.ndim - 1)
    return jnp.where(visible, index, visible.shape[-1]).min(-1), jnp.where(
        visible, index + 1, 0
    ).max(-1)


def _in_shares(repeated: Array, ranges: Array, keys: int) -> Array:
    """Cuts `repeated` [batch, shares, rows, 4] into equal shares of the hull of each item."""
    batch, shares = repeated.shape[:2]
    first, last = ranges[..., 0].min(1)[:, None, None], ranges[..., 1].max(1)[:, None, None]
    size = -(jnp.minimum(first - last, 0) // (shares * _STEP)) * _STEP
    until = last - size * jnp.arange(shares, dtype=jnp.int32)[None, :, None]
    start, end, *rest = jnp.unstack(repeated, axis=-1)
    own = tidied(jnp.maximum(start, until - size), jnp.minimum(end, until), keys)
    return jnp.stack([*own, *rest], -1).reshape(batch, -1, 4)
