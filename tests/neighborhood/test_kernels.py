"""What only the CUDA kernels promise."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import timer, workloads
from jax_na._attention.backends.cuda import launcher
from jax_na._attention.backends.cuda.patch.tiling import choose_tiling
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.machine import force_kernel, present_machine
from jax_na._attention.native.launcher import Inputs
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.score import Score
from jax_na._runtime import device
from jax_na._runtime.cards import RTX_4090
from tests.closeness import assert_close, check, worst_row
from tests.neighborhood.cases import CASES, Case
from tests.neighborhood.tilings import CAN_SWEEP, random_tiling, staged_tiling

pytestmark = pytest.mark.gpu


def check_tiled(case, dtype, choose, label, monkeypatch):
    used = []
    monkeypatch.setattr(launcher, "choose_tiling", lambda p: used.append(p.kind) or choose(p))
    # A card of its own, so that jit cannot reuse a trace with another tiling.
    with (
        device.assume_card(dataclasses.replace(device.kernel_card(), name=label)),
        force_kernel("patch"),
    ):
        check(case, "fused", dtype)
    assert {Pass.FORWARD, Pass.RPB_GRADIENT, Pass.KEY_GRADIENT} <= set(used)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "name",
    [
        "1d_causal_dilated",
        "2d",
        "2d_13",
        "2d_dim_64",
        "2d_large",
        "3d",
        "3d_everything",
        "2d_circular",
        "2d_padded",
        "2d_registers",
        "2d_packed_with_text",
        "3d_every_mask",
    ],
)
def test_any_tiling(name, seed, monkeypatch):
    dtype = ("float16", "bfloat16")[seed // 2]
    check_tiled(CASES[name], dtype, lambda p: random_tiling(p, seed), f"tiling {seed}", monkeypatch)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.table])
def test_shared_cases_with_stencils(name, dtype, monkeypatch):
    """Left to themselves, calls this small would look their terms up."""

    def with_stencils(problem):
        return dataclasses.replace(choose_tiling(problem), stencils=True)

    check_tiled(CASES[name], dtype, with_stencils, "stencils", monkeypatch)


@pytest.mark.parametrize(
    ("way", "seed"),
    [("together", 0), ("slabs", 0), ("slabs", 1), *(("lines", n) for n in range(3))],
)
@pytest.mark.parametrize("case", CAN_SWEEP, ids=lambda case: f"{case.grid}")
def test_each_way_to_bring_columns(case, way, seed, monkeypatch, request):
    if way != "together":
        request.getfixturevalue("hopper")

    def staged(problem):
        return staged_tiling(problem, way, seed)

    check_tiled(case, "bfloat16", staged, f"staged {way} {seed}", monkeypatch)


@pytest.mark.parametrize(
    "name",
    ["1d_large_causal", "2d_13", "2d_large", "3d", "3d_11", "2d_circular_large", "2d_dim_256"],
)
def test_plans_for_a_card_with_99_kb(name):
    with device.assume_card(RTX_4090):
        check(CASES[name], "fused", "bfloat16")


@pytest.mark.parametrize("workload", workloads.load(["small"]), ids=lambda w: w.name)
def test_full_size_matches_the_decomposed_route_and_repeats_its_bits(workload):
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    case = Case(tuple(workload.grid), **window)
    query, key, value, table = workload.random_arrays()
    (d_out,) = timer.normal(workload.shape, seed=9)
    inputs = {"query": query, "key": key, "value": value, "rpb": table}
    cotangents = d_out, d_out[..., 0].astype("float32")
    run = jax.jit(case.results, static_argnums=2)
    found, expected = (run(inputs, cotangents, route) for route in ("fused", "xla"))

    for name in found:
        assert worst_row(found[name], expected[name]) < 0.04, name
    for _ in range(3):
        again = run(inputs, cotangents, "fused")
        assert all(jnp.array_equal(found[name], again[name]) for name in found)


@pytest.mark.parametrize(
    "name",
    [
        "2d",
        "2d_no_table",
        "2d_dim_64",
        "2d_large",
        "2d_padded",
        "2d_bias",
        "2d_dim_256",
        "3d_every_mask",
        "2d_odd_head_sizes",
    ],
)
def test_tf32(name):
    """Inputs that float16 holds are exact in TF32, which then rounds as finely."""
    case = CASES[name]
    given = jax.tree.map(np.float32, (case.inputs("float16"), case.cotangents("float16")))
    found = jax.jit(lambda *x: case.results(*x, "fused", precision=None))(*given)
    assert found["out"].dtype == jnp.float32
    assert_close(found, case.expected(*given), "float16")


def test_tf32_rounds_without_bias():
    """A few entries of each head carry the rpb's gradient, so it takes many to see past chance."""
    case = dataclasses.replace(CASES["2d"], batch=1, heads=48)
    given = case.inputs("float32"), case.cotangents("float32")
    found, expected = case.results(*given, "fused", precision=None), case.expected(*given)[0]
    for name in found.keys() - {"lse"}:
        error, size = np.float64(found[name]) - expected[name], np.linalg.norm(expected[name])
        assert 1e-5 < np.linalg.norm(error) / size < 1e-3, name
        assert abs(np.vdot(error, expected[name])) / size**2 < 1e-4, name


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_table_gradient_keeps_its_precision_at_any_magnitude(size):
    case = CASES["2d"]
    inputs, (d_out, d_lse) = case.inputs("bfloat16"), case.cotangents("bfloat16")
    factor = 2.0 ** round(np.log2(size))
    scaled = (d_out.astype("float32") * factor).astype(d_out.dtype), d_lse * np.float32(factor)
    plain, found = (case.results(inputs, c, "fused")["d_rpb"] for c in ((d_out, d_lse), scaled))
    np.testing.assert_allclose(np.float64(found) / factor, plain, rtol=1e-5, atol=1e-5)


def test_nan_reaches_the_table_gradient_and_no_other_image():
    case = CASES["2d"]
    inputs = case.inputs("bfloat16")
    inputs["query"][0, 10, 10, 0, 0] = np.nan
    found = case.results(inputs, case.cotangents("bfloat16"), "fused")
    assert np.isnan(found["d_rpb"][0]).any()
    assert np.isfinite(found["d_rpb"][1]).all()
    assert np.isnan(np.float32(found["out"])).any(-1).sum() == 1
    assert all(np.isfinite(np.float32(found[name][1])).all() for name in ("d_key", "d_value"))


def test_runs_inside_a_cuda_graph(tmp_path):
    case = CASES["2d_additional"]
    run = jax.jit(
        lambda *x: case.results(*x, "fused"),
        compiler_options={
            "xla_gpu_graph_min_graph_size": 1,
            "xla_dump_to": str(tmp_path),
        },
    )
    for seed in range(3):  # new buffers each time, so that the graph is updated and replayed
        other = dataclasses.replace(case, seed=seed)
        arguments = other.inputs("bfloat16"), other.cotangents("bfloat16")
        found, direct = run(*arguments), case.results(*arguments, "fused")
        assert all(jnp.array_equal(found[name], direct[name]) for name in found)
    dumps = {path.name: path.read_text() for path in tmp_path.glob("*after_thunk_passes.txt")}
    calls = [line for text in dumps.values() for line in text.splitlines() if "kCustomCall" in line]
    assert len(calls) >= 3, dumps
    assert all(line.startswith((" ", "\t")) for line in calls), dumps
    assert all("kCommandBuffer" in text for text in dumps.values()), dumps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": np.ones((39, 2, 32), jnp.bfloat16)}, r"\[39, 2, 32\] in place of 2560 of"),
        ({"value": np.ones((40, 2, 32), jnp.float16)}, "float16.* in place of 2560 of bfloat16"),
        ({"rpb": np.ones((2, 3), "float32")}, r"\[2, 3\] in place of 10 of"),
        ({"key_codes": np.ones(39, "uint32")}, r"\[39\] in place of 40 of"),
    ],
)
def test_arrays_are_checked_against_the_plan(change, message):
    x = jnp.ones((40, 2, 32), "bfloat16")
    axes = Axis(), Axis(), Axis(40, 3)
    inputs = Inputs(x, x, x, jnp.ones((1, 1)), jnp.ones((1, 2, 5)))
    good = launcher.CudaLauncher(axes, Score(None), present_machine(), inputs)
    bad = dataclasses.replace(good, inputs=inputs._replace(**change))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: bad.forward(["aux"]))
    np.testing.assert_array_equal(np.float32(jax.jit(lambda: good.forward([]).out)()).round(1), 1)
