"""Kernels that accept a call can run every pass of it, on any card. This needs no GPU."""

import dataclasses
import math

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from jax_na._attention.backends.cuda.box import plan as box
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import A100, B200, H100, RTX_4090
from tests.closeness import check
from tests.neighborhood.cases import Case, axes
from tests.programs import lowered_text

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
    cases(), st.sampled_from([H100, H100, A100, B200, RTX_4090]), st.sampled_from([None, "box"])
)
def test_an_accepted_call_has_a_plan_for_every_pass(case, card, forced):
    inputs = {name: jax.ShapeDtypeStruct(shape, "float16") for name, shape in case.shapes.items()}
    make_plan = box.make_plan

    def loss(x):
        return case.attend(x, "fused").astype("float32").sum()

    def step(x):
        return jax.value_and_grad(loss)(x), jax.jvp(loss, (x,), (x,))

    def checked(window, rows_are_keys, has_rpb, *sizes):
        assert box.choose_shapes(window, rows_are_keys, has_rpb).pairs < math.inf
        return make_plan(window, rows_are_keys, has_rpb, *sizes)

    with (
        device.assume_card(card),
        force_kernel(forced),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(box, "make_plan", checked)
        text = lowered_text(step, inputs)
    for name in ("forward", "query_gradient", "key_gradient", "tangent"):
        assert f"jax_na_patch_{name}" in text or f"jax_na_box_{name}" in text


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("kernel_size", [200, 230, 246, 249])
def test_nearly_whole_circles_are_right(kernel_size, table):
    case = dataclasses.replace(NEARLY_WHOLE_CIRCLE, kernel_size=kernel_size, table=table)
    check(case, "fused", "float16")
