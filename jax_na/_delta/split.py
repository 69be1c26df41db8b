"""Splits sequences into runs that go side by side, on one card or on the shards of a mesh.

A run takes the state `S` that enters it to `A @ S + B`, and the gradient `D` of the state that
leaves it back to `A.T @ D + C`. Each run finds its map alone, a scan over the maps gives the states
between the runs, and then each run goes again from its true state.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import where_rows
from jax_na._delta.cuda import Launcher, Mode
from jax_na._delta.packing import CHUNK
from jax_na._delta.records import SCAN_CHANNELS
from jax_na._transform.operation import Operands, Parts

Array = jax.Array
Maps = tuple[Array, Array]  # [batch, runs, heads, key_dim, key_dim or value_dim]
MeshAxes = tuple[Any, ...]

# A split goes over each token three times, and every run costs a map and its products.
_FEWEST_RUNS, _FEWEST_CHUNKS_IN_A_RUN = 4, 8
_FEWEST_CHUNKS_SAVED = 64  # which take as long as the scan over the maps


def entering(maps: Maps, first: Array, mesh_axes: MeshAxes, reverse: bool = False) -> Array:
    """Returns the state that enters each of this shard's runs, given the sequence's first."""

    def compose(earlier: Maps, later: Maps) -> Maps:
        return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]

    a, b = jax.lax.associative_scan(compose, maps, reverse, axis=1)
    if mesh_axes:
        own = a[:, 0 if reverse else -1], b[:, 0 if reverse else -1]
        of_shards = entering(jax.lax.all_gather(own, mesh_axes, axis=1), first, (), reverse)
        first = jax.lax.dynamic_slice_in_dim(of_shards, jax.lax.axis_index(mesh_axes), 1, 1)
    others = slice(1, None) if reverse else slice(-1)
    leaving = a[:, others] @ first + b[:, others]
    return jnp.concatenate([leaving, first] if reverse else [first, leaving], 1)


def _entering_in_turn(maps: Maps, forgets: Array, first: Array, mesh_axes: MeshAxes) -> Array:
    """Like `entering` with one run on each shard. No NaN passes a shard that `forgets`."""
    own = jax.lax.axis_index(mesh_axes)
    is_own = jnp.arange(jax.lax.axis_size(mesh_axes), dtype=own.dtype) == own

    def gather(x: Array) -> Array:
        # jax 0.11.2 cannot differentiate `all_gather` while some axes of a mesh stay explicit.
        return jnp.asarray(jax.lax.psum(where_rows(is_own, x[None], 0), mesh_axes))

    def through_shard(state: Array, shard: tuple[Array, ...]) -> tuple[Array, Array]:
        a, b, forgets = shard
        kept = where_rows(forgets == 0, state, 0)
        return jnp.matmul(a, kept, precision="highest") + b, state

    shards = tuple(map(gather, (*maps, forgets.astype(jnp.int32))))
    return jax.lax.scan(through_shard, first, shards)[1][own]


def _on_shard(x: Array, number: int, mesh_axes: MeshAxes) -> Array:
    """Returns `x` on one shard and zeros on the others, so that their sum is that shard's."""
    if not mesh_axes:
        return x
    return jnp.where(jax.lax.axis_index(mesh_axes) == number % jax.lax.axis_size(mesh_axes), x, 0)


def parts(mesh_axes: MeshAxes) -> Parts:
    """The last shard has the final state, and the others zeros in its place."""
    return Parts(lambda own: own | {"aux": jax.lax.psum(own["aux"], mesh_axes)}, lambda *_: {})


def reference(
    rule: Callable[[Operands], tuple[Array, Array]], operands: Operands, mesh_axes: MeshAxes
) -> tuple[Array, Array]:
    """Computes a shard's part with a `rule` in plain jnp. More state columns give its `A`."""
    value, state = operands["value"], operands["state"]
    key_dim = state.shape[-2]
    identity = jnp.broadcast_to(jnp.eye(key_dim, dtype=state.dtype), (*state.shape[:-1], key_dim))
    widened = {
        "value": jnp.pad(value, [(0, 0)] * 3 + [(key_dim, 0)]),
        "state": jnp.concatenate([identity, jnp.zeros_like(state)], -1),
    }
    a, b = jnp.split(rule(operands | widened)[1], [key_dim], -1)
    forgets = (operands["g"] == -jnp.inf).all(-1).any(1, keepdims=True)
    out, final = rule(operands | {"state": _entering_in_turn((a, b), forgets, state, mesh_axes)})
    return out, _on_shard(final, -1, mesh_axes)


@dataclasses.dataclass(frozen=True)
class SplitLauncher(Launcher):
    """Splits what would leave the card idle, and continues the shards before this one."""

    mesh_axes: MeshAxes

    def forward(self, operands: Operands, results: Any) -> tuple[Array, Array]:
        if self.mode is not Mode.CHUNKED or not (runs := self._in_runs(operands)):
            return super().forward(operands, results)
        runs = self.with_terms(runs)
        a, b, _ = self.maps(runs)
        states = entering((a, b), operands["state"], self.mesh_axes)
        out, final = super().forward(runs | {"state": states}, results)
        return out, _on_shard(final[:, -1:], -1, self.mesh_axes)

    def backward(
        self,
        operands: Operands,
        out: Array,
        final: Array,
        d_out: Array,
        d_final: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        if not (runs := self._in_runs(operands)):
            return super().backward(operands, out, final, d_out, d_final, wanted)
        runs = self.with_terms(runs)
        a, b, c = self.maps(runs, d_out)
        states = entering((a, b), operands["state"], self.mesh_axes)
        last = jnp.zeros_like(operands["state"]) if d_final is None else d_final
        d_states = entering((a.mT, c), last, self.mesh_axes, reverse=True)
        found = super().backward(runs | {"state": states}, out, final, d_out, d_states, wanted)
        return found | {"state": _on_shard(found["state"][:, :1], 0, self.mesh_axes)}

    def _in_runs(self, operands: Operands) -> Operands | None:
        """Returns the operands with each run as a packed sequence, or None if nothing is split."""
        batch, length, heads, value_dim = operands["value"].shape
        chunks, blocks = -(-length // CHUNK), batch * heads * -(-value_dim // SCAN_CHANNELS)
        count = min(self.card.processors // blocks, chunks // _FEWEST_CHUNKS_IN_A_RUN)
        pays = count >= _FEWEST_RUNS and chunks - 2 * chunks // count >= _FEWEST_CHUNKS_SAVED
        if "offsets" in operands or not pays:
            return operands if self.mesh_axes else None
        offsets = np.minimum(np.arange(count + 1) * chunks // count * CHUNK, length)
        return operands | {
            "offsets": jnp.broadcast_to(offsets.astype(np.int32), (batch, count + 1)),
            "state": jnp.zeros_like(
                operands["state"], shape=(batch, count, *operands["state"].shape[2:])
            ),
        }
