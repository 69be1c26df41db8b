"""Cuts a call into pieces for which cuDNN's 32-bit indices suffice.

From 2^31 elements on in one array, its workspaces included, its gradients are silently wrong.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cudnn import versions
from jax_na._attention.patterns.band import BAND_TERMS
from jax_na._attention.results import Results
from jax_na._runtime.custom_call import round_up
from jax_na._transform.operation import KernelPair, Operands

Array = jax.Array

MOST_ELEMENTS = 2**31 - 1

# The axes of the batch and of the heads, where they are not 0 and 2.
_AXES: dict[str, Any] = {"bias": (0, 1), "mask": (0, 1)}
_AXES |= dict.fromkeys({*BAND_TERMS, "key_mask"}, (0, None))


def stores_pairs(wanted: Collection[str]) -> bool:
    """Whether the backward has a workspace with an entry for each query and key."""
    return "bias" in wanted or versions.is_deterministic()


def elements_of_a_head(operands: Operands, with_pairs: bool) -> int:
    """Returns one head's elements in the backward's largest array, which holds whole tiles."""
    queries, keys = (round_up(operands[name].shape[1], 128) for name in ("query", "key"))
    dim = round_up(max(operands[name].shape[3] for name in ("query", "value")), 64)
    return max(max(queries, keys) * dim, queries * keys * with_pairs)


def in_pieces(kernels: KernelPair) -> KernelPair:
    def forward(operands: Operands, results: Collection[str]) -> Results:
        def run(own: Operands) -> Operands:
            out, lse, *_ = kernels.forward(own, results)
            return {"out": out} | ({} if lse is None else {"lse": lse})

        def elements(own: Operands) -> int:
            dim = round_up(max(own["query"].shape[3], own["value"].shape[3]), 8)
            return max(own[name].size // own[name].shape[3] for name in ("query", "key")) * dim

        found = _in_halves(run, elements, operands)
        return Results(found["out"], found.get("lse"))

    def backward(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        def run(own: Operands) -> Operands:
            given = own["out"], own["lse"], own["d_out"], own.get("d_lse")
            return kernels.backward({name: own[name] for name in operands}, *given, wanted)

        def elements(own: Operands) -> int:
            batch, _, heads, _ = own["query"].shape
            return batch * heads * elements_of_a_head(own, stores_pairs(wanted))

        given = {"out": out, "lse": lse, "d_out": d_out} | (
            {} if d_lse is None else {"d_lse": d_lse}
        )
        return _in_halves(run, elements, operands | given)

    return KernelPair(forward, backward)


def _in_halves(
    run: Callable[[Operands], Operands], elements: Callable[[Operands], int], arrays: Operands
) -> Operands:
    """Halves the batch, and then the heads. A result of an operand's name is its gradient."""
    if elements(arrays) <= MOST_ELEMENTS:
        return run(arrays)
    batch, _, heads, _ = arrays["query"].shape
    kv_heads = arrays["key"].shape[2]
    units = batch if batch > 1 else kv_heads if kv_heads > 1 else heads

    def axis_of(name: str) -> Any:
        """Returns the axis along which the array is halved, or None if both halves share it."""
        axis = _AXES.get(name, (0, 2))[batch == 1]
        return None if axis is None or arrays.get(name, arrays["query"]).shape[axis] == 1 else axis

    def half(name: str, first: int, end: int) -> Array:
        x, axis = arrays[name], axis_of(name)
        if axis is None:
            return x
        step = x.shape[axis] // units
        return jax.lax.slice_in_dim(x, first * step, end * step, axis=axis)

    def join(name: str, a: Array, b: Array) -> Array:
        if (axis := axis_of(name)) is None:
            return (a.astype(jnp.float32) + b.astype(jnp.float32)).astype(a.dtype)
        return jnp.concatenate([a, b], axis)

    first, second = (
        _in_halves(run, elements, {name: half(name, *span) for name in arrays})
        for span in ((0, units // 2), (units // 2, units))
    )
    return {name: join(name, first[name], second[name]) for name in first}
