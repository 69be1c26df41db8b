"""A bias with an entry for each pair, whose gradient comes from the key pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import check
from tests.dense.cases import SM80, SM90, Case
from tests.programs import custom_calls

CASES = {
    "plain": Case(1, 200, heads=2, dim=64, bias="BHTS"),
    "odd_keys": Case(2, 70, 133, heads=2, kv_heads=1, bias="BHTS", bias_dtype="float32"),
    "causal": Case(1, 300, heads=1, dim=128, bias="BHTS", is_causal=True, cap=5.0),
    "masks": Case(3, 150, heads=1, bias="BHTS", key_mask="B", mask="11TS", dropout=0.2),
    "wide": Case(1, 70, heads=1, dim=320, bias="BHTS", segments="runs"),
}


@pytest.mark.parametrize(("route", "dtype"), SM80 + SM90)
@pytest.mark.parametrize("name", CASES)
def test_against_the_oracle(name, route, dtype):
    check(CASES[name], route, dtype)


@pytest.mark.parametrize(("route", "dtype"), [SM80[0], SM90[0]])
def test_a_hidden_nan_leaves_the_gradient_zero(route, dtype):
    case = Case(1, 150, heads=1, bias="BHTS", key_mask="B")
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    inputs["bias"][..., 140] = -np.inf
    run = jax.jit(lambda x: case.results(x, cotangents, route)["d_bias"])
    clean = np.float32(run(inputs))
    for name in ("key", "value"):
        inputs[name][0, [3, 140]] = np.nan
    np.testing.assert_array_equal(np.float32(run(inputs)), clean)
    assert clean.any() and not clean[..., [3, 140]].any()


@pytest.mark.parametrize(("batch", "has_pass"), [(1, False), (2, True)])
def test_only_a_shared_bias_has_a_pass_of_its_own(batch, has_pass):
    case = Case(batch, 256, bias="1HTS")
    gradient = jax.grad(lambda x: case.attend(x, "fused").sum(dtype=jnp.float32))
    with device.assume_card(H100):
        calls = custom_calls(gradient, case.inputs("bfloat16"))
    assert ("jax_na_flash_bias_gradient" in calls) == has_pass
