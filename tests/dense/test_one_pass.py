"""The backward whose key pass forms the query's gradient too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from jax_na._tools.timing import training_step
from tests import trained
from tests.closeness import check, worst_row
from tests.dense.cases import Case
from tests.neighborhood import cases as neighborhood
from tests.programs import has_one_pass, launches
from tests.test_isolation import assert_reaches

CASES = {
    "full": Case(2, 200, heads=2, dim=128),
    "one_box": Case(3, 5, heads=1, dim=128),
    "more_keys": Case(1, 130, 390, heads=2, dim=128, with_lse=True),
    "causal": Case(1, 450, heads=4, kv_heads=2, dim=128, is_causal=True, sinks=True),
    "window": Case(2, 700, heads=3, kv_heads=1, dim=72, window=(140, 30), with_lse=True),
    "narrow_window": Case(1, 520, heads=1, dim=96, value_dim=40, window=(3, 0), scale=-0.2),
    "dropout": Case(1, 300, heads=2, dim=80, is_causal=True, dropout=0.2),
    "scales": Case(1, 260, heads=2, kv_heads=1, dim=128, is_causal=True, scale=(0.1, 0.2)),
}
WINDOWS = {
    "shifted": neighborhood.Case((600,), 150, stride=7, dim=128, table=False),
    "causal": neighborhood.Case((400,), 200, is_causal=True, dim=128, heads=1, table=False),
}


def takes_one_pass(function, *types):
    found = launches(training_step(function), jax.eval_shape(function, *types), types)
    assert has_one_pass(found) != any("query_gradient" in x.kernel.name for x in found)
    return has_one_pass(found)


@pytest.fixture
def forced(hopper):
    with force_kernel("one pass"):
        yield


def assert_takes_one_pass(case, dtype):
    given = case.inputs(dtype), case.cotangents(dtype)
    assert has_one_pass(launches(lambda *x: case.results(*x, "fused"), *given))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [*CASES.values(), *WINDOWS.values()], ids=[*CASES, *WINDOWS])
def test_against_the_oracle(case, dtype, forced):
    assert_takes_one_pass(case, dtype)
    check(case, "fused", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["full", "causal", "window"])
def test_keys_with_a_common_part_that_drifts(name, dtype, forced):
    """One channel grows along the keys, so only a key of large weight can correct the gradient."""
    case = dataclasses.replace(CASES[name], trained=True, with_lse=False)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    inputs["query"][..., 0] = 1.5
    inputs["key"][..., 0] = np.linspace(0, -case.queries, case.queries)[:, None]
    found = jax.jit(lambda *x: case.results(*x, "fused"))(inputs, cotangents)
    trained.assert_accurate(found, case.expected(inputs, cotangents).values, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [30, 1024])
def test_large_logits(size, forced):
    """Channels in halves keep the dot products exact in float32, even beside 2^20."""
    inputs = CASES["full"].inputs("bfloat16")
    for name in ("query", "key"):
        inputs[name][...] = np.round(2 * np.float32(inputs[name])) / 2
    inputs["query"][..., 0] = inputs["key"][:, 100:, :, 0] = size
    check(CASES["full"], "fused", "bfloat16", **inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("spoiled", range(4), ids=["query", "key", "value", "d_out"])
def test_a_nan_reaches_only_the_tokens_that_see_it(spoiled, forced):
    attend = functools.partial(jax_na.dot_product_attention, local_window_size=(40, 0))
    assert takes_one_pass(attend, *[jax.ShapeDtypeStruct((1, 300, 1, 128), "bfloat16")] * 3)
    run = jax.jit(lambda *x: jax.vjp(attend, *x[:3])[1](x[3]))
    arrays = list(
        np.random.default_rng(0).standard_normal((4, 1, 300, 1, 128)).astype(jnp.bfloat16)
    )
    clean, distance = run(*arrays), np.subtract(*np.ogrid[:300, :300])
    visible = (distance >= 0) & (distance <= 40)
    queries = visible[:, 120] if spoiled in (1, 2) else np.arange(300) == 120
    keys, nothing = visible[queries].any(0), np.zeros(300, bool)
    for fill in (np.nan, np.inf):
        arrays[spoiled][0, 120, 0, 3] = fill
        reached = (queries, keys, nothing if spoiled == 2 else keys) if np.isnan(fill) else None
        for n, (found, may_reach) in enumerate(
            zip(run(*arrays), (queries, keys, keys), strict=True)
        ):
            assert_reaches(found, clean[n], reached[n] if reached else nothing, may_reach)


@pytest.mark.gpu
def test_a_packed_array_under_vmap(forced):
    packed = jax.random.normal(jax.random.key(0), (2, 1, 300, 6, 128), jnp.bfloat16)

    def gradient(route):
        def loss(qkv, scale):
            out = jax_na.packed_neighborhood_attention(qkv, 129, scale=scale, implementation=route)
            return (out * packed[0, :, :, :2]).sum(dtype="float32")

        return jax.jit(jax.vmap(jax.grad(loss)))(packed, jnp.array([0.1, 0.15]))

    assert worst_row(gradient("fused"), gradient("xla")) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_more_tiles_than_the_card_holds_give_the_same_bits_on_every_run(is_causal, hopper):
    attend = functools.partial(jax_na.dot_product_attention, is_causal=is_causal)
    query, d_out = jax.random.normal(jax.random.key(0), (2, 2, 6000, 8, 128), jnp.bfloat16)
    inputs = [query, d_out[:, :, :4], query[:, :, 4:]]
    assert takes_one_pass(attend, *inputs)
    step = jax.jit(training_step(attend))
    first, *others = (jax.tree.leaves(step(d_out, inputs)) for _ in range(5))
    assert all(jnp.array_equal(x, y) for other in others for x, y in zip(first, other, strict=True))
    with force_kernel("patch"):
        expected = jax.tree.leaves(jax.jit(training_step(attend))(d_out, inputs))
    assert all(worst_row(x, y) < 0.02 for x, y in zip(first, expected, strict=True))


@pytest.mark.parametrize(
    ("card", "length", "options", "expected"),
    [
        (H100, 8192, {}, True),
        (H100, 8192, {"is_causal": True}, True),
        (H100, 256, {}, False),
        (H100, 8192, {"local_window_size": 64}, False),
        (H100, 8192, {"logits_soft_cap": 30.0}, False),
        (A100, 8192, {}, False),
    ],
)
def test_long_plain_calls_on_hopper_take_it(card, length, options, expected):
    x = jax.ShapeDtypeStruct((2, length, 16, 128), "bfloat16")
    with device.assume_card(card):
        attend = functools.partial(jax_na.dot_product_attention, **options)
        assert takes_one_pass(attend, x, x, x) == expected
