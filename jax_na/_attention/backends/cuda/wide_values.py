"""Runs kernels on a value that is too wide for them, a slice of its channels at a time.

The slices share their attention weights, so outputs lie side by side and the other gradients add.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.results import Results
from jax_na._attention.row_sums import ROW_SUMS
from jax_na._runtime.custom_call import next_power_of_two
from jax_na._transform.operation import REMAINDER, KernelPair, Operands, Tangent

Array = jax.Array

_SLICED = ("value", "additional_values", REMAINDER)


def _cuts(operands: Operands) -> list[slice]:
    """How much of the value one launch takes depends on the query's head size."""
    widest = max(next_power_of_two(operands["query"].shape[-1]), 128)
    return [slice(at, at + widest) for at in range(0, operands["value"].shape[-1], widest)]


def _sliced(operands: Operands, cut: slice) -> Operands:
    return {name: x[..., cut] if name in _SLICED else x for name, x in operands.items()}


def first_slice(operands: Operands) -> Operands:
    return _sliced(operands, _cuts(operands)[0])


def tangent_in_slices(
    kernel: Tangent, operands: Operands, out: Array, lse: Array, tangents: Operands
) -> tuple[Array, Array]:
    parts = [
        kernel(_sliced(operands, cut), out[..., cut], lse, _sliced(tangents, cut))
        for cut in _cuts(operands)
    ]
    return jnp.concatenate([t_out for t_out, _ in parts], -1), parts[0][1]


def in_slices(kernels: KernelPair, operands: Operands) -> KernelPair:
    if len(cuts := _cuts(operands)) == 1:
        return kernels

    def forward(operands: Operands, results: Collection[str]) -> Results:
        parts = (kernels.forward(_sliced(operands, cut), results) for cut in cuts)
        outs, lses, of_lses, remainders, _ = zip(*parts, strict=True)
        remainder = jnp.concatenate(remainders, -1) if REMAINDER in results else None
        return Results(jnp.concatenate(outs, -1), lses[0], of_lses[0], remainder)

    def backward(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        def of_slice(cut: slice) -> Operands:
            given = out[..., cut], lse, d_out[..., cut], d_lse if cut.start == 0 else None
            return kernels.backward(_sliced(operands, cut), *given, wanted)

        parts = list(map(of_slice, cuts))
        return {name: _join(name, [part[name] for part in parts]) for name in wanted}

    return KernelPair(forward, backward)


def _join(name: str, gradients: list[Any]) -> Any:
    if name == ROW_SUMS:
        return gradients[0]._replace(total=sum(x.total for x in gradients))
    if name in _SLICED:
        return jnp.concatenate(gradients, -1)
    return jnp.asarray(sum(x.astype(jnp.float32) for x in gradients), gradients[0].dtype)
