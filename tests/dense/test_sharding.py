"""A sequence that is split over simulated devices stays split, and gives the whole's results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_na._attention import zigzag
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from tests.closeness import assert_close
from tests.dense.cases import BANDS, Case
from tests.neighborhood.test_sharding import make_mesh
from tests.programs import collectives, custom_calls

pytestmark = pytest.mark.cpu

SPLIT, WHOLE = P(None, "a"), P()
SMALL = {"heads": 2, "dim": 8, "with_lse": True}
# The case, the mesh, how queries and keys are split, and the collectives of the forward.
LAYOUTS = {
    "full": (Case(queries=32, keys=48, **SMALL), (4,), SPLIT, SPLIT, {"collective-permute"}),
    "everything": (
        Case(
            queries=48,
            kv_heads=1,
            is_causal=True,
            segments="returning",
            query_lengths=(48, 29),
            key_lengths=(40, 48),
            offset=(0, 5),
            sinks=True,
            cap=4.0,
            **SMALL,
        ),
        (2, 4),
        P("a", "b"),
        P("a", "b"),
        {"collective-permute"},
    ),
    "window": (
        Case(queries=64, window=(7, 3), segments="runs", key_lengths=(64, 35), sinks=True, **SMALL),
        (2, 4),
        P(None, ("b", "a")),
        P(None, ("b", "a")),
        {"collective-permute"},
    ),
    "wide_window": (
        Case(1, 32, window=(11, 0), **SMALL),
        (4,),
        SPLIT,
        SPLIT,
        {"collective-permute"},
    ),
    "queries_alone": (
        Case(queries=32, keys=41, is_causal=True, **SMALL),
        (4,),
        SPLIT,
        WHOLE,
        set(),
    ),
    "cache": (
        Case(queries=1, keys=64, is_causal=True, offset=(63, 9), sinks=True, **SMALL),
        (4,),
        WHOLE,
        SPLIT,
        {"all-reduce"},
    ),
    "other_axes": (
        Case(queries=16, keys=32, window=(9, 4), offset=10, **SMALL),
        (2, 4),
        SPLIT,
        P(None, "b"),
        {"all-reduce"},
    ),
}


def with_key_mask(name, **changes):
    case, *layout = LAYOUTS[name]
    return dataclasses.replace(case, **changes), *layout


LAYOUTS |= {
    "masked_ring": with_key_mask("everything", key_mask="B"),
    "causal_ring": with_key_mask("everything", key_mask="B", offset=None, dropout=0.2),
    "causal_on_two_axes": (Case(1, 32, is_causal=True, **SMALL), *LAYOUTS["window"][1:]),
    "causal_odd_shards": (Case(1, 20, is_causal=True, **SMALL), *LAYOUTS["wide_window"][1:]),
    "masked_window": with_key_mask("window", key_mask="1"),
    "masked_cache": with_key_mask("cache", key_mask="B", offset=(63, 29)),
}
MODES = [("fused", AxisType.Auto), ("fused", AxisType.Explicit), ("xla", AxisType.Explicit)]


def placed(arrays, mesh, of_queries, of_keys):
    specs = {"query": of_queries, "key": of_keys, "value": of_keys, "bias": P(None, None, "a")}
    return {n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in arrays.items()}


@pytest.mark.parametrize(("route", "axis_type"), MODES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_split_sequence(name, route, axis_type):
    case, shape, of_queries, of_keys, traffic = LAYOUTS[name]
    mesh, inputs = make_mesh(shape, axis_type), case.inputs("float32")
    cotangents = case.cotangents("float32")
    given = placed(inputs, mesh, of_queries, of_keys)
    forward = jax.jit(lambda x: case.attend(x, route)).lower(given).compile()
    assert {kind for kind, _ in collectives(forward)} == traffic
    assert forward.output_shardings.is_equivalent_to(given["query"].sharding, 4)

    both = given, jax.device_put(cotangents, NamedSharding(mesh, of_queries))
    step = jax.jit(lambda *x: case.results(*x, route)).lower(*both).compile()
    assert {kind for kind, _ in collectives(step)} <= {"collective-permute", "all-reduce"}
    assert_close(step(*both), case.expected(inputs, cotangents), "float32")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["everything", "cache", "causal_ring", "masked_cache"])
def test_tangents_under_vmap(name, axis_type):
    case, shape, *specs, _ = LAYOUTS[name]
    inputs = case.inputs("float32")
    tangents = {name: x[::-1].copy() for name, x in inputs.items()}

    def push(inputs, tangents, factor):
        scaled = jax.tree.map(lambda x: factor * x, tangents)
        return jax.jvp(lambda x: case.attend(x, "fused", return_lse=True), (inputs,), (scaled,))[1]

    given = (placed(x, make_mesh(shape, axis_type), *specs) for x in (inputs, tangents))
    t_out, t_lse = jax.jit(jax.vmap(push, (None, None, 0)))(*given, np.float32([2, 1]))
    expected = case.expected(inputs, case.cotangents("float32"), tangents)
    assert_close(
        {"t_out": np.asarray(t_out)[1], "t_lse": np.asarray(t_lse)[1]}, expected, "float32"
    )


@pytest.mark.parametrize("name", ["documents", "drafts"])
def test_ids_and_offsets_inside_shard_map(name):
    case, mesh = BANDS[name], make_mesh((2,), AxisType.Auto)
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    arrays = {name: x for name, x in case.masks.items() if isinstance(x, np.ndarray)}
    specs = {name: P() if name == "sinks" else P("a") for name in inputs}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("a")), out_specs=P("a"))
    def attend(inputs, arrays):
        return case.attend(inputs, "fused", return_lse=True, **arrays)

    (out, lse), pull_back = jax.vjp(jax.jit(lambda x: attend(x, arrays)), inputs)
    found = {"out": out, "lse": lse} | {f"d_{n}": x for n, x in pull_back(cotangents)[0].items()}
    assert_close(found, case.expected(inputs, cotangents), "float32")


@pytest.mark.parametrize("route", ["fused", "xla"])
@pytest.mark.parametrize("name", ["full", "masked_ring", "window", "causal_on_two_axes"])
def test_a_sequence_that_the_callers_shard_map_has_split(name, route):
    case, shape, spec, *_ = LAYOUTS[name]
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    arrays = {name: x for name, x in case.masks.items() if isinstance(x, np.ndarray)}
    specs = {
        name: P() if name == "sinks" else P(*spec[: x.ndim])
        for name, x in (inputs | arrays).items()
    }

    @jax.shard_map(mesh=make_mesh(shape, AxisType.Auto), in_specs=(specs,), out_specs=spec)
    def attend(x):
        return case.attend({}, route, return_lse=True, sequence_axis_name=spec[1], **x)

    (out, lse), pull_back = jax.vjp(jax.jit(lambda x: attend(x | arrays)), inputs)
    found = {"out": out, "lse": lse} | {f"d_{n}": x for n, x in pull_back(cotangents)[0].items()}
    assert_close(found, case.expected(inputs, cotangents), "float32")


def test_functions_count_along_the_whole_of_such_a_sequence():
    case, rng = Case(1, 32, is_causal=True, heads=2, dim=8), np.random.default_rng(0)
    tables = [np.float32(rng.standard_normal(n)) for n in (32, 63)]

    def attend(tables, inputs, name=None):
        def score(s, b, h, q, k):
            return s + tables[0][k] * tables[0][q] + tables[1][k - q + 31]

        options = {"mask_mod": lambda b, h, q, k: (q + k) % 5 < 4, "score_mod": score}
        return case.attend(inputs, None, sequence_axis_name=name, **options)

    specs = {"in_specs": (P(), SPLIT), "out_specs": SPLIT, "mesh": make_mesh((4,), AxisType.Auto)}
    found, expected = (
        jax.jit(jax.grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1)))(tables, case.inputs("f4"))
        for f in (jax.shard_map(lambda *x: attend(*x, "a"), **specs), attend)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), found, expected)


def test_wrong_uses_of_sequence_axis_name():
    case, mesh = Case(1, 8, bias="1HTS"), make_mesh((2,), AxisType.Auto)

    def attend():
        return case.attend(case.inputs("float32"), None, sequence_axis_name="a")

    with pytest.raises(ValueError, match="enclosing shard_map"):
        attend()
    with pytest.raises(ValueError, match="only its own keys"):
        jax.shard_map(attend, mesh=mesh, in_specs=(), out_specs=P())()


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_causal_ring_gives_all_devices_the_same_work_at_every_step(count):
    met = []
    for own in range(count):
        steps = [np.int32(zigzag.meetings(count, own, owner)).tolist() for owner in range(count)]
        steps[own].append(zigzag.at_home(count, own))
        assert {sum(1 + (k < q) for q, k in step) for step in steps} == {4}  # halves of a square
        met += [tuple(pair) for step in steps for pair in step]
    assert sorted(met) == [(q, k) for q in range(2 * count) for k in range(q + 1)]


def test_a_bias_is_split_with_the_queries():
    case = Case(queries=32, bias="1HTS", is_causal=True, **SMALL)
    mesh, inputs = make_mesh((4,), AxisType.Explicit), case.inputs("float32")
    cotangents = case.cotangents("float32")
    split = jax.device_put(cotangents, NamedSharding(mesh, SPLIT))
    found = jax.jit(lambda *x: case.results(*x, None))(placed(inputs, mesh, SPLIT, SPLIT), split)
    assert found["d_bias"].sharding.spec[2] == found["out"].sharding.spec[1] == "a"
    assert_close(found, case.expected(inputs, cotangents), "float32")


def test_bfloat16_gradients_of_shared_keys_on_a_mesh_with_a_spare_axis():
    case, mesh = LAYOUTS["queries_alone"][0], make_mesh((2, 4), AxisType.Explicit)
    inputs, cotangents = case.inputs("bfloat16"), case.cotangents("bfloat16")
    split = jax.device_put(cotangents, NamedSharding(mesh, SPLIT))
    found = jax.jit(lambda *x: case.results(*x, None))(placed(inputs, mesh, SPLIT, WHOLE), split)
    assert_close(found, case.expected(inputs, cotangents), "bfloat16")


def abstract_step(case, route, mesh, dtype):
    sharding = NamedSharding(mesh, SPLIT)
    x = jax.ShapeDtypeStruct((1, case.queries, case.heads, case.dim), dtype, sharding=sharding)
    loss = jax.value_and_grad(lambda x: jnp.square(case.attend(x, route)).sum())
    return loss, dict.fromkeys(("query", "key", "value"), x)


def test_a_window_exchanges_only_its_halos():
    case = Case(1, 4096, window=(20, 3))
    step, inputs = abstract_step(case, "fused", make_mesh((4,), AxisType.Explicit), "float32")
    found = collectives(jax.jit(step).lower(inputs).compile())
    sent = {shapes[0] for kind, shapes in found if kind == "collective-permute"}
    assert sent == {"1,20,4,32", "1,3,4,32"}


@pytest.mark.parametrize(("route", "axis_type"), MODES)
def test_memory_does_not_grow_with_the_number_of_shards(route, axis_type):
    def temporary_bytes(shards):
        case = Case(1, 64 * shards, heads=1, dim=256, is_causal=True)
        step, inputs = abstract_step(case, route, make_mesh((shards,), axis_type), "float32")
        return jax.jit(step).lower(inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < 1.1 * temporary_bytes(4)


@pytest.mark.parametrize(
    ("card", "key_mask", "family"),
    [(H100, None, "flash"), (A100, None, "flash"), (H100, "1", "flash")],
)
def test_shards_on_a_gpu_take_the_fused_kernels(card, key_mask, family):
    case = Case(queries=8192, heads=2, dim=64, is_causal=True, key_mask=key_mask, with_lse=True)
    mesh = jax.sharding.AbstractMesh((4,), ("a",), (AxisType.Explicit,))
    step, inputs = abstract_step(case, None, mesh, "bfloat16")
    with device.assume_card(card), jax.default_device(None):
        found = set(custom_calls(step, inputs))
    assert found == {f"jax_na_{family}_{x}" for x in ("forward", "query_gradient", "key_gradient")}
