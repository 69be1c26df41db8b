"""Sorts a long sequence by its segment ids, if the tokens of some segment lie far apart.

A tile visits every key between the first and the last that its queries see. So with one id for all
the padding between documents, every tile would go through the whole sequence.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._attention.native.ranges import longest_detours
from jax_na._attention.patterns.band import SEGMENTS, Band
from jax_na._attention.results import Results
from jax_na._transform.operation import RESULTS, KernelPair, Operands, among

Array = jax.Array

# The choice makes the host wait for the device, which would slow a shorter call noticeably.
_LEAST_LENGTH = 2**15
_KEYS_FOR_A_SORT = 2048  # visiting so many takes as long as sorting and gathering
_OF_QUERIES = ("query", "query_segments", "query_seeds", *RESULTS[2:])
_OF_KEYS = ("key", "value", "key_segments", "key_seeds", "key_mask")


def with_sorted_segments(kernels: KernelPair, band: Band, operands: Operands) -> KernelPair:
    """Leaves the kernels as they are for a call in which distances or positions matter."""
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    keeps_band = band.is_full or (band.left, band.right, queries) == (None, 0, keys)
    others = operands.keys() - {*_OF_QUERIES, *_OF_KEYS, "scale", "sinks"}
    if (
        SEGMENTS[0] not in operands
        or others
        or not keeps_band
        or min(queries, keys) < _LEAST_LENGTH
    ):
        return kernels

    def pays(operands: Operands) -> Array:
        of_queries, of_keys = (operands[name] for name in SEGMENTS)
        is_slow = longest_detours(of_queries, of_keys).mean(dtype=jnp.float32) > _KEYS_FOR_A_SORT
        return is_slow if band.is_full else is_slow & (of_queries == of_keys).all()

    def forward(operands: Operands, results: Collection[str]) -> Results:
        def as_given(operands: Operands) -> Results:
            return Results(*kernels.forward(operands, results)[: len(results)])

        def in_order(operands: Operands) -> Results:
            own, of_queries, _ = _sorted(operands)
            back = _inverse(of_queries)
            return jax.tree.map(lambda x: _take(x, back), as_given(own))

        found: Results = jax.lax.cond(pays(operands), in_order, as_given, operands)
        return found

    def backward(operands: Operands, *given: Any) -> Operands:
        *arrays, wanted = given
        if not set(wanted) <= operands.keys():
            return kernels.backward(operands, *given)

        def as_given(operands: Operands, arrays: Any) -> Operands:
            return among(kernels.backward(operands, *[*arrays, wanted]), wanted)

        def in_order(operands: Operands, arrays: Any) -> Operands:
            own, *orders = _sorted(operands)
            found = as_given(own, jax.tree.map(lambda x: _take(x, orders[0]), arrays))
            return _permuted(found, *map(_inverse, orders))

        return dict(jax.lax.cond(pays(operands), in_order, as_given, operands, arrays))

    return KernelPair(forward, backward)


def _sorted(operands: Operands) -> tuple[Operands, Array, Array]:
    """The sort is stable, so it keeps causality within each segment."""
    of_queries, of_keys = (jnp.argsort(operands[name], 1, stable=True) for name in SEGMENTS)
    return _permuted(operands, of_queries, of_keys), of_queries, of_keys


def _permuted(arrays: Operands, of_queries: Array, of_keys: Array) -> Operands:
    orders = dict.fromkeys(_OF_QUERIES, of_queries) | dict.fromkeys(_OF_KEYS, of_keys)
    return {name: _take(x, orders[name]) if name in orders else x for name, x in arrays.items()}


def _take(x: Array, order: Array) -> Array:
    x = jnp.broadcast_to(x, (len(order), *x.shape[1:]))
    return jax.vmap(lambda x, order: x.at[order].get(mode="promise_in_bounds"))(x, order)


def _inverse(order: Array) -> Array:
    places = jnp.arange(order.shape[1], dtype=order.dtype)
    return jax.vmap(lambda order: places.at[order].set(places, unique_indices=True))(order)
