"""Random and unusual triangle calls, on every route, against the float64 oracle."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import RTX_4090
from tests import oracle
from tests.closeness import assert_close, assert_close_overall, worst_row
from tests.dense.cases import SM80, SM90
from tests.triangle.cases import CASES, ROUTES, Case, check

every_route = pytest.mark.parametrize(("implementation", "dtype"), ROUTES)


@every_route
def test_random_cases(implementation, dtype):
    sizes = (st.integers(1, most) for most in (3, 9, 200, 3, 64))
    cases = st.builds(Case, *sizes, mask=st.sampled_from([None, "random", "padding"]))

    @hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases.filter(lambda case: case.tokens > 1))
    def holds(case):
        check(case, implementation, dtype)

    holds()


@every_route
def test_everything_masked_gives_the_mean_and_gradients_to_the_values_alone(implementation, dtype):
    case = Case(1, 16, 16, 4, mask="all")
    found = check(case, implementation, dtype)
    mean = np.float32(case.inputs(dtype)["value"]).mean(2, keepdims=True)
    np.testing.assert_allclose(np.float32(found["out"]) - mean, 0, atol=0.01)
    assert not any(np.float32(found[name]).any() for name in ("d_query", "d_key", "d_bias"))


@every_route
def test_slices_of_rows_and_mapped_templates_equal_the_whole(implementation, dtype):
    case = Case(2, 7, 21)
    x, options = case.inputs(dtype), {"implementation": implementation, "precision": "highest"}

    def in_slices(query, key, value, bias, mask):
        def attend(rows):
            sliced = (a[None, rows] for a in (query, key, value))
            return jax_na.triangle_attention(*sliced, bias[None], mask[None, rows], **options)[0]

        return jnp.concatenate([attend(slice(0, 3)), attend(slice(3, 7))])

    d_out = case.cotangent(dtype)
    out, pull_back = jax.vjp(jax.jit(lambda x: jax.vmap(in_slices)(**x, mask=case.key_mask)), x)
    found = {"out": out} | {f"d_{name}": g for name, g in pull_back(d_out)[0].items()}
    assert_close(found, case.expected(x, d_out), dtype)


@every_route
def test_a_bias_may_hide_keys(implementation, dtype):
    case = Case(1, 3, 70, mask=None)
    bias = case.inputs(dtype)["bias"]
    bias[..., 0, :], bias[..., 1, :64], bias[..., 2, 1:] = -np.inf, -np.inf, -1e9
    check(case, implementation, dtype, bias=bias)


@every_route
def test_a_large_finite_bias_on_all_keys_leaves_gradients_finite(implementation, dtype):
    case = Case(1, 2, 64)
    inputs = case.inputs(dtype)
    inputs["bias"][:] = -np.geomspace(1e3, 1e30, 64)[:, None]
    found = case.results(inputs, case.cotangent(dtype), implementation)
    assert all(np.isfinite(np.float32(x)).all() for x in found.values())


@every_route
@pytest.mark.parametrize("scale", [0.0, -0.25, 0.125])
def test_traced_scale_and_its_gradient(scale, implementation, dtype):
    case = Case(1, 2, 19, dim=16)
    inputs, d_out = case.inputs(dtype), case.cotangent(dtype)
    attend = jax.jit(lambda scale: case.attend(inputs, implementation, scale=scale))
    out, pull_back = jax.vjp(attend, jnp.float32(scale))
    expected = oracle.triangle_attention(inputs, case.key_mask, scale, d_out)
    assert_close({"out": out, "d_scale": pull_back(d_out)[0]}, expected, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), [ROUTES[0], ROUTES[-1]])
def test_many_chunks_of_rows(implementation, dtype):
    case = Case(1, 37, 520, 2, 8)
    inputs, d_out = case.inputs(dtype), case.cotangent(dtype)
    assert (
        "while" in jax.jit(lambda x: case.results(x, d_out, implementation)).lower(inputs).as_text()
    )
    check(case, implementation, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["two_tiles", "dim_16", "dim_64"])
def test_tf32(name):
    """Inputs that float16 holds are exact in TF32, which then rounds as finely."""
    case = CASES[name]
    given = jax.tree.map(np.float32, (case.inputs("float16"), case.cotangent("float16")))
    found = jax.jit(lambda *x: case.results(*x, "fused", precision=None))(*given)
    assert_close(found, case.expected(*given), "float16")
    assert_close_overall(found, case.expected(*given), "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dim", [32, 64])
def test_with_the_shared_memory_of_a_small_card(dim, dtype):
    with device.assume_card(dataclasses.replace(RTX_4090, processors=4)):
        check(Case(1, 9, 200, dim=dim), "fused", dtype)


@pytest.mark.parametrize(("implementation", "dtype"), [SM80[0], SM90[0]])
def test_full_size_matches_the_decomposed_route_and_repeats_its_bits(implementation, dtype):
    case = Case(1, 384, 384, 4, mask="padding")
    inputs, d_out = jax.device_put((case.inputs(dtype), case.cotangent(dtype)))
    run, routes = jax.jit(case.results, static_argnums=2), [implementation] * 2 + ["xla"]
    found, again, expected = (run(inputs, d_out, route) for route in routes)
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.04, name
        assert jnp.array_equal(found[name], again[name])


@pytest.mark.large
@pytest.mark.parametrize(("implementation", "dtype"), [SM80[0], SM90[0]])
def test_last_row_of_more_than_2_to_the_31_elements(implementation, dtype):
    alone = Case(1, 1, 130, 4, 64, mask=None)
    bias = alone.inputs(dtype)["bias"]

    @jax.jit
    def run(key):
        x = jax.random.normal(key, (1, 66_000, 130, 4, 64), dtype)
        found = alone.results(
            {"query": x, "key": x * 0.25, "value": x, "bias": bias}, x, implementation
        )
        return x[:, -1:], {name: a[:, -1:] for name, a in found.items()}

    x, found = run(jax.random.key(0, impl="rbg"))
    assert np.isfinite(found.pop("d_bias")).all()
    inputs = {"query": x, "key": x * 0.25, "value": x, "bias": bias}
    assert_close(found, alone.expected(inputs, x), dtype)
