"""Every function and layer runs on meshes, exports with a symbolic batch, and passes checkify.

conftest.py makes the whole suite run under JAX's strict promotion modes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.programs import without_compiling

TOKENS, PAIRS, FEATURES = (6, 2, 8), (4, 4, 2, 8), (4, 4, 8)
TABLE, WEIGHT = np.linspace(-1, 1, 10, dtype="float32").reshape(2, 5), np.float32(np.tri(8, 3))


def gates(x):
    return -jnp.abs(x[..., 0]), jax.nn.sigmoid(x[..., 1])


def slots(x):
    """In reverse. The last sequence is padding."""
    return jnp.arange(x.shape[0])[::-1] - 1


def with_masks(x):
    options = {"rpb": TABLE, "key_mask": x[..., 0, 0] < 1, "bias": x[..., :3], "scale": x.mean()}
    return jax_na.na1d(x, x, x, 3, additional_keys=x[:, :2], additional_values=x[:, :2], **options)


def packed(x):
    text = {"additional_keys": x[:, :2], "additional_values": x[:, :2]}
    options = {"rpb": TABLE, "additional_key_mask": x[:, :2, 0, 0] < 0, **text}
    return jax_na.packed_neighborhood_attention(jnp.concatenate([x, -x, x * x], 2), 3, **options)


def sized(x):
    turned = jax_na.rope(x, x[..., :2], interleaved=False)
    return jax_na.na1d(turned, x, x, 3, rpb=TABLE, grid_lengths=(x[..., 0, :1] > 0).sum(1))


def indexed(x):
    return jax_na.indexed_attention(x, x, x, (3 * x[:, :, 0, :3]).astype(int), bias=x[..., :3])


def with_context(layer, x):
    return layer(x, context=x[:, 0], context_mask=x[:, 0, :, 0] < 0)


def rotary(query, key):
    return jax_na.axial_rope(query), jax_na.axial_rope(key)


def dense(x):
    lengths = {"key_value_seq_lengths": 3 + (x[:, 0, 0, 0] > 0).astype(int)}
    return jax_na.dot_product_attention(x, x, x, x[..., :6].swapaxes(1, 2), **lengths)


def triangle(x):
    return jax_na.triangle_attention(
        x, x, x, jnp.moveaxis(x[..., 0], 3, 1)[:, None], x[..., 0, 0] < 1
    )


def rule_in_segments(x):
    ids = (x.sum((2, 3)) > 0).astype("int32")
    return jax_na.gated_delta_rule(x, x, x, *gates(x), segment_ids=ids, qk_l2norm=True)


def rule_step(x):
    token, pool = x[:, 0], (x[:, 1, :, :, None] * x[:, 2, :, None]).astype("float32")
    return jax_na.gated_delta_rule_step(token, token, token, *gates(token), pool, slots(x))


def serve(layer, x):
    y, cache = layer.prefill(x, layer.init_cache(8), slots(x))
    return y, layer.decode(x[:, 0], cache, slots(x))


def in_segments(layer, x):
    return layer(x, segment_ids=(x[..., 0] > 0).astype("int32"))


def speculate(layer, x):
    lengths = (x[..., 0] > 0).sum(1)
    y, cache = layer.prefill(x, layer.init_cache(16), slots(x), lengths=lengths)
    after = jnp.stack([slots(x), slots(x) + 8], 1)
    return y, layer.decode(x[:, :2], cache, after, initial_slots=slots(x))


def of_nnx(make, call=lambda layer, x: layer(x)):
    return lambda x: call(make(rngs=nnx.Rngs(0)), x)


def of_linen(layer, call=lambda layer, x: layer(x)):
    def run(x):
        params = layer.init(jax.random.key(0), jnp.zeros((1, *x.shape[1:]), "float32"))
        return call(layer.bind(params), x)

    return run


def masked(layer, x):
    return layer(x, x[..., 0] < 1)


# Each is a function of one array, whose shape after the batch is given.
CALLS = {
    "na1d": (TOKENS, with_masks),
    "na2d": (PAIRS, lambda x: jax_na.na2d(x, x, x, 3, boundary="circular", return_lse=True)),
    "na3d": ((2, *PAIRS), lambda x: jax_na.na3d(x, x, x, 2)),
    "packed": (TOKENS, packed),
    "sized": (TOKENS, sized),
    "indexed": (TOKENS, indexed),
    "logits": (TOKENS, lambda x: jax_na.neighborhood_logits(x, x, 3, rpb=TABLE)),
    "apply": (TOKENS, lambda x: jax_na.neighborhood_apply(x[..., :3], x, 3)),
    "merge": (TOKENS, lambda x: jax_na.merge_attentions([x, x * x], [x[..., 0], x[..., 1]])),
    "dense": (TOKENS, dense),
    "local": (TOKENS, lambda x: jax_na.dot_product_attention(x, x, x, local_window_size=1)),
    "triangle": (PAIRS, triangle),
    "rule": (TOKENS, lambda x: jax_na.gated_delta_rule(x, x, x, *gates(x), qk_l2norm=True)),
    "segments": (TOKENS, rule_in_segments),
    "rule_step": (TOKENS, rule_step),
    "conv": ((6, 8), lambda x: jax_na.causal_conv1d(x, WEIGHT, WEIGHT[:, 0], activation="silu")),
    "conv_step": (
        (6, 8),
        lambda x: jax_na.causal_conv1d_step(x[:, 0], WEIGHT, x[:, 1:3], slots(x)),
    ),
    "l2norm": (TOKENS, jax_na.l2norm),
    "attention_fn": (TOKENS, lambda x: jax_na.nnx.attention_fn(x, x, x, is_causal=True)),
    "nnx_neighborhood": (
        FEATURES,
        of_nnx(functools.partial(jax_na.nnx.NeighborhoodAttention, 2, 8, (3, 5), pad_input=True)),
    ),
    "nnx_triangle": (
        FEATURES,
        of_nnx(functools.partial(jax_na.nnx.TriangleAttention, 2, 8), masked),
    ),
    "nnx_delta": (
        (6, 8),
        of_nnx(functools.partial(jax_na.nnx.GatedDeltaNet, 8, 1, 2, 8, 8), serve),
    ),
    "linen_context": (
        FEATURES,
        of_linen(
            jax_na.linen.NeighborhoodAttention(2, 3, normalize_qk=True, qk_transform=rotary),
            with_context,
        ),
    ),
    "linen_neighborhood": (FEATURES, of_linen(jax_na.linen.NeighborhoodAttention(2, 3))),
    "linen_triangle": (
        FEATURES,
        of_linen(jax_na.linen.TriangleAttention(2, node="ending"), masked),
    ),
    "linen_delta": ((6, 8), of_linen(jax_na.linen.GatedDeltaNet(1, 2, 8, 8))),
    "kimi_segments": (
        (6, 8),
        of_linen(jax_na.linen.GatedDeltaNet(1, 2, 8, 8, variant="kimi"), in_segments),
    ),
    "speculation": ((6, 8), of_linen(jax_na.linen.GatedDeltaNet(1, 2, 8, 8), speculate)),
    "linen_attention": (
        (6, 8),
        of_linen(linen.MultiHeadAttention(2, attention_fn=jax_na.linen.attention_fn)),
    ),
}

pytestmark = pytest.mark.cpu
every_call = pytest.mark.parametrize("name", CALLS)


def input_of(name):
    return np.random.default_rng(0).standard_normal((4, *CALLS[name][0]), np.float32)


def with_gradient(name):
    return differentiated(CALLS[name][1])


def differentiated(function):
    def run(x):
        out, pull_back = jax.vjp(function, x)
        return out, pull_back(jax.tree.map(jnp.cos, out))

    return jax.jit(run)


@functools.cache
def on_one_device(name):
    return jax.device_get(with_gradient(name)(input_of(name)))


def assert_same(found, expected):
    for got, want in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-4 * np.abs(want).max(), equal_nan=False)


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4])


@every_call
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_on_a_mesh(name, axis_type):
    with jax.set_mesh(mesh_of(axis_type)):
        found = with_gradient(name)(jax.device_put(input_of(name), P("data")))
    assert_same(found, on_one_device(name))


@pytest.mark.parametrize("route", [None, "xla"])
@pytest.mark.parametrize("name", ["apply", "local", "rule", "segments"])
def test_in_a_pipeline_stage(name, route):
    """The caller's shard_map takes one axis of the mesh, and the other splits the heads."""
    mesh = jax.make_mesh((2, 2), ("stage", "model"), devices=jax.devices("cpu")[:4])
    stage = jax.shard_map(CALLS[name][1], out_specs=P("stage"), axis_names={"stage"})
    with jax.set_mesh(mesh), jax_na.use_implementation(route):
        found = differentiated(stage)(jax.device_put(input_of(name), P("stage", None, "model")))
    assert_same(found, on_one_device(name))


@every_call
def test_strict_promotion_with_x64(name):
    with jax.enable_x64():
        found = with_gradient(name).eval_shape(input_of(name))
    assert {x.dtype for x in jax.tree.leaves(found)} == {jnp.dtype("float32")}


@every_call
def test_kernel_routes_trace_on_an_explicit_mesh(name):
    shape = (4, *CALLS[name][0])
    promoting = jax.numpy_dtype_promotion("standard")  # the layers' parameters are float32
    with jax.set_mesh(mesh_of(AxisType.Explicit)), device.assume_card(H100), promoting:
        dtype = "float32" if name in ("rule_step", "conv", "conv_step") else "bfloat16"
        out, (gradient,) = with_gradient(name).eval_shape(
            jax.ShapeDtypeStruct(shape, dtype, sharding=P("data"))
        )
    assert jax.tree.leaves(out)[0].sharding.spec[0] == gradient.sharding.spec[0] == "data"


@every_call
def test_export_with_a_symbolic_batch(name):
    x = input_of(name)
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    export = jax.export.export(
        with_gradient(name), platforms=["cpu"], disabled_checks=jax_na.export_checks()
    )
    assert_same(export(like).call(x), on_one_device(name))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["na1d", "dense", "triangle", "rule", "segments", "rule_step"])
def test_export_for_a_gpu_with_a_symbolic_batch(name, dtype):
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *CALLS[name][0]), dtype)
    export = jax.export.export(
        with_gradient(name), platforms=["cuda"], disabled_checks=jax_na.export_checks()
    )
    with device.assume_card(H100), without_compiling() as programs:
        assert str(export(like).out_avals[0].shape[0]) == "b"
    assert bool(programs) == (name != "rule_step")


@pytest.mark.parametrize("name", ["na1d", "logits", "apply", "triangle", "rule"])
def test_a_symbolic_grid_is_refused_by_name(name):
    sizes = (2, *jax.export.symbolic_shape("n + 6"), *CALLS[name][0][1:])
    with pytest.raises(ValueError, match="only its batch may be symbolic"):
        jax.eval_shape(CALLS[name][1], jax.ShapeDtypeStruct(sizes, "float32"))


def test_dense_attention_exports_with_a_symbolic_length():
    def attend(x):
        return jax_na.dot_product_attention(x, x, x, is_causal=True, local_window_size=(2, 0))

    x, like = input_of("dense"), jax.export.symbolic_shape("b, n, 2, 8")
    export = jax.export.export(jax.jit(attend), platforms=["cpu"])
    assert_same(export(jax.ShapeDtypeStruct(like, "float32")).call(x), attend(x))


PACKED = {
    "packed_rule": lambda x, offsets: jax_na.gated_delta_rule(
        x, x, x, *gates(x), cu_seqlens=offsets, qk_l2norm=True
    ),
    "packed_in_order": lambda x, offsets: jax_na.gated_delta_rule(
        x, x, x, *gates(x), cu_seqlens=offsets, qk_l2norm=True, batch_invariant=True
    ),
    "packed_conv": lambda x, offsets: jax_na.causal_conv1d(x[:, :, 0], WEIGHT, cu_seqlens=offsets),
}


@pytest.mark.parametrize("name", PACKED)
def test_offsets_with_x64_and_in_a_list_with_a_traced_entry(name):
    x, function = input_of("rule")[:1], PACKED[name]
    with jax.enable_x64():
        found = jax.jit(lambda n: function(x, [0, n, 5]))(3)
    assert_same(found, jax.jit(function)(x, np.int32([0, 3, 5])))


@pytest.mark.parametrize("name", [*PACKED, *(n for n in CALLS if "linen" not in n)])
def test_checkify_finds_no_bad_index(name):
    if name in PACKED:
        function, given = PACKED[name], (input_of("rule")[:1], np.int32([0, 0, 3, 5]))
    else:
        function, given = CALLS[name][1], (input_of(name),)
    with jax_na.use_implementation("xla"):
        error, _ = jax.jit(checkify.checkify(function, checkify.index_checks))(*given)
    assert error.get() is None
