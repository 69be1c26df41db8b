"""The backends of the CPU kernels, for windows, bands and triangle attention."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cpu.launcher import CpuLauncher
from jax_na._attention.native.backend import NativeBackend
from jax_na._attention.native.rows import RowsAsBand
from jax_na._attention.patterns.band import PER_PAIR
from jax_na._attention.patterns.rows import mean_in_empty_rows
from jax_na._attention.patterns.window import Window
from jax_na._attention.results import Results
from jax_na._runtime import extension
from jax_na._transform.operation import Operands

Array = jax.Array


class Cpu(NativeBackend):
    platform = "cpu"
    launcher_type = CpuLauncher
    terms = NativeBackend.terms | PER_PAIR | {"block_indices"}
    refusal = "the CPU kernels take no {}"

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if reason := super().why_not(operands, wanted):
            return reason
        if "rpb" in operands and isinstance(self.pattern, Window) and self.pattern.ratios:
            return "the CPU kernels take no rpb on a call that was traced for a GPU's finer queries"
        if (blocks := self.score.functions.blocks) and not blocks.has_whole_planes(operands):
            return "the mesh does not divide the grid's first axis"
        if (dtype := operands["query"].dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the CPU kernels take float32, bfloat16 or float16, and the inputs are {dtype}"
        for name, x in operands.items():
            if max(x.shape, default=0) >= 2**30:
                return (
                    f"{name} has shape {x.shape}, and the CPU kernels take axes shorter than 2^30"
                )
        return extension.why_not_loaded()


class CpuRows(RowsAsBand):
    platform, terms, refusal, band_type = Cpu.platform, Cpu.terms, Cpu.refusal, Cpu

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        found = super().forward(operands, results)
        return found._replace(out=_with_means(operands, operands["value"], found.out))

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        found, (_, _, d_out, *_) = super().backward(operands, *given), given
        if "value" in found:
            found["value"] = _with_means(operands, d_out, found["value"])
        return found


def _with_means(operands: Operands, source: Array, found: Array) -> Array:
    """Few calls have a row that is masked whole, and the others skip this."""
    if (mask := operands.get("key_mask")) is None:
        return found
    with_means = functools.partial(mean_in_empty_rows, mask, source)
    return jnp.asarray(jax.lax.cond(mask.any(-1).all(), lambda x: x, with_means, found))
