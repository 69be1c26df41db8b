"""The kernels of the convolution and the norm, against their decomposed routes in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import poison_free_memory
from tests.delta.cases import assert_close
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives, custom_calls

DTYPES = ["bfloat16", "float16", "float32"]


def normal(dtype, **shapes):
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()
    }


def results(function, inputs):
    outputs, pull_back = jax.vjp(function, inputs)
    cotangents = [np.cos(np.arange(y.size)).reshape(y.shape).astype(jnp.bfloat16) for y in outputs]
    like = tuple(
        jnp.zeros_like(y) + d.astype(y.dtype) for y, d in zip(outputs, cotangents, strict=True)
    )
    return {f"result {n}": y for n, y in enumerate(outputs)} | pull_back(like)[0]


def check(function, inputs, dtype, kernel):
    def run(inputs):
        return results(function, inputs)

    assert kernel in custom_calls(run, inputs)
    poison_free_memory()
    found = jax.jit(run)(inputs)
    with jax_na.use_implementation("xla"):
        assert not custom_calls(run, inputs)
        expected = jax.jit(run)(jax.tree.map(np.float32, inputs))
    assert all(x.dtype == dtype for x in found.values())
    assert_close(found, jax.tree.map(np.float64, expected), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "activation"), [(2, "silu"), (3, None), (4, "silu")])
@pytest.mark.parametrize("offsets", [None, (0, 0, 1, 3, 3, 67, 68, 198)])
def test_convolution(width, activation, offsets, dtype):
    batch, sequences = (1, 7) if offsets else (3, 3)
    shapes = {"weight": (516, width), "bias": (516,), "initial_state": (sequences, width - 1, 516)}
    inputs = normal(dtype, x=(batch, 203, 516), **shapes)
    if offsets:
        inputs["x"][:, offsets[-1] :] = np.nan
    options = {"activation": activation, "cu_seqlens": offsets}
    check(lambda x: jax_na.causal_conv1d(**x, **options), inputs, dtype, "jax_na_convolution")


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_mapped_convolution(axes):
    inputs = normal(
        "float32", x=(2,) * (axes[0] == 0) + (3, 70, 8), weight=(2,) * (axes[1] == 0) + (8, 4)
    )
    mapped = jax.vmap(jax_na.causal_conv1d, axes)
    check(lambda x: mapped(x["x"], x["weight"]), inputs, "float32", "jax_na_convolution")


ONE_TOKEN = {"slots": np.array([3, -1, 0, 7]), "has_initial_state": np.array([1, 1, 0, 1], bool)}
FORKS = {"slots": np.array([[0, 1], [-1, 2], [3, 9], [4, 4]]), "initial_slots": [4, 0, -1, 0]}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("paging", "width", "dtype"),
    [(ONE_TOKEN, 4, "bfloat16"), (FORKS, 3, "float16"), (FORKS, 2, "float32")],
)
def test_convolution_step(paging, width, dtype):
    shapes = {"weight": (516, width), "bias": (516,), "pool": (5, width - 1, 516)}
    inputs = normal(dtype, x=(*paging["slots"].shape, 516), **shapes)
    step = functools.partial(jax_na.causal_conv1d_step, **paging, activation="silu")
    check(lambda x: step(**x), inputs, dtype, "jax_na_convolution_step")


@pytest.mark.gpu
def test_mapped_convolution_step():
    inputs = normal("float32", x=(2, 4, 8), weight=(2, 8, 4), pool=(2, 5, 3, 8))
    step = jax.vmap(lambda x: jax_na.causal_conv1d_step(**x, **ONE_TOKEN))
    check(step, inputs, "float32", "jax_na_convolution_step")


@pytest.mark.gpu
def test_a_step_has_the_same_bits_with_a_wider_pool():
    inputs = normal("bfloat16", x=(4, 16), weight=(16, 4), pool=(5, 3, 16))
    step = functools.partial(jax_na.causal_conv1d_step, **ONE_TOKEN, activation="silu")
    wide = inputs | {"pool": np.float32(inputs["pool"])}
    for found, expected in zip(step(**wide), step(**inputs), strict=True):
        np.testing.assert_array_equal(np.float32(found), np.float32(expected))


@pytest.mark.gpu
def test_a_narrow_filter_sees_no_nan_outside_its_window():
    inputs = normal("float32", x=(1, 9, 4), weight=(4, 2))
    inputs["x"][0, 3] = np.nan
    y, _ = jax_na.causal_conv1d(**inputs)
    assert np.flatnonzero(np.isnan(y[0, :, 0])).tolist() == [3, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(8,), (3, 37, 128), (70, 24), (5, 1000)])
def test_norm(shape, dtype):
    check(lambda x: (jax_na.l2norm(x["x"], eps=0.5),), normal(dtype, x=shape), dtype, "jax_na_norm")


def both(inputs):
    y, final = jax_na.causal_conv1d(**inputs, activation="silu")
    return jax_na.l2norm(y.reshape(*y.shape[:-1], -1, 8)), final


def test_explain_lists_them_apart_from_attention():
    inputs = normal("bfloat16", x=(1, 5, 8), weight=(8, 5))
    with device.assume_card(H100), jax_na.use_implementation("fused"):
        explanation = jax_na.explain(both, inputs)
    routes = [(call.operation, call.route) for call in explanation.helpers]
    assert (len(explanation), routes) == (0, [("causal_conv1d", "xla"), ("l2norm", "fused")])
    assert "2 to 4 taps" in str(explanation)


def test_compare():
    comparison = jax_na.compare(both, normal("bfloat16", x=(1, 5, 8), weight=(8, 4)))
    assert comparison.ok and comparison.calls["xla"] == 2


# Routed to the kernels but compiled for a CPU, a call takes the same shards to the reference.
@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_shards_exchange_only_the_gradient_of_the_weight(mode):
    inputs, mesh = normal("float32", x=(2, 9, 32), weight=(32, 4)), mesh_for(mode, (2, 4))
    layout = {"x": NamedSharding(mesh, P("a", None, "b")), "weight": NamedSharding(mesh, P("b"))}
    placed = jax.device_put(inputs, layout)
    step = jax.jit(jax.grad(lambda x: jnp.sin(both(x)[0]).sum()))
    with device.assume_card(H100):
        assert custom_calls(both, inputs) == ["jax_na_convolution", "jax_na_norm"]
        assert len(custom_calls(step, inputs)) == 4
        compiled = step.lower(placed).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert_close(compiled(placed), jax.tree.map(np.float64, step(inputs)))
