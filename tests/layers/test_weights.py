"""Layers loaded with PyTorch weights give what record_pytorch_layers.py saw the originals give."""

import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx
from tests.layers import test_delta

STATE = dict(np.load(pathlib.Path(__file__).with_name("pytorch_layers.npz")))
X = STATE["input"]
NATTEN = {"num_heads": 3, "kernel_size": (3, 5), "dilation": (2, 1)}
DINAT = {"num_heads": 2, "kernel_size": (3, 3), "dilation": 2, "pad_input": True}


def loaded(library, x, options, *source, **more):
    options = options | {"precision": "highest"}
    if library == "nnx":
        layer = jax_na.nnx.NeighborhoodAttention(in_features=12, **options, rngs=nnx.Rngs(0))
        layer.load_weights(*source, **more)
        return layer(x)
    layer = jax_na.linen.NeighborhoodAttention(**options)
    params = layer.load_weights(layer.init(jax.random.key(0), x)["params"], *source, **more)
    return layer.apply({"params": params}, x)


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize(
    ("result", "prefix", "x", "options"),
    [
        ("natten", "natten", X, NATTEN),
        (
            "natten_1d",
            "natten_1d.",
            X[:, 0],
            {"num_heads": 2, "kernel_size": (5,), "use_rpb": False},
        ),
        ("dinat", "dinat", X, DINAT),
        ("dinat_short", "dinat", X[:, :4], DINAT),
    ],
    ids=["natten", "natten_1d", "dinat", "dinat_short"],
)
def test_output_matches_the_original(result, prefix, x, options, library):
    found = loaded(library, x, options, STATE, prefix, qkv_bias=result != "natten_1d")
    np.testing.assert_allclose(found, STATE[f"{result}_output"], atol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dinat.self.key.bias": None}, "dinat.self.key.bias is missing"),
        ({"dinat.self.rpb": np.ones((2, 13, 13))}, r"rpb has shape \(2, 13, 13\), not \(2, 5, 5\)"),
        (
            {"dinat.output.dense.weight": X[0, 0]},
            r"dense.weight has shape \(8, 12\), not \(12, 12\)",
        ),
        ({"dinat.self.gate": X}, "dinat.self.gate has no place"),
    ],
)
def test_wrong_weights_are_named_and_change_nothing(change, message):
    state = {name: x for name, x in (STATE | change).items() if x is not None}
    layer = jax_na.nnx.NeighborhoodAttention(in_features=12, **DINAT, rngs=nnx.Rngs(0))
    before = layer(X)
    with pytest.raises(ValueError, match=message):
        layer.load_weights(state, "dinat")
    np.testing.assert_array_equal(layer(X), before)


def test_resized_table_keeps_its_centre_and_its_shape():
    table = STATE["natten.rpb"]
    np.testing.assert_allclose(jax_na.resize_rpb(table, (3, 5)), table, atol=1e-6)
    for k in (2, 7):
        resized = jax_na.resize_rpb(table, k)
        assert resized.shape == (3, 2 * k - 1, 2 * k - 1)
        np.testing.assert_allclose(resized[:, k - 1, k - 1], table[:, 2, 4], atol=1e-5)
    ramp = jax_na.resize_rpb(np.arange(-2.0, 3)[None], 8, "linear")
    np.testing.assert_allclose(ramp[0, 1:-1], np.arange(-6, 7) / 3, atol=1e-6)
    with pytest.raises(ValueError, match=r"rpb has shape \(3, 4, 9\)"):
        jax_na.resize_rpb(table[:, 1:], 5)


@pytest.mark.cpu
@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("name", ["NeighborhoodAttention", "GatedDeltaNet"])
def test_loading_keeps_the_sharding(name, library):
    options, x, source = NATTEN, X, (STATE, "natten")
    if name == "GatedDeltaNet":
        options = {"num_key_heads": 2, "num_value_heads": 4, "key_dim": 8, "value_dim": 6}
        x, source = X[:, 0], (test_delta.STATE, "3_5")
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices("cpu")[:4])
    sharding = jax.NamedSharding(mesh, jax.P(None, "model"))
    if library == "nnx":
        layer = getattr(jax_na.nnx, name)(in_features=12, **options, rngs=nnx.Rngs(0))
        layer.qkv.kernel.set_value(jax.device_put(layer.qkv.kernel[...], sharding))
        layer.load_weights(*source)
        kernel = layer.qkv.kernel.get_value()
    else:
        layer = getattr(jax_na.linen, name)(**options)
        params = jax.eval_shape(layer.init, jax.random.key(0), x)["params"]
        params["qkv"]["kernel"] = params["qkv"]["kernel"].update(sharding=sharding)
        kernel = layer.load_weights(params, *source)["qkv"]["kernel"]
    assert kernel.sharding == sharding
