"""GatedDeltaNet in nnx and linen, against what the record_*.py scripts saw the originals give."""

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
KIMI = dict(np.load(pathlib.Path(__file__).with_name("kimi_layer.npz")))
KIMI_SIZES = {"num_key_heads": 3, "num_value_heads": 3, "value_dim": 8, "variant": "kimi"}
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


@libraries
def test_kimi_matches_the_original_whole_and_served(library):
    (layer, _), x = loaded(library, "kimi", KIMI, **KIMI_SIZES), KIMI["input"]
    np.testing.assert_allclose(layer(x), KIMI["output"], atol=1e-4)
    first, cache = layer.prefill(x[:, :66], layer.init_cache(6), [0, 1])
    draft, cache = layer.decode(x[:, 66:69], cache, [[0, 2, 3], [1, 4, 5]], initial_slots=[0, 1])
    np.testing.assert_allclose(np.concatenate([first, draft], 1), KIMI["output"][:, :69], atol=1e-4)
    # The first sequence takes back two tokens of the three.
    y, _ = layer.decode(x[[0, 1], [67, 69]], cache, [0, 5])
    np.testing.assert_allclose(y, KIMI["output"][[0, 1], [67, 69]], atol=1e-4)


def test_kimi_loads_the_names_of_its_checkpoints_too():
    state = {name.replace("forget_gate.", ""): x for name, x in KIMI.items()}
    taps = np.split(state.pop("kimi.conv1d.weight"), 3)
    state |= {f"kimi.{part}_conv1d.weight": x for part, x in zip("qkv", taps, strict=True)}
    found, expected = (loaded("nnx", "kimi", given, **KIMI_SIZES)[1] for given in (state, KIMI))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@libraries
def test_segments_are_separate_documents(library):
    layer, _ = loaded(library)
    ids = np.repeat([[5, 2], [2, 2]], 70, 1)
    y = layer(np.stack([np.concatenate(X)] * 2), segment_ids=ids)
    np.testing.assert_allclose(y[0], np.concatenate(STATE["3_5_output"]), atol=1e-4)
    assert np.abs(y[1, 70:] - y[0, 70:]).max() > 0.1


@libraries
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_prefill_stops_at_each_length(library, batch_invariant):
    (layer, _), lengths = loaded(library, batch_invariant=batch_invariant), np.array([2, 66, 0])
    rows, is_real = np.array([0, 1, 1]), np.arange(70) < lengths[:, None]
    x = np.where(is_real[..., None], X[rows], np.nan)
    y, cache = layer.prefill(x, layer.init_cache(3), [2, 0, 1], lengths=lengths)
    expected = STATE["3_5_output"][rows]
    np.testing.assert_allclose(y, expected * is_real[..., None], atol=1e-4)
    y, _ = layer.decode(X[rows, lengths], cache, [2, 0, 1])
    np.testing.assert_allclose(y, expected[np.arange(3), lengths], atol=1e-4)


@libraries
def test_negative_eigenvalues_double_beta(library):
    """`b` of zeros then gives a beta of 1, and a huge `b` does so without the option."""
    x, name = np.abs(X), "3_5.in_proj_b.weight"
    doubled, _ = loaded(
        library, state=STATE | {name: np.zeros((4, 12))}, allow_negative_eigenvalues=True
    )
    plain, _ = loaded(library, state=STATE | {name: np.full((4, 12), 100.0)})
    np.testing.assert_allclose(doubled(x), plain(x), atol=1e-5)


@pytest.mark.parametrize("variant", ["qwen", "kimi"])
def test_every_parameter_trains_in_bfloat16(variant):
    layer = jax_na.nnx.GatedDeltaNet(
        12, 1, 2, 8, 8, variant=variant, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
    )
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
    with pytest.raises(ValueError, match="variant is 'olmo'"):
        loaded(library, variant="olmo")
    layer, _ = loaded(library)
    with pytest.raises(ValueError, match="each must be from 0 to the length, 70"):
        layer.prefill(X, layer.init_cache(2), [0, 1], lengths=[3, 71])
    with pytest.raises(ValueError, match="lengths and cu_seqlens are both given"):
        layer.prefill(X[:1], layer.init_cache(2), [0], lengths=[3], cu_seqlens=[0, 3])
    with pytest.raises(ValueError, match="segment_ids and cu_seqlens are both given"):
        layer(X[:1], segment_ids=np.zeros((1, 70), int), cu_seqlens=[0, 3])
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


def test_a_new_kimi_layer_starts_with_kimis_steps():
    layer = jax_na.nnx.GatedDeltaNet(12, 2, 2, 64, 8, variant="kimi", rngs=nnx.Rngs(0))
    steps = jax.nn.softplus(layer.dt_bias[...])
    assert 0.999e-3 < steps.min() < 2e-3 and 0.05 < steps.max() < 0.1001


@pytest.mark.cpu
def test_several_tokens_inside_shard_map():
    def decode(x):
        layer = jax_na.nnx.GatedDeltaNet(12, 1, 2, 8, 8, rngs=nnx.Rngs(0))
        return layer.decode(x, layer.init_cache(2), [[0, 1]], initial_slots=[0])[0]

    expected = jax.jit(decode)(X[1:, :2])
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        on_shards = jax.jit(jax.shard_map(decode, out_specs=jax.P("data")))
        found = np.asarray(on_shards(jax.device_put(X[:, :2], jax.P("data"))))
    np.testing.assert_allclose(found[1:], expected, atol=1e-5)
