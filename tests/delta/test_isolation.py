"""Nothing in one document or request changes the results of another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.delta.cases import Case, assert_close

ROUTES = [("xla", "float32"), pytest.param("fused", "bfloat16", marks=pytest.mark.gpu)]
SPOILED, OTHERS = slice(50, 120), np.r_[:50, 120:200]
PACKINGS = {
    "segments": Case(200, documents=(50, 70, 80), has_state=False),
    "channels": Case(200, documents=(50, 70, 80), has_state=False, channels=True),
    "offsets": Case(200, offsets=(0, 50, 120, 200), has_state=False),
}


def spoiled_versions(inputs, d_out):
    for name in inputs:
        changed = inputs[name].copy()
        changed[:, 60] = np.nan
        yield inputs | {name: changed}, d_out
    growing = inputs["key"].copy()
    growing[:, SPOILED] *= 30  # finite, but the state overflows
    yield inputs | {"key": growing}, d_out
    yield (
        inputs,
        np.where((np.arange(200) == 110)[:, None, None], np.nan, d_out).astype(d_out.dtype),
    )


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
@pytest.mark.parametrize(
    ("packing", "batch_invariant"), [*((name, False) for name in PACKINGS), ("segments", True)]
)
def test_a_nan_or_an_overflow_stays_in_its_document(packing, batch_invariant, route, dtype):
    case, options = PACKINGS[packing], {"implementation": route, "batch_invariant": batch_invariant}
    inputs, (d_out, d_final) = case.inputs(dtype), case.cotangents(dtype)
    run = jax.jit(lambda x, d_out: case.results(x, (d_out, d_final), **options))

    def of_the_others(found):
        return {n: np.asarray(x)[:, OTHERS].astype(float) for n, x in found.items() if n != "final"}

    clean = run(inputs, d_out)
    for given in spoiled_versions(inputs, d_out):
        found = run(*given)
        assert not all(np.isfinite(np.float32(x)).all() for x in found.values())
        assert_close(of_the_others(found), of_the_others(clean), dtype, 2)
        assert_close({"last": found["final"][-1]}, {"last": clean["final"][-1]}, dtype, 2)


@pytest.mark.parametrize(
    ("route", "dtype"), [*ROUTES, pytest.param("fused", "float16", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    "case", [Case(150), Case(150, offsets=(0, 20, 150), channels=True)], ids=["plain", "packed"]
)
def test_a_nan_reaches_no_earlier_output(case, route, dtype):
    inputs = case.inputs(dtype)
    run = jax.jit(lambda x: case.run(x, implementation=route)[0].astype("float32"))
    clean = run(inputs)
    for name in "key", "value", "g", "beta":
        changed = inputs[name].copy()
        changed[:, 100] = np.nan
        found = run(inputs | {name: changed})
        assert_close({"out": found[:, :100]}, {"out": clean[:, :100]}, dtype, 2)
        assert np.isnan(found[:, 100:]).all()


def test_a_nan_stays_out_of_another_documents_tangent():
    case = PACKINGS["segments"]
    inputs = case.inputs()
    push = jax.jit(lambda x: jax.jvp(case.run, (x,), (inputs,))[1][0][:, OTHERS])
    spoiled, _ = next(spoiled_versions({"value": inputs["value"]}, None))
    assert_close({"tangent": push(inputs | spoiled)}, {"tangent": push(inputs)})


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
@pytest.mark.parametrize(
    "packing",
    [{"segment_ids": np.repeat([0, 1, 0], [50, 70, 80])[None]}, {"cu_seqlens": (0, 50, 120, 200)}],
    ids=["segments", "offsets"],
)
def test_a_nan_stays_in_its_document_in_the_convolution(packing, route, dtype):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(s).astype(jnp.dtype(dtype)) for s in ((1, 200, 16), (16, 4)))

    @jax.jit
    def run(x):
        with jax_na.use_implementation(None if route == "fused" else route):
            y, pull_back = jax.vjp(
                lambda x: jax_na.causal_conv1d(x, weight, activation="silu", **packing)[0], x
            )
        return jnp.stack([y, *pull_back(y)])[:, :, OTHERS].astype("float32")

    spoiled = x.copy()
    spoiled[:, SPOILED] = np.nan
    np.testing.assert_array_equal(run(spoiled), run(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(80, batch=2, key_dim=64, value_dim=64),
        Case(160, offsets=(0, 80, 160), key_dim=64, value_dim=64),
        Case(160, documents=(80, 80), key_dim=64, value_dim=64),
    ],
    ids=["batch", "offsets", "segments"],
)
def test_a_large_request_leaves_a_small_one_its_digits_in_float16(case):
    inputs, (d_out, d_final) = case.inputs("float16"), case.cotangents("float16")
    inputs["value"] /= 100
    inputs["initial_state"] /= 100
    large = inputs | {"initial_state": inputs["initial_state"].copy()}
    large["initial_state"][0] *= 1e8
    options = {"implementation": "fused", "qk_l2norm": True, "scale": 0.01}

    def second(x):
        found = case.results(x, (d_out, 0 * d_final), **options)
        return {n: found[n][-1, -80:].astype("float32") for n in ("out", "d_value", "d_query")}

    assert_close(*map(jax.jit(second), (large, inputs)), "float16", 2)


@pytest.mark.gpu
def test_the_decomposed_route_keeps_a_state_through_many_reflections():
    """With no decay, each rounding of the state would stay."""
    rng = np.random.default_rng(0)
    key = np.broadcast_to(rng.standard_normal((1, 1, 2, 64)), (1, 8192, 2, 64)).astype(jnp.bfloat16)
    beta = np.float32(2 * (rng.random((1, 8192, 2)) < 0.5))
    options = {"initial_state": np.float32(rng.standard_normal((1, 2, 64, 64))), "qk_l2norm": True}
    found, expected = (
        jax_na.gated_delta_rule(key, key, np.zeros_like(key), 0 * beta, beta, **options, **how)[1]
        for how in ({"implementation": "xla"}, {"batch_invariant": True})
    )
    assert_close({"final": found}, {"final": expected}, "bfloat16", 2)
