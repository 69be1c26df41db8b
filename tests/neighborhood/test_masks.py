"""What the key mask, the slots' mask and bias, and dropout promise beyond the shared cases."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.machine import force_kernel
from tests.closeness import check
from tests.neighborhood.cases import ROUTES, Case

every_route = pytest.mark.parametrize(("implementation", "dtype"), ROUTES)


@pytest.mark.parametrize(
    ("implementation", "dtype", "kernel"),
    [
        *(pytest.param(*route.values, None, id=route.id, marks=route.marks) for route in ROUTES),
        pytest.param("fused", "bfloat16", "flash", id="flash", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("key_mask", ["random", "padding"])
def test_hidden_tokens_change_no_bit(key_mask, implementation, dtype, kernel):
    case = Case((40, 48), 7, batch=2, key_mask=key_mask)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    with force_kernel(kernel):
        run = jax.jit(lambda x: case.results(x, cotangents, implementation))
        expected = run(inputs)
        for value in (jnp.finfo(dtype).max, -np.inf, np.nan):
            for name in ("key", "value"):
                inputs[name][~case.masks["key_mask"]] = value
            found = run(inputs)
            for name in found:
                # The decomposed route adds gradients in any order on a GPU.
                slack = 1e-4 * (implementation == "xla")
                np.testing.assert_allclose(
                    *np.float32([found[name], expected[name]]), 0, slack, False
                )
    assert not np.float32(found["d_key"])[~case.masks["key_mask"]].any()


@every_route
def test_a_padded_image_gives_what_it_gives_alone(implementation, dtype):
    alone = Case((9, 11), 5, boundary="truncate")
    inputs = alone.inputs(dtype)
    widths = [(0, 0), (0, 7), (0, 2), (0, 0), (0, 0)]
    padded = {n: x if n == "rpb" else np.pad(x, widths, "reflect") for n, x in inputs.items()}
    key_mask = np.pad(np.ones((1, 9, 11), bool), widths[:3])
    found = alone.attend(padded, implementation, key_mask=key_mask)
    allowed = 8 * float(jnp.finfo(dtype).eps)
    expected = alone.attend(inputs, implementation)
    np.testing.assert_allclose(*np.float32([found[:, :9, :11], expected]), allowed, allowed)
    assert not np.float32(found[:, 11:]).any()


@every_route
def test_a_bias_may_hide_slots_or_hold_anything_in_empty_ones(implementation, dtype):
    case = Case((30,), 5, boundary="truncate", bias="BGHS", bias_dtype="float32")
    bias = case.inputs(dtype)["bias"]
    bias[:, 0, :, :2] = bias[:, -1, :, 3:] = np.nan
    bias[:, 5], bias[:, 6, :, 1:], bias[:, 7, :, :2] = -np.inf, -np.inf, -1e9
    found = check(case, implementation, dtype, bias=bias)
    assert np.isneginf(found["lse"][:, 5]).all()


@every_route
def test_a_large_finite_bias_on_a_whole_window_leaves_gradients_finite(implementation, dtype):
    case = Case((64,), 5, bias="BGHS", bias_dtype="float32")
    inputs = case.inputs(dtype)
    inputs["bias"][:] = -np.geomspace(1e4, 1e30, 64)[:, None, None]
    found = case.results(inputs, case.cotangents(dtype), implementation)
    assert all(np.isfinite(np.float32(x)).all() for x in found.values())


def dropped_weights(implementation, dtype, rate, seed):
    """[batch, query, heads, key] of a window that covers the grid, with equal weights of 1."""
    zeros = jnp.zeros((8, 64, 4, 8), dtype)
    one_hot = jnp.broadcast_to(64 * jnp.eye(64, dtype=dtype)[:, None], (8, 64, 4, 64))
    options = {"dropout_rate": rate, "dropout_rng": jax.random.key(seed), "precision": "highest"}
    return np.float32(
        jax_na.na1d(zeros, zeros, one_hot, 64, **options, implementation=implementation)
    )


@every_route
def test_every_route_drops_the_same_weights(implementation, dtype):
    found = dropped_weights(implementation, dtype, 0.75, 0)
    np.testing.assert_allclose(found, dropped_weights("xla", "float32", 0.75, 0), 1e-6)
    assert set(np.unique(found.round(4))) == {0, 4}
    assert not dropped_weights(implementation, dtype, 1.0, 0).any()


def test_dropped_weights_are_independent():
    kept = np.array([dropped_weights("xla", "float32", 0.3, seed) > 0 for seed in (0, 1)])
    noise = 4 / np.sqrt(kept.size / 2)
    assert abs(kept.mean() - 0.7) < noise / 2
    centred = (kept - 0.7) / np.sqrt(0.21)
    for axis in range(kept.ndim):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < noise
    # Seeds meet by exclusive or, under which the corners of a rectangle are the related four.
    pairs = centred * np.roll(centred, 1, 2)
    assert abs((pairs * np.roll(pairs, 1, 4)).mean()) < noise


@pytest.mark.cpu
def test_dropout_stores_nothing_for_each_pair():
    case = Case((32, 32), 13, dropout=0.1)
    inputs = case.inputs("float32")
    _, pull_back = jax.vjp(lambda x: case.attend(x, "fused"), inputs)
    assert sum(x.size for x in jax.tree.leaves(pull_back)) < 4.2 * inputs["query"].size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"boundary": "wrap"}, ValueError, "boundary is 'wrap'"),
        ({"boundary": ("shift",)}, ValueError, "grid has 2 axes"),
        ({"boundary": "circular", "is_causal": True}, ValueError, "axis 0 is both causal and circ"),
        ({"boundary": "circular", "dilation": 2}, ValueError, "axis 1 .* 9; its dilation, 2"),
        ({"key_mask": np.ones((2, 8, 9))}, TypeError, "key_mask has dtype float32"),
        ({"key_mask": np.ones((8, 9), bool)}, ValueError, r"\(8, 9\).*here \(2, 8, 9\)"),
        ({"mask": np.ones((3, 3))}, TypeError, "go in bias"),
        ({"mask": np.ones(9, bool)}, ValueError, r"mask has shape \(9,\).*\(2, 8, 9, 1, 3, 3\)"),
        ({"bias": np.ones((3, 3), bool)}, TypeError, "bias has dtype bool"),
        ({"bias": np.ones((2, 8, 9, 3, 3))}, ValueError, "bias has shape"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng must be"),
        ({"dropout_rate": 1.1}, ValueError, "between 0 and 1"),
        ({"dropout_rate": None}, TypeError, "dropout_rate is None"),
    ],
)
def test_wrong_arguments(options, error, message):
    x = jnp.ones((2, 8, 9, 1, 4))
    with pytest.raises(error, match=message):
        jax_na.na2d(x, x, x, 3, **options)


def test_explain_names_the_extras():
    case = dataclasses.replace(Case((8,), 3), boundary="circular", key_mask="random", dropout=0.5)
    (call,) = jax_na.explain(case.attend, case.inputs("float32"), None)
    assert call.arguments.endswith("window 3, circular, key_mask, dropout")
