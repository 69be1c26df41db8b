"""Routes an attention call while it is traced, and picks its backends when it is lowered."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import with_known_batch
from jax_na._attention import parts, ring, routing
from jax_na._attention.backend import Backend
from jax_na._attention.backends.cudnn.defaults import why_not_by_default
from jax_na._attention.backends.decomposed.isolation import with_isolated_gradients
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.machine import Machine, present_machine
from jax_na._attention.native.scattered import with_sorted_segments
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.sequence import KEYS, QUERIES
from jax_na._attention.row_sums import with_corrected_query
from jax_na._attention.scale import (
    with_a_key_head_for_each_head,
    with_positive_scale,
    with_scale_gradient,
)
from jax_na._attention.score import PARAMETERS, VECTORS, Score
from jax_na._attention.sinks import with_sinks, with_sinks_tangent
from jax_na._runtime import device, router
from jax_na._runtime.router import Implementation
from jax_na._transform.execution import execute
from jax_na._transform.operation import (
    RESULTS,
    KernelPair,
    Labels,
    Operands,
    Operation,
    Parts,
    Split,
    Tangent,
)
from jax_na._transform.packing import without_packed

Array = jax.Array

# What refusals call these operands.
_ARGUMENTS = {"keep": "dropout", "key_seeds": "dropout", "query_seeds": "dropout"}
_ARGUMENTS |= {"query_lengths": "lengths", "key_lengths": "lengths"}


def attend(
    name: str,
    pattern: Pattern,
    score: Score,
    operands: Operands,
    with_lse: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array | None]:
    """Returns the output and perhaps the log-sum-exp, from checked arguments of the function
    `name`.

    If query, key and value are the parts of one array, that may be given too, as `PACKED`.
    """

    def with_batch(operands: Operands) -> tuple[Array, Array | None]:
        machine = present_machine(score.precision)
        call = Attention("xla", False, pattern, score, machine, may_mix=not router.is_trial())
        ranked = routing.ranked("forward", pattern, operands, machine).values()
        routes: Any = {x: functools.partial(call.why_not, x, operands) for x in (*ranked, "xla")}
        if "cudnn" in routes and router.is_automatic(implementation):
            accepts = routes["cudnn"]
            routes["cudnn"] = lambda: accepts() or why_not_by_default(pattern, operands)
        details = ", ".join([*pattern.describe(operands), *score.functions.arguments])
        decision = router.choose_route(name, operands["query"], details, routes, implementation)
        if any(operands[name].size == 0 for name in VECTORS):
            return _without_keys(operands)
        if decision.route != "fused":
            operands = without_packed(operands)
        if decision.route != "xla":
            operands = _in_kernel_dtypes(operands)
        own, operands = routing.for_route(pattern, operands, decision.route, decision.named)
        call = dataclasses.replace(call, route=decision.route, named=decision.named, pattern=own)
        call = dataclasses.replace(call, kept=routing.kept_results(own, operands, score, machine))
        out, lse = execute(call, operands, with_lse, pattern.manual_split)
        # `compare` perturbs the output to learn what rounding does. Perturbing the keys instead
        # would excuse large errors where they have a large common part.
        return router.jittered({"out": out}, ["out"])["out"], lse

    out, lse = with_known_batch(with_batch, operands)
    return out, lse


def _without_keys(operands: Operands) -> tuple[Array, Array]:
    query = operands["query"]
    out = jnp.zeros((*query.shape[:-1], operands["value"].shape[-1]), query.dtype)
    lse = jnp.asarray(operands.get("sinks", -jnp.inf), jnp.float32)
    return out, jnp.broadcast_to(lse, query.shape[:-1])


def _in_kernel_dtypes(operands: Operands) -> Operands:
    """Parameters are float32, and so is a bias unless it has the query's dtype."""
    biases = operands.keys() & {"bias", "slot_bias"}
    wide = {*PARAMETERS, *(n for n in biases if operands[n].dtype != operands["query"].dtype)}
    return {name: x.astype(jnp.float32) if name in wide else x for name, x in operands.items()}


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """An attention call as the code for derivatives, `vmap` and sharding sees it."""

    pattern: Pattern
    score: Score
    machine: Machine
    # Whether an automatic route may hand the call to another route's backend.
    may_mix: bool = dataclasses.field(default=True, kw_only=True)
    kept: int = dataclasses.field(default=3, kw_only=True)  # of `RESULTS`, on the fused route

    like: ClassVar[Mapping[str, str]] = {"out": "query", "aux": "query"}
    serves: ClassVar[Mapping[str, str]] = {"kv_heads": "heads"}
    twins: ClassVar[Mapping[str, str]] = {KEYS: QUERIES}
    packs: ClassVar[tuple[str, ...]] = VECTORS

    def labels(self, name: str) -> Labels:
        return self.score.labels(name, self.pattern.token_labels, self.pattern.key_labels)

    def can_share(self, name: str) -> bool:
        return self.pattern.can_share(name)

    def can_share_in_runs(self, name: str) -> bool:
        return name == "bias" and self.route == "fused"

    def out_size(self, operands: Mapping[str, Any]) -> int:
        return int(operands["value"].shape[-1])

    def exchange(self, operands: Operands, split: Split) -> Operands:
        return self.pattern.exchange(operands, split)

    def on_shards(self, split: Split) -> tuple[Sequence[Operation], Array | int]:
        patterns, own = self.pattern.on_shards(split)
        return [dataclasses.replace(self, pattern=pattern) for pattern in patterns], own

    def partial_over(self, split: Split) -> Parts | None:
        if not (axes := self.pattern.partial_over(split)):
            return None
        return Parts(
            *(functools.partial(f, mesh_axes=axes) for f in (parts.joined, parts.cotangents_of))
        )

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        def attend(operands: Operands) -> tuple[Array, Array]:
            return routing.DECOMPOSED[type(self.pattern)](operands, self.pattern, self.score)

        if own := self.pattern.ring:
            in_a_ring = functools.partial(ring.reference_round, own.mesh_axes, attend)
            return with_isolated_gradients(in_a_ring, operands)
        return with_isolated_gradients(attend, operands)

    def why_not(self, route: str, operands: Operands) -> str | None:
        """Why the route cannot take the call, on the platform that tracing expects.

        cuDNN is asked for the forward alone, since its backward runs only where it is named.
        """
        if route == "xla":
            return None
        kinds = self.backends("forward", operands, [route])
        on_cpu = device.expects_cpu(*operands.values()) and any(k.platform == "cpu" for k in kinds)
        shapes: Any = {
            name: jax.ShapeDtypeStruct((1,) * (name in PARAMETERS) + x.shape, x.dtype)
            for name, x in operands.items()
        }
        # A table or a bias may be too large for its gradient, which few calls need.
        floats = [n for n, x in operands.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        floats = [name for name in floats if name not in OWNERS and name != "slot_bias"]
        for wanted in ([], floats) if route == "fused" else ([],):
            found = self.first_to_accept(kinds, "cpu" if on_cpu else "cuda", shapes, wanted)
            if isinstance(found, str):
                return found
        return None if on_cpu else device.why_not_on_gpu(*operands.values())

    def for_derivatives(self) -> "Attention":
        """Returns the call to differentiate.

        It leaves cuDNN, whose dQ is wrong for keys with a common part.
        """
        leaves_cudnn = self.route == "cudnn" and self.may_mix and not self.named
        return dataclasses.replace(self, route="fused") if leaves_cudnn else self

    @property
    def saved(self) -> tuple[str, ...]:
        return RESULTS[: self.kept if self.route == "fused" else 2]

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        # Only now are the platform and the shards known, so cuDNN may yet give way.
        routes = [self.route, *["fused"] * (not self.named)]
        kinds = self.backends("backward" if wanted else "forward", operands, routes)
        if not self.may_mix:
            kinds = self.backends("forward", operands, [self.route]) + kinds
        backend = self.first_to_accept(kinds, platform, operands, wanted)
        if isinstance(backend, str):
            return backend
        if backend.takes_any_scale:
            kernels = self._over_all_keys(backend, operands)
            if self.score.differs_by_head(operands):
                kernels = with_a_key_head_for_each_head(kernels)
            return with_scale_gradient(kernels)

        def with_scale(scale: float) -> KernelPair:
            own = dataclasses.replace(
                backend, score=dataclasses.replace(self.score, scale=scale, scales_heads=False)
            )
            return self._over_all_keys(own, operands)

        return with_positive_scale(with_scale, self.score.scale, operands["query"].shape[-1])

    def _over_all_keys(self, backend: Backend, operands: Operands) -> KernelPair:
        """Adds the other shards' keys and the sinks to a backend's kernels."""
        kernels, own_ring = KernelPair(backend.forward, backend.backward), self.pattern.ring
        takes_sinks = "sinks" in backend.terms and not own_ring
        if isinstance(self.pattern, Band) and self.route == "fused":
            kernels = with_sorted_segments(kernels, self.pattern, operands)
        if own_ring:
            kernels = ring.kernels_round(own_ring, kernels)
        if "sinks" in operands:
            kernels = with_sinks(kernels, takes_sinks)
        sees_a_part = own_ring or ("sinks" in operands and not takes_sinks)
        if sees_a_part and backend.has_row_sums:
            kernels = with_corrected_query(kernels, backend.score.scale)
        return kernels

    def tangent_kernel(
        self, platform: str, operands: Operands, varied: Sequence[str]
    ) -> Tangent | str:
        kinds = self.backends("tangent", operands, ["fused"])
        backend = self.first_to_accept(kinds, platform, operands, varied, for_tangent=True)
        if isinstance(backend, str):
            return backend
        kernel: Tangent = backend.tangent
        if own_ring := self.pattern.ring:
            kernel = ring.tangent_round(own_ring, backend.forward, kernel)
        return with_sinks_tangent(kernel)

    def backends(
        self, direction: routing.Direction, operands: Operands, routes: Sequence[str]
    ) -> list[type[Backend]]:
        ranked = routing.ranked(direction, self.pattern, operands, self.machine)
        return [kind for kind, route in ranked.items() if route in routes]

    def first_to_accept(
        self,
        kinds: Sequence[type[Backend]],
        platform: str,
        operands: Operands,
        wanted: Sequence[str],
        for_tangent: bool = False,
    ) -> Backend | str:
        """Returns the first of these backends that accepts the call, or else the first one's
        reason.
        """
        reasons = []
        for kind in (kind for kind in kinds if kind.platform == platform):
            backend = kind(self.pattern, self.score, self.machine)
            reason = (backend.why_no_tangent if for_tangent else backend.why_not)(operands, wanted)
            if not reason and (unknown := self.score.terms(operands) - kind.terms - {"sinks"}):
                reason = kind.refusal.format(_ARGUMENTS.get(min(unknown), min(unknown)))
            if not reason:
                return backend
            reasons.append(reason)
        on_cpu_too = any(kind.platform == "cpu" for kind in kinds)
        return [*reasons, f"the kernels need {'a CPU or ' * on_cpu_too}an NVIDIA GPU"][0]
