"""`logits_soft_cap`, beyond the neighborhood cases that every route runs with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from tests.closeness import check
from tests.dense.cases import Case as Dense
from tests.neighborhood.cases import ROUTES
from tests.neighborhood.cases import Case as Neighborhood
from tests.programs import custom_calls

X = np.float32(np.random.default_rng(0).standard_normal((2, 12, 2, 8)))


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize(
    "case",
    [
        Dense(queries=300, kv_heads=2, is_causal=True, cap=2.0, with_lse=True),
        Dense(1, 150, dim=256, window=(40, 0), scale=0.25, cap=5.0),
    ],
    ids=["causal", "gemma"],
)
def test_dense(case, implementation, dtype):
    check(case, implementation, dtype)


def test_dense_with_everything_else():
    case = Dense(3, 40, 70, bias="1HTS", mask="B1TS", key_lengths=(7, 70, 0), cap=1.0)
    check(case, "xla", "float32")


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("cap", [50.0, 1e6, 1e300])
def test_a_cap_far_above_the_logits_loses_no_precision(cap, implementation, dtype):
    check(Neighborhood((40,), 9, cap=cap), implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_the_bias_comes_after_the_cap_and_can_hide_a_key(implementation, dtype):
    case = Neighborhood((40,), 9, cap=1.0)
    inputs, rpb = case.inputs(dtype), np.full((2, 17), -1e9, "float32")
    rpb[:, 8] = 0  # each query's own token
    out = case.attend(inputs | {"rpb": rpb}, implementation)
    np.testing.assert_allclose(np.float32(out), np.float32(inputs["value"]), 1e-5)


def families(case, dtype):
    inputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in case.shapes.items()}
    step = jax.grad(lambda x: case.attend(x, "fused").astype("float32").sum())
    return [name.split("_")[2] for name in custom_calls(step, inputs)]


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_flash_kernels(dtype, dim, table, hopper):
    case = Neighborhood((20, 24), (13, 17), dim=dim, table=table, key_mask="random", cap=1.5)
    with force_kernel("flash"):
        assert families(case, dtype) == ["flash"] * 3
        check(case, "fused", dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_large_window_goes_to_the_flash_kernels(dtype):
    case = Neighborhood((96, 96), 49, dim=128, cap=1.5)
    with device.assume_card(H100):
        assert families(case, dtype) == ["flash"] * 3


def test_cudnn_says_why_not_and_the_kernels_take_the_call():
    x = jax.ShapeDtypeStruct((1, 1024, 8, 128), "bfloat16")
    attend = functools.partial(jax_na.dot_product_attention, is_causal=True, logits_soft_cap=50)
    with device.assume_card(A100):
        (call,) = jax_na.explain(attend, x, x, x)
        assert custom_calls(attend, x, x, x) == ["jax_na_flash_forward"]
    assert call.refusals == {"cudnn": "cuDNN takes no logits_soft_cap"}


@pytest.mark.parametrize(
    ("cap", "error", "message"),
    [
        *((cap, ValueError, "positive and finite") for cap in (0, -1.0, np.inf, np.nan)),
        *((cap, TypeError, "pass a number") for cap in ("30", True, np.ones(2), 1j)),
    ],
)
def test_bad_caps_are_refused(cap, error, message):
    for call in (
        lambda: jax_na.na1d(X, X, X, 3, logits_soft_cap=cap),
        lambda: jax_na.dot_product_attention(X, X, X, logits_soft_cap=cap),
        lambda: jax_na.nnx.attention_fn(X, X, X, logits_soft_cap=cap),
        lambda: jax_na.nnx.NeighborhoodAttention(2, 8, (3,), logits_soft_cap=cap, rngs=nnx.Rngs(0)),
    ):
        with pytest.raises(error, match=f"logits_soft_cap is .*{message}"):
            call()


def test_a_traced_cap_is_refused():
    with pytest.raises(TypeError, match="not traced"):
        jax.jit(lambda cap: jax_na.na1d(X, X, X, 3, logits_soft_cap=cap))(1.0)


@pytest.mark.parametrize("library", [jax_na.nnx, jax_na.linen])
def test_attention_fn(library):
    logits = 0.5 * np.tanh(np.einsum("bqhd,bkhd->bhqk", X, X) / 8**0.5 / 0.5)
    expected = np.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), X)
    found = library.attention_fn(X, X, X, logits_soft_cap=0.5, precision="highest")
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_layers():
    x, options = jnp.asarray(X[:, :, 0]), {"logits_soft_cap": 0.5, "precision": "highest"}
    layer = jax_na.nnx.NeighborhoodAttention(2, 8, (5,), **options, rngs=nnx.Rngs(0))
    vectors = jnp.unstack(layer.qkv(x).reshape(2, 12, 3, 2, 4), axis=2)
    expected = layer.out(jax_na.na1d(*vectors, 5, rpb=layer.rpb[...], **options).reshape(x.shape))
    params = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    for found in (layer(x), jax_na.linen.NeighborhoodAttention(2, 5, **options).apply(params, x)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
