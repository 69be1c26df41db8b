"""attention_fn inside Flax's own multi-head attention, against Flax's own function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._runtime import device

X = np.random.default_rng(0).standard_normal((2, 3, 10, 16)).astype(np.float32)
VALID = np.arange(10) < np.array([[10, 7, 4], [9, 10, 1]])[..., None]
PADDING = np.float32(VALID)[:, :, None, None]
CAUSAL = np.asarray(linen.make_causal_mask(X[..., 0]))

DTYPES = ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)]


def layer(library, ours, dtype, **options):
    """A function of the input and the call's options, which returns the output and sown weights."""
    options |= {"num_heads": 2, "dtype": dtype, "precision": "highest"}
    if ours:
        options["attention_fn"] = getattr(jax_na, library).attention_fn

    def in_nnx(x, **call):
        module = nnx.MultiHeadAttention(
            in_features=16, decode=False, deterministic=False, rngs=nnx.Rngs(0), **options
        )
        return module(x, **call), jax.tree.leaves(nnx.state(module, nnx.Intermediate))

    def in_linen(x, **call):
        module = linen.MultiHeadDotProductAttention(deterministic=False, **options)
        keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
        out, state = module.apply(
            module.init(keys, X), x, **call, rngs=keys, mutable="intermediates"
        )
        return out, jax.tree.leaves(state)

    return in_nnx if library == "nnx" else in_linen


def assert_near(found, expected, dtype):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert ours.dtype == dtype
        error = np.linalg.norm(np.float32(ours) - theirs) / np.linalg.norm(theirs)
        assert error < 4 * float(jnp.finfo(dtype).eps) + 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {"mask": PADDING * CAUSAL}),
        ({"dropout_rate": 0.3}, {"mask": PADDING * CAUSAL}),
        ({"dropout_rate": 0.3, "broadcast_dropout": False}, {"sow_weights": True}),
        ({}, {"mask": PADDING * CAUSAL, "sow_weights": True}),
    ],
)
def test_matches_flax(options, call, library, dtype):
    with jax.default_matmul_precision("highest"):
        expected = layer(library, False, "float32", **options)(X, **call)
    assert len(expected[1]) == call.get("sow_weights", False)
    assert_near(layer(library, True, dtype, **options)(X, **call), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("options", "call"), [({}, {}), ({"dropout_rate": 0.2}, {}), ({}, {"sow_weights": True})]
)
def test_causality_and_padding_hold_with_dropout_and_sown_weights(options, call, dtype):
    attend = functools.partial(
        layer("nnx", True, dtype, **options), mask=PADDING, is_causal=True, **call
    )
    (decision,) = jax_na.explain(attend, X)
    takes_cudnn = dtype == "bfloat16" and not options and not device.kernel_card().is_hopper
    on_a_gpu = "cudnn" if takes_cudnn else "fused"
    assert decision.route == (on_a_gpu if device.cuda_devices() else "fused")
    gradient = jax.grad(lambda x: attend(x)[0][:, :, 5].astype("float32").sum())(X)
    reached = np.asarray(gradient).any(-1)
    may_reach = VALID & (np.arange(10) <= 5) | (np.arange(10) == 5)
    assert not (reached & ~may_reach).any()
    assert reached[0, 0, :6].sum() >= 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_decoding_equals_one_causal_pass(library, dtype):
    x, steps = X[0], []
    options = {"num_heads": 2, "dtype": dtype, "precision": "highest"}
    options["attention_fn"] = getattr(jax_na, library).attention_fn
    if library == "nnx":
        module = nnx.MultiHeadAttention(in_features=16, rngs=nnx.Rngs(0), **options)
        whole = module(x, decode=False, is_causal=True)
        module.init_cache(x.shape, jnp.dtype(dtype))
        steps = [module(x[:, t : t + 1], decode=True) for t in range(10)]
    else:
        module = linen.MultiHeadDotProductAttention(decode=True, **options)
        variables = module.init(jax.random.key(0), x)
        whole = module.clone(decode=False).apply({"params": variables["params"]}, x, mask=CAUSAL[0])
        for t in range(10):
            out, cache = module.apply(variables, x[:, t : t + 1], mutable="cache")
            variables |= cache
            steps.append(out)
    assert_near(jnp.concatenate(steps, 1), np.float32(whole), dtype)


def test_bound_options_and_no_batch_axis():
    q, bias = X[0, 0].reshape(10, 2, 8), X[1, :2, :, :10]
    options = {"bias": bias, "scale": 1.0, "local_window_size": 2, "is_causal": True}
    found = jax_na.linen.attention_fn(q, q, q, **options)
    np.testing.assert_array_equal(found, jax_na.dot_product_attention(q, q, q, **options))


def test_bound_causality_is_refused_when_decoding():
    q = X[0].reshape(3, 10, 2, 8)
    with pytest.raises(ValueError, match="when decoding"):
        jax_na.linen.attention_fn(q[:, :1], q, q, is_causal=True)


def test_a_wrong_dropout_names_its_argument():
    q = X[0].reshape(3, 10, 2, 8)

    def attend(rate, rng):
        return jax_na.linen.attention_fn(q, q, q, dropout_rate=rate, dropout_rng=rng)

    with pytest.raises(TypeError, match=r"dropout_rate .* not traced"):
        jax.jit(attend)(0.1, jax.random.key(0))
    with pytest.raises(ValueError, match=r"dropout_rate is 1\.5"):
        attend(1.5, jax.random.key(0))
    with pytest.raises(ValueError, match="deterministic=True"):
        attend(0.1, None)
    np.testing.assert_array_equal(attend(1.0, jax.random.key(0)), 0)


def test_a_causal_layer_decodes():
    options = {"attention_fn": jax_na.nnx.attention_fn, "precision": "highest"}
    layer = nnx.MultiHeadAttention(2, 16, **options, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (1, 4, 16))
    layer.init_cache(x.shape)
    steps = [layer(x[:, t : t + 1], is_causal=True, decode=True) for t in range(4)]
    expected = layer(x, is_causal=True, decode=False)
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=1e-5)


@pytest.mark.parametrize(("forced", "dtype"), [(False, "bfloat16"), (True, "float32")])
def test_force_fp32_for_softmax_sets_the_dtype_of_the_sown_weights(forced, dtype):
    options = {"attention_fn": jax_na.linen.attention_fn, "force_fp32_for_softmax": forced}
    layer = linen.MultiHeadAttention(2, dtype="bfloat16", **options)
    x = jax.random.normal(jax.random.key(0), (1, 4, 16))
    _, sown = layer.apply(layer.init(jax.random.key(0), x), x, sow_weights=True, mutable=True)
    assert sown["intermediates"]["attention_weights"][0].dtype == dtype


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_segments_and_offsets_equal_flax_with_their_mask(library):
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 3, 9, 2, 8), "float32")
    ids, offset = np.arange(54).reshape(2, 3, 9) // 4, np.array([[0, 3, 5], [4, 1, 2]])
    places = offset[..., None] + np.arange(4)
    own = np.take_along_axis(ids, places, 2)
    behind = places[..., None] - np.arange(9)
    mask = (own[..., None] == ids[:, :, None]) & (behind >= 0) & (behind <= 2)

    def attend(offset, own, ids, left):
        band = {"query_offset": offset, "segment_ids": own, "key_segment_ids": ids}
        return getattr(jax_na, library).attention_fn(
            query[:, :, :4], key, value, local_window_size=(left, 0), **band
        )

    with jax.default_matmul_precision("highest"):
        assert [call.route for call in jax_na.explain(attend, offset, own, ids, 2)] == ["fused"]
        found = jax.jit(attend)(offset, own, ids, 2)
        expected = linen.dot_product_attention(query[:, :, :4], key, value, mask=mask[:, :, None])
    assert_near(found, expected, "float32")


def test_one_causal_query_takes_its_position_from_the_offset():
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 9, 2, 8), "float32")
    attend = functools.partial(jax_na.nnx.attention_fn, key=key, value=value, is_causal=True)
    with jax.default_matmul_precision("highest"):
        assert_near(attend(query[:, 5:6], query_offset=5), attend(query)[:, 5:6], "float32")
