"""Inputs on which similar libraries have failed their users."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.closeness import assert_close, check
from tests.neighborhood.cases import ROUTES, Case

HALF_ROUTES = [("xla", "bfloat16"), *ROUTES[2:5]]


@pytest.mark.parametrize(("implementation", "dtype"), HALF_ROUTES)
@pytest.mark.parametrize("dilation", [1, 2])
def test_partial_tiles_give_finite_gradients(dilation, implementation, dtype):
    case = Case((9, 11), (3, 5), dilation=dilation, heads=1, table=False)
    check(case, implementation, dtype)
    fours = np.full(case.shapes["query"], 4, jnp.dtype(dtype))
    check(case, implementation, dtype, query=fours, key=-fours)


@pytest.mark.parametrize(("implementation", "dtype"), HALF_ROUTES)
def test_table_gradient_on_a_grid_smaller_than_a_tile(implementation, dtype):
    check(Case((7, 7), 3, batch=2, heads=3), implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_gradient_through_additional_keys_and_the_log_sum_exp(implementation, dtype):
    check(Case((16,), 3, heads=1, additional=4, table=False), implementation, dtype)


def test_different_grids_are_refused():
    query, key = jnp.ones((2, 64, 10, 32)), jnp.ones((2, 100, 10, 32))
    with pytest.raises(ValueError, match=r"\(2, 100, 10, 32\).*\(2, 64, 10, 32\)"):
        jax_na.na1d(query, key, key, 7)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_image_smaller_than_window_times_dilation(implementation, dtype):
    case = Case((196, 200), 7, dilation=28)
    inputs = case.inputs(dtype)
    short = {name: x if name == "rpb" else x[:, :195] for name, x in inputs.items()}
    with pytest.raises(ValueError, match=r"grid axis 0 has length 195.*at least 196"):
        case.attend(short, implementation)

    group = (slice(None), slice(27, None, 28), slice(3, None, 28))
    alone = Case((7, 8), 7)
    part = {name: x if name == "rpb" else x[group] for name, x in inputs.items()}
    found = {"out": case.attend(inputs, implementation)[group]}
    assert_close(found, alone.expected(part, alone.cotangents(dtype)), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("dim", [12, 16, 24, 72])
def test_ordinary_head_sizes(dim, implementation, dtype):
    check(Case((8, 8), 5, dim=dim), implementation, dtype)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case((69, 64, 96), (3, 5, 5), heads=1, dim=64), "bfloat16"),
        (Case((40, 48, 64), 11, heads=2, dim=64), "bfloat16"),
        (Case((22, 22, 22), 11, heads=1, dim=8), "float32"),
        (Case((128, 128), 80, heads=4, additional=512), "bfloat16"),
        (Case((20000,), 20000, heads=2, dim=16), "float16"),
        (Case((15, 15), 7, dilation=2, batch=2000), "bfloat16"),
    ],
)
def test_decomposed_memory_is_a_small_multiple_of_the_query(case, dtype):
    inputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in case.shapes.items()}
    query = inputs["query"]
    cotangents = query, jax.ShapeDtypeStruct(query.shape[:-1], "float32")
    compiled = jax.jit(lambda *x: case.results(*x, "xla")).lower(inputs, cotangents).compile()
    query_bytes = query.size * query.dtype.itemsize
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * query_bytes + 256e6


def test_mixed_dtypes_promote():
    case = Case((9, 8), 3)
    inputs = case.inputs("float32") | {"value": case.inputs("bfloat16")["value"]}
    cotangents = case.cotangents("float32")
    found = case.results(inputs, cotangents, None)
    d_value = {"d_value": found.pop("d_value")}
    assert d_value["d_value"].dtype == jnp.bfloat16
    assert_close(d_value, case.expected(inputs, cotangents), "bfloat16")
    assert_close(found, case.expected(inputs, cotangents), "float32")


@pytest.mark.parametrize(("implementation", "dtype"), HALF_ROUTES)
@pytest.mark.parametrize("table_dtype", ["float32", "float16"])
def test_table_does_not_promote(table_dtype, implementation, dtype):
    case = Case((9, 8), 3)
    check(case, implementation, dtype, rpb=case.inputs(dtype)["rpb"].astype(table_dtype))


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_slices_and_transposes_under_jit(implementation, dtype):
    case = Case((6, 9), 3, batch=2)
    inputs = case.inputs(dtype)
    packed = np.stack([inputs["query"], inputs["key"]], 3)

    @jax.jit
    def attend(packed, heads_first, table):
        views = {"query": packed[:, :, :, 0], "key": packed[:, :, :, 1], "rpb": table.T}
        views["value"] = jnp.moveaxis(heads_first, 1, 3)
        return jnp.moveaxis(case.attend(views, implementation), 3, 1)

    out = attend(packed, np.moveaxis(inputs["value"], 3, 1), inputs["rpb"].T)
    found = {"out": np.moveaxis(out, 1, 3)}
    assert_close(found, case.expected(inputs, case.cotangents(dtype)), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_causal_outputs_send_no_gradient_to_later_tokens(implementation, dtype):
    case = Case((50,), 9, stride=4, is_causal=True)
    inputs = case.inputs(dtype)
    gradients = jax.grad(lambda x: case.attend(x, implementation)[:, :22].astype("float32").sum())(
        inputs
    )
    for name in ("query", "key", "value"):
        assert np.asarray(gradients[name][:, 21]).any()
        assert not np.asarray(gradients[name][:, 22:]).any()


def check_corner(case, alone, corner):
    """Runs `case` at full size, and checks the part of it that is the problem `alone`."""
    shape, wide = case.shapes["query"], case.shapes["value"]
    table = dataclasses.replace(alone, heads=case.heads).inputs("bfloat16")["rpb"]

    @jax.jit
    def run(key):
        x, y = (jax.random.normal(k, shape, jnp.bfloat16) for k in jax.random.split(key))
        z = y if wide == shape else jax.random.normal(key, wide, jnp.bfloat16)
        inputs = {"query": x, "key": y, "value": z, "rpb": table}
        found = case.results(inputs, (z, jnp.zeros(shape[:-1])), "fused")
        d_table = found.pop("d_rpb")
        return jax.tree.map(lambda a: a[corner], (x, y, z, found)), d_table

    (x, y, z, found), d_table = run(jax.random.key(0, impl="rbg"))
    inputs = {"query": x, "key": y, "value": z, "rpb": table[-1:]}
    assert_close(found, alone.expected(inputs, (z, np.zeros(x.shape[:-1]))), "bfloat16")
    assert np.isfinite(d_table).all()


@pytest.mark.gpu
def test_batch_above_65535():
    case = Case((9,), 3, batch=70_000, dim=8)
    last = (slice(-3, None), slice(None), slice(-1, None))
    check_corner(case, dataclasses.replace(case, batch=3, heads=1), last)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    case = Case((1216, 1216), 15, dilation=32, heads=12, dim=128)
    last_group = (slice(None), slice(31, None, 32), slice(31, None, 32), slice(-1, None))
    check_corner(case, Case((38, 38), 15, heads=1, dim=128), last_group)


@pytest.mark.gpu
@pytest.mark.large
def test_a_wide_value_of_more_than_2_to_the_31_elements():
    case = Case((1216, 1216), 15, dilation=16, heads=4, value_dim=384)
    last_group = (slice(None), slice(15, None, 16), slice(15, None, 16), slice(-1, None))
    check_corner(case, Case((76, 76), 15, heads=1, value_dim=384), last_group)
