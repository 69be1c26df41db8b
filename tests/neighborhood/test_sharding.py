"""Calls split over simulated devices equal the call on one, and gather nothing."""

import dataclasses
import math

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_na._attention.engine import Attention
from jax_na._attention.machine import force_kernel, present_machine
from jax_na._attention.patterns import halo
from jax_na._attention.patterns.axes import Axis, window_table
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import Score
from jax_na._transform.execution import execute
from tests.closeness import assert_close
from tests.neighborhood.cases import Case, axes
from tests.programs import collectives

MODES = ("auto", "explicit", "shard_map")

# The case, the mesh, and how the query is split over its axes a, b and c.
LAYOUTS = {
    "batch": (Case((6, 7), 3, batch=4, additional=2), (4,), P("a")),
    "batch_and_heads": (Case((9,), 3, batch=2, heads=8, kv_heads=4), (2, 4), P("a", None, "b")),
    "more_shards_than_key_heads": (Case((9,), 3, heads=8, kv_heads=2), (4,), P(None, None, "a")),
    "rows": (Case((32, 9), (7, 3), additional=3), (4,), P(None, "a")),
    "rows_and_columns": (Case((12, 20), (5, 4)), (2, 4), P(None, "a", "b")),
    "two_mesh_axes_on_one": (Case((64,), 9), (2, 4), P(None, ("b", "a"))),
    "uneven_groups": (Case((44,), 5, stride=3, dilation=3), (4,), P(None, "a")),
    "causal": (Case((80,), 9, stride=4, is_causal=True), (8,), P(None, "a")),
    "past_the_next_shard": (Case((24, 3), (17, 3)), (8,), P(None, "a")),
    "dilation_past_the_shard": (Case((24,), 3, dilation=7), (8,), P(None, "a")),
    "truncated": (Case((24, 5), (7, 3), boundary="truncate", bias="GS"), (4,), P(None, "a")),
    "circular": (Case((24,), 9, 2, 2, boundary="circular", key_mask="random"), (8,), P(None, "a")),
    "every_mask": (
        Case(
            (6, 12),
            (3, 12),
            batch=2,
            additional=2,
            boundary="circular",
            key_mask="padding",
            mask="BGS",
            bias="FHS",
            dropout=0.3,
        ),
        (2, 2, 2),
        P("a", None, "b", "c"),
    ),
    "everything": (
        Case((4, 10, 5), (3, 2, 3), 1, (1, 2, 1), (True, False, False), 2, 4, 2, additional=2),
        (2, 2, 2),
        P("a", None, "b", None, "c"),
    ),
}


def make_mesh(shape, *types):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(
        shape, tuple("abc"[: len(shape)]), types * (len(shape) // len(types)), devices=devices
    )


def input_specs(case, mesh, spec):
    batch, *grid, heads = (*spec, *[None] * 5)[: len(case.grid) + 2]
    kv = heads if heads and (case.kv_heads or case.heads) % mesh.shape[heads] == 0 else None
    specs = {"query": spec, "rpb": P(heads)}
    specs |= dict.fromkeys(("key", "value"), P(batch, *grid, kv))
    specs |= dict.fromkeys(("additional_keys", "additional_values"), P(batch, None, kv))
    specs["additional_key_mask"] = P(batch)
    shapes = case.shapes | {name: x.shape for name, x in case.masks.items()}
    for name in shapes.keys() & {"key_mask", "mask", "bias"}:
        sizes = zip((batch, *grid, heads), shapes[name], strict=False)
        specs[name] = P(*(axis if size > 1 else None for axis, size in sizes))
    return {name: specs[name] for name in shapes}, grid


def run_sharded(case, mesh, spec, mode, implementation, cotangent_spec=None):
    """Checks the results, and returns the collectives of the compiled program."""
    if mode == "shard_map":  # where each shard draws seeds of its own
        case = dataclasses.replace(case, dropout=0.0)
    specs, grid = input_specs(case, mesh, spec)

    def attend(inputs, **options):
        masks = {name: inputs[name] for name in case.masks}
        inputs = {name: inputs[name] for name in case.shapes}
        return case.attend(inputs, implementation, return_lse=True, **masks, **options)

    def step(inputs, cotangents):
        function = attend
        if mode == "shard_map":
            function = jax.shard_map(
                lambda x: attend(x, grid_axis_names=grid),
                mesh=mesh,
                in_specs=(specs,),
                out_specs=spec,
            )
        (out, lse), pull_back = jax.vjp(function, inputs)
        (gradients,) = pull_back(cotangents)
        return {"out": out, "lse": lse} | {f"d_{name}": gradients[name] for name in case.shapes}

    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    placed = (
        {
            name: jax.device_put(x, NamedSharding(mesh, specs[name]))
            for name, x in (inputs | case.masks).items()
        },
        jax.device_put(
            cotangents, NamedSharding(mesh, spec if cotangent_spec is None else cotangent_spec)
        ),
    )
    compiled = jax.jit(step).lower(*placed).compile()
    assert ("jax_na_cpu_key_gradient" in compiled.as_text()) == (implementation == "fused")
    found = compiled(*placed)
    assert_close(found, case.expected(inputs, cotangents), "float32")
    assert found["out"].sharding.is_equivalent_to(NamedSharding(mesh, spec), found["out"].ndim)
    return collectives(compiled)


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["batch", "more_shards_than_key_heads", "everything"])
def test_tangents_stay_on_their_own_shards(name, mode):
    case, shape, spec = LAYOUTS[name]
    case, mesh = dataclasses.replace(case, packed=name == "batch"), mesh_for(mode, shape)
    given = case.inputs("float32"), dataclasses.replace(case, seed=7).inputs("float32")
    shardings = {n: NamedSharding(mesh, x) for n, x in input_specs(case, mesh, spec)[0].items()}
    placed = jax.device_put(given, (shardings, shardings))
    push = jax.jit(lambda x, t: jax.jvp(lambda x: case.attend(x, "fused"), (x,), (t,))[1])
    compiled = push.lower(*placed).compile()
    expected = case.expected(given[0], case.cotangents("float32"), given[1])
    assert_close({"t_out": compiled(*placed)}, expected, "float32")
    assert {kind for kind, _ in collectives(compiled)} <= {"collective-permute"}


def mesh_for(mode, shape):
    return make_mesh(shape, AxisType.Explicit if mode == "explicit" else AxisType.Auto)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        (n, m)
        for n in LAYOUTS
        for m in MODES
        if (n, m) != ("more_shards_than_key_heads", "shard_map")
    ],
)
def test_kernels_run_on_their_own_shards(name, mode):
    case, shape, spec = LAYOUTS[name]
    found = run_sharded(case, mesh_for(mode, shape), spec, mode, "fused")
    assert {kind for kind, _ in found} <= {"all-reduce", "collective-permute"}


@pytest.mark.cpu
@pytest.mark.parametrize("mode", MODES)
def test_the_only_traffic_of_a_split_batch_is_one_sum_of_the_table(mode):
    case, shape, spec = LAYOUTS["batch"]
    found = run_sharded(case, mesh_for(mode, shape), spec, mode, "fused")
    assert found == [("all-reduce", ["2,5,5"])]


@pytest.mark.cpu
@pytest.mark.parametrize("mode", MODES)
def test_halos_are_as_large_as_documented(mode):
    case = Case((32, 9), (7, 3), dilation=(2, 1), table=False)
    found = run_sharded(case, mesh_for(mode, (2,)), P(None, "a"), mode, "fused")
    sizes = [math.prod(map(int, shape.split(","))) for _, shapes in found for shape in shapes]
    assert sum(sizes) == (3 if mode == "auto" else 2) * (7 - 1) * 2 * 9 * 2 * (32 + 32)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("batch_and_heads", "auto"),
        ("everything", "explicit"),
        ("uneven_groups", "shard_map"),
        ("every_mask", "explicit"),
        ("circular", "shard_map"),
    ],
)
def test_decomposed_route(name, mode):
    case, shape, spec = LAYOUTS[name]
    found = run_sharded(case, mesh_for(mode, shape), spec, mode, "xla")
    assert {kind for kind, _ in found} <= {"all-reduce", "collective-permute"}


@pytest.mark.cpu
def test_cotangent_sharded_unlike_the_query():
    case, shape, spec = LAYOUTS["batch"]
    found = run_sharded(case, mesh_for("auto", shape), spec, "auto", "fused", P())
    assert {kind for kind, _ in found} == {"all-reduce"}


@pytest.mark.cpu
def test_mesh_with_explicit_and_automatic_axes():
    case, shape, spec = LAYOUTS["batch_and_heads"]
    mesh = make_mesh(shape, AxisType.Explicit, AxisType.Auto)
    found = run_sharded(case, mesh, spec, "auto", "fused")
    assert {kind for kind, _ in found} == {"all-reduce"}


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_per_example_gradients_with_the_mapped_axis_and_the_grid_split(mode):
    case, mesh = Case((16,), 5, batch=2), mesh_for(mode, (2, 4))
    inputs = case.inputs("float32")
    stacked = np.stack([inputs["query"], 2 * inputs["query"]])

    def gradient(query):
        return jax.grad(
            lambda t: (case.attend(inputs | {"query": query, "rpb": t}, "fused") ** 2).sum()
        )(inputs["rpb"])

    placed = jax.device_put(stacked, NamedSharding(mesh, P("a", None, "b")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.vmap(gradient)).lower(placed).compile()
    np.testing.assert_allclose(compiled(placed), [gradient(x) for x in stacked], atol=2e-4)
    if mode == "explicit" and jax.__version_info__ < (0, 11):
        return  # where shard_map itself gathers the mapped axis
    assert {kind for kind, _ in collectives(compiled)} <= {"all-reduce", "collective-permute"}


@pytest.mark.parametrize("names", ["a", ("a", None), ("z",)])
def test_wrong_grid_axis_names(names):
    case = Case((9,), 3)
    with pytest.raises(ValueError, match="grid_axis_names is"):
        case.attend(case.inputs("float32"), None, grid_axis_names=names)


def borrowed_positions(shard, first):
    """Where on the whole axis each of a shard's keys lies."""
    member, group = np.divmod(np.arange(shard.key_length), shard.dilation)
    return first + (member - shard.before) * shard.whole.dilation + group


@hypothesis.given(axes(40), st.integers(2, 8))
def test_shards_have_the_windows_of_the_whole_axis(axis, count):
    unit = math.lcm(count, axis[3]) if axis[5] == "circular" else count
    whole = Axis(-(-axis[0] // unit) * unit, *axis[1:])
    expected = window_table(whole, False)
    for number, shard in enumerate(halo.shard_axes(whole, count)):
        first = number * shard.length
        keys = borrowed_positions(shard, first)
        for row, (start, end) in enumerate(window_table(shard, False)):
            seen = keys[row % shard.dilation :: shard.dilation][start:end]
            members = np.arange(*expected[first + row])
            assert (
                seen.tolist()
                == (members * whole.dilation + (first + row) % whole.dilation).tolist()
            )


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("portable", marks=pytest.mark.cpu),
        pytest.param("patch", marks=pytest.mark.gpu),
        pytest.param("flash", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    "name",
    [
        "rows",
        "uneven_groups",
        "causal",
        "past_the_next_shard",
        "dilation_past_the_shard",
        "truncated",
        "circular",
    ],
)
def test_pieces_on_one_device_equal_the_whole(name, family):
    case, (count,), _ = LAYOUTS[name]
    case = dataclasses.replace(case, additional=0)
    whole, *others = map(Axis, case.grid, *case.window.values())
    with force_kernel(family):
        machine = present_machine()

    def in_turn(inputs):
        pieces, shared = [], {name: x for name, x in inputs.items() if name != "bias"}
        for number, shard in enumerate(halo.shard_axes(whole, count)):
            first = number * shard.length
            near = borrowed_positions(shard, first) % whole.length
            own = {name: inputs[name][:, near].astype("bfloat16") for name in ("key", "value")}
            own["query"] = inputs["query"][:, first : first + shard.length].astype("bfloat16")
            if case.key_mask:
                own["key_mask"] = case.masks["key_mask"][:, near]
            if case.bias:
                own["slot_bias"] = inputs["bias"][:, first : first + shard.length]
            window = Window.of((shard, *others))
            operation = Attention("fused", True, window, Score(case.dim**-0.5), machine)
            pieces.append(execute(operation, shared | own, True))
        return tuple(jnp.concatenate(parts, 1) for parts in zip(*pieces, strict=True))

    inputs, cotangents = (
        jax.tree.map(np.float32, case.inputs("bfloat16")),
        case.cotangents("bfloat16"),
    )
    (out, lse), pull_back = jax.vjp(jax.jit(in_turn), inputs)
    found = {"out": out, "lse": lse} | {f"d_{n}": x for n, x in pull_back(cotangents)[0].items()}
    assert_close(found, case.expected(inputs, cotangents), "bfloat16")
