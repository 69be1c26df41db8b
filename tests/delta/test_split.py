"""Sequences split into runs, on one card and over the devices of a mesh."""

import dataclasses
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.interpreters import batching
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
import jax_na.nnx
from jax_na._delta import split
from jax_na._delta.cuda import Mode
from jax_na._delta.operation import DeltaRule
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from jax_na._runtime.cuda import launch
from tests.delta.cases import Case, assert_close, assert_right, both_families
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives, custom_calls

SPLIT_CALLS = [
    f"jax_na_delta_{name}" for last in ("forward", "backward") for name in ("terms", "maps", last)
]
ON_ONE_CARD = {
    "no_decay": Case(2100, heads=1, gates=(0,)),
    "slow_decay": Case(2600, batch=2, gates=(-1e-3,), has_state=False),
    "segments": Case(2100, heads=1, gates=(-1e-3,), documents=(1200, 300, 5)),
    "channels": Case(2050, heads=1, key_dim=72, channels=True, gates=(0, -1e-3, -30, 0, 0)),
}


def remembering(case, dtype):
    """Weak corrections, so that the first state still shows at the end of a long sequence."""
    inputs = case.inputs(dtype)
    inputs["beta"] *= 8 / case.length
    return inputs, case.cotangents(dtype)


@pytest.mark.gpu
@both_families
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ON_ONE_CARD)
def test_runs_on_one_card(name, dtype, family, monkeypatch):
    monkeypatch.setattr(split, "_FEWEST_CHUNKS_SAVED", 0)
    case = ON_ONE_CARD[name]
    given, run = remembering(case, dtype), functools.partial(case.results, implementation="fused")
    assert custom_calls(run, *given) == SPLIT_CALLS
    assert_right(jax.jit(run)(*given), case, given, dtype, 2)


@pytest.mark.parametrize(
    ("case", "is_split"),
    [
        (Case(8192, heads=4, value_dim=128), True),
        (Case(8192, batch=8, heads=4, value_dim=128), False),
        (Case(2048, heads=4, value_dim=128), False),
        (Case(8192, heads=4, offsets=(0, 8192)), False),
    ],
)
def test_only_a_long_call_that_leaves_the_card_idle_is_split(case, is_split):
    with device.assume_card(H100):
        calls = custom_calls(case.results, case.inputs("bfloat16"), case.cotangents("bfloat16"))
    assert calls == (SPLIT_CALLS if is_split else [x for x in SPLIT_CALLS if "maps" not in x])


LAYOUTS = {
    "length": (Case(360, gates=(-1e-3,)), (None, "b", None)),
    "two_axes": (Case(256, channels=True, gates=(0, -1e-3, 0)), (None, ("b", "a"), None)),
    "batch_too": (
        Case(400, batch=2, documents=(100, 150, 1, 48), gates=(-1e-3,)),
        ("a", "b", None),
    ),
    "heads_too": (Case(280, has_state=False, gates=(-1e-3,)), (None, "b", "a")),
}


def on_mesh(name, mode, dtype):
    """The case, its inputs and cotangents, and the same on a mesh."""
    case, (batch, length, heads) = LAYOUTS[name]
    given, mesh = remembering(case, dtype), mesh_for(mode, (2, 4))
    by_token, by_state, by_key = (
        NamedSharding(mesh, P(*axes))
        for axes in [(batch, length, heads), (batch, heads), (batch, length)]
    )
    special = {"query": by_key, "key": by_key, "initial_state": by_state}
    layout = {name: special.get(name, by_token) for name in given[0]}
    return case, given, jax.device_put(given, (layout, (by_token, by_state)))


def largest_message(compiled):
    shapes = (shape for _, shapes in collectives(compiled) for shape in shapes)
    return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


# A call that is routed to the kernels but compiled for a CPU takes its shards to the reference.
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "dtype"), [("auto", "float16"), ("explicit", "float16"), ("explicit", "float32")]
)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sharded_length(name, mode, dtype):
    case, given, placed = on_mesh(name, mode, dtype)
    with device.assume_card(H100):
        compiled = jax.jit(case.results).lower(*placed).compile()
    found = compiled(*placed)
    assert_close(found, case.expected(*given), dtype)
    assert found["out"].sharding.is_equivalent_to(placed[1][0].sharding, 4)
    assert largest_message(compiled) <= 8 * math.prod(case.state_shape)


def one_after_another(axis, operands, axes, program):
    """A rule of `vmap` for the launcher, which the package never maps."""
    mapped = [
        batching.bdim_at_front(x, at, axis.size) for x, at in zip(operands, axes, strict=True)
    ]
    found = jax.lax.map(lambda own: launch._launch.bind(*own, program=program), mapped)
    return found, [0] * len(found)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [case for case, _ in LAYOUTS.values()] + [Case(4200, heads=1)])
def test_the_kernels_of_shards_on_one_card(case, dtype):
    """`vmap` with an axis name stands in for the mesh."""
    count = 2 if case.length > 1000 else 4
    case = dataclasses.replace(case, documents=None, has_state=True)
    inputs, (d_out, d_final) = given = remembering(case, dtype)
    settings = case.key_dim**-0.5, device.kernel_card(), Mode.CHUNKED
    rule = DeltaRule("fused", True, *settings, False, splits_length=True, mesh_axes=("x",))
    tokens = inputs | {"g": inputs["g"].reshape(*inputs["beta"].shape, -1), "d_out": d_out}
    state = tokens.pop("initial_state")[:, None]

    def on_shard(own):
        d_out, operands = own.pop("d_out"), own | {"state": state}
        kernels = rule.kernels("cuda", operands, ())
        out, final = kernels.forward(operands, ["aux"])[:2]
        gradients = kernels.backward(operands, out, final, d_out, d_final[:, None], operands)
        return {"out": out, "final": final} | {f"d_{name}": x for name, x in gradients.items()}

    shards = {name: np.stack(np.split(x, count, 1)) for name, x in tokens.items()}
    with mock.patch.dict(batching.fancy_primitive_batchers, {launch._launch: one_after_another}):
        found = jax.jit(jax.vmap(on_shard, axis_name="x"))(shards)
    states = {
        "final": found.pop("final").sum(0)[:, 0],
        "d_initial_state": found.pop("d_state").sum(0)[:, 0],
    }
    found = {name: np.concatenate(x, 1) for name, x in found.items()} | states
    assert_right(found | {"d_g": found["d_g"].reshape(inputs["g"].shape)}, case, given, dtype, 2)


@pytest.mark.cpu
def test_tangents_and_vmap_of_a_sharded_length():
    case, (inputs, _), (placed, _) = on_mesh("length", "explicit", "float32")

    @jax.jit
    def tangents(x):
        def scaled(factor):
            return jax.jvp(lambda x: case.run(x, scale=factor), (x,), (x,))[1]

        return jax.vmap(scaled)(jnp.array([0.5, 2.0]))

    assert_close(
        dict(zip("ab", tangents(placed), strict=True)),
        dict(zip("ab", tangents(inputs), strict=True)),
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "route"), [("auto", "fused"), ("explicit", "fused"), ("explicit", "xla")]
)
@pytest.mark.parametrize("length", [8, 16, 256])
def test_the_convolution_borrows_only_its_last_inputs(length, mode, route):
    rng, mesh = np.random.default_rng(0), mesh_for(mode, (2, 4))
    x, d_y = np.float32(rng.standard_normal((2, 2, length, 8)))
    others = [np.float32(rng.standard_normal(shape)) for shape in [(8, 4), (8,), (2, 3, 8)]]
    ids = np.cumsum(rng.random((2, length)) < 0.2, 1)

    def results(x, d_y, ids, *others):
        def run(x, weight, bias, state):
            return jax_na.causal_conv1d(
                x, weight, bias, activation="silu", initial_state=state, segment_ids=ids
            )

        found, pull_back = jax.vjp(run, x, *others)
        return found, pull_back((d_y, found[1]))

    with jax_na.use_implementation("xla"):
        expected = jax.jit(results)(x, d_y, ids, *others)
    placed = jax.device_put((x, d_y, ids), NamedSharding(mesh, P(None, ("b", "a"))))
    placed += tuple(jax.device_put(others, NamedSharding(mesh, P())))
    with (
        device.assume_card(H100),
        jax_na.use_implementation(None if route == "fused" else route),
    ):
        compiled = jax.jit(results).lower(*placed).compile()
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4), compiled(*placed), expected
    )
    assert largest_message(compiled) <= 8 * 2 * 3 * 8


@pytest.mark.cpu
@pytest.mark.parametrize("variant", ["qwen", "kimi"])
def test_a_layer_on_a_sharded_length(variant):
    mesh, rng = mesh_for("explicit", (2, 4)), np.random.default_rng(0)
    layer = jax_na.nnx.GatedDeltaNet(12, 1, 2, 8, 8, variant=variant, rngs=nnx.Rngs(0))
    x, ids = np.float32(rng.standard_normal((2, 512, 12))), np.tile(np.arange(512) // 200, (2, 1))
    graph, params = nnx.split(layer)
    loss = jax.jit(
        jax.value_and_grad(
            lambda params, x, ids: (nnx.merge(graph, params)(x, segment_ids=ids) ** 2).mean()
        )
    )
    expected = loss(params, x, ids)
    with jax.set_mesh(mesh):
        placed = jax.device_put(params, P()), *jax.device_put((x, ids), P("a", "b"))
        compiled = loss.lower(*placed).compile()
        found = compiled(*placed)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    assert largest_message(compiled) < 1024
