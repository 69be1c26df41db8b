"""How the scale of the logits reaches the kernels, and how it gets its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.float16 import with_amplified_cotangents
from jax_na._transform.operation import KernelPair, Operands, among
from jax_na._transform.packing import without_packed

Array = jax.Array


def positive_part(scale: float | None, dim: int) -> float:
    """Returns the constant that `with_positive_scale` gives its kernels."""
    return (abs(scale) or 1.0) if isinstance(scale, float) else dim**-0.5


def with_positive_scale(
    kernels_for: Callable[[float], KernelPair], scale: float | None, dim: int
) -> KernelPair:
    """Adapts kernels that take only a positive constant: the query is multiplied by the rest."""
    constant = positive_part(scale, dim)
    kernels = kernels_for(constant)
    if constant == scale:
        return kernels

    def prepare(operands: Operands) -> Operands:
        whole = operands["scale"] if scale is None else jnp.full(1, scale, jnp.float32)
        rest = {name: x for name, x in operands.items() if name != "scale"}
        return _with_query_times(rest, whole / constant)

    return KernelPair(
        lambda operands, results: kernels.forward(prepare(operands), results),
        _through_the_query(kernels, prepare),
    )


def with_scale_gradient(kernels: KernelPair) -> KernelPair:
    """Adds the scale's gradient to kernels that read the operand "scale".

    The query is multiplied by a factor that depends on the scale. That factor is 0 or a power of
    two, so the logits stay those of the forward pass.
    """

    def prepare(operands: Operands) -> Operands:
        scale, query = operands["scale"], operands["query"]
        known = jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))
        power: Any = 1.0
        if query.dtype == jnp.float16:  # in which the query's gradient underflows at a small scale
            exponent = jnp.frexp(known * query.shape[-1] ** 0.5)[1]
            power = jnp.ldexp(jnp.ones_like(known), jnp.clip(exponent, -10, 0))
        factor = jnp.where(scale == 0, scale, 1 + (scale - known) / known) * power
        return _with_query_times(operands | {"scale": known / power}, factor)

    differentiating = _through_the_query(kernels, prepare)

    def backward(*arguments: Any) -> Operands:
        return (differentiating if "scale" in arguments[-1] else kernels.backward)(*arguments)

    return KernelPair(kernels.forward, backward)


def with_a_key_head_for_each_head(kernels: KernelPair) -> KernelPair:
    """A key pass has one scale and one set of values for each key, so this repeats key heads."""

    def backward(operands: Operands, *given: Any) -> Operands:
        members = operands["query"].shape[-2] // operands["key"].shape[-2]
        if members == 1:
            return kernels.backward(operands, *given)
        shared = among(operands, ("key", "value", "additional_keys", "additional_values"))
        repeated = {name: jnp.repeat(x, members, -2) for name, x in shared.items()}
        found = kernels.backward(without_packed(operands) | repeated, *given)
        return found | {
            name: x.reshape(*shared[name].shape[:-1], members, -1)
            .sum(-2, jnp.float32)
            .astype(x.dtype)
            for name, x in among(found, shared).items()
        }

    return KernelPair(kernels.forward, backward)


def _with_query_times(operands: Operands, factors: Array) -> Operands:
    """There is a factor for each equal part of the batch, and perhaps for each head."""
    query = operands["query"]
    parts = query.astype(jnp.float32).reshape(len(factors), -1, *query.shape[-2:])
    parts *= factors.reshape(len(factors), 1, -1, 1)
    others = without_packed(operands)  # the packed array has the old query
    return others | {"query": parts.reshape(query.shape).astype(query.dtype)}


def _through_the_query(
    kernels: KernelPair, prepare: Callable[[Operands], Operands]
) -> Callable[..., Operands]:
    """The backward of `kernels` on operands in which `prepare` has changed the query."""

    def backward(
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        varied = {name: operands[name] for name in ("query", "scale") if name in operands}
        inner = ["query", *(name for name in wanted if name not in varied)]
        found = kernels.backward(prepare(operands), out, lse, d_out, d_lse, inner)
        # A padded query gets no gradient, and what it holds must not reach the scale's.
        varied["query"] = jnp.where(found["query"] == 0, 0, varied["query"])
        _, pull_back = jax.vjp(lambda varied: prepare(operands | varied)["query"], varied)
        return dict(found | pull_back(found["query"])[0])

    return with_amplified_cotangents(backward, ["scale"])
