"""The layers' masks, attention dropout and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx

X = np.random.default_rng(0).standard_normal((2, 6, 7, 8)).astype(np.float32)
libraries = pytest.mark.parametrize("library", ["nnx", "linen"])


def build(library, **options):
    """call(x, seed, **arguments), which trains unless the seed is None."""
    options = {"num_heads": 2, "kernel_size": (3, 3), "precision": "highest"} | options
    layer = jax_na.nnx.NeighborhoodAttention(in_features=8, **options, rngs=nnx.Rngs(0))
    parameters = nnx.to_pure_dict(nnx.state(layer, nnx.Param))

    def call(x, seed=None, **arguments):
        arguments["deterministic"] = seed is None
        if library == "nnx":
            return layer(x, **arguments, rngs=nnx.Rngs(seed or 0))
        module = jax_na.linen.NeighborhoodAttention(**options)
        rngs = {} if seed is None else {"dropout": jax.random.key(seed)}
        return module.apply({"params": parameters}, x, **arguments, rngs=rngs)

    return call


@libraries
def test_attention_dropout_follows_the_key_and_keeps_the_mean(library):
    call, plain = build(library, attention_dropout_rate=0.3), build(library)(X)
    np.testing.assert_array_equal(call(X), plain)
    np.testing.assert_array_equal(call(X, 1), call(X, 1))
    runs = np.array([call(X, seed) for seed in range(64)])
    errors = [np.linalg.norm(x - plain) for x in (runs[0], runs.mean(0))]
    assert errors[0] > 0.1 * np.linalg.norm(plain)
    assert errors[1] < errors[0] / 5


def test_nnx_draws_from_its_own_stream_until_eval():
    layer = jax_na.nnx.NeighborhoodAttention(
        2, 8, (3, 3), attention_dropout_rate=0.5, rngs=nnx.Rngs(0)
    )
    run = nnx.jit(lambda layer: layer(X))
    assert not np.array_equal(run(layer), run(layer))
    layer.eval()
    np.testing.assert_array_equal(run(layer), run(layer))


@libraries
def test_dropout_and_padding_leave_causality_and_hidden_tokens_alone(library):
    call = build(library, is_causal=(True, False), attention_dropout_rate=0.2)
    key_mask = np.ones(X.shape[:-1], bool)
    key_mask[:, :, 5:] = False
    x = np.where(key_mask[..., None], X, np.nan)
    gradient = jax.grad(lambda x: (call(x, 0, key_mask=key_mask)[:, :3] ** 2).sum())(x)
    assert gradient[:, :3, :5].any(-1).mean() > 0.9
    assert not gradient[:, 3:].any()
    assert not gradient[:, :, 5:].any()


@libraries
def test_a_mask_is_a_bias_of_minus_infinity(library):
    call, cross = build(library), np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
    np.testing.assert_array_equal(call(X, mask=cross), call(X, bias=jnp.log(cross * 1.0)))
    assert not np.allclose(call(X, mask=cross), call(X))


@libraries
def test_a_short_input_is_padded_with_its_masks(library):
    rng = np.random.default_rng(1)
    masks = {"key_mask": rng.random((2, 6, 7)) < 0.8, "mask": rng.random((6, 1, 2, 3, 3)) < 0.8}
    padded = {
        "key_mask": np.pad(masks["key_mask"], [(0, 0), (0, 3), (0, 2)], constant_values=True),
        "mask": np.pad(masks["mask"], [(0, 3)] + [(0, 0)] * 4),
    }
    strict = build(library, dilation=3)
    expected = strict(np.pad(X, [(0, 0), (0, 3), (0, 2), (0, 0)]), **padded)[:, :6, :7]
    found = build(library, dilation=3, pad_input=True)(X, **masks)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(ValueError, match="needs at least 9"):
        strict(X)


@libraries
def test_wrong_rate(library):
    with pytest.raises(ValueError, match="attention_dropout_rate is -1"):
        build(library, attention_dropout_rate=-1)(X)
