"""The box kernels, which serve large windows on Hopper."""

import dataclasses
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from bench import workloads
from jax_na._attention.backends.cuda import launcher
from jax_na._attention.backends.cuda.box import plan
from jax_na._attention.backends.cuda.box.rpb import count_shifts
from jax_na._attention.backends.cuda.box.rpb import record as rpb_record
from jax_na._attention.backends.cuda.box.shapes import Shapes, choose_shapes
from jax_na._attention.backends.cuda.patch.problem import Pass
from jax_na._attention.machine import force_kernel
from jax_na._attention.patterns.axes import Axis, three_axes
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from tests import oracle
from tests.closeness import assert_close, check, worst_row
from tests.neighborhood.cases import CASES, Case, cases
from tests.neighborhood.sampled import check_sampled_rows
from tests.programs import custom_calls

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


def for_box(case):
    """Without what only the patch kernels take."""
    plain = {"mask": None, "bias": None, "dropout": 0.0}
    return dataclasses.replace(case, **plain, dim=min(case.dim, 128))


def check_on_box(case, dtype, card):
    with force_kernel("box"):
        assert kernels_of(case, card).count("box") >= 3
        return check(case, "fused", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True], ids=["plain", "table"])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"1d_circular_whole"}))
def test_shared_cases(name, table, hopper):
    check_on_box(dataclasses.replace(for_box(CASES[name]), table=table), "bfloat16", hopper)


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
    used = set()

    def chosen(axes, rows_are_keys, has_rpb):
        used.add(rows_are_keys)
        return Shapes(tile, queries if rows_are_keys else keys, tiles=1, pairs=1)

    monkeypatch.setattr(plan, "choose_shapes", chosen)
    # A card of its own, so that jit cannot reuse a trace with other shapes.
    card = dataclasses.replace(hopper, name=f"tile {tile}")
    with device.assume_card(card):
        check_on_box(dataclasses.replace(case, table=False), "bfloat16", card)
    assert used == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("case", MANY_TILES, ids=lambda case: f"{case.grid}")
def test_blocks_that_take_many_tiles(case, hopper):
    check_on_box(case, "bfloat16", hopper)


@pytest.mark.gpu
def test_table_that_hides_whole_rows(hopper):
    case = Case((20, 24), (9, 11), is_causal=True)
    table = case.inputs("bfloat16")["rpb"]
    table[:, 8, 8:] = -np.inf  # all that the first three tokens see
    with force_kernel("box"):
        found = check(case, "fused", "bfloat16", rpb=table)
    assert np.isneginf(found["lse"][0, 0, :3]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["query", "rpb"])
def test_one_gradient_alone(name, hopper):
    case = CASES["2d_large"]
    inputs, (d_out, d_lse) = case.inputs("bfloat16"), case.cotangents("bfloat16")
    with force_kernel("box"):
        _, pull_back = jax.vjp(lambda x: case.attend(inputs | {name: x}, "fused"), inputs[name])
        found = {f"d_{name}": pull_back(d_out)[0]}
    assert_close(found, case.expected(inputs, (d_out, 0 * d_lse)), "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_random_cases(dim, hopper):
    @hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
    @hypothesis.given(cases())
    def holds(case):
        case = dataclasses.replace(for_box(case), dim=dim, value_dim=None)
        with force_kernel("box"):
            # No box fits some circular axes.
            hypothesis.assume("circular" not in case.boundary or "box" in kernels_of(case, hopper))
            assert "box" in kernels_of(case, hopper)
            check(case, "fused", "bfloat16" if case.cap else "float16")

    holds()


def case_of(workload, table=False):
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    sizes = {"batch": workload.batch, "heads": workload.heads, "dim": workload.head_dim}
    return Case(tuple(workload.grid), **window, **sizes, table=table)


def patch_gradients_after_a_box_forward(case, inputs, cotangents, card, monkeypatch):
    """The families round their outputs differently, and where a query has few keys, one rounding of
    the output moves its gradient by a few percent. So both backwards start from the same output.
    """
    monkeypatch.setattr(launcher, "prefers_box", lambda problem, _: problem.kind is Pass.FORWARD)

    def gradients(*given):
        return {n: x for n, x in case.results(*given, "fused").items() if n.startswith("d_")}

    with device.assume_card(dataclasses.replace(card, name="mixed")), force_kernel("patch"):
        families = [name.split("_")[2] for name in custom_calls(gradients, inputs, cotangents)]
        assert families == ["box", "patch", "patch"]
        return jax.jit(gradients)(inputs, cotangents)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("table", [False, True], ids=["plain", "table"])
@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
def test_full_size_has_right_rows_and_repeats_its_bits(workload, table, hopper, monkeypatch):
    case = case_of(workload, table)
    query, key, value, d_out, rpb = workload.random_arrays()
    inputs = {"query": query, "key": key, "value": value} | ({"rpb": rpb} if table else {})
    cotangents = d_out, d_out[..., 0].astype("float32")
    run = jax.jit(lambda *x: case.results(*x, "fused"))
    found, again = run(inputs, cotangents), run(inputs, cotangents)
    assert all(jnp.array_equal(found[name], again[name]) for name in found)
    del again
    check_sampled_rows(case, inputs, cotangents, found)
    with force_kernel("patch"):
        expected = run(inputs, cotangents)
    expected |= patch_gradients_after_a_box_forward(case, inputs, cotangents, hopper, monkeypatch)
    if table:
        # An entry's terms, and so its rounding error, scale with its exponential even where they
        # happen to cancel. Dividing by that gives all entries of a row the same weight.
        found, expected = (x | {"d_rpb": x["d_rpb"] / jnp.exp(rpb)} for x in (found, expected))
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.02, name


@pytest.mark.parametrize(
    ("case", "card", "kernel"),
    [
        *((case_of(w), H100, "box") for w in workloads.load(["large"])),
        *(
            (case_of(w, table), H100, "patch")
            for w in workloads.load(["small"])
            for table in (0, 1)
        ),
        (Case((256, 256), 80, dim=128, table=False), A100, "patch"),
        (Case((256, 256), 80, dim=128), H100, "box"),
        (Case((256, 256), 80, dim=128, boundary="circular", key_mask="padding"), H100, "box"),
        (Case((256, 256), 80, dim=128, mask="S"), H100, "patch"),
        (Case((4001,), 4000, dim=128, boundary="circular"), H100, "patch"),
        (Case((256, 256), 80, dilation=2, dim=96, table=False), H100, "box"),
        (Case((32768,), 2048, dilation=9, dim=128, table=False), H100, "box"),
    ],
)
def test_choice_of_kernel(case, card, kernel):
    assert kernels_of(case, card) == [kernel] * 3


@hypothesis.given(cases(), st.booleans())
def test_plan_lists_every_window(case, rows_are_keys):
    seen = oracle.table_indices(case.grid, **case.window) >= 0
    window = three_axes(tuple(map(Axis, case.grid, *case.window.values())))
    hypothesis.assume(choose_shapes(window, rows_are_keys, case.table).pairs < np.inf)
    record, bounds = plan.make_plan(window, rows_are_keys, case.table, 1)
    axes = np.array([*map(dataclasses.astuple, record.axis)])
    filled = axes[:, 4:6].prod(0) / [128, 64 if rows_are_keys else 128]
    least = 1 if case.table or "circular" in case.window["boundary"] else 0.75
    assert ((least <= filled) & (filled <= 1)).all()
    covered = np.ones((1, 1), bool)
    for rows, columns, dilation, period, *_, first in axes:
        start, end = bounds[first : first + rows].T[..., None]
        member, group = np.divmod(np.arange(columns), dilation)
        same_group = np.arange(rows)[:, None] % dilation == group
        covered = np.kron(covered, same_group & ((member - start) % period < end - start))
    np.testing.assert_array_equal(covered, seen.T if rows_are_keys else seen)


@pytest.mark.parametrize("rows_are_keys", [False, True])
def test_shifts_give_each_pair_its_table_entry(rows_are_keys):
    axes = Axis(200, 130), Axis(200, 140), Axis(200, 150)
    extents = list(itertools.product([2**n for n in range(8)], repeat=3))
    tiles, boxes = ([x for x in extents if np.prod(x) == n] for n in (128, 128 >> rows_are_keys))
    shapes = [pair for pair in itertools.product(tiles, boxes) if count_shifts(*pair)]
    assert len(shapes) > 20
    for pair in shapes:
        record = rpb_record(axes, *pair, rows_are_keys)
        entry, warps, runs = map(np.array, (record.entry, record.warp_shift, record.run_shift))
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
            listed = np.reshape(record.blocks, (64, 8))
            assert sorted(listed[listed < 128]) == list(range(128))
            assert (listed[shift] == (row // 8 * 8 + column // 8)[..., None]).any(-1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("table", [False, True], ids=["plain", "table"])
@pytest.mark.parametrize("workload", workloads.load(["large"]), ids=lambda w: w.name)
def test_training_needs_little_memory_beyond_its_arguments(workload, table, hopper):
    case = case_of(workload, table)
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    cotangents = inputs["query"], jax.ShapeDtypeStruct(workload.shape[:-1], "float32")
    compiled = jax.jit(lambda *x: case.results(*x, "fused")).lower(inputs, cotangents).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 2 * inputs["query"].size


def test_the_sampled_oracle_accepts_the_decomposed_route_and_no_other_table():
    case = Case((20, 23), (6, 7), stride=(2, 1), dilation=(1, 2), is_causal=(False, True))
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    found = case.results(inputs, cotangents, "xla")
    check_sampled_rows(case, inputs, cotangents, found)
    with pytest.raises(AssertionError):
        check_sampled_rows(case, inputs | {"rpb": inputs["rpb"][:, ::-1]}, cotangents, found)
