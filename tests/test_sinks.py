"""`sinks`, beyond the neighborhood and dense cases that every route runs with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.machine import force_kernel
from tests.closeness import assert_close, check
from tests.dense import cases as dense
from tests.neighborhood.cases import ROUTES, Case

X = np.float32(np.random.default_rng(0).standard_normal((2, 12, 2, 8)))
SINKS = np.float32([0.5, 2])

on_every_kernel = pytest.mark.parametrize(
    ("route", "dtype", "kernel"),
    [
        ("xla", "float32", None),
        pytest.param("fused", "float32", None, marks=pytest.mark.cpu),
        pytest.param("fused", "bfloat16", "patch", marks=pytest.mark.gpu),
        pytest.param("fused", "bfloat16", "flash", marks=pytest.mark.gpu),
        pytest.param("cudnn", "bfloat16", None, marks=pytest.mark.gpu),
    ],
)


@on_every_kernel
def test_sinks_of_any_size(route, dtype, kernel):
    case = Case((200,), 70, is_causal=True, heads=5, table=False, sinks=True)
    with force_kernel(kernel):
        check(case, route, dtype, sinks=np.float32([-np.inf, -1e30, -80, 12, 1e4]))


@on_every_kernel
def test_vmap_over_the_sinks_and_a_traced_scale(route, dtype, kernel):
    case = Case((40,), 40, batch=2, table=False, sinks=True)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    stacked = np.float32([[0, 3], [5, -1], [4, 4]])

    def results(sinks, scale):
        return case.results(inputs | {"sinks": sinks}, cotangents, route, scale=scale)

    with force_kernel(kernel):
        found = jax.jit(jax.vmap(results, (0, None)))(stacked, case.dim**-0.5)
    for n, sinks in enumerate(stacked):
        expected = case.expected(inputs | {"sinks": sinks}, cotangents)
        assert_close({name: x[n] for name, x in found.items()}, expected, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_a_query_with_no_visible_key_gets_zero_and_the_sink(implementation, dtype):
    x, hidden = X.astype(jnp.dtype(dtype)), np.zeros((2, 12), bool)
    options = {"key_mask": hidden, "return_lse": True, "implementation": implementation}
    (out, lse), pull_back = jax.vjp(lambda s: jax_na.na1d(x, x, x, 3, sinks=s, **options), SINKS)
    assert not np.float32(out).any()
    np.testing.assert_allclose(lse, np.broadcast_to(SINKS, lse.shape), 1e-6)
    np.testing.assert_allclose(pull_back((x, jnp.ones_like(lse)))[0], [24, 24], 1e-5)


def test_without_any_key_the_lse_is_the_sink():
    out, lse = jax_na.dot_product_attention(X, X[:, :0], X[:, :0], sinks=SINKS, return_lse=True)
    assert not out.any()
    np.testing.assert_array_equal(lse, np.broadcast_to(SINKS, (2, 12, 2)))


@pytest.mark.cpu
def test_the_engine_adds_them_for_a_backend_that_does_not(monkeypatch):
    monkeypatch.setattr(Cpu, "terms", Cpu.terms - {"sinks"})
    check(Case((33,), 3, batch=2, key_mask="padding", sinks=True), "fused", "float32")


@pytest.mark.cpu
@pytest.mark.parametrize("route", ["fused", "xla"])
@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
def test_split_heads_and_grid_with_a_cap(mode, route):
    case = Case((24,), 5, heads=4, kv_heads=2, sinks=True, cap=2.0)
    mesh = jax.make_mesh((2, 4), ("a", "b"), (mode, mode), devices=jax.devices("cpu"))
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    specs = {"query": P(None, "a", "b"), "key": P(None, "a"), "value": P(None, "a")}
    placed = {
        n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in inputs.items()
    }
    given = jax.device_put(cotangents, NamedSharding(mesh, specs["query"]))
    found = jax.jit(lambda *x: case.results(*x, route))(placed, given)
    assert_close(found, case.expected(inputs, cotangents), "float32")


@pytest.mark.parametrize(
    ("sinks", "error", "message"),
    [
        (np.ones(3, "float32"), ValueError, r"sinks has shape \(3,\); it must be \[heads\]"),
        (np.ones((1, 2), "float32"), ValueError, r"here \(2,\)"),
        (np.ones(2, "int32"), TypeError, "sinks has dtype int32"),
        (1.0, TypeError, "sinks is a float"),
    ],
)
def test_bad_sinks_are_refused(sinks, error, message):
    na1d = functools.partial(jax_na.na1d, kernel_size=3)
    for function in (na1d, jax_na.dot_product_attention, jax_na.linen.attention_fn):
        with pytest.raises(error, match=message):
            function(X, X, X, sinks=sinks)


def test_attention_fn_and_the_weights_that_it_sows():
    attend = functools.partial(jax_na.nnx.attention_fn, sinks=SINKS, precision="highest")
    sown = {}

    class Module:
        def sow(self, _, name, x):
            sown[name] = x

    found = attend(X, X, X, module=Module())
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", X, X) / 8**0.5)
    weights /= weights.sum(-1, keepdims=True) + np.exp(SINKS)[:, None, None]
    np.testing.assert_allclose(sown["attention_weights"], weights, atol=1e-5)
    np.testing.assert_allclose(found, np.einsum("bhqk,bkhd->bqhd", weights, X), atol=1e-5)


def test_layers_learn_them():
    x, options = jnp.asarray(X[:, :, 0]), {"use_sinks": True, "precision": "highest"}
    start = {"sinks_init": lambda *_: jnp.asarray(SINKS)}
    layer = jax_na.nnx.NeighborhoodAttention(2, 8, (5,), **options, **start, rngs=nnx.Rngs(0))
    vectors = jnp.unstack(layer.qkv(x).reshape(2, 12, 3, 2, 4), axis=2)
    out = jax_na.na1d(*vectors, 5, rpb=layer.rpb[...], sinks=SINKS, precision="highest")
    linen = jax_na.linen.NeighborhoodAttention(2, 5, **options)
    params = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    for found in (layer(x), linen.apply(params, x)):
        np.testing.assert_allclose(found, layer.out(out.reshape(x.shape)), atol=1e-5)
    assert linen.init(jax.random.key(0), x)["params"]["sinks"].tolist() == [0, 0]
    assert jax.grad(lambda p: linen.apply(p, x).sum())(params)["params"]["sinks"].all()


def test_loading_pytorch_weights_keeps_them():
    start = {"use_sinks": True, "sinks_init": lambda *_: jnp.asarray(SINKS)}
    layer = jax_na.nnx.NeighborhoodAttention(2, 8, (5,), use_bias=False, **start, rngs=nnx.Rngs(0))
    shapes = {"qkv.weight": (24, 8), "proj.weight": (8, 8), "rpb": (2, 9)}
    layer.load_weights({name: np.ones(shape) for name, shape in shapes.items()})
    assert (layer.rpb[...] == 1).all()
    np.testing.assert_array_equal(layer.sinks[...], SINKS)


@pytest.mark.gpu
def test_the_keys_gradient_alone_beside_a_bias():
    case = dense.Case(bias="1HTS", sinks=True)
    inputs, (d_out, d_lse) = case.inputs("bfloat16"), case.cotangents("bfloat16")
    pull_back = jax.vjp(lambda key: case.attend(inputs | {"key": key}, "fused"), inputs["key"])[1]
    assert_close({"d_key": pull_back(d_out)[0]}, case.expected(inputs, (d_out, d_lse)), "bfloat16")
