"""A mask or a bias that the batch shares costs no array for each item."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.native import shared_slots
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import assert_close, check
from tests.neighborhood.cases import CASES, ROUTES, SIZED
from tests.neighborhood.test_kernels import check_tiled
from tests.neighborhood.tilings import staged_tiling
from tests.programs import custom_calls, lowered_text

SHARED = ["1d_atoms", "2d_bias_of_all", "3d_mask_of_all"]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SHARED)
def test_in_the_stencils_of_any_tiling(name, seed, monkeypatch):
    def staged(problem):
        assert problem.bakes_slots or not problem.has_rpb  # as in the additional keys' pass
        return dataclasses.replace(
            staged_tiling(problem, "together", seed), job_length=2 + 5 * seed
        )

    case = dataclasses.replace(CASES[name], table=True)
    check_tiled(case, "bfloat16", staged, f"baked {seed}", monkeypatch)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[1:])
def test_the_gradient_of_a_few_items_at_a_time(implementation, dtype, monkeypatch):
    monkeypatch.setattr(shared_slots, "_BYTES", 0)
    case = dataclasses.replace(SIZED["atoms"], table=True, additional=2, packed=True, dropout=0.1)
    given = case.inputs(dtype), case.cotangents(dtype)
    assert "while" in jax.jit(lambda *x: case.results(*x, implementation)).lower(*given).as_text()
    check(case, implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[1:4])
def test_a_key_that_the_bias_hides_from_all_may_hold_anything(implementation, dtype):
    case = CASES["1d_atoms"]
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    keys = np.asarray(jax_na.neighbor_indices(case.grid, **case.window))
    inputs["bias"][0] = np.where(keys[:, None] == 77, -np.inf, inputs["bias"][0])
    spoiled = {name: x.copy() for name, x in inputs.items()}
    spoiled["key"][:, 77] = spoiled["value"][:, 77] = np.nan
    found = jax.jit(lambda *x: case.results(*x, implementation))(spoiled, cotangents)
    assert_close(found, case.expected(inputs, cotangents), dtype)


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
@pytest.mark.parametrize("lengths", [None, [[9000]]])
def test_no_array_has_every_slot_of_a_large_batch(lengths, platform):
    """There are 2^33 of them."""
    x, bias = (
        jax.ShapeDtypeStruct(n, jnp.bfloat16) for n in [(2048, 9216, 4, 32), (1, 9216, 4, 128)]
    )

    def loss(x, bias):
        out = jax_na.na1d(x, x, x, 128, 32, bias=bias, grid_lengths=lengths, implementation="fused")
        return out.astype(jnp.float32).sum()

    with device.assume_card(H100):
        step = jax.grad(loss, (0, 1))
        assert any(
            "key_gradient" in name for name in custom_calls(step, x, bias, platform=platform)
        )
        text = lowered_text(step, x, bias, platform=platform)
    shapes = re.findall(r"tensor<([\dx]+)x\w+>", text)
    assert max(np.prod([*map(int, shape.split("x"))]) for shape in shapes) <= x.size
