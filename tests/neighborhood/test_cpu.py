"""What only the CPU kernels promise. The shared suite runs on them too."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.backends.cpu import launcher as cpu
from jax_na._attention.machine import force_kernel, present_machine
from jax_na._attention.native.launcher import Inputs
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.score import Score
from jax_na._runtime import extension
from tests.closeness import check
from tests.neighborhood.cases import CASES, Case

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_is_the_default(dtype):
    case = CASES["2d_additional"]
    (call,) = jax_na.explain(case.attend, case.inputs(dtype), None)
    assert call.route == "fused"
    check(case, None, dtype)


def test_float64_takes_the_decomposed_route():
    case = Case((9,), 3)
    with jax.enable_x64():
        (call,) = jax_na.explain(case.attend, case.inputs("float64"), None)
    assert call.route == "xla"
    assert "float64" in call.refusals["fused"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["1d_audio", "2d_odd_head_sizes", "2d_13", "3d_everything"])
@pytest.mark.parametrize("instructions", cpu.INSTRUCTIONS)
def test_each_instruction_set(instructions, name, dtype):
    if cpu.INSTRUCTIONS.index(instructions) > extension.native().cpu_instructions:
        pytest.skip(f"needs a processor with {instructions}")
    with force_kernel(instructions):
        check(CASES[name], "fused", dtype)


def test_results_do_not_depend_on_the_number_of_threads():
    code = """
import hashlib, os, numpy as np
from tests.dense.cases import Case as Dense
from tests.neighborhood.cases import Case
digest = hashlib.sha256()
for case in Case((60, 70), 7, batch=2, additional=5), Dense(6, 300, heads=4, bias="11TS"):
    found = case.results(case.inputs("float32"), case.cotangents("float32"), "fused")
    digest.update(b"".join(np.asarray(x).tobytes() for x in found.values()))
print(digest.hexdigest())
print(len(os.listdir("/proc/self/task")) if os.path.exists("/proc") else os.environ["PJRT_NPROC"])
"""

    def run(threads):
        settings = {"PJRT_NPROC": threads, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    (alone, few), (together, many) = run("1"), run("7")
    assert int(many) >= int(few) + 6
    assert alone == together


def test_bfloat16_keeps_nan_in_its_own_batch_item():
    case = CASES["2d"]
    inputs = case.inputs("bfloat16")
    inputs["query"][0, 10, 10, 0, 0] = np.nan
    found = case.results(inputs, case.cotangents("bfloat16"), "fused")
    assert np.isnan(np.float32(found["out"])).any(-1).sum() == 1
    assert np.isnan(found["d_rpb"][0]).any()
    assert np.isfinite(np.float32(found["d_key"][1])).all()


class TooFar(Axis):
    def bounds(self, size):
        return tuple(x + 2 * size for x in super().bounds(size))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": np.ones((39, 2, 4), "float32")}, "key has 312 elements, not 320"),
        ({"value": np.ones((40, 2, 4), jnp.bfloat16)}, "value has the wrong dtype"),
        ({"rpb": np.ones((1, 2, 3), "float32")}, "rpb has 6 elements, not 10"),
        ({"key": np.ones((40, 3, 4), "float32")}, "key heads do not divide"),
        ({"value": np.ones((40, 1, 4), "float32")}, "heads lie outside their array"),
        ({"query": np.ones((40, 2, 4), "int32")}, "not float32, bfloat16 or float16"),
        ({"additional_key": np.ones((3, 2, 4), "float32")}, "additional values"),
        ({"scale": np.ones((1, 3), "float32")}, "scale"),
        ({"axes": (Axis(), Axis(), TooFar(40, 3)), "rpb": None}, "outside the grid"),
    ],
)
def test_handler_checks_its_buffers(change, message):
    x, axes = jnp.ones((40, 2, 4)), (Axis(), Axis(), Axis(40, 3))
    inputs = Inputs(x, x, x, jnp.ones((1, 1)), jnp.ones((1, 2, 5)))
    good = cpu.CpuLauncher(axes, Score(None), present_machine(), inputs)
    arrays = {name: x for name, x in change.items() if name != "axes"}
    bad = dataclasses.replace(good, axes=change.get("axes", axes), inputs=inputs._replace(**arrays))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(bad.forward(["aux"]))
    np.testing.assert_allclose(good.forward([])[0], 1, rtol=1e-6)


def test_float16_results_are_rounded_as_numpy_rounds():
    """The mean of two neighbouring numbers is a tie, and that of others is not."""
    numbers = np.arange(2**16, dtype="uint16").view("float16")
    value = np.stack([numbers, np.roll(numbers, 1), numbers, np.roll(numbers, 1029)])
    value = np.where(np.isfinite(value), value, 0).reshape(2, 2, 1024, 64)
    found = jax_na.na1d(0 * value, 0 * value, value, 2, implementation="fused")
    np.testing.assert_array_equal(found[:, 0], np.float32(value).mean(1).astype("float16"))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([np.ones((1, 1, 3, 2), "uint8"), np.zeros((2, 3), "int32"), None], "past the last block"),
        ([np.ones((1, 1, 3, 3), "uint8"), np.full((2, 3), -1, "int32"), None], "blocks do not fit"),
        ([None, None, np.zeros(7, "int32")], "page table does not fit"),
    ],
)
def test_handler_checks_blocks_and_pages(schedule, message, monkeypatch):
    monkeypatch.setattr(cpu.CpuLauncher, "_schedule", lambda _: schedule)
    monkeypatch.setattr(cpu.CpuLauncher, "_block", (1, 1, 16))
    x, axes = jnp.ones((40, 2, 4)), (Axis(), Axis(), Axis(40, 3))
    bad = cpu.CpuLauncher(axes, Score(None), present_machine(), Inputs(x, x, x, jnp.ones((1, 1))))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(bad.forward([]))
