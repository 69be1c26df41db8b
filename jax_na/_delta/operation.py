"""The gated delta rule as the shared transformations see it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._delta import cuda, decomposed, documents, float16, split
from jax_na._delta.cuda import Mode
from jax_na._delta.pool import Paging, in_pool
from jax_na._runtime.device import Card
from jax_na._transform.operation import (
    KernelPair,
    Labels,
    Operands,
    Operation,
    Parts,
    Split,
    Tangent,
)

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
    "starts": ("batch", "length"),  # of documents, where `g` is -inf too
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
    has_documents: bool = False  # between which not even a NaN may pass
    forks: bool = False  # a step may start a sequence from a slot that another one overwrites
    mesh_axes: split.MeshAxes = ()  # over which the length is split

    like: ClassVar[Mapping[str, str]] = {"out": "value", "aux": "state"}
    aux_has_last_axis = True
    serves: ClassVar[Mapping[str, str]] = {"kv_heads": "heads"}

    tangent_route = "xla"

    @property
    def has_kernels(self) -> bool:
        return super().has_kernels or self.has_documents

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
                lambda x: x.reshape(initial.shape[0], -1, *x.shape[1:]), (tokens, item["slots"])
            )
            paging = Paging(in_pool(initial, state), in_pool(after, state))
            out, final = decomposed.step(tokens, self.scale, state, paging, self.qk_l2norm)
            return out.reshape(item["value"].shape), final
        given = {name: x[None] for name, x in tokens.items()}, self.scale, state
        if self.has_documents:
            out, final = decomposed.run_carefully(*given, self.qk_l2norm)
        else:
            invariant = self.mode is Mode.TOKEN_BY_TOKEN
            out, final = decomposed.run(*given, item.get("offsets"), self.qk_l2norm, invariant)
        return out[0], final

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        if self.route == "fused" and (reason := why_symbolic(operands)):
            return reason
        kernels = self._cuda_kernels(platform, operands, wanted)
        if not self.has_documents or (
            isinstance(kernels, str) and self.named and self.route == "fused"
        ):
            return kernels
        if isinstance(kernels, str):
            quick = dataclasses.replace(self, has_documents=False)
            kernels = KernelPair(lambda x, _: quick.reference(x), quick.reference_backward)
        isolated = documents.isolated(kernels, self, self.mesh_axes)
        return isolated if self.mode is Mode.CHUNKED else isolated._replace(forward=kernels.forward)

    def tangent_kernel(
        self, platform: str, operands: Operands, varied: Sequence[str]
    ) -> Tangent | str:
        if not self.has_documents:
            return super().tangent_kernel(platform, operands, varied)
        quick = dataclasses.replace(self, has_documents=False)
        return documents.isolated_tangent(quick, self, self.mesh_axes)

    def _cuda_kernels(
        self, platform: str, operands: Operands, wanted: Sequence[str]
    ) -> KernelPair | str:
        if platform != "cuda" or self.route != "fused":
            return "the kernels need an NVIDIA GPU"
        backward = bool(wanted) and self.mode is not Mode.STEP
        if reason := cuda.why_not(operands, self.card, backward):
            return reason
        assert isinstance(self.card, Card)
        launcher = split.SplitLauncher(
            self.mode, self.scale, self.qk_l2norm, self.card, self.mesh_axes, forks=self.forks
        )
        if self.mode is Mode.STEP:
            return KernelPair(launcher.forward, self.reference_backward)
        if operands["value"].dtype == jnp.float16:
            return float16.within_range(launcher)
        return KernelPair(launcher.forward, launcher.backward)
