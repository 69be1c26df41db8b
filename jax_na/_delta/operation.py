"""The gated delta rule as the shared transformations see it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_na._delta import cuda, decomposed, float16, split
from jax_na._delta.cuda import Mode
from jax_na._delta.pool import Paging, in_pool
from jax_na._runtime.device import Card
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, Parts, Split

Array = jax.Array

_LABELS: dict[str, Labels] = {
    "query": ("batch", "length", "kv_heads", None),
    "key": ("batch", "length", "kv_heads", None),
    "value": ("batch", "length", "heads", None),
    "g": ("batch", "length", "heads", None),  # one gate, or one for each channel of the key
    "beta": ("batch", "length", "heads"),
    "state": ("batch", None, "heads", None, None),  # for each sequence of the item, or a pool
    "offsets": ("batch", None),
    "slots": ("batch", None),
    "initial_slots": ("batch", None),
}
_TOKENS = ("query", "key", "value", "g", "beta")


@dataclasses.dataclass(frozen=True)
class DeltaRule(Operation):
    """With offsets or slots the batch is 1, until vmap's axes are folded into it."""

    scale: float
    card: Card | str
    mode: Mode
    qk_l2norm: bool
    splits_length: bool
    mesh_axes: split.MeshAxes = ()  # over which the length is split

    like: ClassVar[Mapping[str, str]] = {"out": "value", "aux": "state"}
    aux_has_last_axis = True
    serves: ClassVar[Mapping[str, str]] = {"kv_heads": "heads"}

    def labels(self, name: str) -> Labels:
        return tuple(a if a != "length" or self.splits_length else None for a in _LABELS[name])

    def on_shards(self, given: Split) -> tuple[Sequence[Operation], int]:
        return [dataclasses.replace(self, mesh_axes=given.get("length", ()))], 0

    def partial_over(self, given: Split) -> Parts | None:
        return split.parts(given["length"]) if "length" in given else None

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        rule = jax.vmap(self._one_item)
        return split.reference(rule, operands, self.mesh_axes) if self.mesh_axes else rule(operands)

    def _one_item(self, item: Operands) -> tuple[Array, Array]:
        tokens, state = {name: item[name] for name in _TOKENS}, item["state"]
        if self.mode is Mode.STEP:
            initial = item["initial_slots"]
            tokens, after = jax.tree.map(
                lambda x: x.reshape(len(initial), -1, *x.shape[1:]), (tokens, item["slots"])
            )
            paging = Paging(in_pool(initial, state), in_pool(after, state))
            out, final = decomposed.step(tokens, self.scale, state, paging, self.qk_l2norm)
            return out.reshape(item["value"].shape), final
        out, final = decomposed.run(
            {name: x[None] for name, x in tokens.items()},
            self.scale,
            state,
            item.get("offsets"),
            self.qk_l2norm,
            self.mode is Mode.TOKEN_BY_TOKEN,
        )
        return out[0], final

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if platform != "cuda":
            return "the kernels need an NVIDIA GPU"
        if reason := cuda.why_not(operands, self.card):
            return reason
        assert isinstance(self.card, Card)
        launcher = split.SplitLauncher(
            self.mode, self.scale, self.qk_l2norm, self.card, self.mesh_axes
        )
        if self.mode is Mode.STEP:
            return KernelPair(launcher.forward, self.reference_backward)
        if operands["value"].dtype == jnp.float16:
            return float16.within_range(launcher)
        return KernelPair(launcher.forward, launcher.backward)
