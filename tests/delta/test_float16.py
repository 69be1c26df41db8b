"""The kernels stay inside float16's range wherever the result does."""

import jax
import numpy as np
import pytest

from tests.delta.cases import Case, assert_close

pytestmark = pytest.mark.gpu

CASE = Case(130, key_heads=2, heads=4, key_dim=64, value_dim=64)


def zero_keys(inputs, _):
    inputs["query"][:, 100:] = inputs["key"][:, 100:] = 0


def large_keys(inputs, _):
    inputs["key"] *= 2e4


def small_keys(inputs, _):
    inputs["key"] *= 1e-2


def large_state(inputs, cotangents):
    inputs["initial_state"] *= 5e4
    for x in cotangents:
        x *= 1e-2


def large_values(inputs, cotangents):
    inputs["value"] *= 1e4
    for x in cotangents:
        x *= 1e-2


def large_state_gradient(inputs, cotangents):
    inputs["beta"] *= 1e-2
    cotangents[1][:] *= 3e4


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    "change", [zero_keys, large_keys, small_keys, large_state, large_values, large_state_gradient]
)
def test_as_on_the_decomposed_route(change, batch_invariant):
    given = CASE.inputs("float16"), CASE.cotangents("float16")
    change(*given)
    options = {"qk_l2norm": True, "scale": 0.01, "batch_invariant": batch_invariant}
    run = jax.jit(
        lambda route, *x: CASE.results(*x, implementation=route, **options), static_argnums=0
    )
    found, expected = (
        run("fused", *given),
        jax.device_get(run("xla", *jax.tree.map(np.float32, given))),
    )
    fits = {name: x for name, x in found.items() if np.abs(expected[name]).max() < 6e4}
    assert {"out", "d_value", "d_query"} <= fits.keys()
    assert_close(fits, expected, "float16", 4)
