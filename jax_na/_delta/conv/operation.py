"""The convolution's CUDA kernels, as the shared transformations see them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import promoted_dtype
from jax_na._delta.conv import decomposed
from jax_na._delta.conv.cuda import ConvolutionCall, why_not
from jax_na._runtime.device import Card
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, Split, no_aux
from jax_na._transform.shards import borrow

Array = jax.Array

_LABELS: dict[str, Labels] = {
    "x": ("batch", "length", "channels"),
    "weight": ("channels", None),
    "bias": ("channels",),
    "state": ("batch", None, None, "channels"),  # for each sequence of the item
    "offsets": ("batch", None),
    "reach": ("batch", "length"),
}


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """For the kernels, all floats but `x` are float32. The final state needs no kernel."""

    card: Card | str  # or why the kernels cannot run
    activates: bool
    splits_length: bool
    mesh_axes: tuple[Any, ...] = ()  # over which the length is split

    like: ClassVar[Mapping[str, str]] = {"out": "x", "aux": "x"}

    def labels(self, name: str) -> Labels:
        return tuple(a if a != "length" or self.splits_length else None for a in _LABELS[name])

    def on_shards(self, split: Split) -> tuple[Sequence[Operation], int]:
        return [dataclasses.replace(self, mesh_axes=split.get("length", ()))], 0

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        x, offsets = operands["x"], operands.get("offsets")
        state = self._state_of_shard(x, operands["state"])
        filters = {name: operands[name] for name in ("weight", "bias") if name in operands}
        given = (state[:, 0], None) if offsets is None else (state[0], offsets[0])
        y = decomposed.outputs(x, filters, *given, operands.get("reach"), self.activates)
        return no_aux(y.astype(x.dtype) if self.route == "fused" else y)

    def _state_of_shard(self, x: Array, state: Array) -> Array:
        """Returns the last inputs before this shard, from the shards before it and the initial
        state.
        """
        length, kept = x.shape[1], state.shape[2]
        if not self.mesh_axes or not kept:
            return state
        tail, wide = x[:, None, -kept:], promoted_dtype(x, state)
        tails = [borrow(tail, hop, self.mesh_axes) for hop in range(-kept // length, 0)]
        first = jnp.minimum(jax.lax.axis_index(self.mesh_axes) * length, kept)
        padded = jnp.concatenate([state, jnp.zeros_like(state)], 2).astype(wide)
        initial = jax.lax.dynamic_slice_in_dim(padded, first, kept, 2)
        return initial + jnp.concatenate(tails, 2)[:, :, -kept:].astype(wide)

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda":
            return "the kernels need an NVIDIA GPU"
        reason = why_not(operands["x"], operands["weight"].shape[-1])
        return reason or KernelPair(self._forward, self._backward)

    def _forward(self, operands: Operands, _results: Any) -> tuple[Array, Array]:
        x = operands["x"]
        operands = operands | {"state": self._state_of_shard(x, operands["state"])}
        return no_aux(self._call("convolution", operands).forward())

    def _backward(self, operands: Operands, _y: Any, _aux: Any, d_y: Array, *_: Any) -> Operands:
        x = operands["x"]
        state, give_back = jax.vjp(self._state_of_shard, x, operands["state"])
        operands = operands | {"state": state}
        width = operands["weight"].shape[-1]
        d_x, d_state, sums = self._call("convolution_gradients", operands).backward(d_y)
        if self.mesh_axes:
            d_lent, d_state = give_back(d_state)
            tail = slice(None), slice(1 - width, None)  # which XLA can update in place
            d_x = d_x.at[tail].set(d_x[tail] + d_lent[tail])
        totals = sums.sum(1)
        return {"x": d_x, "state": d_state, "weight": totals[:, :-1].mT, "bias": totals[:, -1]}

    def _call(self, name: str, operands: Operands) -> ConvolutionCall:
        assert isinstance(self.card, Card)
        return ConvolutionCall(name, self.card, operands, self.activates)
