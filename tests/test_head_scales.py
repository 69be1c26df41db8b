"""A scale for each head is the same as multiplying each head's queries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_na
from tests.closeness import worst_row

SCALE = np.float32([0.3, -0.2, 0.0, 0.1])


def triangle(query, key, value, **options):
    bias = jnp.cos(jnp.arange(4 * 40 * 40.0)).reshape(1, 1, 4, 40, 40)
    rows = (x.repeat(4 // x.shape[2], 2)[None] for x in (query, key, value))
    return jax_na.triangle_attention(*rows, bias, **options)[0]


FUNCTIONS = {
    "dense": functools.partial(jax_na.dot_product_attention, is_causal=True),
    "neighborhood": functools.partial(jax_na.na1d, kernel_size=7, logits_soft_cap=2.0),
    "triangle": triangle,
}


def vectors(dtype):
    draw = np.random.default_rng(0).standard_normal
    return [draw((2, 40, heads, 16)).astype(jnp.dtype(dtype)) for heads in (4, 2, 2)]


def with_gradients(function, *inputs):
    out, pull_back = jax.vjp(function, *inputs)
    return out, *pull_back(jnp.sign(out))


@pytest.mark.parametrize(
    ("name", "route", "dtype"),
    [
        *((name, "xla", "float32") for name in FUNCTIONS),
        *(
            pytest.param(name, "fused", "float32", marks=pytest.mark.cpu)
            for name in [*FUNCTIONS][:2]
        ),
        *(pytest.param(name, "fused", "float16", marks=pytest.mark.gpu) for name in FUNCTIONS),
        pytest.param("dense", "cudnn", "float16", marks=pytest.mark.gpu),
    ],
)
def test_outputs_and_gradients(name, route, dtype):
    attend = functools.partial(FUNCTIONS[name], precision="highest")

    def ours(scale, *x):
        return attend(*x, scale=scale, implementation=route)

    def by_hand(scale, query, *x):
        return attend(query * scale.reshape(1, 1, 4, 1), *x, scale=1, implementation="xla")

    given = vectors(dtype)
    found, pull_back = jax.vjp(jax.jit(ours), SCALE, *given)
    expected, pull_back_by_hand = jax.vjp(jax.jit(by_hand), SCALE, *map(np.float32, given))
    gradients = zip(pull_back(given[0]), pull_back_by_hand(np.float32(given[0])), strict=True)
    for pair in ((found, expected), *gradients):
        assert worst_row(*pair) < (1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["dense", "neighborhood"])
def test_under_vmap_and_with_sharded_heads(name):
    def attend(scale, *x):
        return FUNCTIONS[name](*x, scale=scale, implementation="fused")

    given, scales = vectors("float32"), np.stack([SCALE, SCALE[::-1]])
    each = [with_gradients(attend, scale, *given) for scale in scales]
    mapped = jax.vmap(lambda scale: with_gradients(attend, scale, *given))(scales)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])):
        placed = jax.device_put(given, P(None, None, "model"))
        sharded = jax.jit(functools.partial(with_gradients, attend))(SCALE, *placed)
    for expected, both, on_mesh in zip(zip(*each, strict=True), mapped, sharded, strict=True):
        np.testing.assert_allclose(both, np.stack(expected), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(on_mesh, expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_another_length_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="scale"):
        FUNCTIONS[name](*vectors("float32"), scale=SCALE[:3])
