"""The layers' norms, transform of query and key, and context."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx
from tests import oracle
from tests.neighborhood.cases import Case

RNG = np.random.default_rng(0)
X, TEXT = (
    RNG.standard_normal((2, 4, 5, 16), np.float32),
    RNG.standard_normal((2, 3, 16), np.float32),
)
SHOWN = np.array([[True, False, True], [False, False, False]])
libraries = pytest.mark.parametrize("library", ["nnx", "linen"])


def build(library, **options):
    """Random parameters, and the layer with them."""
    options = {
        "num_heads": 4,
        "num_kv_heads": 2,
        "kernel_size": (3, 3),
        "precision": "highest",
    } | options
    if library == "linen":
        layer = jax_na.linen.NeighborhoodAttention(**options)
        like = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    else:
        layer = jax_na.nnx.NeighborhoodAttention(in_features=16, **options, rngs=nnx.Rngs(0))
        like = nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    rng = np.random.default_rng(1)
    parameters = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, like)
    if library == "linen":
        return parameters, layer.bind({"params": parameters})
    nnx.update(layer, jax.tree.map(jnp.asarray, parameters))
    return parameters, layer


def turn(query, key):
    return query[..., ::-1], 2 * key


def expected(parameters, text, transform):
    def dense(name, x):
        return np.float64(x) @ parameters[name]["kernel"] + parameters[name]["bias"]

    def heads(name, x):
        return dense(name, x).reshape(*x.shape[:-1], -1, 4)

    def norm(name, x):
        if name not in parameters:
            return x
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * parameters[name]["scale"]

    query, key, value = np.split(heads("qkv", X), [4, 6], -2)
    query, key = transform(norm("query_ln", query), norm("key_ln", key))
    more = heads("context_kv" if "context_kv" in parameters else "qkv", text)
    inputs = {"query": query, "key": key, "value": value, "rpb": parameters["rpb"]}
    inputs["additional_keys"] = norm("key_ln", more[:, :, -4:-2])
    inputs["additional_values"] = more[:, :, -2:]
    given = inputs, Case((4, 5), 3).window, 0.5, 0 * query, 0 * query[..., 0]
    out = oracle.attention(*given, additional_key_mask=SHOWN).values["out"]
    return dense("out", out.reshape(X.shape))


@libraries
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"qk_transform": turn},
        {"normalize_qk": True, "qk_transform": turn, "context_features": 6},
    ],
    ids=["context", "transform", "all"],
)
def test_against_the_oracle(library, options):
    parameters, layer = build(library, **options)
    text = TEXT[..., : options.get("context_features")]
    want = expected(parameters, text, options.get("qk_transform", lambda *same: same))
    found = layer(X, context=text, context_mask=SHOWN)
    np.testing.assert_allclose(found, want, 0, 2e-5 * np.abs(want).max())


@libraries
def test_the_norms_keep_a_16_bit_dtype(library):
    _, layer = build(library, normalize_qk=True, dtype=jnp.bfloat16)
    assert jax.eval_shape(lambda x: layer(x, context=TEXT), X).dtype == jnp.bfloat16


@libraries
def test_the_parameters_of_the_options(library):
    plain, _ = build(library, qk_transform=turn)
    parameters, _ = build(library, normalize_qk=True, context_features=6)
    assert plain.keys() == {"qkv", "rpb", "out"}
    assert jax.tree.map(np.shape, {n: x for n, x in parameters.items() if n not in plain}) == {
        "query_ln": {"scale": (4,)},
        "key_ln": {"scale": (4,)},
        "context_kv": {"kernel": (6, 16), "bias": (16,)},
    }


def test_pytorch_weights_leave_the_options_parameters_alone():
    parameters, _ = build("linen", normalize_qk=True, context_features=6)
    state = {"qkv.weight": (32, 16), "qkv.bias": (32,), "rpb": (4, 5, 5)}
    state |= {"proj.weight": (16, 16), "proj.bias": (16,)}
    ones = {name: np.ones(shape) for name, shape in state.items()}
    loaded = jax_na.linen.NeighborhoodAttention.load_weights(parameters, ones)
    assert (loaded["qkv"]["kernel"] == 1).all()
    for name in ("query_ln", "key_ln", "context_kv"):
        jax.tree.map(np.testing.assert_array_equal, loaded[name], parameters[name])


@libraries
@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"context": TEXT[..., :6]}, r"shape \(2, 3, 6\).*\(2, n, 16\).*set context_features"),
        ({}, {"context": TEXT[:1]}, r"context has shape \(1, 3, 16\)"),
        ({}, {"context": TEXT, "context_mask": SHOWN.T}, r"shape \(3, 2\).*here \(2, 3\)"),
        ({}, {"context_mask": SHOWN}, "there is no context"),
        ({"qk_transform": lambda query, key: query}, {}, r"qk_transform gave \(2, 4, 5, 4, 4\)"),
        ({"context_features": 0}, {}, "context_features is 0"),
    ],
)
def test_wrong_arguments(library, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(library, **options)[1](X, **arguments)
