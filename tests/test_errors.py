"""Mistakes that are easy to make get an error that names the cause."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na
import jax_na.nnx

X = np.ones((1, 6, 2, 8), "float32")
FLAT = X.reshape(1, 6, 16)
WIDE_IDS = np.array([[0, 0, 0, 1, 1, 1]]) << 32


def delta_net():
    return jax_na.nnx.GatedDeltaNet(16, 1, 2, 8, 8, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jax_na.causal_conv1d(FLAT, np.ones((4, 16))),
            ValueError,
            r"weight.*\[channels, w",
        ),
        (lambda: delta_net().prefill(FLAT, None, [0]), TypeError, "cache.*init_cache"),
        (lambda: delta_net().decode(FLAT[:, 0], None, [0]), TypeError, "cache.*init_cache"),
        (
            lambda: jax_na.na1d(X, X, X, 3, dropout_rate=0.1, dropout_rng=0),
            TypeError,
            "dropout_rng",
        ),
        (
            lambda: jax_na.nnx.attention_fn(X, X, X, dropout_rate=0.1, dropout_rng=0),
            TypeError,
            "_rng",
        ),
        (lambda: delta_net()(FLAT, segment_ids=WIDE_IDS), ValueError, "segment_ids.*cannot hold"),
        (
            lambda: jax_na.dot_product_attention(X, X, X, segment_ids=WIDE_IDS),
            ValueError,
            "segment_ids.*cannot hold",
        ),
        (lambda: jax_na.l2norm(X, eps=None), TypeError, "eps is None"),
        (lambda: jax_na.l2norm(X, eps=-1e3), ValueError, "eps is -1000"),
        (lambda: jax_na.na1d(X, X, X[..., :0], 3), ValueError, "value.*at least 1"),
        (
            lambda: jax_na.nnx.attention_fn(X, X, X, einsum_dot_general=jnp.dot),
            NotImplementedError,
            "einsum_dot_general",
        ),
    ],
)
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_list_says_which_sequences_have_a_state():
    pool, weight = np.ones((2, 2, 16), "float32"), np.ones((16, 3), "float32")
    y, _ = jax_na.causal_conv1d_step(
        FLAT[0, :2], weight, pool, [0, 1], has_initial_state=[True, False]
    )
    np.testing.assert_array_equal(y[:, 0], [3, 1])


def test_numpy_integers_past_32_bits_do_not_wrap_around():
    pool, far = np.zeros((2, 2, 16), "float32"), np.array([2**32])
    _, after = jax_na.causal_conv1d_step(FLAT[0, :1], np.ones((16, 3), "float32"), pool, far)
    np.testing.assert_array_equal(after, pool)
    out = jax_na.dot_product_attention(X, X, X, key_value_seq_lengths=far)
    np.testing.assert_allclose(out, X, rtol=1e-2)
    out = jax_na.na1d(X[:, :1], X, X, 3, is_causal=True, query_offset=far)
    np.testing.assert_array_equal(out, 0)


def test_the_triangle_layer_takes_an_empty_batch():
    layer = jax_na.nnx.TriangleAttention(2, 8, rngs=nnx.Rngs(0))
    assert layer(jnp.ones((0, 3, 3, 8)), jnp.ones((0, 3, 3), bool)).shape == (0, 3, 3, 8)
