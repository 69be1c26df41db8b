"""The gated delta rule as the shared transformations see it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_na._delta import cuda, decomposed, float16
from jax_na._delta.cuda import Mode
from jax_na._delta.pool import Slots
from jax_na._runtime.device import Card
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation

Array = jax.Array

_LABELS: dict[str, Labels] = {
    "query": ("batch", None, "kv_heads", None),
    "key": ("batch", None, "kv_heads", None),
    "value": ("batch", None, "heads", None),
    "g": ("batch", None, "heads"),
    "beta": ("batch", None, "heads"),
    "state": ("batch", None, "heads", None, None),  # for each sequence of the item, or a pool
    "offsets": ("batch", None),
    "slots": ("batch", None),
    "has_state": ("batch", None),
}
_TOKENS = ("query", "key", "value", "g", "beta")


@dataclasses.dataclass(frozen=True)
class DeltaRule(Operation):
    """With offsets or slots the batch is 1, until vmap's axes are folded into it."""

    scale: float
    card: Card | str
    mode: Mode
    qk_l2norm: bool

    like: ClassVar[Mapping[str, str]] = {"out": "value", "aux": "state"}
    aux_has_last_axis = True
    serves: ClassVar[Mapping[str, str]] = {"kv_heads": "heads"}

    def labels(self, name: str) -> Labels:
        return _LABELS[name]

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        out, final = jax.vmap(self._one_item)(operands)
        return out, final

    def _one_item(self, item: Operands) -> tuple[Array, Array]:
        tokens, state = {name: item[name] for name in _TOKENS}, item["state"]
        if self.mode is Mode.STEP:
            slots = Slots(item["slots"], item["slots"] < state.shape[0], item["has_state"])
            out, final = decomposed.step(tokens, self.scale, state, slots, self.qk_l2norm)
            return out, final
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
        launcher = cuda.Launcher(self.mode, self.scale, self.qk_l2norm, self.card)
        if self.mode is Mode.STEP:
            return KernelPair(launcher.forward, self.reference_backward)
        if operands["value"].dtype == jnp.float16:
            return float16.within_range(launcher)
        return KernelPair(launcher.forward, launcher.backward)
