"""Indexed attention on every route, against the float64 oracle."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.backends.decomposed import lists as decomposed
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import assert_close, check
from tests.indexed.cases import GATHERED, ON_TILES, Case
from tests.neighborhood.cases import ROUTES, cases
from tests.programs import custom_calls


def kernels_of(case, dtype, platform):
    given = case.inputs(dtype), case.cotangents(dtype)
    return set(custom_calls(lambda *x: case.results(*x, "fused"), *given, platform=platform))


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("name", GATHERED)
def test_lists_that_are_gathered(name, implementation, dtype):
    check(GATHERED[name], implementation, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float32", pytest.param("float16", marks=pytest.mark.sm80)]
)
@pytest.mark.parametrize("name", ON_TILES)
def test_known_lists_on_tiles(name, dtype):
    assert "jax_na_flash_key_gradient" in kernels_of(ON_TILES[name], dtype, "cuda")
    check(ON_TILES[name], "fused", dtype)


def test_the_reference_of_known_lists():
    with device.assume_card(H100):
        check(ON_TILES["coarser"], "xla", "float32")


def test_only_known_lists_of_near_keys_without_repeats_take_tiles():
    near = ON_TILES["mesh"].neighbors
    repeated, far = (
        near.copy(),
        np.random.default_rng(0).integers(0, 700, (1, 700, 1)) + np.arange(4),
    )
    repeated[0, 300, 0] = repeated[0, 300, 1]
    x = jax.ShapeDtypeStruct((2, 700, 1, 64), jnp.bfloat16)
    with device.assume_card(H100):
        found = [
            custom_calls(lambda x, lists=lists: jax_na.indexed_attention(x, x, x, lists), x)
            for lists in (near, repeated, far)
        ]
        found.append(
            custom_calls(lambda x, lists: jax_na.indexed_attention(x, x, x, lists), x, near)
        )
    assert found == [["jax_na_flash_forward"], *[["jax_na_lists_forward"]] * 3]


@pytest.mark.cpu
def test_a_cpu_runs_kernels():
    assert kernels_of(GATHERED["bias"], "float32", "cpu") == {
        f"jax_na_cpu_lists_{x}" for x in ("forward", "backward")
    }


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[:2] + ROUTES[3:4])
def test_the_lists_of_a_window_give_that_window(implementation, dtype):
    @hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(drawn):
        case = type(drawn)(
            **vars(drawn)
            | {"table": False, "key_mask": None, "mask": None, "bias": "BGHS", "packed": False}
        )
        inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
        lists = jax_na.neighbor_indices(case.grid, **case.window).reshape(1, np.prod(case.grid), -1)
        rows = case.shapes["query"][:-1]

        def attend(x):
            flat = {
                n: x[n].reshape(case.batch, lists.shape[1], x[n].shape[len(rows) - 1], -1)
                for n in ("query", "key", "value", "bias")
            }
            options = {
                "dropout_rate": case.dropout,
                "dropout_rng": jax.random.key(case.seed),
                "logits_soft_cap": case.cap,
            }
            options |= {
                "precision": "highest",
                "return_lse": True,
                "implementation": implementation,
            }
            out, lse = jax_na.indexed_attention(
                **x | flat, neighbors=lists, **case.masks, **options
            )
            return out.reshape(*rows, -1), lse.reshape(rows)

        @jax.jit
        def results(inputs):
            (out, lse), pull_back = jax.vjp(attend, inputs)
            return {"out": out, "lse": lse} | {
                f"d_{n}": x for n, x in pull_back(cotangents)[0].items()
            }

        assert_close(results(inputs), case.expected(inputs, cotangents), dtype)

    holds()


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_tokens_that_no_list_shows_may_hold_anything(implementation, dtype):
    case = Case((40,), 4, keys=200, bias="BGHS", heads=1)
    inputs, cotangents, lists = case.inputs(dtype), case.cotangents(dtype), case.neighbors[0]
    inputs["bias"][0, :, 0][lists % 3 == 0] = -np.inf
    is_shown = (lists >= 0) & (lists < 200) & (lists % 3 > 0)
    spoiled = {name: x.copy() for name, x in inputs.items()}
    for name in ("key", "value"):
        spoiled[name][0, ~np.isin(np.arange(200), lists[is_shown])] = np.nan
    spoiled["query"][0, ~is_shown.any(1)] = np.inf
    spoiled["bias"][0, :, 0][lists < 0] = np.nan
    found = jax.jit(lambda *x: case.results(*x, implementation))(spoiled, cotangents)
    assert_close(found, case.expected(inputs, cotangents), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_scales_of_heads_and_the_same_bits_on_every_run(implementation, dtype):
    case, scales = GATHERED["hub"], np.array([0.25, 0.5, -0.125, 1], "float32")
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    run = jax.jit(lambda *x: case.results(*x, implementation, scale=scales))
    found = run(inputs, cotangents)
    jax.tree.map(np.testing.assert_array_equal, found, run(inputs, cotangents))
    scaled = inputs | {"query": np.float64(inputs["query"]) * scales[:, None] * case.dim**0.5}
    del found["d_query"]
    assert_close(found, case.expected(scaled, cotangents), dtype)


def test_the_decomposed_route_gathers_one_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(decomposed, "_CHUNK_BYTES", 0)
    case = Case((203,), 11, batch=2, bias="GHS", dropout=0.2)
    text = str(
        jax.make_jaxpr(lambda *x: case.results(*x, "xla"))(
            case.inputs("float32"), case.cotangents("float32")
        )
    )
    assert "scan" in text
    assert "406,11,2,32" not in text
    check(case, "xla", "float32")


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[:2] + ROUTES[-1:])
def test_vmap_and_jvp(implementation, dtype):
    case = Case((30,), 5, batch=2, bias="GHS", sinks=True)
    inputs, lists = case.inputs(dtype), np.stack([case.neighbors, case.neighbors[::-1]])
    run = jax.jit(
        lambda n: case.results(inputs, case.cotangents(dtype), implementation, neighbors=n)
    )
    expected = jax.tree.map(lambda *x: np.stack(x), *map(run, lists))
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, 1e-5, 1e-5), jax.vmap(run)(lists), expected
    )
    tangent = jax.jvp(lambda x: case.attend(x, implementation), [inputs], [inputs])[1]
    d_out = case.cotangents(dtype)[0]
    gradients = jax.vjp(lambda x: case.attend(x, implementation), inputs)[1](d_out)[0]
    along = sum(np.vdot(gradients[name], x) for name, x in inputs.items())
    np.testing.assert_allclose(np.vdot(tangent, d_out), along, 1e-3)


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("implementation", ["xla", "fused"])
def test_batch_and_queries_may_be_split(implementation, axis_type):
    case = Case((32,), 6, batch=2, bias="GHS", additional=3)
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    mesh = jax.make_mesh(
        (2, 2), ("data", "points"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        placed = {
            n: jax.device_put(inputs[n], jax.P("data", "points")) for n in ("query", "key", "value")
        }
        given = inputs | placed, jax.device_put(cotangents, jax.P("data", "points"))
        found = jax.jit(lambda *x: case.results(*x, implementation))(*given)
    assert found["out"].sharding.shard_shape(found["out"].shape)[:2] == (1, 16)
    assert_close(found, case.expected(inputs, cotangents), "float32")


def test_empty_lists_and_wide_integers():
    x = np.ones((1, 3, 1, 8), "float32")
    assert not np.any(jax_na.indexed_attention(x, x, x, np.zeros((1, 3, 0), int)))
    out = jax_na.indexed_attention(x, x, x, np.array([[[2**32], [1], [-(2**40)]]]))
    np.testing.assert_array_equal(out[0, :, 0, 0], [0, 1, 0])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (
            {"neighbors": np.zeros((2, 4, 3), int)},
            ValueError,
            r"\(2, 4, 3\); it must be .* here \(2, 5, n\)",
        ),
        ({"neighbors": np.zeros((5, 3), int)}, ValueError, r"\[batch, queries, n\]"),
        ({"neighbors": np.zeros((2, 5, 3))}, TypeError, "neighbors has dtype float"),
        ({"bias": np.zeros((5, 3), "float32")}, ValueError, r"here \(2, 5, 1, 3\)"),
        (
            {"query": np.zeros((2, 5, 5, 1, 8), "float32")},
            ValueError,
            r"\[batch, queries, heads, dim\]",
        ),
    ],
)
def test_wrong_arguments(given, error, message):
    x = np.ones((2, 5, 1, 8), "float32")
    with pytest.raises(error, match=message):
        jax_na.indexed_attention(
            **{"query": x, "key": x, "value": x, "neighbors": np.zeros((2, 5, 3), int)} | given
        )


@pytest.mark.parametrize("count", [0, 1, 17, 130, 5000])
def test_locality_order_is_a_permutation_with_compact_tiles(count):
    points = np.random.default_rng(0).random((count, 2))
    order = jax_na.locality_order(points)
    np.testing.assert_array_equal(np.sort(order), np.arange(count))
    if count > 1000:
        tiles = points[order][: count // 128 * 128].reshape(-1, 128, 2)
        assert np.ptp(tiles, 1).max() < 2 * (128 / count) ** 0.5


@pytest.mark.parametrize("points", [np.zeros(3), np.full((2, 2), np.nan)])
def test_wrong_points(points):
    with pytest.raises(ValueError, match="points has"):
        jax_na.locality_order(points)
