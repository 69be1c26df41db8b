"""Large windows on the flash kernels."""

import dataclasses
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from bench import timer, workloads
from jax_na._attention.backends.cuda import launcher
from jax_na._attention.backends.cuda.flash import blocks, one_pass, plan, rpb, schedule
from jax_na._attention.backends.cuda.flash.extents import Extents
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.machine import force_kernel
from jax_na._attention.patterns.axes import Axis, three_axes
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from tests import oracle
from tests.closeness import assert_close, check, worst_row
from tests.neighborhood.cases import CASES, Case, cases
from tests.neighborhood.sampled import check_sampled_rows
from tests.programs import custom_calls, has_one_pass, launches

# With one, three and two boxes for each tile, so that tiles start in every stage of the ring.
MANY_TILES = [
    Case((20,), 9, batch=600, heads=4, kv_heads=2, table=False, sinks=True),
    Case((6,), 3, batch=150, heads=8, kv_heads=1, dim=128, key_mask="random", additional=130),
    Case((3, 4), 3, batch=1100, heads=4, dim=64, additional=3, additional_mask=True),
]


def kernels_of(case, card):
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    step = jax.value_and_grad(lambda x: case.attend(x, "fused").astype("float32").sum())
    with device.assume_card(card):
        return [name.split("_")[2] for name in custom_calls(step, inputs)]


def for_flash(case):
    """Without what only the patch kernels take."""
    return dataclasses.replace(case, mask=None, bias=None)


def check_on_flash(case, dtype, card):
    with force_kernel("flash"):
        assert kernels_of(case, card).count("flash") >= 3
        return check(case, "fused", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "keys", "queries"),
    [
        ((5, 5, 5), (1, 11, 11), (7, 3, 3)),
        ((2, 7, 7), (3, 3, 14), (2, 5, 5)),
        ((1, 3, 40), (7, 7, 2), (1, 1, 49)),
    ],
)
@pytest.mark.parametrize(
    "case",
    [
        Case((9, 12, 17), (5, 7, 7), dim=128, heads=1),
        Case(
            (3, 16, 45), (2, 5, 9), dilation=(1, 2, 2), is_causal=(True, False, False), kv_heads=1
        ),
        Case((7, 9, 11), 5, batch=2, dim=64, key_mask="random", additional=130),
    ],
    ids=["plain", "dilated_groups", "masked_with_text"],
)
def test_tiles_and_boxes_with_spare_tokens(case, tile, keys, queries, hopper, monkeypatch):
    used, choose = set(), plan.choose_extents

    def chosen(axes, rows_are_keys, has_rpb, rows, columns, *more):
        if axes[0].length == 1:  # the additional keys have a pass of their own
            return choose(axes, rows_are_keys, has_rpb, rows, columns, *more)
        used.add(rows_are_keys)
        return Extents(tile, keys if columns == 128 else queries, tiles=1, visits=1)

    monkeypatch.setattr(plan, "choose_extents", chosen)
    # A card of its own, so that jit cannot reuse a trace with other shapes.
    card = dataclasses.replace(hopper, name=f"tile {tile}")
    with device.assume_card(card):
        check_on_flash(dataclasses.replace(case, table=False), "bfloat16", card)
    assert used == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case((9, 12, 17), (5, 7, 7), heads=1),
        Case((31, 45), (9, 13), dilation=(2, 1), is_causal=(True, False), dim=64, kv_heads=1),
        Case((24, 32), 11, boundary="circular", dim=64),
        Case((7, 9, 11), 5, batch=2, dim=64, key_mask="random", additional=130),
    ],
    ids=["plain", "dilated_groups", "circular", "masked_with_text"],
)
def test_a_key_pass_of_three_warpgroups(case, hopper, monkeypatch):
    offered, candidates = [], blocks.candidates

    def only_three(problem, *more):
        found = candidates(problem, *more)
        if not problem.rows_are_keys or problem.axes[1].length == 1:
            return found
        offered.extend(three := [block for block in found if block.groups == 3])
        return three

    monkeypatch.setattr(blocks, "candidates", only_three)
    card = dataclasses.replace(hopper, name="three warpgroups")
    with device.assume_card(card):
        check_on_flash(dataclasses.replace(case, table=False), "bfloat16", card)
    assert offered


@pytest.mark.gpu
@pytest.mark.parametrize("case", MANY_TILES, ids=lambda case: f"{case.grid}")
def test_blocks_that_take_many_tiles(case, hopper):
    check_on_flash(case, "bfloat16", hopper)


@pytest.mark.gpu
def test_table_that_hides_whole_rows(hopper):
    case = Case((20, 24), (9, 11), is_causal=True)
    table = case.inputs("bfloat16")["rpb"]
    table[:, 8, 8:] = -np.inf  # all that the first three tokens see
    with force_kernel("flash"):
        found = check(case, "fused", "bfloat16", rpb=table)
    assert np.isneginf(found["lse"][0, 0, :3]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["query", "rpb"])
def test_one_gradient_alone(name, hopper):
    case = CASES["2d_large"]
    inputs, (d_out, d_lse) = case.inputs("bfloat16"), case.cotangents("bfloat16")
    with force_kernel("flash"):
        _, pull_back = jax.vjp(lambda x: case.attend(inputs | {name: x}, "fused"), inputs[name])
        found = {f"d_{name}": pull_back(d_out)[0]}
    assert_close(found, case.expected(inputs, (d_out, 0 * d_lse)), "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_random_cases(dim, hopper):
    @hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(case):
        case = dataclasses.replace(for_flash(case), dim=dim, value_dim=None)
        with force_kernel("flash"):
            # No box fits some circular axes.
            hypothesis.assume(
                "circular" not in case.boundary or "flash" in kernels_of(case, hopper)
            )
            assert "flash" in kernels_of(case, hopper)
            check(case, "fused", "bfloat16" if case.cap else "float16")

    holds()


def case_of(workload, table=False):
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    sizes = {"batch": workload.batch, "heads": workload.heads, "dim": workload.head_dim}
    return Case(tuple(workload.grid), **window, **sizes, table=table)


def patch_gradients_after_a_flash_forward(case, inputs, cotangents, card, monkeypatch):
    """The families round their outputs differently, and where a query has few keys, one rounding of
    the output moves its gradient by a few percent. So both backwards start from the same output.
    """
    choose = launcher.flash_plan
    monkeypatch.setattr(
        launcher,
        "flash_plan",
        lambda x, *_: choose(x, "flash" if x.kind is Pass.FORWARD else "patch"),
    )
    monkeypatch.setattr(one_pass, "choose_one_pass", lambda *_: None)

    def gradients(*given):
        return {n: x for n, x in case.results(*given, "fused").items() if n.startswith("d_")}

    with device.assume_card(dataclasses.replace(card, name="mixed")), force_kernel("patch"):
        families = [name.split("_")[2] for name in custom_calls(gradients, inputs, cotangents)]
        assert families == ["flash", "patch", "patch"]
        return jax.jit(gradients)(inputs, cotangents)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("table", [False, True], ids=["plain", "table"])
@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
def test_full_size_has_right_rows_and_repeats_its_bits(workload, table, hopper, monkeypatch):
    case = case_of(workload, table)
    query, key, value, table_entries = workload.random_arrays()
    (d_out,) = timer.normal(workload.shape, seed=9)
    inputs = {"query": query, "key": key, "value": value} | (
        {"rpb": table_entries} if table else {}
    )
    cotangents = d_out, d_out[..., 0].astype("float32")
    run = jax.jit(lambda *x: case.results(*x, "fused"))
    found, again = run(inputs, cotangents), run(inputs, cotangents)
    assert all(jnp.array_equal(found[name], again[name]) for name in found)
    del again
    check_sampled_rows(case, inputs, cotangents, found)
    with force_kernel("patch"):
        expected = run(inputs, cotangents)
    expected |= patch_gradients_after_a_flash_forward(case, inputs, cotangents, hopper, monkeypatch)
    if table:
        # An entry's terms, and so its rounding error, scale with its exponential even where they
        # happen to cancel. Dividing by that gives all entries of a row the same weight.
        found, expected = (
            x | {"d_rpb": x["d_rpb"] / jnp.exp(table_entries)} for x in (found, expected)
        )
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.02, name


@pytest.mark.parametrize(
    ("case", "card", "kernel"),
    [
        *((case_of(w), H100, "flash") for w in workloads.load(["large"])),
        *(
            (case_of(w, table), H100, "patch")
            for w in workloads.load(["small"])
            for table in (0, 1)
        ),
        (Case((256, 256), 80, dim=128, table=False), A100, "flash"),
        (Case((256, 256), 80, dim=128), H100, "flash"),
        (Case((256, 256), 80, dim=128, boundary="circular", key_mask="padding"), H100, "flash"),
        (Case((256, 256), 80, dim=128, mask="S"), H100, "patch"),
        (Case((4001,), 4000, dim=128, boundary="circular"), H100, "patch"),
        (Case((256, 256), 80, dilation=2, dim=96, table=False), H100, "flash"),
        (Case((32768,), 2048, dilation=9, dim=128, table=False), H100, "flash"),
    ],
)
def test_choice_of_kernel(case, card, kernel):
    assert set(kernels_of(case, card)) == {kernel}


@hypothesis.given(cases(), st.booleans())
def test_plan_lists_every_window(case, rows_are_keys):
    seen = oracle.table_indices(case.grid, **case.window) >= 0
    window = three_axes(tuple(map(Axis, case.grid, *case.window.values())))
    kind = Pass.KEY_GRADIENT if rows_are_keys else Pass.FORWARD
    problem = Problem(kind, window, 1, 1, 1, 128, case.table, H100)
    hypothesis.assume(chosen := plan.choose_plan(problem))
    filled = np.prod(chosen.extents[:2], 1) / chosen.block[:2]
    least = 1 if case.table or "circular" in case.window["boundary"] else 0.75
    assert ((least <= filled) & (filled <= 1)).all()
    bounds, covered = schedule.windows(problem), np.ones((1, 1), bool)
    hypothesis.assume(bounds is not None)
    (record, _), *_ = schedule.schedules(problem, chosen, None, None)
    for rows, columns, dilation, period, _, first, *_ in map(dataclasses.astuple, record.axis):
        start, end = bounds[first : first + rows].T[..., None]
        member, group = np.divmod(np.arange(columns), dilation)
        same_group = np.arange(rows)[:, None] % dilation == group
        covered = np.kron(covered, same_group & ((member - start) % period < end - start))
    np.testing.assert_array_equal(covered, seen.T if rows_are_keys else seen)


@pytest.mark.parametrize("rows_are_keys", [False, True])
def test_shifts_give_each_pair_its_table_entry(rows_are_keys):
    axes = Axis(200, 130), Axis(200, 140), Axis(200, 150)
    kind = Pass.KEY_GRADIENT if rows_are_keys else Pass.FORWARD
    problem = Problem(kind, axes, 1, 1, 1, 32, True, H100)
    extents = list(itertools.product([2**n for n in range(8)], repeat=3))
    tiles, boxes = ([x for x in extents if np.prod(x) == n] for n in (128, 128 >> rows_are_keys))
    shapes = [pair for pair in itertools.product(tiles, boxes) if rpb.count_shifts(*pair)]
    assert len(shapes) > 20
    for pair in shapes:
        record = rpb.record(problem, *pair, rows_are_keys)
        entry, warps, runs = map(np.array, (record.entry, record.strip_shift, record.run_shift))
        rows, columns = (np.indices(x).reshape(3, -1) for x in pair)
        offset = (columns[:, None] - rows[..., None]) * (-1 if rows_are_keys else 1)
        expected = np.ravel_multi_index(
            np.add(offset, [[[129]], [[139]], [[149]]]), (259, 279, 299)
        )

        row, column = np.indices(expected.shape)
        shift = warps[row // 16] + runs[column // 32] + column // 8 % 4 + 1 - row // 8 % 2
        assert shift.max() < record.shifts
        found = record.origin + entry[shift] + (column % 8 - row % 8) * record.step[2]
        np.testing.assert_array_equal(found, expected)
        if rows_are_keys:
            listed = np.reshape(record.squares, (64, 8))
            assert sorted(listed[listed < 128]) == list(range(128))
            assert (listed[shift] == (row // 8 * 8 + column // 8)[..., None]).any(-1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True], ids=["plain", "table"])
@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
def test_training_needs_little_memory_beyond_its_arguments(workload, table, hopper):
    case = case_of(workload, table)
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    cotangents = inputs["query"], jax.ShapeDtypeStruct(workload.shape[:-1], "float32")
    step = jax.jit(lambda *x: case.results(*x, "fused"))
    memory = step.lower(inputs, cotangents).compile().memory_analysis()
    # A backward in one pass also holds dQ's sums in float32.
    in_one_pass = has_one_pass(launches(step, inputs, cotangents))
    bytes_per_element = 2 * 1.25 + 4 if in_one_pass else 2 * 3
    assert memory.temp_size_in_bytes <= bytes_per_element * inputs["query"].size


def test_the_sampled_oracle_accepts_the_decomposed_route_and_no_other_table():
    case = Case((20, 23), (6, 7), stride=(2, 1), dilation=(1, 2), is_causal=(False, True))
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    found = case.results(inputs, cotangents, "xla")
    check_sampled_rows(case, inputs, cotangents, found)
    with pytest.raises(AssertionError):
        check_sampled_rows(case, inputs | {"rpb": inputs["rpb"][:, ::-1]}, cotangents, found)
