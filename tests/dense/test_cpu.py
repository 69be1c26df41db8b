"""A bias and masks with an entry for each pair, on the CPU kernels."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.backends.cpu.launcher import CpuLauncher
from tests import backends
from tests.dense.cases import Case
from tests.programs import custom_calls

pytestmark = pytest.mark.cpu

SHAPES = ["".join(axes) for axes in itertools.product("B1", "H1", "T1", "S1")]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_axis_may_be_shared(shape):
    """It has several jobs, whole and partial patches, and keys in runs of any length."""
    mask = SHAPES[(SHAPES.index(shape) * 5 + 2) % len(SHAPES)]
    case = Case(3, 83, 150, 4, 2, bias=shape, mask=mask, key_mask="B", with_lse=True)
    backends.check(case, "cpu", "float32")


@pytest.mark.parametrize("mapped", ["scale", "bias"])
def test_vmap_gives_each_copy_its_own_gradient_of_the_bias(mapped):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, 40, 2, 8), np.float32)
    bias = rng.standard_normal((3, 1, 2, 40, 40), np.float32)
    scale = np.float32([0.1, 0.2, 0.3])

    def gradients(route):
        def loss(bias, scale):
            options = {"scale": scale, "implementation": route}
            return jnp.sin(jax_na.dot_product_attention(q, k, v, bias, **options)).sum()

        if mapped == "bias":
            return jax.vmap(jax.grad(loss), (0, None))(bias, scale[0])
        summed = jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, scale).sum())(bias[0])
        return jnp.concatenate([summed[None], jax.vmap(jax.grad(loss), (None, 0))(bias[0], scale)])

    np.testing.assert_allclose(gradients("fused"), gradients("xla"), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("bias", lambda x: x[..., 1:], "does not broadcast"),
        ("bias", lambda x: jnp.concatenate([x] * 3), "does not broadcast"),
        ("mask", lambda x: x[0], "does not broadcast"),
        ("mask", lambda x: x.astype("int8"), "the mask has the wrong dtype"),
    ],
)
def test_the_handler_refuses_wrong_arrays(name, spoil, message, monkeypatch):
    right = CpuLauncher.forward

    def forward(self, results):
        pairs = self.pairs | {name: spoil(self.pairs[name])}
        return right(dataclasses.replace(self, pairs=pairs), results)

    monkeypatch.setattr(CpuLauncher, "forward", forward)
    jax.clear_caches()
    case = Case(2, 19, bias="1HTS", mask="B1TS")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jax_na.*{message}"):
        jax.block_until_ready(case.attend(case.inputs("float32"), "fused"))
    jax.clear_caches()


@pytest.mark.parametrize(
    "case",
    [
        Case(3, 1, 5000, 2, dim=40, value_dim=24, sinks=True, with_lse=True, cap=3.0),
        Case(2, 1, 300, 4, 2, scale=(0.1, 0.2, 0.3, -0.1)),
        Case(9, 2, 2, 3, dim=4),
    ],
)
def test_few_queries_take_the_kernels_of_lists(case):
    given = case.inputs("float32"), case.cotangents("float32")
    calls = custom_calls(lambda *x: case.results(*x, "fused"), *given, platform="cpu")
    assert set(calls) == {"jax_na_cpu_lists_forward", "jax_na_cpu_lists_backward"}
    backends.check(case, "cpu", "float32")
