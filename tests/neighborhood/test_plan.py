"""The plans of the patch kernels, checked on a CPU."""

import dataclasses

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jax_na._attention.backends.cuda.patch import sweep_counts
from jax_na._attention.backends.cuda.patch.columns import (
    count_steps,
    footprint_columns,
)
from jax_na._attention.backends.cuda.patch.plan import make_plan
from jax_na._attention.backends.cuda.patch.problem import Problem
from jax_na._attention.backends.cuda.patch.tiling import candidates, choose_tiling, sweep_candidates
from jax_na._attention.backends.cuda.problem import Element, Pass
from jax_na._attention.patterns.axes import Axis, BandAxis, DenseAxis, three_axes
from jax_na._runtime.cards import A100, H100, RTX_4090
from jax_na._runtime.cuda.vectors import kernel_dim
from tests import oracle
from tests.neighborhood.cases import CASES, Case, cases
from tests.neighborhood.tilings import CAN_SWEEP, random_tiling, staged_tiling
from tests.neighborhood.walkers import SweepWalker, Walker


def problem_of(case, kind, card=H100, element=Element.BFLOAT16):
    axes = three_axes(tuple(map(Axis, case.grid, *case.window.values())))
    dim = kernel_dim(case.dim, element.bytes)
    has_rpb = case.table or kind is Pass.RPB_GRADIENT
    return Problem(
        kind,
        axes,
        case.batch,
        case.heads,
        case.kv_heads or case.heads,
        dim,
        has_rpb,
        card,
        element=element,
        has_slots=case.bias is not None,
        additional_keys=0 if kind is Pass.KEY_GRADIENT else case.additional,
    )


def cell_steps(slab):
    return slab[1] * slab[2], slab[2], 1


def assert_visits_each_pair_once(problem, tiling, index):
    index = index.T if problem.rows_are_keys else index
    row, column = np.nonzero(index >= 0)
    batch = np.arange(problem.batch)[:, None]
    parts = batch * index.shape[0] + row, batch * index.shape[1] + column, index[row, column]
    expected = np.stack(np.broadcast_arrays(*parts), -1).reshape(-1, 3) * [1, 1, problem.has_rpb]
    found = (SweepWalker if tiling.sweeps else Walker)(problem, tiling).pairs()
    np.testing.assert_array_equal(found[np.lexsort((found[:, 1], found[:, 0]))], expected)


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize("name", CASES)
def test_chosen_plan_visits_each_pair_once(name, kind):
    case = CASES[name]
    problem = problem_of(case, kind)
    index = oracle.table_indices(case.grid, **case.window)
    assert_visits_each_pair_once(problem, choose_tiling(problem), index)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    cases(), st.sampled_from(Pass), st.sampled_from([H100, RTX_4090]), st.sampled_from(Element)
)
def test_any_plan_visits_each_pair_once(case, kind, card, element):
    problem = problem_of(case, kind, card, element)
    index = oracle.table_indices(case.grid, **case.window)
    assert_visits_each_pair_once(problem, random_tiling(problem, case.seed), index)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.RPB_GRADIENT, Pass.KEY_GRADIENT])
@pytest.mark.parametrize("case", CAN_SWEEP, ids=lambda case: f"{case.grid}")
def test_a_sweep_visits_each_pair_once(case, kind, seed):
    problem = problem_of(dataclasses.replace(case, additional=0, kv_heads=None), kind)
    tiling, index = (
        staged_tiling(problem, "lines", seed),
        oracle.table_indices(case.grid, **case.window),
    )
    assert tiling.sweeps
    assert_visits_each_pair_once(problem, tiling, index)


def test_a_sweep_can_read_a_key_of_a_7_x_7_window_little_more_than_once():
    problem = problem_of(Case((96, 96), 7, batch=64, heads=2, dim=32), Pass.FORWARD)
    counted = [sweep_counts.count(problem, x) for x in sweep_candidates(problem)]
    assert 1 <= min(counts.columns / counts.tokens for counts in counted) < 1.3


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.KEY_GRADIENT])
@pytest.mark.parametrize(("queries", "keys", "copies"), [(5, 1, 1), (700, 19, 3), (90, 600, 1)])
def test_dense_plan_visits_each_pair_once(queries, keys, copies, kind):
    problem = Problem(
        kind, (Axis(), Axis(), DenseAxis(queries, keys, copies)), 2, 2, 1, 64, False, H100
    )
    same_group = np.arange(queries)[:, None] % copies == np.arange(keys * copies) % copies
    assert_visits_each_pair_once(problem, choose_tiling(problem), np.where(same_group, 0, -1))


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.KEY_GRADIENT])
@pytest.mark.parametrize(("left", "right"), [(0, 0), (3, 0), (20, 170), (400, 400)])
def test_band_plan_visits_each_pair_once(left, right, kind):
    problem = Problem(kind, (Axis(), Axis(), BandAxis(333, left, right)), 2, 2, 1, 32, False, H100)
    seen = np.triu(np.tril(np.ones((333, 333), bool), right), -left)
    assert_visits_each_pair_once(problem, choose_tiling(problem), np.where(seen, 0, -1))


@pytest.mark.parametrize("card", [H100, A100, RTX_4090], ids=lambda card: card.name)
@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize(
    "case",
    [
        Case((56, 56), 7, batch=128),
        Case((14, 90, 180), (5, 7, 7), heads=8, dim=64),
        Case((30, 48, 80), (18, 24, 24), (16, 8, 8), heads=24, dim=128),
        Case((32768,), 32768, dim=128),
        Case((4096, 2), (2000, 1), dim=128),
        Case((30000,), 5, dilation=2048, dim=12),
        Case((121, 136, 192), 11, dim=64),
        Case((121, 136, 192), 11, dim=256, boundary="circular", bias="S"),
        Case((64, 64), 9, dim=256, additional=512),
    ],
    ids=lambda case: f"{case.grid}",
)
def test_plan_fits_the_card_and_stays_small(case, kind, card):
    problem = problem_of(case, kind, card)
    tiling = choose_tiling(problem)
    plan = make_plan(problem, tiling)
    assert tiling.resident_blocks(problem) >= 1
    assert tiling.shared_bytes(problem) <= card.shared_bytes
    assert plan.shared_bytes + tiling.static_bytes(problem) <= card.shared_bytes
    if kind is Pass.RPB_GRADIENT:
        assert plan.record.most_steps <= tiling.summed_steps
        assert (
            tiling.warps * 32 * plan.record.line_floats
            <= plan.shared_bytes - plan.record.cache_bytes
        )
    assert plan.words.nbytes < 2 << 20
    assert 4 * plan.stencil_floats <= 64 << 20


@pytest.mark.parametrize("kind", [Pass.FORWARD, Pass.RPB_GRADIENT, Pass.KEY_GRADIENT])
@pytest.mark.parametrize("batch", [1, 128])
def test_a_single_image_launches_no_kernel_for_stencils(kind, batch):
    problem = problem_of(Case((56, 56), 7, batch=batch, heads=2, dim=32), kind)
    assert bool(make_plan(problem, choose_tiling(problem)).record.stencils) == (batch > 1)


@pytest.mark.parametrize("name", ["2d_registers", "3d_everything", "2d_uneven_groups"])
def test_each_tile_has_a_number_of_its_own(name):
    problem = problem_of(CASES[name], Pass.QUERY_GRADIENT)
    walker = Walker(problem, random_tiling(problem, 0))
    plan, found = walker.plan, []
    for *classes, first, stride, length, _, first_tile in walker.jobs[:, :8]:
        tiles = np.prod([walker.tile_class(a, classes[a]).tiles for a in range(3)])
        batch, tile = np.divmod(first + stride * np.arange(length), tiles)
        found += list(batch * plan.tiles + first_tile + tile)
    assert sorted(found) == list(range(plan.batch * plan.tiles))


@pytest.mark.parametrize("slab", [(1, 14, 24), (1, 14, 20), (6, 8, 8), (6, 9, 10)])
def test_counted_steps_and_conflicts_are_those_of_the_listed_columns(slab):
    extent = min(slab[0], 3), 8, 4
    cells = footprint_columns(extent, cell_steps(slab))[:, 0]
    steps, conflicts = count_steps(tuple(((size, 1.0),) for size in extent), cell_steps(slab))
    assert steps == len(cells) / 16
    assert 1 + conflicts == np.bincount(cells % 8).max() / (len(cells) / 8)


def test_a_slab_whose_lines_share_their_banks_is_also_offered_padded():
    problem = problem_of(Case((96, 96), 9, batch=32), Pass.FORWARD)
    square = [t for t in candidates(problem) if (t.patch, t.patches) == ((1, 4, 4), (1, 4, 4))]
    padded = [t for t in square if t.slab[2] > t.halo(problem)[2] == 24]
    assert padded
    index = oracle.table_indices((32, 32), **Case((32, 32), 9).window)
    assert_visits_each_pair_once(problem_of(Case((32, 32), 9), Pass.FORWARD), padded[-1], index)
    for tiling in padded:
        cells = footprint_columns((1, 12, 12), cell_steps(tiling.slab))[:, 0].reshape(-1, 8)
        assert np.mean([len(set(group % 8)) == 8 for group in cells]) > 0.8


@pytest.mark.parametrize("width", [14, 18, 22, 23, 34])
def test_a_square_footprint_has_no_bank_conflicts(width):
    cells = footprint_columns((1, 10, 10), cell_steps((1, 14, width)))[:, 0].reshape(-1, 8)
    assert len(cells) == 14
    assert all(len(set(group % 8)) == 8 for group in cells)
