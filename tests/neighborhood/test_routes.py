"""Random and unusual neighborhood calls, on every route, against the float64 oracle."""

import hypothesis
import jax
import numpy as np
import pytest

from jax_na._attention.backends.decomposed import window as decomposed_window
from tests.closeness import assert_close, check
from tests.neighborhood.cases import CASES, ROUTES, Case, cases


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("seed", range(4))
def test_random_cases(seed, implementation, dtype):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=10, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(case):
        check(case, implementation, dtype)

    holds()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["2d", "3d_everything"])
def test_decomposed_route_in_half_precision(name, dtype):
    check(CASES[name], "xla", dtype)


def test_decomposed_route_in_float64():
    case = CASES["2d_additional"]
    with jax.enable_x64():
        inputs, cotangents = case.inputs("float64"), case.cotangents("float64")
        found = case.results(inputs, cotangents, "xla")
    values = case.expected(inputs, cotangents).values
    for name in ("out", "d_query", "d_key", "d_additional_values"):
        np.testing.assert_allclose(found[name], values[name], rtol=0, atol=1e-12)


def test_decomposed_route_in_many_chunks(monkeypatch):
    monkeypatch.setattr(decomposed_window, "_CHUNK_BYTES", 4 << 20)
    case = Case((30, 41), 9, batch=2, heads=3, dim=8)
    inputs = case.inputs("float32")
    assert "scan" in str(jax.make_jaxpr(lambda x: case.attend(x, "xla"))(inputs))
    check(case, "xla", "float32")


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("additional", [0, 3])
def test_queries_with_no_visible_key_get_zeros(additional, implementation, dtype):
    case = Case((40,), 3, additional=additional)
    table = case.inputs(dtype)["rpb"]
    table[0] = -np.inf  # every query of this head
    table[1, 1:] = -np.inf  # all but the last query, whose window reaches two tokens back
    found = check(case, implementation, dtype, rpb=table)
    if not additional:
        assert np.isneginf(found["lse"][0, :-1]).all()
        assert not np.asarray(found["out"][0, :-1]).any()
        assert not np.asarray(found["d_query"][0, :-1]).any()


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min])
def test_table_can_mask_with_large_finite_values(hidden, implementation, dtype):
    case = Case((400,), 301)
    table = case.inputs(dtype)["rpb"]
    table[:, :290] = hidden
    check(case, implementation, dtype, rpb=table)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("scale", [0.0, 0.37, -0.2])
def test_traced_scale_and_its_gradient(scale, implementation, dtype):
    case = Case((9, 10), 3, additional=2, scale=scale)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)

    @jax.jit
    def run(inputs, scale):
        (out, _), pull_back = jax.vjp(
            lambda x, s: case.attend(x, implementation, scale=s, return_lse=True), inputs, scale
        )
        gradients, d_scale = pull_back(cotangents)
        return {"out": out, "d_scale": d_scale} | {f"d_{n}": g for n, g in gradients.items()}

    found, expected = run(inputs, np.float32(scale)), case.expected(inputs, cotangents)
    assert_close(found, expected, dtype)
    np.testing.assert_allclose(found["d_scale"], expected.values["d_scale"], rtol=0.05)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("name", ["query", "value", "rpb", "additional_keys"])
def test_gradient_of_one_input_without_the_log_sum_exp(name, implementation, dtype):
    case = CASES["2d_additional"]
    inputs, (d_out, d_lse) = case.inputs(dtype), case.cotangents(dtype)
    out, pull_back = jax.vjp(
        lambda x: case.attend(inputs | {name: x}, implementation), inputs[name]
    )
    found = {"out": out, f"d_{name}": pull_back(d_out)[0]}
    assert_close(found, case.expected(inputs, (d_out, 0 * d_lse)), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_gradient_of_the_log_sum_exp_alone(implementation, dtype):
    case = CASES["2d_grouped_heads"]
    inputs, (d_out, d_lse) = case.inputs(dtype), case.cotangents(dtype)
    _, pull_back = jax.vjp(lambda x: case.attend(x, implementation, return_lse=True)[1], inputs)
    found = {f"d_{name}": gradient for name, gradient in pull_back(d_lse)[0].items()}
    assert_close(found, case.expected(inputs, (0 * d_out, d_lse)), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("name", ["2d", "2d_no_table", "3d_everything"])
def test_inference(name, implementation, dtype):
    case = CASES[name]
    inputs = case.inputs(dtype)
    found = {"out": case.attend(inputs, implementation)}
    assert_close(found, case.expected(inputs, case.cotangents(dtype)), dtype)
