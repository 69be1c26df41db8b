"""Forward-mode tangents: the kernels against the oracle, and which calls reach them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.backends.cuda import launcher
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import assert_close, poison_free_memory
from tests.dense import cases as dense
from tests.neighborhood.cases import CASES, Case
from tests.neighborhood.test_flash import MANY_TILES, for_flash
from tests.neighborhood.tilings import CAN_SWEEP, random_tiling, staged_tiling
from tests.programs import custom_calls, lowered_text


def pushed(case, route, **options):
    def push(inputs, tangents):
        def attend(varied):
            return case.attend(inputs | varied, route, return_lse=True, **options)

        found = jax.jvp(attend, ({name: inputs[name] for name in tangents},), (tangents,))[1]
        return dict(zip(("t_out", "t_lse"), found, strict=True))

    return push


def arguments(case, dtype, varied=None):
    """Inputs, and tangents of those in `varied`: by default all but the bias."""
    inputs, rng = case.inputs(dtype), np.random.default_rng(5)
    varied = varied or [name for name in inputs if name != "bias"]
    return inputs, {n: rng.standard_normal(inputs[n].shape).astype(inputs[n].dtype) for n in varied}


def expected_of(case, dtype, inputs, tangents):
    zeros = {name: np.zeros_like(x) for name, x in inputs.items()}
    return case.expected(inputs, case.cotangents(dtype), zeros | tangents)


def check(case, route, dtype, kernel, varied=None):
    """`kernel` is the family that must give the tangent, or None for the decomposed route."""
    given, push = arguments(case, dtype, varied), pushed(case, route)
    with force_kernel(kernel):
        if kernel:
            assert f"jax_na_{kernel}_tangent" in custom_calls(push, *given)
        poison_free_memory()
        found = jax.jit(push)(*given)
    assert (found["t_out"].dtype, found["t_lse"].dtype) == (dtype, jnp.float32)
    assert_close(found, expected_of(case, dtype, *given), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_patch_kernels(name):
    dtype = ("bfloat16", "float16", "float32")[list(CASES).index(name) % 3]
    check(CASES[name], "fused", dtype, "patch")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["2d_dim_64", "2d_padded", "2d_registers", "3d_every_mask"])
def test_any_tiling(name, seed, monkeypatch):
    monkeypatch.setattr(launcher, "choose_tiling", lambda problem: random_tiling(problem, seed))
    with device.assume_card(dataclasses.replace(device.kernel_card(), name=f"tiling {seed}")):
        check(CASES[name], "fused", "bfloat16", "patch")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("2d_large", "bfloat16"),
        ("2d_no_table", "float16"),
        ("3d_11", "float16"),
        ("2d_uneven_groups", "bfloat16"),
        ("2d_circular_large", "bfloat16"),
        ("2d_key_mask", "bfloat16"),
        ("2d_many_additional", "float16"),
        ("2d_capped", "bfloat16"),
        ("1d_capped_causal", "bfloat16"),
        ("1d_packed_groups", "bfloat16"),
        ("2d_packed_with_text", "bfloat16"),
        ("2d_wide_value", "bfloat16"),
    ],
)
def test_flash_kernels(name, dtype):
    check(for_flash(CASES[name]), "fused", dtype, "flash")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("case", CAN_SWEEP, ids=lambda case: f"{case.grid}")
@pytest.mark.parametrize("way", ["slabs", "lines"])
def test_in_a_ring(case, way, monkeypatch):
    monkeypatch.setattr(launcher, "choose_tiling", lambda problem: staged_tiling(problem, way))
    with device.assume_card(dataclasses.replace(device.kernel_card(), name=f"ring of {way}")):
        check(case, "fused", "bfloat16", "patch")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("case", MANY_TILES, ids=lambda case: f"{case.grid}")
def test_blocks_that_take_many_tiles(case):
    check(case, "fused", "bfloat16", "flash")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", "flash"])
@pytest.mark.parametrize("varied", ["query", "value", "rpb", "additional_keys", "sinks"])
def test_one_tangent_alone(varied, kernel, request):
    if kernel == "flash":
        request.getfixturevalue("hopper")
    check(Case((9, 11), 5, additional=3, sinks=True), "fused", "bfloat16", kernel, [varied])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", "flash"])
@pytest.mark.parametrize(
    "case",
    [
        dense.Case(queries=300, dim=64, is_causal=True),
        dense.Case(queries=150, keys=77, kv_heads=2, dim=72),
        dense.CASES["sinks"],
    ],
    ids=["causal", "cross", "sinks"],
)
def test_after_a_forward_on_cudnn(case, kernel, request):
    if kernel == "flash":
        request.getfixturevalue("hopper")
    check(case, "cudnn", "bfloat16", kernel)


@pytest.mark.gpu
def test_tf32():
    case = CASES["2d_additional"]
    given = jax.tree.map(np.float32, arguments(case, "float16"))
    found = jax.jit(pushed(case, "fused", precision=None))(*given)
    assert_close(found, expected_of(case, "float16", *given), "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", "flash"])
def test_hidden_keys_may_have_any_tangent(kernel, request):
    if kernel == "flash":
        request.getfixturevalue("hopper")
    case = Case((20, 24), 7, batch=2, key_mask="padding", additional=9, additional_mask=True)
    clean, dirty = arguments(case, "bfloat16"), arguments(case, "bfloat16")
    for arrays in dirty:
        for name in ("key", "value"):
            arrays[name][~case.masks["key_mask"]] = np.nan
            arrays[f"additional_{name}s"][~case.masks["additional_key_mask"]] = np.inf
    with force_kernel(kernel):
        push = jax.jit(pushed(case, "fused"))
        found, expected = push(*dirty), push(*clean)
    assert all(jnp.array_equal(found[name], expected[name]) for name in found)


@pytest.mark.cpu
@pytest.mark.parametrize("route", ["fused", "xla"])
@pytest.mark.parametrize("name", ["2d_packed_with_text", "2d_capped_with_masks"])
def test_decomposed_tangent(name, route):
    check(CASES[name], route, "float32", None, list(CASES[name].shapes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("left_out", ["query", "key", "value", "rpb", "additional_values"])
def test_the_comparison_rejects_a_missing_term(left_out, dtype):
    case = CASES["2d_additional"]
    inputs, tangents = arguments(case, dtype)
    expected = expected_of(case, dtype, inputs, tangents)
    del tangents[left_out]
    wrong = expected_of(case, dtype, inputs, tangents).values["t_out"]
    assert_close({"t_out": expected.values["t_out"].astype(jnp.dtype(dtype))}, expected, dtype)
    with pytest.raises(AssertionError):
        assert_close({"t_out": wrong}, expected, dtype)


def mean_flow_loss(x):
    """Regresses the output onto a target that is made from its own tangent."""
    out, tangent = jax.jvp(lambda x: jax_na.na2d(x, x, x, 3), (x,), (jnp.cos(x),))
    return jnp.sum((out - jax.lax.stop_gradient(tangent)).astype("float32") ** 2)


def test_a_gradient_through_the_primal_uses_the_kernels_alone():
    x, step = jax.ShapeDtypeStruct((2, 9, 9, 2, 32), "bfloat16"), jax.grad(mean_flow_loss)
    with device.assume_card(H100):
        text = lowered_text(step, x)
        passes = [name.removeprefix("jax_na_patch_") for name in custom_calls(step, x)]
        (tangent,) = jax_na.explain(step, x).tangents
    assert sorted(passes) == ["forward", "key_gradient", "query_gradient", "tangent"]
    assert "dot_general" not in text
    assert (tangent.route, tangent.arguments) == (
        "fused",
        "bfloat16[2,9,9,2,32] of key, query, value",
    )


def test_explain_says_why_a_tangent_is_decomposed():
    case = CASES["2d_bias"]
    with device.assume_card(H100):
        explanation = jax_na.explain(pushed(case, None), *arguments(case, "float16", ["bias"]))
    assert [x.route for x in (*explanation, *explanation.tangents)] == ["fused", "xla"]
    assert "fused: the kernels take no tangent of the bias" in str(explanation)


def test_the_unfused_operations_keep_a_decomposed_tangent():
    def push(x):
        return jax.jvp(lambda x: jax_na.neighborhood_logits(x, x, 3), (x,), (x,))

    with device.assume_card(H100):
        assert custom_calls(push, jnp.ones((1, 8, 1, 8), "float16")) == ["jax_na_patch_products"]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_explain_lists_no_tangent_for_a_gradient(wrap):
    step = jax.grad(wrap(lambda x: jax_na.na1d(x, x, x, 3).sum()))
    assert jax_na.explain(step, jnp.ones((1, 8, 1, 8))).tangents == ()
