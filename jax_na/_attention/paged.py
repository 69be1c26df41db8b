"""Routes paged attention. It has a forward pass alone, on the flash or CPU kernels or in jnp."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backends.cpu import pages as cpu
from jax_na._attention.backends.cuda.flash import functions
from jax_na._attention.backends.cuda.flash.step import StepCall
from jax_na._attention.backends.decomposed import pages as decomposed
from jax_na._attention.functions.names import OWNERS
from jax_na._attention.machine import Machine, present_machine
from jax_na._attention.patterns.pages import LABELS, Pages
from jax_na._attention.score import Score
from jax_na._runtime import device, router
from jax_na._runtime.cuda.vectors import UNIT, WIDEST_SUMS
from jax_na._runtime.limits import why_not_dtype, why_too_large
from jax_na._runtime.router import Implementation
from jax_na._transform.execution import execute
from jax_na._transform.operation import KernelPair, Labels, Operands, Operation, among

Array = jax.Array


def attend(
    pages: Pages,
    score: Score,
    operands: Operands,
    with_lse: bool,
    implementation: Implementation | None,
) -> tuple[Array, Array | None]:
    """Returns the output and perhaps the log-sum-exp, from checked arguments."""
    call = Paged("xla", False, pages, score, present_machine(score.precision))
    pool = operands["key"]
    details = [f"{len(pool)} {pool.dtype} pages of {pool.shape[1]}", *score.functions.arguments]
    routes: Any = {"fused": functools.partial(call.why_not, operands), "xla": lambda: None}
    decision = router.choose_route(
        "paged_attention", operands["query"], ", ".join(details), routes, implementation
    )
    if not (query := operands["query"]).size:
        rows = query.shape[:-1]
        return jnp.zeros((*rows, pages.out_size(operands)), query.dtype), jnp.zeros(rows, "float32")
    call = dataclasses.replace(call, route=decision.route, named=decision.named)
    run = jax.custom_jvp(lambda operands: execute(call, operands, with_lse))
    run.defjvp(_refuse_derivative)
    # `compare` differentiates whatever it runs.
    out, lse = run(jax.lax.stop_gradient(operands) if router.is_trial() else operands)
    return out, lse


def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "paged_attention has no gradient and no tangent. Train with dot_product_attention, or pass "
        "its arguments through jax.lax.stop_gradient."
    )


@dataclasses.dataclass(frozen=True)
class Paged(Operation):
    pages: Pages
    score: Score
    machine: Machine

    like: ClassVar[Mapping[str, str]] = {"out": "query", "aux": "query"}
    serves: ClassVar[Mapping[str, str]] = {"kv_heads": "heads"}
    has_derivatives: ClassVar[bool] = False

    def labels(self, name: str) -> Labels:
        return LABELS[name] if name in LABELS else self.score.labels(name, (None,), (None,))

    def can_share(self, name: str) -> bool:
        return name in OWNERS

    def out_size(self, operands: Mapping[str, Any]) -> int:
        return self.pages.out_size(operands)

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        out, lse = decomposed.attend(operands, self.pages, self.score)
        return out, lse

    def why_not(self, operands: Operands) -> str | None:
        """Why the kernels cannot take the call, as far as tracing can tell."""
        shapes: Any = {
            name: jax.ShapeDtypeStruct((1,) * self._has_copies(name) + x.shape, x.dtype)
            for name, x in operands.items()
        }
        if device.expects_cpu(*operands.values()):
            return self._why_no_kernels("cpu", shapes)
        return self._why_no_kernels("cuda", shapes) or device.why_not_on_gpu(*operands.values())

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        def forward(operands: Operands, results: Collection[str]) -> Any:
            wide = among(operands, ("scale", "sinks"))
            own = operands | {name: x.astype(jnp.float32) for name, x in wide.items()}
            if platform == "cpu":
                return cpu.attend(self.pages, self.score, self.machine, own)
            return self._call(own).forward(results)

        if platform not in ("cuda", "cpu"):
            return "the kernels need a CPU or an NVIDIA GPU"
        return self._why_no_kernels(platform, operands) or KernelPair(forward, _refuse_derivative)

    def _has_copies(self, name: str) -> bool:
        return self.labels(name)[:1] != ("batch",)

    def _call(self, operands: Operands) -> StepCall:
        return StepCall(self.pages, self.score, self.machine, operands)

    def _why_no_kernels(self, platform: str, operands: Operands) -> str | None:
        if platform == "cuda" and isinstance(self.machine.card, str):
            return self.machine.card
        query, value_dim = operands["query"], self.out_size(operands)
        if reason := why_symbolic(operands) or why_not_dtype(query):
            return reason
        single = (x for n, x in operands.items() if self._has_copies(n) or n == "first_queries")
        if any(len(x) > 1 for x in single):
            return "one launch takes one pool and one packed row"
        if platform == "cpu":
            return cpu.why_not(self.score, operands)
        step = UNIT // operands["key"].dtype.itemsize
        if query.shape[-1] % step or value_dim % step:
            return (
                f"the kernels read these pages in place if the head sizes are multiples of {step}"
            )
        if value_dim > 2 * WIDEST_SUMS:
            return f"the values' head size is {value_dim}, and the kernels take {2 * WIDEST_SUMS}"
        widest = max(query.shape[-1], value_dim)
        for name, x in among(operands, ("query", "key")).items():
            if reason := why_too_large(name, x.shape, widest, x.dtype.itemsize):
                return reason
        call = self._call(operands)
        if reason := functions.why_not(call.problem(), operands):
            return reason
        return None if call.plan() else "this card lacks the shared memory for heads this wide"
