"""Logits that leave the range of the bfloat16 forwards' fixed shift, and so need the second try."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_na._attention.backends.cuda import launcher
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from tests.closeness import assert_close, poison_free_memory
from tests.neighborhood.cases import Case
from tests.neighborhood.tilings import random_tiling, staged_tiling
from tests.programs import custom_calls

pytestmark = pytest.mark.gpu

LENGTH = 700
PLACES = np.arange(LENGTH)
# What each key adds to all of its logits.
OFFSETS = {
    "rising_by_hundreds": 2 * PLACES,
    "falling_by_hundreds": -2 * PLACES,
    "all_near_1e4": np.full(LENGTH, 1e4),
    "all_near_minus_1e4": np.full(LENGTH, -1e4),
    "one_key_far_above": 300 * (PLACES == 400),
    "at_the_edges_of_the_range": 90 * np.sin(PLACES / 100),
}
CASES = {
    "plain": Case((LENGTH,), 301, batch=3, table=False, scale=0.125),
    "with_more_terms": Case(
        (LENGTH,), 301, batch=3, dim=128, scale=0.125, additional=3, sinks=True
    ),
}


@pytest.fixture(params=["patch", "flash"])
def kernel(request):
    if request.param == "flash":
        request.getfixturevalue("hopper")
    with force_kernel(request.param):
        yield request.param


def with_offsets(case, offsets):
    """In the second batch item alone."""
    inputs = case.inputs("bfloat16")
    inputs["query"][1, ..., 0] = 1 / case.scale
    inputs["key"][1, ..., 0] = offsets[:, None]
    return inputs


def forward(case, inputs, kernel):
    def attend(inputs):
        return case.attend(inputs, "fused", return_lse=True)

    assert custom_calls(attend, inputs) == [f"jax_na_{kernel}_forward"]
    poison_free_memory()
    return dict(zip(("out", "lse"), jax.jit(attend)(inputs), strict=True))


def check(case, inputs, kernel):
    found = forward(case, inputs, kernel)
    assert_close(found, case.expected(inputs, case.cotangents("bfloat16")), "bfloat16")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("offsets", OFFSETS)
def test_logits_far_from_zero(offsets, name, kernel):
    check(CASES[name], with_offsets(CASES[name], OFFSETS[offsets]), kernel)


@pytest.mark.parametrize("name", ["rpb", "sinks"])
@pytest.mark.parametrize("size", [200, -200, 1e4])
def test_a_huge_bias(size, name, kernel):
    case = CASES["with_more_terms"]
    inputs = case.inputs("bfloat16")
    inputs[name][..., -3 * inputs[name].shape[-1] // 8 :] += size
    check(case, inputs, kernel)


@pytest.mark.parametrize("offsets", ["rising_by_hundreds", "all_near_minus_1e4"])
def test_a_first_tile_that_is_wholly_hidden(offsets, kernel):
    case = dataclasses.replace(CASES["plain"], table=True)
    inputs = with_offsets(case, OFFSETS[offsets])
    inputs["rpb"][:, :400] = -np.inf
    check(case, inputs, kernel)


def test_a_second_try_beside_a_key_mask(kernel):
    case = dataclasses.replace(CASES["plain"], key_mask="random")
    check(case, with_offsets(case, OFFSETS["rising_by_hundreds"]), kernel)


def test_a_second_try_drops_the_same_pairs():
    case = dataclasses.replace(CASES["plain"], dropout=0.3)
    with force_kernel("patch"):
        check(case, with_offsets(case, OFFSETS["at_the_edges_of_the_range"]), "patch")


def test_values_that_overflow_only_beside_large_weights(kernel):
    inputs = with_offsets(CASES["plain"], 60 * (PLACES == 400))
    inputs["value"] *= 2**60
    check(CASES["plain"], inputs, kernel)


@pytest.mark.parametrize("seed", range(4))
def test_a_second_try_in_any_tiling(seed, monkeypatch):
    def long_jobs(problem):
        return dataclasses.replace(random_tiling(problem, seed), job_length=128)

    monkeypatch.setattr(launcher, "choose_tiling", long_jobs)
    case = Case(
        (LENGTH,), 45, batch=9, scale=0.125, boundary="circular", additional=70 * (seed == 0)
    )
    card = dataclasses.replace(device.kernel_card(), name=f"long jobs {seed}")
    with device.assume_card(card), force_kernel("patch"):
        check(case, with_offsets(case, OFFSETS["at_the_edges_of_the_range"]), "patch")


@pytest.mark.parametrize("way", ["slabs", "lines"])
def test_a_second_try_in_a_ring(hopper, way, monkeypatch):
    card = dataclasses.replace(hopper, name=f"ring of {way}")
    monkeypatch.setattr(launcher, "choose_tiling", lambda problem: staged_tiling(problem, way))
    case = Case((LENGTH,), 45, batch=9, scale=0.125)
    with device.assume_card(card), force_kernel("patch"):
        check(case, with_offsets(case, OFFSETS["at_the_edges_of_the_range"]), "patch")


def test_a_second_try_among_the_many_tiles_of_a_block(kernel):
    case = Case((8,), 3, batch=1100, additional=2, scale=0.125)
    inputs = case.inputs("bfloat16")
    inputs["query"][1::7, ..., 0] = 1 / case.scale
    inputs["additional_keys"][1::7, 0, :, 0] = 300
    check(case, inputs, kernel)


@pytest.mark.parametrize("dim", [32, 80])
def test_a_nan_in_the_next_head_changes_no_bit(dim, kernel):
    case = dataclasses.replace(CASES["plain"], dim=dim)
    inputs = case.inputs("bfloat16")
    calm = forward(case, inputs, kernel)
    inputs["value"][:, :, 1] = np.nan
    for name, x in forward(case, inputs, kernel).items():
        assert jnp.array_equal(x[:, :, 0], calm[name][:, :, 0])


def test_a_second_try_changes_no_bit_of_another_item_or_another_run(kernel):
    case = CASES["plain"]
    inputs = with_offsets(case, OFFSETS["rising_by_hundreds"])
    found, again, calm = (
        forward(case, x, kernel) for x in (inputs, inputs, case.inputs("bfloat16"))
    )
    for name in found:
        assert jnp.array_equal(found[name], again[name])
        assert jnp.array_equal(found[name][::2], calm[name][::2])
