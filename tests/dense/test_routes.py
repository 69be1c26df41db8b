"""Dense attention on every route against the float64 oracle."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracle
from tests.closeness import assert_close, check
from tests.dense.cases import CASES, ONE_DTYPE, ROUTES, Case
from tests.programs import custom_calls


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
@pytest.mark.parametrize("shape", list(map("".join, itertools.product("B1", "H1", "T1", "S1"))))
def test_every_broadcast_of_the_bias(shape, implementation, dtype):
    check(Case(bias=shape), implementation, dtype)


@pytest.mark.gpu
def test_a_long_causal_call_with_sinks_trains_on_the_flash_kernels(hopper):
    case = Case(1, 2048, heads=2, kv_heads=1, dim=128, is_causal=True, sinks=True)
    given = case.inputs("bfloat16"), case.cotangents("bfloat16")
    found = set(custom_calls(lambda *x: case.results(*x, None), *given))
    assert found == {
        f"jax_na_flash_{name}" for name in ("forward", "query_gradient", "key_gradient")
    }
    check(case, None, "bfloat16")


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_one_sided_window_without_causality(implementation, dtype):
    case = Case(1, 32, window=(3, 0))
    inputs = case.inputs(dtype)
    changed = inputs["value"].copy()
    changed[:, 10] += 1
    before, after = (case.attend(x, implementation) for x in (inputs, inputs | {"value": changed}))
    assert np.flatnonzero((before != after).any((0, 2, 3))).tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
@pytest.mark.parametrize("length", [64, 192])
def test_very_negative_bias_at_lengths_of_64_modulo_128(length, implementation, dtype):
    case = Case(1, length, heads=1, dim=64, bias="BHTS")
    check(case, implementation, dtype, bias=np.full_like(case.inputs(dtype)["bias"], -100))


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 64, dim=64),
        Case(1, 192, dim=64, mask="11TS"),
        Case(1, 192, dim=64, window=(40, 0)),
        Case(1, 256, 64, dim=64, is_causal=True),
        Case(2, 256, dim=64, key_lengths=(64, 192), query_lengths=(1, 64)),
        Case(1, 1, 128, dim=64),
        Case(1, 3, 100, dim=64),
    ],
    ids=lambda case: f"{case.queries}x{case.keys}",
)
def test_very_negative_logits(case, implementation, dtype):
    inputs = case.inputs(dtype)
    query, key = (np.full_like(inputs[name], x) for name, x in (("query", 4), ("key", -4)))
    check(case, implementation, dtype, query=query, key=key)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_rows_hidden_by_an_infinite_bias_get_zeros(implementation, dtype):
    case = Case(bias="BHTS", with_lse=True)
    bias = case.inputs(dtype)["bias"]
    bias[:, :, 7] = -np.inf
    found = check(case, implementation, dtype, bias=bias)
    assert np.isneginf(found["lse"][:, 7]).all()
    assert not np.asarray(found["out"][:, 7]).any()
    assert not np.asarray(found["d_query"][:, 7]).any()


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("hidden", [-1e9, float(np.finfo(np.float32).min) * 0.7])
def test_large_finite_bias_as_a_mask(hidden, implementation, dtype):
    case = Case(queries=200, bias="BHTS", bias_dtype="float32")
    bias = case.inputs(dtype)["bias"]
    bias[..., :150] = hidden
    check(case, implementation, dtype, bias=bias)

    bias[:, :, 7] = hidden
    inputs = case.inputs(dtype) | {"bias": bias}
    found = case.results(inputs, case.cotangents(dtype), implementation)
    assert all(np.isfinite(np.float32(x)).all() for name, x in found.items() if name != "lse")
    mean = np.float32(inputs["value"]).mean(1)
    np.testing.assert_allclose(np.float32(found["out"][:, 7]), mean, atol=0.01)


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_float32_bias_keeps_its_precision(implementation, dtype):
    """ALiBi written on the keys alone: large values whose differences matter."""
    case = Case(queries=256, bias="1H1S", bias_dtype="float32", is_causal=True)
    slopes = np.float32([0.5, 0.25, 0.1, 0.03])[:, None, None]
    check(case, implementation, dtype, bias=(slopes * np.arange(256, dtype="float32"))[None])


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_traced_scale(implementation, dtype):
    case = Case(scale=2 * 32**-0.5)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    out, pull_back = jax.vjp(
        jax.jit(lambda s: case.attend(inputs, implementation, scale=s)), jnp.float32(case.scale)
    )
    expected = case.expected(inputs, cotangents)
    assert_close({"out": out}, expected, dtype)
    np.testing.assert_allclose(pull_back(cotangents[0])[0], expected.values["d_scale"], rtol=0.05)


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_vmap_with_shared_operands(implementation, dtype):
    case = Case(bias="1HTS")
    inputs, (d_out, d_lse) = case.inputs(dtype), case.cotangents(dtype)
    queries = np.stack([inputs["query"], inputs["query"][::-1], -inputs["query"]], 1)

    def results(query):
        return case.results(inputs | {"query": query}, (d_out, d_lse), implementation)

    def summed(shared):
        mapped = jax.vmap(lambda q: case.attend(shared | {"query": q}, implementation), 1)
        return jnp.vdot(mapped(queries).astype("float32").sum(0), d_out.astype("float32"))

    each = jax.jit(jax.vmap(results, 1))(queries)
    expected = [
        case.expected(inputs | {"query": q}, (d_out, d_lse)) for q in queries.swapaxes(0, 1)
    ]
    for i in range(3):
        assert_close({name: x[i] for name, x in each.items()}, expected[i], dtype)
    total = jax.jit(jax.grad(summed))({name: inputs[name] for name in ("key", "value", "bias")})

    def add(parts):
        return jax.tree.map(lambda *x: sum(x), *parts)

    values, sizes, plain = zip(*expected, strict=True)
    sums = oracle.Expected(add(values), add(sizes), lambda r: add(run(r) for run in plain))
    assert_close({f"d_{name}": g for name, g in total.items()}, sums, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_jacrev(implementation, dtype):
    case = Case(1, 8, heads=1, dim=8, bias="1HTS")
    inputs, (d_out, d_lse) = case.inputs(dtype), case.cotangents(dtype)
    jacobian = jax.jacrev(lambda x: case.attend(x, implementation)[0, 2, 0, :3])(inputs)
    for channel in range(3):
        one = np.zeros_like(d_out)
        one[0, 2, 0, channel] = 1
        found = {f"d_{name}": x[channel] for name, x in jacobian.items()}
        assert_close(found, case.expected(inputs, (one, d_lse)), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ONE_DTYPE)
def test_bias_shared_by_a_batch_that_is_split_over_devices(implementation, dtype):
    case, split = Case(bias="1HTS"), jax.P("batch")
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("batch",))
    specs = {name: jax.P() if name == "bias" else split for name in inputs}
    placed = {n: jax.device_put(x, jax.NamedSharding(mesh, specs[n])) for n, x in inputs.items()}

    def attend(x):
        return case.attend(x, implementation)

    for function in (attend, jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=split)):
        gradients = jax.jit(lambda x, d, f=function: jax.vjp(f, x)[1](d)[0])(placed, cotangents[0])
        found = {f"d_{name}": g for name, g in gradients.items()}
        assert_close(found, case.expected(inputs, cotangents), dtype)


def test_decomposed_route_in_float16():
    check(CASES["bias_mask_with_lse"], "xla", "float16")


def test_decomposed_route_in_chunks():
    case = Case(2, 1501, 1400, dim=8, bias="1HTS", mask="B11S", is_causal=True, with_lse=True)
    assert "scan" in str(jax.make_jaxpr(lambda x: case.attend(x, "xla"))(case.inputs("float32")))
    check(case, "xla", "float32")


def test_decomposed_memory_does_not_grow_with_the_product_of_the_lengths():
    case = Case(1, 32768, heads=2, dim=64, is_causal=True, key_lengths=(30000,))
    inputs, cotangents = case.inputs("float16"), case.cotangents("float16")
    compiled = jax.jit(lambda *x: case.results(*x, "xla")).lower(inputs, cotangents).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * inputs["query"].nbytes + 256e6
