"""The shared cases on values as trained models have them, in which large terms cancel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import A100
from tests import test_tangents, trained
from tests.dense import cases as dense
from tests.indexed import cases as indexed
from tests.neighborhood import cases as neighborhood
from tests.neighborhood.test_flash import for_flash
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import custom_calls
from tests.triangle import cases as triangle

ON_A_CPU = [
    pytest.param(route, "bfloat16", None, id=f"cpu-{route}", marks=pytest.mark.cpu)
    for route in (None, "xla")
]
ON_A_GPU = [
    pytest.param(route, dtype, kernel, id=f"{kernel or route}-{dtype}", marks=marks)
    for route, dtype, kernel, marks in [
        (None, "bfloat16", None, pytest.mark.gpu),
        ("fused", "bfloat16", "patch", [pytest.mark.gpu, pytest.mark.sm80]),
        ("fused", "bfloat16", "flash", [pytest.mark.gpu, pytest.mark.sm90]),
        (None, "float16", None, pytest.mark.gpu),
    ]
]
every_way = pytest.mark.parametrize(("route", "dtype", "kernel"), ON_A_CPU + ON_A_GPU)

WINDOWS = ["1d", "1d_large_causal", "2d_dim_64", "2d_registers", "2d_bias", "2d_wide_value"]
MORE_WINDOWS = ["2d_large", "3d_11", "3d_every_mask", "2d_sinks", "2d_dim_256", "2d_dropout"]
DENSE = dense.CASES | dense.MORE_CASES | dense.BANDS
DENSE |= {
    "long": dense.Case(1, 2100, heads=1, dim=64, is_causal=True),
    "dropout": dense.Case(queries=150, bias="1HTS", dropout=0.2, dim=128),
    "wide_cap": dense.Case(queries=200, is_causal=True, cap=100.0, dim=128),
}
BANDS = ["long", "bias_causal", "documents", "sinks", "drafts", "wide_cap"]
MORE_BANDS = ["plain", "dropout", "sinks_empty_rows", "dim_256", "padding_mask", "offsets"]


def on_gpu_only(names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


def check(case, route, dtype, kernel):
    case = dataclasses.replace(case, trained=True)
    of_out = case.cotangent if isinstance(case, triangle.Case) else case.cotangents
    given = case.inputs(dtype), of_out(dtype)
    if isinstance(case, neighborhood.Case):
        given[1][1][:] = 0  # or the log-sum-exp's gradient, which is the keys' mean, hides the rest
    elif isinstance(case, dense.Case):
        case = dataclasses.replace(case, with_lse=False)
        given = given[0], case.cotangents(dtype)
    with force_kernel(kernel):
        found = jax.jit(lambda *x: case.results(*x, route))(*given)
    trained.assert_accurate(found, case.expected(*given).values, dtype)


@pytest.mark.parametrize(("route", "dtype", "kernel"), ON_A_CPU + ON_A_GPU[::3])
@pytest.mark.parametrize("name", ["bias", "everything", "mesh"])
def test_lists(name, route, dtype, kernel):
    check((indexed.GATHERED | indexed.ON_TILES)[name], route, dtype, kernel)


@every_way
@pytest.mark.parametrize("name", WINDOWS + on_gpu_only(MORE_WINDOWS))
def test_neighborhood(name, route, dtype, kernel):
    case = neighborhood.CASES[name]
    check(for_flash(case) if kernel == "flash" else case, route, dtype, kernel)


@every_way
@pytest.mark.parametrize("name", BANDS + on_gpu_only(MORE_BANDS))
def test_dense(name, route, dtype, kernel):
    check(DENSE[name], None if kernel and name == "dim_256" else route, dtype, kernel)


@every_way
@pytest.mark.parametrize("name", ["two_tiles", *on_gpu_only(["uneven", "dim_96"])])
def test_triangle(name, route, dtype, kernel):
    check(triangle.CASES[name], route, dtype, kernel)


@every_way
@pytest.mark.parametrize("name", ["2d_dim_64", *on_gpu_only(["1d_large_causal", "2d_sinks"])])
def test_forward_mode(name, route, dtype, kernel):
    case = dataclasses.replace(neighborhood.CASES[name], trained=True)
    case = for_flash(case) if kernel == "flash" else case
    given = test_tangents.arguments(case, dtype)
    with force_kernel(kernel):
        found = jax.jit(test_tangents.pushed(case, route))(*given)
    trained.assert_accurate(found, test_tangents.expected_of(case, dtype, *given).values, dtype)


@pytest.mark.cpu
@pytest.mark.parametrize("split", [("query", "key", "value"), ("key", "value")])
def test_a_split_sequence(split):
    case, mesh = dense.Case(1, 256, is_causal=True, trained=True), mesh_for("explicit", (4, 2))
    given = case.inputs("bfloat16"), case.cotangents("bfloat16")
    inputs = {
        name: jax.device_put(x, NamedSharding(mesh, P(None, "a") if name in split else P()))
        for name, x in given[0].items()
    }

    def results(inputs):
        out, pull_back = jax.vjp(lambda x: case.attend(x, None), inputs)
        (gradients,) = pull_back(jnp.zeros_like(out) + given[1][0])
        return {"out": out} | {f"d_{name}": x for name, x in gradients.items()}

    with jax.set_mesh(mesh):
        found = jax.jit(results)(inputs)
    trained.assert_accurate(found, case.expected(*given).values, "bfloat16", in_parts=True)


@every_way
def test_a_document_changes_no_bit_of_another(route, dtype, kernel):
    case = dense.Case(1, 300, is_causal=True, segments="runs", trained=True, dim=64)
    inputs, first = case.inputs(dtype), case.masks["segment_ids"][0] == 0
    changed = inputs | {"key": np.where(first[:, None, None], -inputs["key"], inputs["key"])}
    with force_kernel(kernel):
        run = jax.jit(lambda x: case.results(x, case.cotangents(dtype), route)["d_query"])
        np.testing.assert_array_equal(*(np.float32(run(x))[:, ~first] for x in (inputs, changed)))


@every_way
def test_keys_without_weight_stay_out_of_the_querys_gradient(route, dtype, kernel):
    """One channel grows with the distance, as ALiBi's bias does, so only the last keys count."""
    case = dense.Case(1, 100, 1024, heads=1, dim=128)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    inputs["query"][..., 0] = 1.5
    inputs["key"][..., 0] = np.linspace(-1000, 0, 1024)[:, None]
    with force_kernel(kernel):
        found = jax.jit(lambda *x: case.results(*x, route))(inputs, cotangents)
    trained.assert_accurate(found, case.expected(inputs, cotangents).values, dtype)


def test_only_a_forward_pass_goes_to_cudnn_unasked():
    def attend(x):
        return jax_na.dot_product_attention(x, x, x).astype("float32").sum()

    x = jax.ShapeDtypeStruct((4, 512, 4, 64), "bfloat16")
    with device.assume_card(A100):
        assert all("cudnn" in name for name in custom_calls(attend, x))
        assert all(name.startswith("jax_na") for name in custom_calls(jax.grad(attend), x))


@pytest.mark.cpu
def test_compare_flags_a_query_gradient_that_is_6_percent_off():
    def attend(query, key, value):
        route = jax_na.explain(jax_na.dot_product_attention, query, key, value).calls[0].route
        query += 0.06 * (route != "xla") * (query - jax.lax.stop_gradient(query))
        return jax_na.dot_product_attention(query, key, value)

    inputs = dense.Case(trained=True).inputs("bfloat16")
    wrong = [(e.route, e.array) for e in jax_na.compare(attend, **inputs).errors if not e.ok]
    assert wrong == [("fused", "gradient of kwargs.query")]
