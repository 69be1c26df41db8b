"""GatedDeltaNet in nnx and linen, against what record_qwen_layers.py saw the originals give."""

import functools
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na.linen
import jax_na.nnx

STATE = dict(np.load(pathlib.Path(__file__).with_name("qwen_layers.npz")))
X = STATE["input"]
libraries = pytest.mark.parametrize("library", ["nnx", "linen"])


def loaded(library, prefix="3_5", state=STATE, **options):
    """The layer, ready to call, and its parameters."""
    options = {"num_key_heads": 2, "num_value_heads": 4, "key_dim": 8, "value_dim": 6} | options
    if library == "nnx":
        layer = jax_na.nnx.GatedDeltaNet(12, **options, precision="highest", rngs=nnx.Rngs(0))
        layer.load_weights(state, prefix)
        return layer, nnx.to_pure_dict(nnx.state(layer))
    layer = jax_na.linen.GatedDeltaNet(**options, precision="highest")
    like = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    params = layer.load_weights(like, state, prefix)
    return layer.bind({"params": params}), params


@libraries
@pytest.mark.parametrize("model", ["next", "3_5"])
def test_output_matches_the_original(library, model):
    layer, params = loaded(library, model)
    np.testing.assert_allclose(layer(X), STATE[f"{model}_output"], atol=1e-4)
    outputs = {"qkv": 56, "z": 24, "b": 4, "a": 4}
    assert jax.tree.map(jnp.shape, params) == {
        **{name: {"kernel": (12, size)} for name, size in outputs.items()},
        "conv": (56, 4),
        "A_log": (4,),
        "dt_bias": (4,),
        "norm": (6,),
        "out": {"kernel": (24, 12)},
    }


@libraries
def test_prefill_in_pieces_and_decoding_match_the_original(library):
    layer, _ = loaded(library)
    cache = jax.tree.map(lambda pool: pool + jnp.nan, layer.init_cache(4))
    prefill = functools.partial(layer.prefill, slots=[3, 0])
    first, cache = prefill(X[:, :2], cache, has_initial_state=np.zeros(2, bool))
    second, cache = prefill(X[:, 2:68].reshape(1, -1, 12), cache, cu_seqlens=[0, 66, 132])
    pieces = [first, second.reshape(2, 66, 12)]
    for t in (68, 69):
        y, cache = layer.decode(X[[1, 1, 0], t], cache, [0, -1, 3])
        pieces.append(y[::-2, None])
    np.testing.assert_allclose(np.concatenate(pieces, 1), STATE["3_5_output"], atol=1e-4)
    assert np.isnan(cache.state[1:3]).all()


def test_every_parameter_trains_in_bfloat16():
    layer = jax_na.nnx.GatedDeltaNet(12, 1, 2, 8, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert jax.eval_shape(lambda: layer(X)).dtype == layer.init_cache(1).conv.dtype == jnp.bfloat16
    gradients = nnx.jit(nnx.grad(lambda layer: (layer(X).astype("float32") ** 2).sum()))(layer)
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))


@libraries
def test_wrong_weights_sizes_and_inputs(library):
    state = {name: x for name, x in STATE.items() if name != "next.dt_bias"}
    with pytest.raises(
        ValueError, match=r"conv1d.weight has shape \(56, 1, 4\).*dt_bias is missing"
    ):
        loaded(library, "next", state, conv_width=3)
    with pytest.raises(ValueError, match="num_key_heads must divide"):
        loaded(library, num_key_heads=3)
    layer, _ = loaded(library)
    with pytest.raises(ValueError, match=r"input has shape \(2, 70, 12\).*\[sequences, "):
        layer.decode(X, layer.init_cache(2), [0, 1])


def test_serving_example():
    script = pathlib.Path(__file__).parents[2] / "examples" / "serve.py"
    assert subprocess.check_output([sys.executable, script], text=True).count("same tokens") == 5


@libraries
def test_prefill_gives_a_padding_slot_zeros_and_leaves_the_cache_alone(library):
    layer, _ = loaded(library)
    x = np.concatenate([X[:1], X[:1]])
    y, cache = layer.prefill(x, layer.init_cache(2), [-1, 1])
    assert not y[0].any() and y[1].any()
    assert all(not pool[0].any() and pool[1].any() for pool in cache)
