"""The unfused operations, which share a window and the kernels' plans with attention.

Each has an operand "query" on the queries' grid and an operand "key" on the keys'; for `Apply`
those are the flat weights and the value. Their `aux` is zeros, which nothing reads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import with_known_batch
from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.engine import Attention
from jax_na._attention.machine import present_machine
from jax_na._attention.native.backend import NativeBackend, restore
from jax_na._attention.native.launcher import Unfused
from jax_na._attention.patterns import slots
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import Score
from jax_na._attention.unfused import decomposed
from jax_na._runtime import device, router
from jax_na._runtime.router import Implementation
from jax_na._transform.execution import execute
from jax_na._transform.operation import RESULTS, KernelPair, Operands, no_aux

Array = jax.Array
# run(which, query, key, slots): the one that `which` writes gives its shape, or its empty slots.
Run = Callable[[Unfused, Array, Array, Array], Array]

_WIDEST_ON_A_GPU = 128


@dataclasses.dataclass(frozen=True)
class UnfusedOperation(Attention):
    pattern: Window

    @classmethod
    def call(
        cls,
        name: str,
        window: Window,
        scale: float,
        query: Array,
        key: Array,
        implementation: Implementation | None,
    ) -> Array:
        """Routes and runs a call of the public function `name`."""

        def with_batch(operands: Operands) -> Array:
            operands = router.jittered(operands, list(operands))
            own = cls("xla", False, window, Score(scale), present_machine("highest"))
            routes: Any = {r: functools.partial(own.why_not, r, operands) for r in ("fused", "xla")}
            query, details = operands["query"], ", ".join(window.describe(operands))
            decision = router.choose_route(name, query, details, routes, implementation)
            if query.size == 0 or key.size == 0:
                return jnp.zeros((*query.shape[:-1], own.out_size(operands)), query.dtype)
            own = dataclasses.replace(own, route=decision.route, named=decision.named)
            return execute(own, operands, False)[0]

        out: Array = with_known_batch(with_batch, {"query": query, "key": key})
        return out

    @property
    def axes(self) -> tuple[Any, ...]:
        return self.pattern.axes[-self.pattern.rank :]

    @property
    def slot_count(self) -> int:
        return math.prod(x.whole.kernel_size for x in self.axes)

    def on_kernels(self, run: Run, query: Array, key: Array) -> Array:
        raise NotImplementedError

    def gradients(self, run: Run, query: Array, key: Array, d_out: Array) -> Operands:
        raise NotImplementedError

    def why_not(self, route: str, operands: Operands) -> str | None:
        platform = "cpu" if device.expects_cpu(*operands.values()) else "cuda"
        found = None if route == "xla" else self._backend(platform, operands)
        return found if isinstance(found, str) else None

    def kernels(self, platform: str, operands: Operands, wanted: Sequence[str]) -> KernelPair | str:
        backend = self._backend(platform, operands)
        if isinstance(backend, str):
            return backend
        run = functools.partial(self._run, backend)

        def forward(operands: Operands, _results: Any) -> tuple[Array, Array]:
            return no_aux(self.on_kernels(run, operands["query"], operands["key"]))

        def backward(operands: Operands, _out: Any, _aux: Any, d_out: Array, *_: Any) -> Operands:
            return self.gradients(run, operands["query"], operands["key"], d_out)

        return KernelPair(forward, backward)

    @property
    def saved(self) -> tuple[str, ...]:
        return RESULTS[:2]

    def tangent_kernel(self, platform: str, operands: Operands, varied: Sequence[str]) -> str:
        return "the unfused operations have no tangent kernel"

    def _backend(self, platform: str, operands: Operands) -> Any:
        """Returns the backend that would take attention with a bias for each slot, or why there is
        none.
        """
        key, rows = operands["key"], operands["query"].shape[:-1]
        if platform == "cuda" and key.shape[-1] > _WIDEST_ON_A_GPU:
            return (
                f"the head size is {key.shape[-1]}, and these kernels take 1 to {_WIDEST_ON_A_GPU}"
            )
        sizes = {"query": key.shape[-1], "slot_bias": self.slot_count}
        shapes: dict = {
            name: jax.ShapeDtypeStruct((*rows, n), key.dtype) for name, n in sizes.items()
        }
        kinds = [Cuda, Cpu]
        return self.first_to_accept(kinds, platform, shapes | {"key": key, "value": key}, ())

    def _run(
        self, backend: NativeBackend, which: Unfused, query: Array, key: Array, terms: Array
    ) -> Array:
        by_slot = terms.reshape(*query.shape[:-1], *(x.whole.kernel_size for x in self.axes))
        launcher = backend.launcher(
            {"query": query, "key": key, "value": key, "slot_bias": by_slot}
        )
        found = launcher.unfused(
            which, which is Unfused.PRODUCTS and slots.has_empty_slots(self.axes)
        )
        if which is Unfused.PRODUCTS:
            return found.reshape(terms.shape)
        return restore(found, (key if which is Unfused.SUM_FOR_KEYS else query).shape)


@dataclasses.dataclass(frozen=True)
class Logits(UnfusedOperation):
    def out_size(self, operands: Mapping[str, Any]) -> int:
        return self.slot_count

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        query, key = operands["query"], operands["key"]
        return no_aux(decomposed.logits(query, key, self.axes, self.slot_count, self.score.scale))

    def on_kernels(self, run: Run, query: Array, key: Array) -> Array:
        empty = jnp.full_like(query, -jnp.inf, shape=(*query.shape[:-1], self.slot_count))
        return run(Unfused.PRODUCTS, query, key, empty)

    def gradients(self, run: Run, query: Array, key: Array, d_out: Array) -> Operands:
        return {
            "query": run(Unfused.SUM_FOR_QUERIES, query, key, d_out),
            "key": run(Unfused.SUM_FOR_KEYS, query, key, d_out),
        }


@dataclasses.dataclass(frozen=True)
class Apply(UnfusedOperation):
    def out_size(self, operands: Mapping[str, Any]) -> int:
        return int(operands["key"].shape[-1])

    def reference(self, operands: Operands) -> tuple[Array, Array]:
        return no_aux(decomposed.apply(operands["query"], operands["key"], self.axes))

    def on_kernels(self, run: Run, query: Array, key: Array) -> Array:
        out = jnp.zeros_like(query, shape=(*query.shape[:-1], key.shape[-1]))
        return run(Unfused.SUM_FOR_QUERIES, out, key, query)

    def gradients(self, run: Run, query: Array, key: Array, d_out: Array) -> Operands:
        return {
            "query": run(Unfused.PRODUCTS, d_out, key, jnp.zeros_like(query)),
            "key": run(Unfused.SUM_FOR_KEYS, d_out, key, query),
        }
