"""The layers' norms and rotary positions, on the packed projection and apart from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._layers.query_key_norm import Norm, on_projection
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.programs import custom_calls


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def by_flax(qkv, scales, angles, centers, interleaved):
    """With 4 query heads and 2 key heads."""
    *vectors, value = jnp.split(qkv.astype(jnp.float32), [4, 6], -2)
    if centers is not None:
        norm = (
            linen.LayerNorm(use_bias=False, use_fast_variance=False) if centers else linen.RMSNorm()
        )
        vectors = [
            norm.apply({"params": {"scale": s}}, x) for s, x in zip(scales, vectors, strict=True)
        ]
    if angles is not None:
        vectors = [jax_na.rope(x, angles, interleaved=interleaved) for x in vectors]
    return jnp.concatenate([*vectors, value], -2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("dim", "centers", "angles", "interleaved"),
    [
        (32, True, (1, 9, 11, 1, 16), True),
        (128, False, (3, 1, 11, 1, 24), False),
        (72, True, (3, 9, 11, 1, 33), True),
        (24, None, (1, 9, 1, 1, 8), False),
        (8, False, None, True),
    ],
)
def test_the_kernel_against_flax(dim, centers, angles, interleaved, dtype):
    given = (normal(0, 3, 9, 11, 8, dim) + 2).astype(jnp.dtype(dtype)), normal(1, 2, dim)
    angles, d_out = angles and normal(2, *angles), normal(3, *given[0].shape).astype(given[0].dtype)

    def on_kernel(qkv, scales):
        norms = [] if centers is None else [Norm(x, 1e-6, centers) for x in scales]
        return on_projection(qkv, 2, norms, angles, interleaved)

    def results(function):
        out, pull_back = jax.vjp(function, *given)
        return out, *pull_back(d_out.astype(out.dtype))

    assert custom_calls(on_kernel, *given) == ["jax_na_query_key_norm"]
    found = *jax.jit(lambda: results(on_kernel))(), jax.jit(on_kernel)(*given)
    expected = results(lambda *x: by_flax(*x, angles, centers, interleaved))
    for x, y in zip(found, (*expected, expected[0]), strict=True):
        y = np.float32(y)
        np.testing.assert_allclose(
            np.float32(x), y, 2 * float(jnp.finfo(dtype).eps), 1e-5 * np.abs(y).max()
        )


def layer_with(**options):
    return jax_na.nnx.NeighborhoodAttention(
        4, 64, (3, 3), num_kv_heads=2, precision="highest", **options, rngs=nnx.Rngs(0)
    )


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("norm", "interleaved"), [(True, True), ("rms", False)])
def test_angles_act_like_a_transform_in_both_libraries(norm, interleaved, where):
    x, angles = normal(0, 2, 5, 6, 64), np.asarray(jax_na.axial_angles((5, 6), 4))
    own = layer_with(normalize_qk=norm, interleaved=interleaved)
    params = jax.tree.map(lambda x: x + normal(x.size, *x.shape) / 8, nnx.state(own, nnx.Param))
    options = {"num_kv_heads": 2, "precision": "highest", "normalize_qk": norm}
    module = jax_na.linen.NeighborhoodAttention(4, 3, **options, interleaved=interleaved)

    def transformed(params, angles):
        def transform(*vectors):
            return [jax_na.rope(x, angles, interleaved=interleaved) for x in vectors]

        return module.clone(qk_transform=transform).apply({"params": nnx.to_pure_dict(params)}, x)

    calls = (
        transformed,
        lambda params, angles: nnx.merge(nnx.graphdef(own), params)(x, angles=angles),
        lambda params, angles: module.apply({"params": nnx.to_pure_dict(params)}, x, angles=angles),
    )
    with jax.default_device(jax.devices(where)[0]):
        expected, *found = (
            jax.jit(jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1)))(
                params, angles
            )
            for f in calls
        )
    for results in found:
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-3, 1e-3), results, expected)


def test_the_projection_stays_packed_unless_a_norm_is_replaced():
    x, angles = jnp.ones((2, 5, 6, 64)), jax_na.axial_angles((5, 6), 4)
    layer = layer_with(normalize_qk=True)
    with device.assume_card(H100):
        assert "packed" in str(jax_na.explain(lambda x: layer(x, angles=angles), x))
        layer.key_ln = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
        assert "packed" not in str(jax_na.explain(lambda x: layer(x, angles=angles), x))


def test_wrong_options():
    with pytest.raises(ValueError, match="normalize_qk is 'layer'"):
        layer_with(normalize_qk="layer")
    with pytest.raises(ValueError, match="at most 8 pairs"):
        layer_with()(jnp.ones((2, 5, 6, 64)), angles=jnp.ones(9))


@pytest.mark.parametrize("pad_input", [False, True])
def test_a_layer_gives_each_item_of_a_batch_what_it_gives_it_alone(pad_input):
    x, lengths = normal(0, 2, 7, 6, 64), np.array([[7, 4], [2 if pad_input else 3, 6]])
    key_mask, context = normal(1, 2, 7, 6) < 1, normal(2, 2, 3, 64)
    layer, expected = layer_with(pad_input=pad_input, normalize_qk=True), np.zeros_like(x)
    layer.out.bias[...] += 1
    layer.qkv.bias[...] += normal(3, 128)
    padded = np.full_like(x, np.nan)
    for item, (height, width) in enumerate(lengths):
        own = slice(item, item + 1), slice(height), slice(width)
        padded[own] = x[own]
        expected[own] = layer(x[own], key_mask=key_mask[own], context=context[own[0]])
    call = nnx.jit(
        lambda layer, n: layer(padded, key_mask=key_mask, context=context, grid_lengths=n)
    )
    np.testing.assert_allclose(call(layer, lengths), expected, atol=1e-4, equal_nan=False)
    gradients = nnx.grad(lambda layer: call(layer, lengths).sum())(layer)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
