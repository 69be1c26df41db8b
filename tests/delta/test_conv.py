"""The causal convolution against its definition."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_na
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def one_sequence(x, weight, bias, state):
    extended = np.concatenate([state, x])
    windows = [extended[t : t + weight.shape[1]] for t in range(len(x))]
    y = np.reshape([(window * weight.T).sum(0) + bias for window in windows], x.shape)
    return y / (1 + np.exp(-y)), extended[len(x) :]


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("offsets", [None, (0, 0, 1, 3, 3, 12, 18)])
def test_output_state_and_gradients(width, offsets):
    x, weight, bias = normal(1 if offsets else 3, 20, 6), normal(6, width), normal(6)
    pieces = [(0, slice(*pair)) for pair in itertools.pairwise(offsets)] if offsets else [0, 1, 2]
    initial = normal(len(pieces), width - 1, 6)

    @jax.jit
    def convolve(x, weight, bias, initial):
        options = {"activation": "silu", "initial_state": initial, "cu_seqlens": offsets}
        return jax_na.causal_conv1d(x, weight, bias, **options)

    y, final = convolve(x, weight, bias, initial)
    expected = np.zeros_like(x)
    for n, piece in enumerate(pieces):
        expected[piece], state = one_sequence(x[piece], weight, bias, initial[n])
        np.testing.assert_array_equal(final[n], state)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    check_grads(convolve, (x, weight, bias, initial), 1, ["rev"], eps=1e-2)


@pytest.mark.parametrize("route", ["xla", pytest.param("fused", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_segments(width, route):
    x, weight, bias, initial = (
        normal(3, 135, 8),
        normal(8, width),
        normal(8),
        normal(3, width - 1, 8),
    )
    cuts = [(0, 1, 3, 6, 63, 64, 66, 129, 134, 135), (0, 135), (0, 2, 65, 128, 133, 135)]
    ids = np.array([np.repeat(np.arange(len(row) - 1) % 2, np.diff(row)) for row in cuts])

    def together(x, weight, bias, initial):
        options = {"activation": "silu", "initial_state": initial, "segment_ids": ids}
        return jax_na.causal_conv1d(x, weight, bias, **options)

    def apart(x, weight, bias, initial):
        rows = []
        for n, row in enumerate(cuts):
            states = jnp.zeros((len(row) - 1, width - 1, 8)).at[0].set(initial[n])
            options = {"activation": "silu", "initial_state": states, "cu_seqlens": row}
            y, final = jax_na.causal_conv1d(x[n : n + 1], weight, bias, **options)
            rows.append((y[0], final[-1]))
        return jax.tree.map(lambda *x: jnp.stack(x), *rows)

    def results(function, route):
        with jax_na.use_implementation(route):
            assert jax_na.explain(function, x, weight, bias, initial).helpers[0].route == route
            found, pull_back = jax.vjp(jax.jit(function), x, weight, bias, initial)
            return jax.tree.leaves((found, pull_back((np.cos(x), initial))))

    for found, expected in zip(results(together, route), results(apart, "xla"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_no_document_sees_the_one_before_it_or_the_tail():
    x, weight = normal(1, 130, 4), normal(4, 4)
    x[:, :37] = x[:, 128:] = np.nan
    y, final = jax_na.causal_conv1d(x, weight, cu_seqlens=[0, 37, 88, 128])
    alone, state = jax_na.causal_conv1d(x[:, 37:88], weight)
    np.testing.assert_allclose(y[:, 37:88], alone, atol=1e-6, equal_nan=False)
    np.testing.assert_array_equal(final[1], state[0])
    assert not y[:, 128:].any()


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_split_batch_and_channels_exchange_nothing(mode):
    x, weight, mesh = normal(2, 9, 8), normal(8, 4), mesh_for(mode, (2, 4))
    placed = jax.device_put(
        (x, weight), (NamedSharding(mesh, P("a", None, "b")), NamedSharding(mesh, P("b")))
    )
    compiled = jax.jit(jax_na.causal_conv1d).lower(*placed).compile()
    assert collectives(compiled) == []
    np.testing.assert_allclose(compiled(*placed)[0], jax_na.causal_conv1d(x, weight)[0], atol=1e-6)


def test_dtypes():
    x = jnp.ones((1, 3, 2), "bfloat16")
    y, final = jax_na.causal_conv1d(x, x[0].T, np.ones(2), initial_state=np.ones((1, 2, 2)))
    assert (y.dtype, final.dtype, jax_na.l2norm(x).dtype) == (jnp.bfloat16,) * 3
    assert jax_na.causal_conv1d(x, np.ones((2, 3)))[0].dtype == jnp.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((5, 6))}, r"x has shape \(5, 6\)"),
        ({"weight": np.ones((6, 1, 4))}, r"weight has shape \(6, 1, 4\)"),
        ({"bias": np.ones(4)}, r"bias has shape \(4,\)"),
        ({"initial_state": np.ones((2, 6, 3))}, r"width - 1, channels\], here \(2, 3, 6\)"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"cu_seqlens": [0, 5]}, "the batch is 2"),
        ({"segment_ids": np.ones(5, int)}, r"segment_ids has shape \(5,\)"),
        ({"segment_ids": np.ones((2, 5), int), "cu_seqlens": [0, 5]}, "both given"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        jax_na.causal_conv1d(**{"x": np.ones((2, 5, 6)), "weight": np.ones((6, 4))} | change)
