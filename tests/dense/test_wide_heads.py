"""Heads of more than 128 channels, whose sums one warp may not hold."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jax_na
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests import test_tangents
from tests.backends import BACKENDS, check
from tests.dense.cases import WITH_A_BIAS, Case
from tests.neighborhood.cases import Case as Grid
from tests.programs import launches, lowered_text

_EVERYTHING = dataclasses.replace(WITH_A_BIAS["everything"], heads=2, kv_heads=1)
CASES = {
    "192_128": Case(1, 300, heads=2, dim=192, value_dim=128, is_causal=True, trained=True),
    "192_128_everything": dataclasses.replace(_EVERYTHING, dim=192, value_dim=128),
    "256": Case(1, 300, heads=2, kv_heads=1, dim=256, is_causal=True, cap=3.0, segments="runs"),
    "200_40": Case(2, 70, 200, heads=1, dim=200, value_dim=40, with_lse=True),
    "256_everything": dataclasses.replace(_EVERYTHING, dim=256),
    "512": Case(1, 200, heads=2, dim=512, trained=True),
    "300_90": Case(2, 70, 150, heads=2, dim=300, value_dim=90, is_causal=True, with_lse=True),
    "512_everything": dataclasses.replace(_EVERYTHING, dim=512),
    "grid_192_128": Grid((13, 18), 7, heads=2, dim=192, value_dim=128, additional=3),
    "grid_384": Grid((13, 18), (5, 9), heads=2, kv_heads=1, dim=384, additional=3),
    "volume_512": Grid((4, 6, 9), 3, batch=1, heads=1, dim=512),
}


def _step(case, dtype="bfloat16"):
    def loss(inputs):
        return case.attend(inputs, None).astype("float32").sum()

    return jax.value_and_grad(loss), case.inputs(dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=BACKENDS[name].marks) for name in ("sm90", "sm80")]
)
def test_results_and_gradients(name, backend):
    check(CASES[name], backend, "float16" if name in ("200_40", "300_90") else "bfloat16")


@pytest.mark.gpu
def test_tangents_with_narrower_values():
    case = dataclasses.replace(CASES["192_128"], trained=False)
    test_tangents.check(case, "fused", "bfloat16", "flash")


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (256, 256), (512, 512)])
def test_a_hidden_nan_in_any_slice_changes_no_bit(dim, value_dim):
    case = Case(1, 150, heads=1, dim=dim, value_dim=value_dim, key_mask="1")
    inputs, cotangents = case.inputs("bfloat16"), case.cotangents("bfloat16")
    hidden = np.flatnonzero(~case.masks["key_mask"][0])
    spoiled = {name: x.copy() for name, x in inputs.items()}
    spoiled["value"][0, hidden[-1], 0, -1] = spoiled["key"][0, hidden[-2], 0, -1] = np.nan
    run = jax.jit(lambda x: case.results(x, cotangents, "fused"))
    jax.tree.map(np.testing.assert_array_equal, run(spoiled), run(inputs))


def test_narrower_values_are_not_padded():
    step, inputs = _step(CASES["192_128"])
    with device.assume_card(H100), force_kernel("flash"):
        sources = "".join(launch.kernel.source for launch in launches(step, inputs))
        assert "stablehlo.pad" not in lowered_text(step, inputs)
    assert re.findall(r"k(?:Value)?Dim = (\d+)", sources) == ["192", "128"] * 3


@pytest.mark.parametrize(("card", "fits"), [("H100", True), ("L4", False)])
def test_explain_says_whether_heads_of_512_fit(card, fits):
    report = jax_na.explain(*_step(CASES["512"]), card=card)
    assert report.calls[0].route == ("fused" if fits else "xla")
    assert ("lacks the shared memory" in str(report)) != fits


@pytest.mark.parametrize(
    ("dtype", "precision", "narrow"),
    [("bfloat16", None, 5), ("float16", None, 2), ("bfloat16", "highest", 0), ("float32", None, 0)],
)
def test_which_decomposed_products_take_16_bits(dtype, precision, narrow):
    def loss(inputs):
        return CASES["256"].attend(inputs, "xla", precision=precision).astype("float32").sum()

    with device.assume_card(H100):
        text = lowered_text(jax.value_and_grad(loss), CASES["256"].inputs(dtype))
    assert len(re.findall(r"dot_general.*f16", text)) == narrow


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_decomposed_route_with_16_bit_products(dtype):
    class ByDefault(Case):
        def attend(self, inputs, implementation, **options):
            return super().attend(inputs, implementation, precision=None, **options)

    check(ByDefault(1, 200, heads=2, dim=512, is_causal=True), "xla", dtype)
