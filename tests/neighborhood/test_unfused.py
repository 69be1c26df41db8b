"""The unfused operations, against the oracle's pairs."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from tests import oracle
from tests.closeness import assert_close
from tests.neighborhood.cases import CASES, LONG_WINDOWS, ROUTES, Case, cases
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives

NAMES = [
    "1d_truncated",
    "2d",
    "2d_dim_64",
    "2d_grouped_heads",
    "2d_odd_head_sizes",
    "3d_every_mask",
]


def results(case, x, implementation):
    """The logits of query and key, and the sum of values; each with its own cotangent."""
    options = case.window | {"implementation": implementation}

    def both(query, key, weights, value):
        logits = jax_na.neighborhood_logits(query, key, scale=0.25, **options)
        return logits, jax_na.neighborhood_apply(weights, value, **options)

    (logits, out), pull_back = jax.vjp(both, x["query"], x["key"], x["weights"], x["value"])
    names = "d_query", "d_key", "d_weights", "d_value"
    gradients = zip(names, pull_back((x["weights"], x["d_out"])), strict=True)
    return {"logits": logits, "out": out, **dict(gradients)}


def expected(case, x):
    rows = case.shapes["query"][:-1]
    group = case.heads // (case.kv_heads or case.heads)

    def heads_first(a, repeats=1):
        return np.repeat(a.reshape(case.batch, -1, *a.shape[-2:]), repeats, 2).swapaxes(1, 2)

    def back(a, group=1):
        a = a.reshape(case.batch, -1, group, *a.shape[2:]).sum(2).swapaxes(1, 2)
        return a.reshape(*rows[:-1], *a.shape[2:])

    q, d_out = heads_first(x["query"]), heads_first(x["d_out"])
    k, v = heads_first(x["key"], group), heads_first(x["value"], group)
    w = oracle.slots_to_pairs(x["weights"], rows, case.window)
    return {
        "logits": oracle.pairs_to_slots(q @ k.mT / 4, rows, case.window, -np.inf),
        "out": back(w @ v),
        "d_query": back(w @ k / 4),
        "d_key": back(w.mT @ q / 4, group),
        "d_weights": oracle.pairs_to_slots(d_out @ v.mT, rows, case.window),
        "d_value": back(w.mT @ d_out, group),
    }


def arrays(case, dtype):
    x = {name: case.inputs(dtype)[name] for name in ("query", "key", "value")}
    weights = dataclasses.replace(case, bias="BGHS", bias_dtype=None).inputs(dtype)["bias"]
    is_empty = np.asarray(jax_na.neighbor_indices(case.grid, **case.window)) < 0
    weights[np.broadcast_to(np.expand_dims(is_empty, len(case.grid)), weights.shape)] = np.nan
    return x | {"weights": weights, "d_out": case.cotangents(dtype)[0]}


def assert_right(found, case, x, dtype):
    x = {name: np.asarray(a).astype(np.float64) for name, a in x.items()}
    sizes = jax.tree.map(np.abs, expected(case, jax.tree.map(np.abs, x)))
    assert all(a.dtype == dtype for a in found.values())
    values = expected(case, x)  # each is one product, which a plain run rounds once
    assert_close(found, oracle.Expected(values, sizes, lambda r: jax.tree.map(r, values)), dtype)


def check(case, implementation, dtype):
    x = arrays(case, dtype)
    assert_right(jax.jit(lambda x: results(case, x, implementation))(x), case, x, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("name", [*NAMES, *LONG_WINDOWS])
def test_case(name, implementation, dtype):
    check((CASES | LONG_WINDOWS)[name], implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_random_cases(implementation, dtype):
    @hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(case):
        sizes = {"dim": min(case.dim, 128), "value_dim": min(case.value_dim, 128)}
        check(dataclasses.replace(case, **sizes), implementation, dtype)

    holds()


@pytest.mark.parametrize("name", ["2d_uneven_groups", "3d_weather", "1d_causal_dilated"])
def test_softmax_between_the_parts_is_attention(name):
    case = CASES[name]
    inputs, (d_out, d_lse) = case.inputs("float32"), case.cotangents("float32")

    def attend(x, scale):
        logits = jax_na.neighborhood_logits(
            x["query"], x["key"], **case.window, scale=scale, rpb=x["rpb"]
        )
        weights = jax.nn.softmax(logits, range(-len(case.grid), 0))
        return jax_na.neighborhood_apply(weights, x["value"], **case.window)

    out, pull_back = jax.vjp(jax.jit(attend), inputs, jnp.float32(case.dim**-0.5))
    gradients, d_scale = pull_back(d_out)
    found = {"out": out, "d_scale": d_scale} | {f"d_{n}": x for n, x in gradients.items()}
    assert_close(found, case.expected(inputs, (d_out, 0 * d_lse)), "float32")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "route"), [("auto", "fused"), ("explicit", "fused"), ("explicit", "xla")]
)
def test_a_split_grid_exchanges_halos(mode, route):
    case = Case((16, 6), (5, 3), stride=(2, 1), batch=2, boundary=("circular", "truncate"))
    x = arrays(case, "float32")
    placed = jax.device_put(x, NamedSharding(mesh_for(mode, (2, 4)), P("a", "b")))
    compiled = jax.jit(lambda x: results(case, x, route)).lower(placed).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"collective-permute"}
    assert_right(compiled(placed), case, x, "float32")


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_memory_is_a_small_multiple_of_the_arrays(implementation, dtype):
    case = Case((64, 64), 9, dim=64, boundary="truncate")
    compiled = (
        jax.jit(lambda x: results(case, x, implementation)).lower(arrays(case, dtype)).compile()
    )
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 2 * (
        memory.argument_size_in_bytes + memory.output_size_in_bytes
    )


@hypothesis.settings(max_examples=15)
@hypothesis.given(cases())
def test_neighbor_indices(case):
    tokens = np.prod(case.grid)
    keys = np.broadcast_to(np.arange(tokens), (1, 1, tokens, tokens))
    wanted = oracle.pairs_to_slots(keys, (1, *case.grid, 1), case.window, -1)
    found = jax.jit(lambda: jax_na.neighbor_indices(case.grid, **case.window))()
    np.testing.assert_array_equal(found, wanted.squeeze((0, len(case.grid) + 1)), strict=False)
    assert found.dtype == jnp.int32


@pytest.mark.parametrize(("implementation", "dtype"), [*ROUTES[:2], ROUTES[-1]])
def test_merged_attentions_have_the_gradients_of_one_softmax(implementation, dtype):
    case = Case((16,), 3, heads=1, additional=4, table=False, key_mask="padding", seed=3)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)

    def attend(x):
        extra = x.pop("additional_keys"), x.pop("additional_values")
        near = case.attend(x, implementation, return_lse=True)
        far = jax_na.dot_product_attention(x["query"], *extra, precision="highest", return_lse=True)
        return jax_na.merge_attentions(*zip(near, far, strict=True))

    (out, lse), pull_back = jax.vjp(attend, inputs)
    found = {"out": out, "lse": lse} | {f"d_{n}": x for n, x in pull_back(cotangents)[0].items()}
    assert_close(found, case.expected(inputs, cotangents), dtype)


def test_merging_parts_that_see_nothing():
    outputs, lses = [jnp.zeros((3, 2), "bfloat16")] * 2, [jnp.full(3, -jnp.inf)] * 2
    (out, lse), pull_back = jax.vjp(jax_na.merge_attentions, outputs, lses)
    assert (out.dtype, out.any(), jnp.isneginf(lse).all()) == (jnp.bfloat16, False, True)
    assert not any(x.any() for x in jax.tree.leaves(pull_back((out + 1, jnp.ones(3)))))


X = np.ones((1, 8, 2, 4), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax_na.neighborhood_logits(X, X[:, :7], 3), r"key has shape \(1, 7, 2, 4\)"),
        (lambda: jax_na.neighborhood_apply(X, X, 3), r"weights has shape.*here \(1, 8, 2, 3\)"),
        (
            lambda: jax_na.neighborhood_apply(X[:, :, [0, 1, 0]], X, 4),
            "multiple of value's 2 heads",
        ),
        (lambda: jax_na.neighborhood_apply(X, X[0], 4), "value has shape"),
        (lambda: jax_na.neighbor_indices((4, 4, 4, 4), 3), "1 to 3 axes"),
        (lambda: jax_na.neighbor_indices((2**16, 2**15), 3), r"2\^31 tokens"),
        (lambda: jax_na.neighbor_indices(4, 5), "has length 4"),
        (lambda: jax_na.merge_attentions([X], []), "1 outputs and 0 lses"),
        (lambda: jax_na.merge_attentions([X], [X]), r"lses\[0\] has shape \(1, 8, 2, 4\)"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
