"""Kernels that accept a call can run every pass of it, on any card. This needs no GPU."""

import dataclasses
import itertools
import math

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from jax_na._attention.backends.cuda import launcher
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import A100, B200, H100, RTX_4090
from tests.closeness import check
from tests.neighborhood.cases import Case, axes
from tests.programs import custom_calls, lowered_text

NEARLY_WHOLE_CIRCLE = Case((250,), 246, dim=128, boundary="circular")


@st.composite
def nearly_whole_circles(draw, longest):
    length = draw(st.integers(longest // 4, longest))
    return length, max(length - draw(st.integers(0, 40)), 1), 1, 1, False, "circular"


@st.composite
def cases(draw):
    rank = draw(st.integers(1, 3))
    longest = math.floor(1500 ** (1 / rank))
    along = (draw(axes(longest) | nearly_whole_circles(longest)) for _ in range(rank))
    *geometry, boundary = zip(*along, strict=True)
    dim, table = draw(st.sampled_from([32, 64, 128, 256])), draw(st.booleans())
    additional = draw(st.sampled_from([0, 0, 5, 200]))
    return Case(*geometry, heads=1, dim=dim, additional=additional, table=table, boundary=boundary)


@hypothesis.settings(max_examples=60)
@hypothesis.example(NEARLY_WHOLE_CIRCLE, H100, None)
@hypothesis.given(
    cases(), st.sampled_from([H100, H100, A100, B200, RTX_4090]), st.sampled_from([None, "flash"])
)
def test_an_accepted_call_has_a_plan_for_every_pass(case, card, forced):
    inputs = {name: jax.ShapeDtypeStruct(shape, "float16") for name, shape in case.shapes.items()}

    def loss(x):
        return case.attend(x, "fused").astype("float32").sum()

    def step(x):
        return jax.value_and_grad(loss)(x), jax.jvp(loss, (x,), (x,))

    with device.assume_card(card), force_kernel(forced):
        text = lowered_text(step, inputs)
    for name in ("forward", "query_gradient", "key_gradient", "tangent"):
        assert f"jax_na_patch_{name}" in text or f"jax_na_flash_{name}" in text


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("kernel_size", [200, 230, 246, 249])
def test_nearly_whole_circles_are_right(kernel_size, table):
    case = dataclasses.replace(NEARLY_WHOLE_CIRCLE, kernel_size=kernel_size, table=table)
    check(case, "fused", "float16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "families", [*itertools.product(["patch", "flash"], repeat=3)], ids="-".join
)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_each_pass_may_come_from_either_family(dropout, families, monkeypatch):
    terms = {"key_mask": "random", "cap": 2.0, "sinks": True, "additional": 20, "table": False}
    case = Case((9, 14), (5, 7), heads=4, kv_heads=2, dropout=dropout, **terms)
    passes = Pass.FORWARD, Pass.QUERY_GRADIENT, Pass.KEY_GRADIENT
    choose, chosen = launcher.flash_plan, dict(zip(passes, families, strict=True))
    monkeypatch.setattr(launcher, "flash_plan", lambda x, *_: choose(x, chosen[x.kind]))
    given = case.inputs("bfloat16"), case.cotangents("bfloat16")
    # A card of its own, so that jit cannot reuse a trace with other families.
    with device.assume_card(dataclasses.replace(device.kernel_card(), name=str(families))):
        calls = custom_calls(lambda *x: case.results(*x, "fused"), *given)
        assert [name.split("_")[2] for name in calls] == [*families, families[-1]]
        check(case, "fused", "bfloat16")
