"""A causal NeighborhoodAttention layer with a cache gives the result of one whole call."""

import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na
import jax_na.linen
import jax_na.nnx


def rope(query, key, offset=0):
    return jax_na.axial_rope(query, offset=offset), jax_na.axial_rope(key, offset=offset)


VIDEO = {"kernel_size": (3, 3, 5), "is_causal": (True, False, False)}
CHUNKS = {"kernel_size": (4, 3), "stride": (2, 1), "is_causal": ("block", False)}
# The grid, the layer's options, and the length of each step.
LAYERS = {
    "tokens": ((6,), {"kernel_size": (4,), "is_causal": True, "use_sinks": True}, [1] * 6),
    "dilated_prompt": ((11,), {"kernel_size": (8,), "dilation": 2, "is_causal": True}, [5, 3, 3]),
    "frames": ((6, 4, 5), VIDEO | {"normalize_qk": True, "qk_transform": rope}, [2, 2, 2]),
    "padded_frames": ((2, 2, 5), VIDEO | {"pad_input": True, "num_kv_heads": 1}, [1, 1]),
    "chunks": ((9, 4), CHUNKS | {"block_offset": (1, 0), "qk_transform": rope}, [1, 2, 2, 4]),
    "long_chunks": ((6, 3), CHUNKS | {"kernel_size": (40, 3)}, [2, 2, 2]),
    "first_tokens": (
        (9,),
        {"kernel_size": (3,), "is_causal": True, "keep_first": 3},
        [2, 2, 2, 2, 1],
    ),
    "rolling_tokens": (
        (14,),
        {"kernel_size": (3,), "dilation": 2, "is_causal": True, "rolling_cache": True},
        [2] * 7,
    ),
    "rolling_chunks": (
        (13, 4),
        CHUNKS | {"block_offset": (1, 0), "rolling_cache": True, "keep_first": 1},
        [1] + [2] * 6,
    ),
}
ROOM = 6  # of a rolling cache


def nnx_layer(**options):
    return jax_na.nnx.NeighborhoodAttention(2, 24, **options, precision="highest", rngs=nnx.Rngs(0))


def longest(x, options):
    return x[:, :ROOM] if options.get("rolling_cache") else x


def in_nnx(x, options):
    """The whole call, and a function that takes the next step."""
    layer = nnx_layer(**options)
    layer.init_cache(longest(x, options).shape)
    step = nnx.jit(lambda layer, x, **call: layer(x, decode=True, **call))
    return layer, lambda x, **call: step(layer, x, **call)


def in_linen(x, options):
    layer = jax_na.linen.NeighborhoodAttention(2, **options, precision="highest", decode=True)
    variables = layer.init(jax.random.key(0), longest(x, options))
    apply = jax.jit(lambda variables, x, **call: layer.apply(variables, x, **call, mutable="cache"))

    def step(x, **call):
        y, changed = apply(variables, x, **call)
        variables.update(changed)
        return y

    return lambda x, **call: layer.clone(decode=False).apply(variables, x, **call), step


@pytest.mark.parametrize("library", [in_nnx, in_linen])
@pytest.mark.parametrize("name", LAYERS)
def test_steps_equal_the_whole_call(name, library):
    (grid, options, lengths), rng = LAYERS[name], np.random.default_rng(0)
    x, context = (rng.standard_normal((2, *n, 24), "float32") for n in (grid, (3,)))
    per_token = {"key_mask": rng.random((2, *grid)) < 0.8}
    per_token["bias"] = rng.standard_normal((2, *grid, 2, *options["kernel_size"]), "float32")
    whole, step = library(x, options)
    runs = map(slice, itertools.accumulate([0, *lengths]), itertools.accumulate(lengths))
    steps = [
        step(x[:, run], context=context, **{n: a[:, run] for n, a in per_token.items()})
        for run in runs
    ]
    expected = whole(x, context=context, **per_token)
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["chunks", "rolling_chunks"])
def test_steps_with_lengths_angles_and_functions(name):
    (grid, options, lengths), rng = LAYERS[name], np.random.default_rng(0)
    x, angles = (rng.standard_normal((2, *grid, *n), "float32") for n in ([24], [1, 5]))
    call = {"grid_lengths": np.array([[grid[0] - 1, 4], [4, 2]])}
    call["mask_mod"] = lambda b, h, q, k: (q[0] + 2 * k[0] + k[1]) % 5 > 0
    layer = nnx_layer(**options)
    layer.init_cache(longest(x, options).shape)
    step = nnx.jit(lambda layer, x, angles: layer(x, angles=angles, **call, decode=True))
    parts = (np.split(a, np.cumsum(lengths)[:-1], 1) for a in (x, angles))
    found = np.concatenate([step(layer, *own) for own in zip(*parts, strict=True)], 1)
    np.testing.assert_allclose(found, layer(x, angles=angles, **call), atol=2e-5, equal_nan=False)


def test_the_first_frames_stay_visible_and_count_once():
    x = np.random.default_rng(0).standard_normal((1, 8, 3, 24), "float32")
    layer = nnx_layer(**CHUNKS, keep_first=2, use_rpb=False)
    query, key, value = jnp.split(layer.qkv(x).reshape(1, 24, 6, 12), 3, 2)
    frame = np.arange(24) // 3
    end = frame[:, None] // 2 * 2 + 2
    mask = (frame < end) & ((frame >= end - 4) | (frame < 2))
    out = jax_na.dot_product_attention(
        query, key, value, mask=mask[None, None], precision="highest"
    )
    np.testing.assert_allclose(
        layer(x), layer.out(out.reshape(x.shape)), atol=2e-5, equal_nan=False
    )


def test_steps_must_take_whole_blocks_and_fit_a_rolling_cache():
    x = jnp.ones((1, 6, 4, 24))
    layer, step = in_nnx(x, CHUNKS | {"block_offset": (1, 0), "rolling_cache": True})
    with pytest.raises(ValueError, match="a step of 2 positions does not end where a block does"):
        layer(x[:, :2], decode=True)
    assert np.isfinite(step(x[:, :1])).all()
    with pytest.raises(ValueError, match=r"too short for a step of 6.* make it for 8"):
        step(x)
    assert np.isnan(step(x[:, :1])).all()
    assert np.isnan(step(x[:, :2])).all()


def test_no_step_after_an_overflow_looks_valid():
    x = jax.random.normal(jax.random.key(0), (1, 4, 24))
    layer, step = in_nnx(x, LAYERS["tokens"][1])
    step(x[:, :3])
    with pytest.raises(ValueError, match=r"has 4 positions.* up to 5"):
        layer(x[:, :2], decode=True)
    assert np.isnan(step(x[:, :2])).all()
    assert np.isnan(step(x[:, 3:])).all()
    with pytest.raises(ValueError, match="an earlier step overflowed"):
        layer(x[:, 3:], decode=True)


@pytest.mark.cpu
@pytest.mark.parametrize("library", [in_nnx, in_linen])
def test_on_an_explicit_mesh(library):
    x = np.random.default_rng(0).standard_normal((4, 6, 24), "float32")
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])):
        x = jax.device_put(x, jax.P("data"))
        whole, step = library(x, LAYERS["tokens"][1])
        found = np.concatenate([step(x[:, :3]), step(x[:, 3:])], 1)
        np.testing.assert_allclose(found, whole(x), atol=2e-5, equal_nan=False)


def test_a_cache_in_float8():
    x = jax.random.normal(jax.random.key(0), (1, 4, 24))
    layer = nnx_layer(**LAYERS["tokens"][1])
    layer.init_cache(x.shape, jnp.float8_e4m3fn)
    np.testing.assert_allclose(layer(x, decode=True), layer(x), atol=0.15, equal_nan=False)
    assert layer.cached_key.dtype == jnp.float8_e4m3fn


def test_the_cache_has_the_dtype_of_the_computation_and_no_parameters():
    layer = nnx_layer(**VIDEO, dtype=jnp.bfloat16, decode=True)
    before = jax.tree.structure(nnx.state(layer, nnx.Param))
    layer.init_cache((1, 7, 3, 5, 24))
    assert layer(jnp.ones((1, 2, 3, 5, 24))).dtype == layer.cached_key.dtype == jnp.bfloat16
    assert layer.cache_index[...] == 2
    assert jax.tree.structure(nnx.state(layer, nnx.Param)) == before


def test_wrong_uses():
    x = jnp.ones((1, 4, 3, 5, 24))
    with pytest.raises(ValueError, match="call init_cache first"):
        nnx_layer(**VIDEO)(x, decode=True)
    linen = jax_na.linen.NeighborhoodAttention(2, **VIDEO)
    with pytest.raises(ValueError, match='no "cache"'):
        linen.clone(decode=True).apply(linen.init(jax.random.key(0), x), x, mutable="cache")
    with pytest.raises(ValueError, match="first grid axis, which must be causal"):
        nnx_layer(**VIDEO | {"is_causal": (False, True, False)}).init_cache(x.shape)
    layer = nnx_layer(**VIDEO, decode=True)
    layer.init_cache((2, *x.shape[1:]))
    with pytest.raises(ValueError, match=r"\(1, 4, 3, 5\), and the cache \(2, 4, 3, 5\)"):
        layer(x)
    layer = nnx_layer(**VIDEO, decode=True, qk_transform=lambda query, key: (query, key))
    layer.init_cache(x.shape)
    with pytest.raises(TypeError, match="no argument named offset"):
        layer(x)


def test_the_example_streams_the_result_of_one_call(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples")
    example = __import__("stream")
    model = example.Video(2, nnx.Rngs(0))
    clip = jax.random.normal(jax.random.key(1), (1, 4, 7, 7, example.FEATURES))
    whole = model(clip, decode=False)
    np.testing.assert_allclose(example.stream(model, clip, 2), whole, atol=1e-4, equal_nan=False)
