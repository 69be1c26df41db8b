"""Passes a band's keys round the devices that share its sequence, one shard's keys at a time."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import parts, zigzag
from jax_na._attention.functions.names import QUERY_VALUES
from jax_na._attention.patterns.sequence import OF_KEYS, Ring, moved
from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS, RowSums
from jax_na._attention.sinks import sink_weights, without_sinks
from jax_na._runtime.custom_call import varying_like
from jax_na._transform.operation import (
    AUX_REMAINDER,
    REMAINDER,
    RESULTS,
    WITH_EXACT_AUX,
    WITHOUT_HINT,
    KernelPair,
    Operands,
    Tangent,
    among,
)
from jax_na._transform.shards import permuted

Array = jax.Array
MeshAxes = tuple[Any, ...]
Sums = dict[str, Any]  # trees of arrays, by the names below or those of parameters

_FIRST = "first_key"  # the position of the keys that a device holds, which travels with them
_TRAVELLING = {*OF_KEYS, *(f"t_{name}" for name in OF_KEYS)}
_GIVEN = ("out", "aux", "d_out", "d_aux")
_OF_QUERIES = {"query", "query_segments", "query_seeds", *QUERY_VALUES}
_OF_QUERIES |= {*(f"t_{name}" for name in _OF_QUERIES), *_GIVEN, *RESULTS, ROW_SUMS}


def kernels_round(ring: Ring, kernels: KernelPair) -> KernelPair:
    """Wraps kernels in ring attention.

    Each step's backward uses the global output and LSE. The caller adds the sinks.
    """

    def forward(operands: Operands, results: Collection[str]) -> Results:
        def visit(sums: Sums, own: Operands) -> Sums:
            part = kernels.forward(own, {*results, *WITH_EXACT_AUX}).widened()
            return {"out": parts.with_part(sums["out"], part)}

        whole: Results = _go_round(ring, operands, visit, {"out": _no_keys(operands)})["out"]
        return whole.rounded(operands["query"].dtype)

    def backward(operands: Operands, *given: Any) -> Operands:
        wanted: Sequence[str] = given[-1]

        def visit(sums: Sums, own: Operands) -> Sums:
            results: Any = *map(own.get, _GIVEN), wanted
            found = kernels.backward(among(own, operands), *results)
            return dict(jax.tree.map(lambda x, y: x + y.astype(x.dtype), sums, among(found, sums)))

        names = [name for name in wanted if name != ROW_SUMS]
        start: dict[str, Any] = {n: jnp.zeros(operands[n].shape, jnp.float32) for n in names}
        if ROW_SUMS in wanted:
            start[ROW_SUMS] = RowSums.of_no_keys(operands["query"])
        present = {name: x for name, x in zip(_GIVEN, given, strict=False) if x is not None}
        sums = _go_round(ring, operands | present, visit, start)
        return dict(sums | {name: sums[name].astype(operands[name].dtype) for name in names})

    return KernelPair(forward, backward)


def tangent_round(ring: Ring, forward: Callable[..., Results], kernel: Tangent) -> Tangent:
    """Wraps a tangent kernel in ring attention.

    Each step starts from its own forward. With the global output, what the keys have in common
    would cancel only between the steps' rounded results.
    """

    def tangent(
        operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        results = WITHOUT_HINT if REMAINDER in operands else WITH_EXACT_AUX

        def visit(sums: Sums, own: Operands) -> Sums:
            present = without_sinks({name: own[name] for name in operands if name not in RESULTS})
            part = forward(present, results)
            present |= dict(zip(results[2:], part[2:], strict=False))
            changes = {name: own[f"t_{name}"] for name in tangents}
            t_out, t_lse = kernel(present, part.out, part.lse, changes)
            weight = parts.weight_of(
                part.lse, own["aux"], part.lse_remainder - own.get(AUX_REMAINDER, 0)
            )
            moved = parts.weighted(t_out, weight) + parts.weighted(part.out, weight * t_lse)
            terms = moved, weight * t_lse, parts.weighted(part.out, weight), weight
            return {"out": jax.tree.map(jnp.add, sums["out"], terms)}

        both = operands | {"aux": lse} | {f"t_{name}": x for name, x in tangents.items()}
        zeros = (jnp.zeros(out.shape, jnp.float32), jnp.zeros(lse.shape, jnp.float32)) * 2
        moved, t_lse, mean, total = _go_round(ring, both, visit, {"out": zeros})["out"]
        total += sink_weights(operands["sinks"], lse) if "sinks" in operands else 0
        t_lse /= jnp.where(total == 0, 1, total)
        return (moved - parts.weighted(mean, t_lse)).astype(out.dtype), t_lse

    return tangent


def reference_round(
    mesh_axes: MeshAxes, attend: Callable[[Operands], tuple[Array, Array]], operands: Operands
) -> tuple[Array, Array]:
    """Ring attention that JAX can differentiate without keeping any step's keys or output.

    Each step fetches its keys straight from their owner, and the sums are linear in its results.
    """
    count, held = jax.lax.axis_size(mesh_axes), _held(mesh_axes, operands)
    fetches = [lambda x, hops=hops: _pass_on(mesh_axes, x, hops) for hops in range(count)]

    @jax.checkpoint
    def part(hop: Array, top: Array) -> tuple[Array, Array, Array]:
        own = _beside(operands, jax.lax.switch(hop, fetches, held))
        if "sinks" in own:
            own["sinks"] = jnp.where(hop == 0, own["sinks"], -jnp.inf)
        out, lse = attend(own)
        top = jnp.maximum(top, jax.lax.stop_gradient(lse))
        weight = parts.weight_of(lse, top)
        return parts.weighted(out, weight), weight, top

    def step(sums: Any, hop: Array) -> tuple[Any, None]:
        out, weight, top = part(hop, sums[2])
        shrink = parts.weight_of(sums[2], top)
        return (parts.weighted(sums[0], shrink) + out, sums[1] * shrink + weight, top), None

    out, top, *_ = _no_keys(operands)
    start = varying_like(operands, (out, jnp.zeros_like(top), top))
    out, lse, *_ = parts.normalized(*jax.lax.scan(step, start, jnp.arange(count))[0])
    return out.astype(operands["query"].dtype), lse


def _go_round(
    ring: Ring, operands: Operands, visit: Callable[[Sums, Operands], Sums], sums: Sums
) -> Sums:
    """Calls `visit` on each shard's keys, while the next are on their way.

    `sums` must start equal for all tokens.
    """
    mesh_axes, share = ring.mesh_axes, operands["key"].shape[1]
    count, device = jax.lax.axis_size(mesh_axes), jax.lax.axis_index(mesh_axes)
    in_pieces = ring.is_causal and share % 2 == 0 and count > 1
    operands, sums = varying_like(operands, (operands, sums))
    if in_pieces:
        operands |= zigzag.traded(among(operands, _OF_QUERIES | _TRAVELLING), mesh_axes)
        meet = jax.jit(functools.partial(_visit_pieces, visit))
        sums = meet(sums, operands, device, *zigzag.at_home(count, device))

    def with_keys(sums: Sums, held: Operands) -> Sums:
        if in_pieces:
            own = {name: held.get(name, x) for name, x in operands.items()}
            for pieces in zigzag.meetings(count, device, held[_FIRST] // share):
                sums = meet(sums, own, device, *pieces)
        else:
            sums = visit(sums, _beside(operands, held))
        # The keys' gradients follow them, and are home after a whole round.
        return sums | _pass_on(mesh_axes, among(sums, _TRAVELLING))

    def step(_: Array, state: tuple[Sums, Operands]) -> tuple[Sums, Operands]:
        return with_keys(*state), _pass_on(mesh_axes, state[1])

    start = varying_like(operands, (sums, _held(mesh_axes, operands)))
    sums = with_keys(*jax.lax.fori_loop(1, count, step, start))
    of_tokens = among(sums, _OF_QUERIES | _TRAVELLING)
    return sums | zigzag.traded(of_tokens, mesh_axes, back=True) if in_pieces else sums


def _visit_pieces(
    visit: Callable[[Sums, Operands], Sums],
    sums: Sums,
    operands: Operands,
    device: Array,
    queries: Array,
    keys: Array,
) -> Sums:
    """Calls `visit` on one piece of queries and one of keys.

    The operands count from the device's own first query.
    """
    half = operands["key"].shape[1] // 2

    def changed(change: Callable[..., Array], *arrays: Sums) -> Sums:
        found = dict(arrays[-1])
        for name in among(found, _OF_QUERIES | _TRAVELLING):
            own = functools.partial(change, piece=keys if name in _TRAVELLING else queries)
            found[name] = jax.tree.map(own, *(x[name] for x in arrays))
        return found

    own = moved(changed(zigzag.piece_of, operands), (queries - 2 * device) * half, keys * half)
    return changed(zigzag.with_piece, sums, visit(changed(zigzag.piece_of, sums), own))


def _held(mesh_axes: MeshAxes, operands: Operands) -> Operands:
    first = jax.lax.axis_index(mesh_axes) * operands["key"].shape[1]
    return {name: x for name, x in operands.items() if name in _TRAVELLING} | {_FIRST: first}


def _beside(operands: Operands, held: Operands) -> Operands:
    return moved({name: held.get(name, x) for name, x in operands.items()}, 0, held[_FIRST])


def _pass_on(mesh_axes: MeshAxes, arrays: Operands, hops: int = 1) -> Operands:
    count = jax.lax.axis_size(mesh_axes)
    pairs = [(device, (device + hops) % count) for device in range(count)]
    return {name: permuted(x, pairs, mesh_axes) if hops else x for name, x in arrays.items()}


def _no_keys(operands: Operands) -> Results:
    query = operands["query"]
    return parts.of_no_keys(query.shape[:-1], operands["value"].shape[-1], compute_dtype(query))
