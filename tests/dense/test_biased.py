"""The biased kernels: their variants, their plans, and what they need no memory for."""

import dataclasses
import itertools
import math
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import strategies as st

import jax_na
import jax_na.linen
from jax_na._attention.backends.biased import sm80, sm90
from jax_na._attention.backends.biased.family import Pass
from jax_na._attention.backends.biased.problem import Problem
from jax_na._attention.patterns.band import Band
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090
from tests.closeness import assert_close, check, worst_row
from tests.dense.cases import BANDS, SEGMENTS, SM80, SM90, XLA, Case
from tests.programs import custom_calls, lowered_text

both_families = pytest.mark.parametrize(("implementation", "dtype"), [SM80[0], SM90[0]])
SPELLINGS = list(map("".join, itertools.product("B1", "H1", "T1", "S1")))
CASES = {
    "t5": Case(3, 200, heads=2, dim=64, bias="1HTS", mask="B11S", dropout=0.1),
    "swin": Case(21, 49, heads=3, bias="1HTS", bias_dtype="float32"),
    "heads_of_48": Case(5, 130, heads=2, dim=48, bias="1HTS", bias_dtype="float32"),
    "heads_of_128": Case(3, 150, 70, 2, 1, 128, bias="1HTS", bias_dtype="float32", with_lse=True),
    "heads_of_80": Case(2, 70, 150, 2, dim=80, bias="1HTS", mask="B11S", dropout=0.2),
    "grouped_heads": Case(3, 150, 70, 4, 2, bias="1HTS", mask="B11S"),
    "grouped_heads_of_64": Case(3, 150, 70, 4, 1, 64, bias="11TS"),
    "one_query_without_bounds": Case(3, 1, 300, 2, bias="1HTS"),
    "narrow_values": Case(2, 70, 200, 2, dim=104, value_dim=24, bias="B1TS", is_causal=True),
    "mask_of_each_head": Case(2, 90, 140, 4, 2, bias="1H1S", mask="BH1S"),
    "shared_by_tiles": Case(2, 200, 140, 2, bias="B11S", is_causal=True, with_lse=True),
    "shared_by_keys": Case(2, 70, 200, 2, bias="1HT1", with_lse=True, sinks=True),
    "dropout_alone": Case(2, 130, 70, 4, 2, dropout=0.3, is_causal=True, with_lse=True),
    "one_query": Case(3, 1, 300, 2, bias="1HTS", is_causal=True, offset=(299, 0, 130)),
    "everything": dataclasses.replace(
        BANDS["everything"], cap=None, bias="1HTS", mask="B1TS", dropout=0.2
    ),
}


def kernels_of(case, dtype, implementation="fused"):
    given = case.inputs(dtype), case.cotangents(dtype)
    return custom_calls(lambda *x: case.results(*x, implementation), *given)


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, *SM80, *SM90])
@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation, dtype):
    check(CASES[name], implementation, dtype)


@pytest.mark.parametrize(
    ("card", "dtype", "family"),
    [(H100, "bfloat16", "sm90"), (H100, "float32", "sm80"), (A100, "float16", "sm80")],
)
def test_the_cases_reach_their_family(card, dtype, family):
    for case in CASES.values():
        passes = [kind for kind in Pass if case.bias or kind is not Pass.BIAS_GRADIENT]
        with device.assume_card(card):
            assert set(kernels_of(case, dtype)) == {f"jax_na_biased_{family}_{x}" for x in passes}


@both_families
@pytest.mark.parametrize("name", ["offsets", "negative_left", "nothing_visible", "lengths"])
def test_bands_beside_a_bias(name, implementation, dtype):
    check(dataclasses.replace(BANDS[name], bias="1HTS"), implementation, dtype)


@both_families
def test_random_cases(implementation, dtype):
    @st.composite
    def cases(draw):
        batch, queries, keys = (
            draw(st.integers(least, n)) for least, n in ((1, 5), (6, 200), (2, 200))
        )
        lengths = st.none() | st.tuples(*[st.integers(0, 220)] * batch)
        return Case(
            batch,
            queries,
            keys,
            *draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)])),
            *draw(st.tuples(st.integers(8, 128), st.none() | st.integers(8, 128))),
            bias=draw(st.sampled_from(SPELLINGS)),
            bias_dtype=draw(st.sampled_from([None, "float32"])),
            mask=draw(st.none() | st.sampled_from(SPELLINGS)),
            window=draw(st.none() | st.tuples(st.integers(-9, 150), st.integers(-9, 150))),
            query_lengths=draw(lengths),
            key_lengths=draw(lengths),
            segments=draw(st.none() | st.sampled_from(list(SEGMENTS))),
            dropout=draw(st.sampled_from([0, 0.25])),
            sinks=draw(st.booleans()),
            with_lse=True,
        )

    @hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases(), st.sampled_from([2, 132]))
    def holds(case, processors):
        with device.assume_card(dataclasses.replace(device.kernel_card(), processors=processors)):
            check(case, implementation, dtype)

    holds()


@both_families
def test_logits_that_keep_growing(implementation, dtype):
    """Each tile of keys moves the softmax's shift: by a little, a lot, or from far below."""
    case = Case(1, 64, 330, 4, bias="1HTS", bias_dtype="float32", with_lse=True)
    steps = np.float32([[0, 3, 9, 14, 30, 31], [-900, -50, -40, 0, 70, 200]])
    growth = np.repeat(np.concatenate([steps, steps[:, ::-1]]), 64, 1)[None, :, None, :330]
    check(case, implementation, dtype, bias=case.inputs(dtype)["bias"] + growth)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(
    ("across", "rows"), [(1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2), (1, 4), (4, 1)]
)
@pytest.mark.parametrize("stages", [2, 3])
def test_each_block_shape_on_blocks_with_many_jobs(across, rows, stages, monkeypatch, hopper):
    choices = sm90.Sm90.choices

    def only_this_shape(family, kind):
        found = list(choices(family, kind))
        for choice in [x for x in found if x.plan[:2] == (across, rows)] or found:
            plan = choice.plan._replace(stages=stages, own_stages=stages - 1)
            yield choice._replace(plan=plan)

    monkeypatch.setattr(sm90.Sm90, "choices", only_this_shape)
    jax.clear_caches()
    with device.assume_card(dataclasses.replace(hopper, processors=2)):
        check(Case(5, 270, 200, 2, bias="1HTS", mask="B11S", is_causal=True), "fused", "bfloat16")
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_with_the_shared_memory_of_a_small_card(dtype):
    with device.assume_card(RTX_4090):
        check(CASES["t5"], "fused", dtype)


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("bias_dtype", ["bfloat16", "float32"])
def test_every_call_has_a_plan_that_keeps_the_card_busy(dim, bias_dtype):
    for batch, tokens in itertools.product((1, 3, 64, 8192), (1, 49, 500, 4096)):
        x = jax.ShapeDtypeStruct((batch, tokens, 6, dim), "bfloat16")
        bias = jax.ShapeDtypeStruct((1, 6, tokens, tokens), bias_dtype)
        family = sm90.Sm90(
            Problem({"query": x, "key": x, "value": x, "bias": bias}, Band(), False), H100
        )
        for kind in Pass:
            plan = family.plan(kind)
            assert plan.stages >= 2 and 6 % plan.heads_together == 0
            if batch * tokens > 10**5 and dim < 128:
                # At head size 64, a second own stage may be worth the third warpgroup's memory.
                fewest = 2 if dim == 64 and plan.own_stages == 2 else 3
                assert plan.across * plan.rows >= fewest, (batch, tokens, kind)
        sums = family.sums()
        assert len(sums) == 1 or 4 * sums.size <= 2 * x.size + 2**25


def test_fragments_are_in_the_order_of_the_registers():
    bias = np.random.default_rng(0).standard_normal((2, 3, 37, 150)).astype("float32")
    tiles = sm80.to_fragments(bias)
    step, n, lane, i = np.indices((2, 2, 32, 4))
    expected = bias[1, 2, 16 + lane // 4 + i // 2 * 8, 16 * step + 8 * n + lane % 4 * 2 + i % 2]
    np.testing.assert_array_equal(tiles.reshape(2, 3, 8, 16, 2, 32, 4)[1, 2, 1, :2], expected)
    np.testing.assert_array_equal(sm80.from_fragments(tiles, bias.shape)[..., :37, :150], bias)


def largest_array(function, *args, card=H100):
    """The most elements that any array has in the program for a card."""
    with device.assume_card(card):
        text = lowered_text(function, *args)
    assert "jax_na_biased" in text
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", text)
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize("card", [A100, H100])
@pytest.mark.parametrize("shape", ["1HTS", "B11S", "BH1S", "BHT1", "11TS"])
def test_no_array_has_an_entry_for_each_item_and_pair(shape, card):
    case = Case(64, 2048, heads=2, bias=shape, is_causal=True, dropout=0.1)
    vectors = jax.ShapeDtypeStruct((64, 2048, 2, 32), "bfloat16")
    inputs = dict.fromkeys(("query", "key", "value"), vectors)
    inputs["bias"] = jax.ShapeDtypeStruct(case.shape(shape), "bfloat16")

    def step(inputs, mask):
        return jax.vjp(lambda x: case.attend(x, None, mask=mask), inputs)[1](inputs["query"])

    largest = largest_array(step, inputs, jax.ShapeDtypeStruct(case.shape("B11S"), bool), card=card)
    assert largest <= 64 * 2048**2 // 8


def shifted_windows(inputs, implementation):
    """Swin's way: [windows, images, ...], and a bias for each window that the images share."""
    return jax.vmap(lambda x: Case().attend(x, implementation))(inputs)


def test_a_mapped_bias_stays_shared_by_its_batch():
    x = jax.ShapeDtypeStruct((4, 4096, 49, 3, 32), "bfloat16")
    inputs = dict.fromkeys(("query", "key", "value"), x)
    inputs["bias"] = jax.ShapeDtypeStruct((4, 3, 49, 49), "bfloat16")
    step = jax.grad(lambda x: shifted_windows(x, None).astype("float32").sum())
    assert largest_array(step, inputs) == x.size


@both_families
def test_a_mapped_bias_gets_each_gradient(implementation, dtype):
    case = Case(5, 49, heads=3, bias="1HTS")
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    each = [inputs, {name: x[..., ::-1] for name, x in inputs.items()}]
    both = jax.tree.map(lambda *x: np.stack(x), *each)
    out, pull_back = jax.vjp(jax.jit(lambda x: shifted_windows(x, implementation)), both)
    (gradients,) = pull_back(np.stack([cotangents[0]] * 2))
    for n, own in enumerate(each):
        found = {"out": out[n]} | {f"d_{name}": x[n] for name, x in gradients.items()}
        assert_close(found, case.expected(own, cotangents), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, SM80[0], SM90[0]])
@pytest.mark.parametrize("broadcast", [True, False])
def test_flax_dropout_and_its_gradients(broadcast, implementation, dtype):
    case = Case(3, 70, 140, 2, bias="1HTS")
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1), "precision": "highest"}
    options["broadcast_dropout"] = broadcast

    def results(attend, dtype_of_inputs):
        inputs = jax.tree.map(lambda x: x.astype(dtype_of_inputs), case.inputs(dtype))
        out, pull_back = jax.vjp(jax.jit(lambda x: attend(**x, **options)), inputs)
        return jax.tree.leaves((out, pull_back(case.cotangents(dtype)[0].astype(out.dtype))))

    with jax_na.use_implementation(implementation):
        found = results(jax_na.linen.attention_fn, dtype)
    for ours, flax in zip(found, results(linen.dot_product_attention, "float32"), strict=True):
        assert worst_row(ours, flax) < 2 * float(jnp.finfo(dtype).eps) + 1e-5


@both_families
def test_full_size_matches_the_decomposed_route_and_repeats_its_bits(implementation, dtype):
    case = Case(32, 512, heads=12, dim=64, bias="1HTS", mask="B11S", dropout=0.1)
    given = jax.device_put((case.inputs(dtype), case.cotangents(dtype)))
    run, routes = jax.jit(case.results, static_argnums=2), [implementation] * 2 + ["xla"]
    found, again, expected = (run(*given, route) for route in routes)
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.04, name
        assert jnp.array_equal(found[name], again[name])
