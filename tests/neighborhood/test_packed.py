"""A packed projection is read in place. The shared cases check the results on every route."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
import jax_na.nnx
from jax_na._attention.machine import force_kernel
from tests.closeness import assert_close, check
from tests.neighborhood.cases import ROUTES, Case
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives

KERNELS = [
    pytest.param(None, "float32", id="cpu", marks=pytest.mark.cpu),
    pytest.param("patch", "bfloat16", marks=pytest.mark.gpu),
    pytest.param("flash", "bfloat16", marks=pytest.mark.gpu),
]
CASE = Case((8, 12), 5, batch=4, heads=4, kv_heads=2, packed=True)


def moves(compiled, least):
    """The instructions that slice, copy or join arrays of at least so many elements."""
    kinds = "slice|dynamic-slice|dynamic-update-slice|copy|concatenate|pad|transpose"
    found = re.findall(rf"= \w+\[([\d,]+)\]\S* ({kinds})\(", compiled.as_text())
    return [
        (kind, shape) for shape, kind in found if math.prod(map(int, shape.split(","))) >= least
    ]


def packed_inputs(dtype):
    x = CASE.inputs(dtype)
    return np.concatenate([x["query"], x["key"], x["value"]], -2), x["rpb"]


def attend(qkv, rpb, **options):
    return jax_na.packed_neighborhood_attention(
        qkv, 5, num_kv_heads=2, rpb=rpb, implementation="fused", **options
    )


def training(function):
    def step(inputs, d_out):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(d_out)

    return jax.jit(step)


def sliced(qkv, rpb):
    return jax_na.na2d(*jnp.split(qkv, [4, 6], -2), 5, rpb=rpb, implementation="fused")


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.checkpoint, jax.vmap], ids=["jit", "checkpoint", "vmap"]
)
def test_nothing_is_sliced_copied_or_joined(transform, kernel, dtype, request):
    if kernel == "flash":
        request.getfixturevalue("hopper")
    given = packed_inputs(dtype), CASE.cotangents(dtype)[0]
    if transform is jax.vmap:
        given = jax.tree.map(lambda x: np.stack([x, -x]), given)
    key_size = math.prod(CASE.shapes["key"])
    with force_kernel(kernel):
        ours, plain = (training(transform(f)).lower(*given).compile() for f in (attend, sliced))
    assert f"jax_na_{kernel or 'cpu'}_key_gradient" in ours.as_text()
    assert moves(plain, key_size)
    assert not moves(ours, key_size)
    jax.tree.map(np.testing.assert_array_equal, ours(*given), plain(*given))


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS[:2])
def test_the_layer_slices_nothing(kernel, dtype):
    layer = jax_na.nnx.NeighborhoodAttention(4, 128, (5, 5), param_dtype=dtype, rngs=nnx.Rngs(0))
    x = np.ones((4, 8, 12, 128), jnp.dtype(dtype))
    compiled = training(lambda layer, x: layer(x)).lower((layer, x), x).compile()
    assert f"jax_na_{kernel or 'cpu'}_key_gradient" in compiled.as_text()
    assert not {kind for kind, _ in moves(compiled, x.size)} & {"slice", "concatenate", "pad"}


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS[:2])
def test_the_gradient_is_whole_when_a_loop_stacks_it(kernel, dtype):
    """XLA may then give the key pass's result a buffer other than the query pass's."""
    (qkv, rpb), d_out = packed_inputs(dtype), CASE.cotangents(dtype)[0]

    def gradient(qkv):
        return training(attend)((qkv, rpb), d_out)[1][0]

    found = jax.jit(lambda x: jax.lax.map(gradient, x))(np.stack([qkv, -qkv]))
    np.testing.assert_array_equal(found, np.stack([gradient(qkv), gradient(-qkv)]))


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_the_scale_has_a_gradient(implementation, dtype):
    case = dataclasses.replace(CASE, batch=1, scale=0.37)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    found = jax.jit(lambda x: case.results(x, cotangents, implementation))(
        inputs | {"scale": np.float32(0.37)}
    )
    assert_close(found, case.expected(inputs, cotangents), dtype)


@pytest.mark.gpu
def test_cudnn_takes_the_slices():
    check(Case((200,), 200, table=False, packed=True), "cudnn", "bfloat16")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "spec", "traffic"),
    [
        ("auto", P("a"), {"all-reduce"}),
        ("explicit", P("a"), {"all-reduce"}),
        ("shard_map", P("a"), {"all-reduce"}),
        ("auto", P(None, "a"), {"all-reduce", "collective-permute"}),
        ("explicit", P(None, "a"), {"all-reduce", "collective-permute"}),
        ("shard_map", P(None, "a"), {"all-reduce", "collective-permute"}),
        ("auto", P(None, None, None, "a"), None),
        ("explicit", P(None, None, None, "a"), None),
    ],
)
def test_on_a_mesh(mode, spec, traffic):
    mesh, given = mesh_for(mode, (4,)), (packed_inputs("float32"), CASE.cotangents("float32")[0])
    expected, function = training(attend)(*given), attend
    if mode == "shard_map":
        grid = (*spec, None, None)[1:3]
        function = jax.shard_map(
            lambda *x: attend(*x, grid_axis_names=grid),
            mesh=mesh,
            in_specs=(spec, P()),
            out_specs=spec,
        )
    specs = (spec, P()), spec if traffic else P()
    placed = jax.device_put(given, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    compiled = training(function).lower(*placed).compile()
    for got, want in zip(*map(jax.tree.leaves, (compiled(*placed), expected)), strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max())
    assert traffic is None or {kind for kind, _ in collectives(compiled)} == traffic
    if spec == P("a"):
        assert not moves(compiled, math.prod(CASE.shapes["key"]) // 4)


@pytest.mark.parametrize(
    ("heads", "num_kv_heads", "error", "message"),
    [
        (8, None, ValueError, r"shape \(1, 9, 8, 4\).* \(1, 9, 6, 4\) would fit"),
        (7, 2, ValueError, r"shape \(1, 9, 7, 4\).* \(1, 9, 6, 4\) would fit"),
        (8, 4, ValueError, r"shape \(1, 9, 8, 4\).* \(1, 9, 12, 4\) would fit"),
        (6, 0, ValueError, "num_kv_heads is 0; it must be at least 1"),
        (6, 2.0, TypeError, "num_kv_heads is 2.0; pass an integer"),
    ],
)
def test_heads_that_do_not_fit(heads, num_kv_heads, error, message):
    with pytest.raises(error, match=message):
        jax_na.packed_neighborhood_attention(
            np.ones((1, 9, heads, 4), "f4"), 3, num_kv_heads=num_kv_heads
        )


def test_a_projection_without_its_axis_of_heads():
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 9, 24\); it must be"):
        jax_na.packed_neighborhood_attention(np.ones((1, 9, 24), "f4"), 3)


def test_a_wrong_mask_for_the_additional_keys():
    qkv, text = np.ones((2, 9, 3, 4), "f4"), np.ones((2, 5, 1, 4), "f4")
    given = {"additional_keys": text, "additional_values": text}
    with pytest.raises(ValueError, match=r"has shape \(2, 4\); it must be .* here \(2, 5\)"):
        jax_na.packed_neighborhood_attention(
            qkv, 3, **given, additional_key_mask=np.ones((2, 4), bool)
        )
    with pytest.raises(ValueError, match="there are no additional_keys"):
        jax_na.packed_neighborhood_attention(qkv, 3, additional_key_mask=np.ones((2, 5), bool))
