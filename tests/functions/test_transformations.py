"""Functions and lists under `vmap`, `scan`, `checkpoint` and meshes, and in the layers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_na
import jax_na.linen
import jax_na.nnx
from jax_na._attention import engine
from jax_na._attention.functions import ordered
from jax_na._attention.functions.names import ORIGINS
from jax_na._attention.patterns import sequence
from jax_na._attention.patterns.band import Band
from jax_na._attention.score import labels
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.backends import BACKENDS
from tests.functions import cases
from tests.functions.cases import CASES
from tests.functions.reference import VECTORS, assert_close, check, derivatives, expected, standard
from tests.programs import collectives, lowered_text

WAYS = [
    pytest.param(n, BACKENDS[n].dtypes[0], marks=BACKENDS[n].marks) for n in ("xla", "sm90", "sm80")
]


def gradients(attend, inputs):
    return jax.grad(lambda x: jnp.sin(attend(x)[0].astype("float32")).sum())(inputs)


def assert_alike(found, wanted, limit):
    for name, x in jax.tree.map(np.float32, wanted).items():
        np.testing.assert_allclose(
            np.float32(found[name]), x, atol=limit * np.abs(x).max(), err_msg=name
        )


@pytest.mark.parametrize(("backend", "dtype"), WAYS)
@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("dense-gated", ("query", "slopes")),
        ("dense-t5", ("table",)),
        ("dense-sam", VECTORS),
        ("blocks-odd_rectangles", ("depth",)),
    ],
)
def test_vmap_and_a_checkpointed_scan_equal_a_loop(name, mapped, backend, dtype):
    case = CASES[name]
    attend = functools.partial(case.attend, implementation=BACKENDS[backend].route)
    first, second = case.inputs(dtype), case.inputs(dtype, 1)
    inputs = first | {n: np.stack([first[n], second[n]]) for n in mapped}

    def through(loop):
        def whole(x):
            return loop(lambda own: attend(x | own), {n: x[n] for n in mapped})

        return jax.jit(functools.partial(gradients, whole))(inputs)

    def in_python(f, own):
        return (jnp.stack([f(jax.tree.map(lambda x, n=n: x[n], own))[0] for n in range(2)]),)

    wanted, limit = through(in_python), 1e-4 if dtype == "float32" else 2e-2
    assert_alike(through(lambda f, own: jax.vmap(f)(own)), wanted, limit)
    assert_alike(through(lambda f, own: jax.lax.map(jax.checkpoint(f), own)), wanted, limit)


@pytest.mark.parametrize(("backend", "dtype"), WAYS)
@pytest.mark.parametrize("name", ["dense-prefix", "dense-gated", "blocks-of_64", "blocks-of_7"])
def test_a_nan_reaches_only_the_queries_that_see_it(name, backend, dtype):
    case, key = CASES[name], 260
    inputs, route = case.inputs(dtype), BACKENDS[backend].route
    seen = case.visible() & (
        case.on_all_pairs(case.functions(inputs)["mask_mod"]) if case.mask else True
    )
    sees = np.asarray(seen)[..., key].swapaxes(1, 2)
    run = jax.jit(
        lambda x: (case.attend(x, route)[0], gradients(lambda y: case.attend(y, route), x)["query"])
    )
    dirty = inputs | {"value": jnp.asarray(inputs["value"]).at[:, key].set(jnp.nan)}
    for found, clean in zip(*jax.tree.map(np.float32, (run(dirty), run(inputs))), strict=True):
        assert 0 < sees.mean() < 1
        assert np.isnan(found[sees]).all()
        np.testing.assert_array_equal(found[~sees], clean[~sees])


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["fused", "xla"])
@pytest.mark.parametrize(
    "name", ["t5", "every_distance", "sam", "graph_distance", "flattened_grid"]
)
def test_gradients_have_the_same_bits_on_every_run(name, route):
    case = dataclasses.replace(cases.DENSE[name], dim=16)
    step, inputs = (
        jax.jit(functools.partial(gradients, lambda x: case.attend(x, route))),
        case.inputs("bfloat16"),
    )
    first = step(inputs)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, step(inputs), first)


@pytest.mark.parametrize("entries", [5, 300])
def test_the_ordered_gather_has_a_gathers_gradient(entries):
    """A CPU adds in order anyway, so this takes the other platforms' branches by hand."""
    rng = np.random.default_rng(0)
    index, weights = (
        np.int32(rng.integers(0, entries, 1000) ** 2 // entries),
        np.float32(rng.random((1000, 3))),
    )
    take = ordered._by_comparing if entries == 5 else ordered._by_sorting
    table, wanted = np.float32(rng.random((entries, 3))), np.zeros((entries, 3))
    np.add.at(wanted, index, weights)
    found, pull_back = jax.vjp(lambda x: take(x, index), table)
    np.testing.assert_array_equal(found, table[index])
    np.testing.assert_allclose(pull_back(weights)[0], wanted, rtol=1e-5)


SPLITS = {
    "batch_and_heads": (("x", None, "y"),) * 2,
    "sequence": ((None, ("x", "y")),) * 2,
    "queries": ((None, "x"), ()),
    "keys": (("y",), ("y", "x")),
}
ON_A_MESH = {
    "gated": CASES["dense-gated"],
    "t5_with_a_halo": dataclasses.replace(
        CASES["dense-t5"],
        mask=lambda x, b, h, q, k: (q + k) % 3 > 0,
        options={"local_window_size": (40, 9)},
    ),
    "documents_and_alibi": CASES["dense-documents_and_alibi"],
    "lists": dataclasses.replace(CASES["blocks-with_functions"], options={}),
}


def sharded(case, inputs, split, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    of_queries, of_keys = ((*x[:2], *[None] * (len(case.grid) - 1), *x[2:]) for x in SPLITS[split])
    specs = {"query": of_queries, "key": of_keys, "value": of_keys}
    return mesh, {
        n: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*specs.get(n, ()))))
        for n, x in inputs.items()
    }


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "split", "axis_type"),
    [
        *((name, "sequence", AxisType.Explicit) for name in ON_A_MESH),
        ("gated", "batch_and_heads", AxisType.Explicit),
        ("lists", "batch_and_heads", AxisType.Explicit),
        ("documents_and_alibi", "queries", AxisType.Explicit),
        ("documents_and_alibi", "keys", AxisType.Explicit),
        ("gated", "sequence", AxisType.Auto),
        ("blocks-squares", "sequence", AxisType.Explicit),
        ("blocks-causal", "sequence", AxisType.Explicit),
        ("window-general", "queries", AxisType.Explicit),
        ("window-radius_of_each_token", "batch_and_heads", AxisType.Explicit),
    ],
)
def test_a_mesh_gives_the_results_of_one_device(name, split, axis_type):
    case = (CASES | ON_A_MESH)[name]
    route, dtype = "fused" if case.has_only_lists else "xla", "float32"
    case = (
        dataclasses.replace(case, keys=(16, 30), options={}) if name == "blocks-squares" else case
    )
    inputs, changes = case.inputs(dtype), case.inputs(dtype, 1)
    wanted = expected(case, inputs, changes)
    mesh, inputs = sharded(case, inputs, split, axis_type)
    run = jax.jit(functools.partial(derivatives, lambda x: case.attend(x, route)))
    with jax.set_mesh(mesh):
        found = run(inputs, sharded(case, changes, split, axis_type)[1])
    assert_close(jax.device_get(found), *wanted, dtype)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ON_A_MESH)
def test_a_split_sequence_stays_split(name):
    case = ON_A_MESH[name]
    mesh, inputs = sharded(case, case.inputs("bfloat16"), "sequence", AxisType.Explicit)
    with jax.set_mesh(mesh):
        compiled = jax.jit(case.attend).lower(inputs).compile()
    with jax.set_mesh(mesh), device.assume_card(H100):
        text = lowered_text(functools.partial(gradients, lambda x: case.attend(x, "fused")), inputs)
    gathered = [shapes for kind, shapes in collectives(compiled) if kind == "all-gather"]
    assert not [x for shapes in gathered for x in shapes if x.endswith(f",{case.dim}")]
    assert "jax_na_flash_key_gradient" in text
    assert "collective_permute" in text


@pytest.mark.parametrize(("backend", "dtype"), WAYS[1:])
@pytest.mark.parametrize(
    "name", ["dense-documents_and_alibi", "blocks-with_functions", "blocks-cubes"]
)
def test_the_kernels_take_shards(name, backend, dtype, monkeypatch):
    """One device runs each half of the queries against each half of the keys, as a ring would."""
    whole = engine.attend

    def in_halves(name, band, score, operands, *rest):
        starts = (*ORIGINS, *[sequence.SIDES[1]] * (band.right == 0))
        operands = operands | dict.fromkeys(starts, jnp.zeros(2, "int32"))
        half = operands["query"].shape[1] // 2

        def of_shards(first):
            own = sequence.moved(operands, first["q"], first["k"])
            for operand, x in own.items():
                for side in set(first) & set(axes := labels(operand, ("q",), ("k",))):
                    own[operand] = jax.lax.slice_in_dim(
                        x, first[side], first[side] + half, axis=axes.index(side)
                    )
            return whole(name, Band(), score, own, *rest)

        rows = (
            zip(*(of_shards({"q": q, "k": k}) for k in (0, half)), strict=True) for q in (0, half)
        )
        merged = (jax_na.merge_attentions(*row) for row in rows)
        return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *merged)

    monkeypatch.setattr(engine, "attend", in_halves)
    check(dataclasses.replace(CASES[name], additional=0), backend, dtype, False)


@pytest.mark.cpu
def test_coordinates_count_in_the_whole_grid_inside_shard_map():
    case = dataclasses.replace(CASES["window-general"], additional=0)
    inputs = case.inputs("float32")
    mesh, specs = (
        jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]),
        {n: PartitionSpec(None, "x") if n in VECTORS else PartitionSpec() for n in inputs},
    )
    on_shards = jax.shard_map(
        lambda x: case.attend(x, grid_axis_names=("x", None)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=specs["query"],
    )
    placed = jax.device_put(inputs, {n: NamedSharding(mesh, x) for n, x in specs.items()})
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(functools.partial(gradients, on_shards))(placed))
    assert_alike(found, gradients(case.attend, inputs), 1e-4)


def test_dropout_drops_the_pairs_that_it_drops_beside_a_mask_array():
    case = dataclasses.replace(CASES["blocks-of_64"], dim=16)
    inputs, dropout = (
        case.inputs("float32"),
        {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)},
    )
    wanted = jax_na.dot_product_attention(
        **inputs, **dropout, mask=case.visible(), precision="highest"
    )
    np.testing.assert_allclose(case.attend(inputs, **dropout)[0], wanted, atol=1e-4)


def test_the_layers_take_both_functions():
    x = np.float32(np.random.default_rng(0).standard_normal((2, 12, 16)))
    ahead, options = np.arange(12) - np.arange(12)[:, None], {"precision": "highest"}
    score_mod = standard(lambda s, b, h, q, k: s + 0.3 * (k - q))

    def dense(**bound):
        attention_fn = functools.partial(jax_na.linen.attention_fn, **bound)
        return linen.MultiHeadAttention(2, attention_fn=attention_fn, **options).init_with_output(
            jax.random.key(0), x
        )[0]

    with jax.numpy_rank_promotion("allow"):
        mask = jax_na.create_block_mask(lambda b, h, q, k: k <= q, None, None, 12, 12)
        wanted = dense(is_causal=True, bias=np.float32(0.3 * ahead))
        np.testing.assert_allclose(dense(block_mask=mask, score_mod=score_mod), wanted, atol=1e-5)

        functions = {
            "mask_mod": lambda b, h, q, k: k[0] <= q[0],
            "score_mod": lambda s, b, h, q, k: score_mod(s, b, h, *q, *k),
        }
        arrays = {"mask": ahead[:, None] <= 0, "bias": np.float32(0.3 * ahead[:, None])}
        layer = jax_na.nnx.NeighborhoodAttention(2, 16, (12,), rngs=nnx.Rngs(0), **options)
        np.testing.assert_allclose(layer(x, **functions), layer(x, **arrays), atol=1e-5)
        layer = jax_na.linen.NeighborhoodAttention(2, 12, **options)
        found, wanted = (
            layer.init_with_output(jax.random.key(0), x, **own)[0] for own in (functions, arrays)
        )
        np.testing.assert_allclose(found, wanted, atol=1e-5)
