"""The box kernels, which serve large windows on Hopper."""

import dataclasses
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from bench import workloads
from jax_na._core import device
from jax_na._neighborhood import choice
from jax_na._neighborhood.box.plan import make_plan
from jax_na._neighborhood.window import Axis, three_axes
from tests import oracle
from tests.cards import A100, H100
from tests.closeness import check, worst_row
from tests.neighborhood.cases import CASES, Case, cases


def for_box(case):
    """Within what the box kernels take: no table, and dilation up to 8."""
    dilation = tuple(min(d, 8) for d in case.window["dilation"])
    return dataclasses.replace(case, dilation=dilation, table=False)


def kernels_of(case, card):
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    step = jax.value_and_grad(lambda x: case.attend(x, "fused").astype("float32").sum())
    with device.assume_card(card):
        return re.findall(r"target_name=jax_na_(patch|box)_", str(jax.make_jaxpr(step)(inputs)))


@pytest.fixture
def hopper():
    card = device.kernel_card()
    if card.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return card


def check_on_box(case, dtype, card):
    with choice.force_kernel("box"):
        assert kernels_of(case, card).count("box") >= 3
        return check(case, "fused", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_shared_cases(name, hopper):
    check_on_box(for_box(CASES[name]), "bfloat16", hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_random_cases(dim, hopper):
    @hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(case):
        check_on_box(dataclasses.replace(for_box(case), dim=dim, value_dim=None), "float16", hopper)

    holds()


def case_of(workload):
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    sizes = {"batch": workload.batch, "heads": workload.heads, "dim": workload.head_dim}
    return Case(tuple(workload.grid), **window, **sizes, table=False)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
def test_full_size_matches_the_patch_kernels_and_repeats_its_bits(workload, hopper):
    case = dataclasses.replace(case_of(workload), heads=3)
    query, key, value, d_out, _ = dataclasses.replace(workload, heads=3).random_arrays()
    arguments = (
        {"query": query, "key": key, "value": value},
        (d_out, d_out[..., 0].astype("float32")),
    )
    run = jax.jit(lambda *x: case.results(*x, "fused"))
    found, again = run(*arguments), run(*arguments)
    with choice.force_kernel("patch"):
        expected = run(*arguments)
    for name in found:
        assert jnp.array_equal(found[name], again[name]), name
        assert worst_row(found[name], expected[name]) < 0.02, name


@pytest.mark.parametrize(
    ("case", "card", "kernel"),
    [
        *((case_of(w), H100, "box") for w in workloads.load(["large"])),
        *((case_of(w), H100, "patch") for w in workloads.load(["small"])),
        (Case((256, 256), 80, dim=128, table=False), A100, "patch"),
        (Case((256, 256), 80, dim=128), H100, "patch"),
        (Case((256, 256), 80, dilation=2, dim=96, table=False), H100, "box"),
        (Case((32768,), 2048, dilation=9, dim=128, table=False), H100, "patch"),
    ],
)
def test_choice_of_kernel(case, card, kernel):
    assert kernels_of(case, card) == [kernel] * 3


@hypothesis.given(cases(), st.booleans())
def test_plan_lists_every_window(case, rows_are_keys):
    case = for_box(case)
    seen = oracle.table_indices(case.grid, **case.window) >= 0
    record, bounds = make_plan(
        three_axes(tuple(map(Axis, case.grid, *case.window.values()))), rows_are_keys, 1
    )
    axes = record[:-1].reshape(3, 6)
    assert axes[:, 3:5].sum(0).tolist() == [7, 6 if rows_are_keys else 7]
    covered = np.ones((1, 1), bool)
    for rows, columns, dilation, log_tile, log_box, first in axes:
        assert dilation << max(log_tile, log_box) <= 256
        start, end = bounds[first : first + rows].T[..., None]
        member, group = np.divmod(np.arange(columns), dilation)
        same_group = np.arange(rows)[:, None] % dilation == group
        covered = np.kron(covered, same_group & (start <= member) & (member < end))
    np.testing.assert_array_equal(covered, seen.T if rows_are_keys else seen)


@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
@pytest.mark.gpu
def test_training_needs_little_memory_beyond_its_arguments(workload, hopper):
    case = case_of(workload)
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    cotangents = inputs["query"], jax.ShapeDtypeStruct(workload.shape[:-1], "float32")
    compiled = jax.jit(lambda *x: case.results(*x, "fused")).lower(inputs, cotangents).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 2 * inputs["query"].size
