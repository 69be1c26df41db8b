"""Follows plans word by word on the CPU, the way the kernels do."""

import itertools
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jax_na._attention.backends.cuda.patch.columns import (
    PADDING_COLUMN,
    count_steps,
    footprint_columns,
)
from jax_na._attention.backends.cuda.patch.plan import make_plan
from jax_na._attention.backends.cuda.patch.problem import JOB_STATE_BYTES, MAX_JOB_LENGTH, Problem
from jax_na._attention.backends.cuda.patch.records import TileClass
from jax_na._attention.backends.cuda.patch.tiling import candidates, choose_tiling
from jax_na._attention.backends.cuda.problem import Element, Pass
from jax_na._attention.patterns.axes import Axis, BandAxis, DenseAxis, three_axes
from jax_na._runtime.cards import A100, H100, RTX_4090
from jax_na._runtime.cuda.records import size_of
from jax_na._runtime.cuda.vectors import kernel_dim
from tests import oracle
from tests.neighborhood.cases import CASES, Case, cases
from tests.neighborhood.tilings import random_tiling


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


def unpack(packed):
    return np.stack([packed >> 20, packed >> 10 & 1023, packed & 1023], -1)


class Walker:
    def __init__(self, problem, tiling):
        plan = make_plan(problem, tiling)
        self.pitch = problem.slab_pitch(plan.tensor_copies)
        self.axes, self.plan, self.words = (
            plan.record.axis,
            plan.record,
            plan.words.astype(np.int64),
        )
        self.patch = [1 << axis.log_patch for axis in self.axes]
        self.rows = np.indices(self.patch).reshape(3, -1).T

    def read(self, at, *shape):
        assert at + math.prod(shape) <= len(self.words)
        return self.words[at : at + math.prod(shape)].reshape(shape)

    def tile_class(self, a, number):
        size = size_of(TileClass) // 4
        return TileClass(*self.read(self.axes[a].classes_at + size * number, size))

    def footprint(self, classes, slab, patch):
        """The columns' cells in the slab, and [16, columns] table entries; -1 where masked."""
        begin, shape, corner = [], 0, 0
        for axis, tile, s, p in zip(self.axes, classes, slab, patch, strict=True):
            first, end = self.read(tile.spans_at + 2 * p, 2)
            begin.append(max(first, s * axis.slab))
            shape += self.words[axis.shapes_at + max(min(end, (s + 1) * axis.slab) - begin[-1], 0)]
            corner = corner * axis.slab + begin[-1] - s * axis.slab
        first, steps = self.read(self.plan.shapes_at + 2 * shape, 2)
        assert steps <= self.plan.most_steps
        packed = self.read(self.plan.coordinates_at + 16 * first, 16 * steps)
        visible = packed != PADDING_COLUMN
        entry = self.plan.rpb_size // 2 + self.read(self.plan.entries_at + 16 * first, 16 * steps)
        for a, (axis, tile) in enumerate(zip(self.axes, classes, strict=True)):
            row = patch[a] * self.patch[a] + self.rows[:, a]
            window = self.read(tile.windows_at, axis.patches * self.patch[a], 2)[row]
            column = begin[a] + unpack(packed)[:, a]
            visible = visible & (window[:, :1] <= column) & (column < window[:, 1:])
            entry = entry + (tile.lead + begin[a] - row[:, None]) * axis.rpb_step
        units = self.read(self.plan.addresses_at + 32 * first, steps, 32)[:, :16].ravel() >> 16
        return corner + units // (self.pitch // 16), np.where(visible, entry, -1)

    def stencil(self, classes, slab, patch):
        parts = zip(self.axes, classes, slab, patch, strict=True)
        number = sum(self.words[t.kinds_at + s * axis.patches + p] for axis, t, s, p in parts)
        kinds = np.unravel_index(number, [axis.kinds for axis in self.axes])
        examples = [
            self.read(x.examples_at + 3 * k, 3) for x, k in zip(self.axes, kinds, strict=True)
        ]
        numbers, slab, patch = zip(*examples, strict=True)
        return self.footprint([self.tile_class(a, n) for a, n in enumerate(numbers)], slab, patch)[
            1
        ]

    def origins(self, classes, first, stride, length):
        assert 1 <= length <= MAX_JOB_LENGTH
        shape = [self.plan.batch, *(tile.tiles for tile in classes)]
        batch, *tiles = np.unravel_index(first + stride * np.arange(length), shape)
        parts = (self.read(c.tiles_at, c.tiles, 2)[t] for c, t in zip(classes, tiles, strict=True))
        return sum(parts) + batch[:, None] * [self.plan.rows, self.plan.columns]

    def pairs(self):
        """[row token, column token, table entry] of every pair that is not masked."""
        slab_tokens = self.read(self.plan.slab_tokens_at, self.plan.slab_tokens)
        found = []
        for job in self.read(self.plan.jobs_at, self.plan.jobs, 7):
            classes = [self.tile_class(a, job[a]) for a in range(3)]
            origins = self.origins(classes, *job[3:6])
            for slab, patch in itertools.product(
                np.ndindex(*(tile.slabs for tile in classes)),
                np.ndindex(*(axis.patches for axis in self.axes)),
            ):
                cells, entries = self.footprint(classes, slab, patch)
                if self.plan.stencils:
                    np.testing.assert_array_equal(self.stencil(classes, slab, patch), entries)
                begin = np.multiply(slab, [axis.slab for axis in self.axes])
                loaded = begin + unpack(slab_tokens[cells]) < [tile.halo for tile in classes]
                assert loaded.all(), "a footprint reads shared memory that nothing wrote"
                columns = (begin + unpack(slab_tokens[cells])) @ [
                    axis.column_step for axis in self.axes
                ]
                in_halo = begin + unpack(slab_tokens[cells])
                laps = (in_halo < [t.before for t in classes]) * 1 - (
                    in_halo >= [t.until for t in classes]
                )
                columns = columns + laps @ [axis.period for axis in self.axes]
                rows = np.multiply(patch, self.patch) + self.rows
                inside = (rows < [tile.rows for tile in classes]).all(1)
                assert (entries[~inside] < 0).all()
                rows = rows @ [axis.row_step for axis in self.axes]
                r, c = np.nonzero(entries >= 0)
                parts = origins[:, :1] + rows[r], origins[:, 1:] + columns[c], entries[r, c]
                found.append(np.stack(np.broadcast_arrays(*parts), -1).reshape(-1, 3))
        return np.concatenate(found)


def assert_visits_each_pair_once(problem, tiling, index):
    index = index.T if problem.rows_are_keys else index
    row, column = np.nonzero(index >= 0)
    batch = np.arange(problem.batch)[:, None]
    parts = batch * index.shape[0] + row, batch * index.shape[1] + column, index[row, column]
    expected = np.stack(np.broadcast_arrays(*parts), -1).reshape(-1, 3) * [1, 1, problem.has_rpb]
    found = Walker(problem, tiling).pairs()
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
    assert plan.shared_bytes + JOB_STATE_BYTES <= card.shared_bytes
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
    for *classes, first, stride, length, first_tile in walker.read(plan.jobs_at, plan.jobs, 7):
        tiles = np.prod([walker.tile_class(a, classes[a]).tiles for a in range(3)])
        batch, tile = np.divmod(first + stride * np.arange(length), tiles)
        found += list(batch * plan.tiles + first_tile + tile)
    assert sorted(found) == list(range(plan.batch * plan.tiles))


@pytest.mark.parametrize("slab", [(1, 14, 24), (1, 14, 20), (6, 8, 8), (6, 9, 10)])
def test_counted_steps_and_conflicts_are_those_of_the_listed_columns(slab):
    extent = min(slab[0], 3), 8, 4
    cells = footprint_columns(extent, slab)[:, 0]
    steps, conflicts = count_steps(tuple(((size, 1.0),) for size in extent), slab)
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
        cells = footprint_columns((1, 12, 12), tiling.slab)[:, 0].reshape(-1, 8)
        assert np.mean([len(set(group % 8)) == 8 for group in cells]) > 0.8


@pytest.mark.parametrize("width", [14, 18, 22, 23, 34])
def test_a_square_footprint_has_no_bank_conflicts(width):
    cells = footprint_columns((1, 10, 10), (1, 14, width))[:, 0].reshape(-1, 8)
    assert len(cells) == 14
    assert all(len(set(group % 8)) == 8 for group in cells)
