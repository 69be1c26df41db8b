"""TriangleAttention in nnx and linen, against the algorithm written out index by index."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx

RNG = np.random.default_rng(0)
PAIR = RNG.standard_normal((2, 7, 7, 12)).astype(np.float32)
MASK = RNG.random((2, 7, 7)) < 0.8
libraries = pytest.mark.parametrize("library", ["nnx", "linen"])


def build(library, **options):
    """Random parameters as a plain tree, and the layer as a function of its inputs."""
    options = {"num_heads": 2, "head_dim": 8, "precision": "highest"} | options

    def randomized(parameters):
        return jax.tree.map(lambda x: np.float32(RNG.normal(0, 0.4, x.shape)), parameters)

    if library == "linen":
        layer = jax_na.linen.TriangleAttention(**options)
        parameters = randomized(layer.init(jax.random.key(0), PAIR)["params"])
        return parameters, lambda *x: layer.apply({"params": parameters}, *x)
    layer = jax_na.nnx.TriangleAttention(in_features=12, **options, rngs=nnx.Rngs(0))
    state = nnx.state(layer)
    parameters = randomized(nnx.to_pure_dict(state))
    nnx.replace_by_pure_dict(state, parameters)
    nnx.update(layer, state)
    return parameters, layer


def written_out(p, keys, bias):
    """Pair (i, j) attends to the pairs `keys`, with the bias of the pairs `bias`."""
    z = np.float64(PAIR - PAIR.mean(-1, keepdims=True))
    z = z / np.sqrt(z.var(-1, keepdims=True) + 1e-5) * p["norm"]["scale"] + p["norm"]["bias"]
    q, k, v = ((z @ p[n]["kernel"]).reshape(2, 7, 7, 2, 8) for n in ("query", "key", "value"))
    ones = np.ones((7, 7, 7))
    logits = np.einsum(f"bijhd,b{keys}hd->bijkh", q, k) / np.sqrt(8)
    logits += np.einsum(f"b{bias}h,ijk->bijkh", z @ p["pair_bias"]["kernel"], ones)
    weights = np.exp(logits) * np.einsum(f"b{keys},ijk->bijk", MASK, ones)[..., None]
    out = np.einsum(f"bijkh,b{keys}hd->bijhd", weights / weights.sum(3, keepdims=True), v)
    return out.reshape(2, 7, 7, 16) / (1 + np.exp(-z @ p["gate"]["kernel"])) @ p["out"]["kernel"]


@libraries
@pytest.mark.parametrize(
    ("node", "orientation", "keys", "bias"),
    [
        ("starting", "openfold3", "ik", "jk"),
        ("starting", "alphafold3", "ik", "jk"),
        ("ending", "openfold3", "kj", "ki"),
        ("ending", "alphafold3", "kj", "ik"),
    ],
)
def test_output(library, node, orientation, keys, bias):
    parameters, layer = build(library, node=node, bias_orientation=orientation)
    expected = written_out(parameters, keys, bias)
    np.testing.assert_allclose(layer(PAIR, MASK), expected, atol=1e-5)
    np.testing.assert_allclose(layer(PAIR[1], MASK[1]), expected[1], atol=1e-5)


@libraries
def test_parameter_names_and_shapes_are_stable(library):
    parameters, layer = build(library, dtype=jnp.bfloat16)
    assert jax.tree.map(jnp.shape, parameters) == {
        "norm": {"scale": (12,), "bias": (12,)},
        **{name: {"kernel": (12, 16)} for name in ("query", "key", "value", "gate")},
        "pair_bias": {"kernel": (12, 2)},
        "out": {"kernel": (16, 12)},
    }
    assert layer(PAIR).dtype == jnp.bfloat16


@libraries
@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"node": "end"}, (PAIR,), "node is 'end'"),
        ({"num_heads": 5, "head_dim": None}, (PAIR,), "must divide the 12 features"),
        ({}, (PAIR[:, :3],), r"input has shape \(2, 3, 7, 12\)"),
        ({}, (PAIR, MASK[:, 0]), r"mask has shape \(2, 7\)"),
    ],
)
def test_wrong_arguments(library, options, inputs, message):
    with pytest.raises(ValueError, match=message):
        build(library, **options)[1](*inputs)
