"""NeighborhoodAttention in nnx and linen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx
from tests import oracle
from tests.neighborhood.cases import ROUTES

X = np.random.default_rng(0).standard_normal((2, 9, 10, 16)).astype(np.float32)


def build(library, x=X, **options):
    """The layer's parameters as a plain tree, and a function of them and the input."""
    options = {"num_heads": 4, "kernel_size": (3, 5)} | options
    if library == "linen":
        layer = jax_na.linen.NeighborhoodAttention(**options)
        parameters = layer.init(jax.random.key(0), x, deterministic=True)["params"]
        return parameters, lambda p, x: layer.apply({"params": p}, x, deterministic=True)
    layer = jax_na.nnx.NeighborhoodAttention(in_features=x.shape[-1], **options, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)

    def apply(parameters, x):
        loaded = jax.tree.map(lambda leaf: leaf, state)
        nnx.replace_by_pure_dict(loaded, parameters)
        return nnx.merge(graph, loaded)(x)

    return nnx.to_pure_dict(state), apply


libraries = pytest.mark.parametrize("library", ["nnx", "linen"])


@libraries
def test_parameter_names_and_shapes_are_stable(library):
    parameters, _ = build(library, num_kv_heads=2, qkv_features=24, out_features=7)
    assert jax.tree.map(jnp.shape, parameters) == {
        "qkv": {"kernel": (16, 48), "bias": (48,)},
        "rpb": (4, 5, 9),
        "out": {"kernel": (24, 7), "bias": (7,)},
    }
    parameters, _ = build(library, use_rpb=False, use_bias=False)
    assert jax.tree.map(jnp.shape, parameters) == {
        "qkv": {"kernel": (16, 48)},
        "out": {"kernel": (16, 16)},
    }


@libraries
@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_output_and_table_gradient_match_the_oracle(library, implementation, dtype):
    window = {
        "kernel_size": (3, 5),
        "stride": (1, 2),
        "dilation": (2, 1),
        "is_causal": (True, False),
        "boundary": ("shift", "circular"),
    }
    normal = jax.nn.initializers.normal(0.5)
    parameters, apply = build(
        library,
        **window,
        num_kv_heads=2,
        rpb_init=normal,
        bias_init=normal,
        scale=0.3,
        dtype=dtype,
        precision="highest",
        implementation=implementation,
    )
    out, pull_back = jax.vjp(lambda p: apply(p, X), parameters)
    (gradients,) = pull_back(X.astype(out.dtype))
    assert out.dtype == dtype
    assert {g.dtype for g in jax.tree.leaves(gradients)} == {jnp.dtype("float32")}

    p = jax.tree.map(np.float64, parameters)
    qkv = (X @ p["qkv"]["kernel"] + p["qkv"]["bias"]).reshape(2, 9, 10, 8, 4)
    inputs = {"query": qkv[..., :4, :], "key": qkv[..., 4:6, :], "value": qkv[..., 6:, :]}
    d_out = X @ p["out"]["kernel"].T
    values, *_ = oracle.attention(
        inputs | {"rpb": p["rpb"]}, window, 0.3, d_out, np.zeros((2, 9, 10, 4))
    )
    expected = values["out"].reshape(X.shape) @ p["out"]["kernel"] + p["out"]["bias"]
    for found, wanted in ((out, expected), (gradients["rpb"], values["d_rpb"])):
        error = np.linalg.norm(np.float64(found) - wanted) / np.linalg.norm(wanted)
        assert error < 4 * float(jnp.finfo(dtype).eps) + 1e-6


@libraries
@pytest.mark.parametrize("grid", [(12,), (6, 7), (3, 4, 5)])
def test_any_rank_and_another_resolution(library, grid):
    parameters, apply = build(
        library, np.ones((1, *grid, 8), np.float32), kernel_size=[3] * len(grid)
    )
    larger = np.ones((3, *(side + 2 for side in grid), 8), np.float32)
    assert jax.jit(apply)(parameters, larger).shape == larger.shape


def test_nnx_needs_to_know_the_rank_of_its_table():
    with pytest.raises(ValueError, match=r"\(7, 7\), or rank"):
        jax_na.nnx.NeighborhoodAttention(2, 16, 7, rngs=nnx.Rngs(0))
    assert jax_na.nnx.NeighborhoodAttention(2, 16, 7, rank=2, rngs=nnx.Rngs(0)).rpb.shape == (
        2,
        13,
        13,
    )
    assert (
        jax_na.nnx.NeighborhoodAttention(2, 16, 7, use_rpb=False, rngs=nnx.Rngs(0))(X).shape
        == X.shape
    )


def test_dropout_in_nnx():
    layer = jax_na.nnx.NeighborhoodAttention(2, 16, (3, 3), dropout_rate=0.5, rngs=nnx.Rngs(0))
    first, second, whole = layer(X), layer(X), layer(X, deterministic=True)
    assert 0.4 < np.mean(first == 0) < 0.6
    assert not np.array_equal(first, second)
    np.testing.assert_allclose(first[first != 0], 2 * whole[first != 0], rtol=1e-6)
    layer.eval()
    np.testing.assert_array_equal(layer(X), whole)


def test_dropout_in_linen():
    layer = jax_na.linen.NeighborhoodAttention(2, 3, dropout_rate=0.5)
    variables = layer.init(jax.random.key(0), X, deterministic=True)
    whole = layer.apply(variables, X, deterministic=True)
    dropped = layer.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(1)})
    assert 0.4 < np.mean(dropped == 0) < 0.6
    np.testing.assert_allclose(dropped[dropped != 0], 2 * whole[dropped != 0], rtol=1e-6)


@libraries
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "num_heads is 3.*16 features"),
        ({"num_kv_heads": 3}, "num_kv_heads is 3"),
        ({"dropout_rate": 1.5}, "dropout_rate is 1.5"),
        ({"kernel_size": (3, 3, 3)}, r"input has shape \(2, 9, 10, 16\).*3 grid axes"),
        ({"dilation": 3}, "grid axis 1 has length 10.*at least 15"),
    ],
)
def test_bad_settings(library, options, message):
    with pytest.raises(ValueError, match=message):
        parameters, apply = build(library, **options)
        apply(parameters, X)
