"""The launcher checks each buffer itself, and runs programs that another process has made."""

import dataclasses
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cuda import launch
from tests.delta.cases import Case

pytestmark = pytest.mark.gpu
refused = jax.errors.JaxRuntimeError, ValueError


def window():
    x = jnp.ones((1, 12, 12, 2, 32), "bfloat16")
    return (lambda x, rpb: jax_na.na2d(x, x, x, 5, rpb=rpb)), x, jnp.ones((2, 9, 9))


def triangle():
    x = jnp.ones((1, 2, 20, 2, 16), "bfloat16")
    return (
        (lambda x, bias: jax_na.triangle_attention(x, x, x, bias)),
        x,
        jnp.ones((1, 1, 2, 20, 20)),
    )


def dense():
    def attend(x, bias):
        options = {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
        return jax_na.dot_product_attention(x, x, x, bias, bias > 0, **options)

    return attend, jnp.ones((2, 20, 2, 16), "bfloat16"), jnp.ones((1, 2, 20, 20))


def rule():
    case = Case(70, offsets=(0, 5, 70))
    return (lambda x: case.run(x)[0]), case.inputs("bfloat16")


def split_rule():
    case = Case(8192, heads=1, channels=True)
    return (lambda x: case.run(x)[0]), case.inputs("bfloat16")


def step():
    inputs = Case(1, batch=3).inputs("bfloat16")
    pool, slots = inputs.pop("initial_state"), jnp.arange(3)
    token = {name: x[:, 0] for name, x in inputs.items()}
    return (lambda x: jax_na.gated_delta_rule_step(**x, pool=pool, slots=slots)[0]), token


def convolution():
    def convolve(x, weight):
        return jax_na.causal_conv1d(x, weight, cu_seqlens=[0, 4, 9])[0]

    return convolve, jnp.ones((1, 9, 8)), jnp.ones((8, 4))


def in_segments():
    def convolve(x, weight):
        return jax_na.causal_conv1d(x, weight, segment_ids=jnp.arange(9)[None] // 4)[0]

    return convolve, jnp.ones((1, 9, 8)), jnp.ones((8, 4))


@pytest.mark.parametrize(
    "make",
    [
        window,
        triangle,
        dense,
        pytest.param(dense, marks=pytest.mark.sm80),
        rule,
        split_rule,
        step,
        convolution,
        in_segments,
    ],
)
def test_each_buffer_of_the_wrong_size_is_refused(make, monkeypatch):
    function, *inputs = make()
    programs, attributes = [], launch.Program.attributes
    monkeypatch.setattr(launch.Program, "attributes", lambda x: programs.append(x) or attributes(x))
    jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(*x)).sum())).lower(inputs)
    assert programs
    for program in programs:
        for n, x in enumerate(program.buffers):
            changed = [*program.buffers]
            changed[n] = jax.ShapeDtypeStruct((abs(x.size - 1) or 2,), x.dtype)
            given = [jnp.zeros_like(changed[number]) for number in program.operands]
            spoiled = dataclasses.replace(program, buffers=changed, reused={})
            spoiled.attributes = functools.partial(attributes, program)
            run = jax.jit(functools.partial(launch._launch.bind, program=spoiled))
            with pytest.raises(refused, match=f"{program.name}: buffer .* bytes, not"):
                jax.block_until_ready(run(*given))


def gradient(x):
    return jax.grad(lambda x: jnp.sin(jax_na.na2d(x, x, x, 5, implementation="fused")).sum())(x)


IMAGES = np.cos(np.arange(2 * 12 * 12 * 2 * 32)).reshape(2, 12, 12, 2, 32).astype(jnp.bfloat16)


def exported():
    checks = jax_na.export_checks()
    return jax.export.export(jax.jit(lambda x: gradient(x)), disabled_checks=checks)(IMAGES)


def test_an_exported_program_runs_in_a_new_process_with_no_compiler_and_an_empty_cache(tmp_path):
    (tmp_path / "program").write_bytes(exported().serialize())
    np.save(tmp_path / "images", np.float32(IMAGES))
    code = """
import pathlib, sys, jax, jax.numpy as jnp, numpy as np, jax_na
sys.modules["cuda.bindings.nvrtc"] = None
folder = pathlib.Path(sys.argv[1])
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
images = jnp.bfloat16(np.load(folder / "images.npy"))
np.save(folder / "found", np.float32(program.call(images)))
"""
    settings = os.environ | {"JAX_NA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=settings, check=True)
    expected = np.float32(jax.jit(gradient)(IMAGES))
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), expected)
    assert not (tmp_path / "cache").exists()


def test_a_program_for_another_card_says_so():
    card = device.kernel_card().as_sm80()
    other = (8, 6) if (8, 0) in card.targets else (8, 0)
    with device.assume_card(dataclasses.replace(card, compiled_for=(other,))):
        program = exported()
    with pytest.raises(refused, match=f"compiled for sm_8{other[1]}. Export it again"):
        program.call(IMAGES).block_until_ready()


def test_a_program_of_a_later_release_says_so(monkeypatch):
    monkeypatch.setattr(launch, "VERSION", launch.VERSION + 1)
    with pytest.raises(refused, match=r"newer release\. Upgrade jax_na"):
        exported().call(IMAGES).block_until_ready()


def test_threads_compile_load_and_launch_at_once():
    def run(n):
        def attend(x):
            return jax_na.na2d(x, x, x, 3, logits_soft_cap=7.0, implementation="fused")

        return np.float32(jax.jit(attend)(jnp.tile(IMAGES[:1], (n % 2 + 1, 1, 1, 1, 2)))[0])

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(run, range(16))
    assert first.std() > 0.1
    for found in others:
        np.testing.assert_allclose(found, first, atol=0.01)
