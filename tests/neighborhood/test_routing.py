"""Which route a call takes and what it lowers to, for CUDA, on any machine."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_na
from jax_na._attention.machine import present_machine
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090, T4
from tests import programs
from tests.neighborhood.cases import Case


def abstract_inputs(case, dtype):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in case.shapes.items()}


def custom_calls(function, inputs, platform="cuda"):
    with device.assume_card(H100):
        names = programs.custom_calls(function, inputs, platform=platform)
    return [
        name.removeprefix(f"jax_na_{'cpu' if platform == 'cpu' else 'patch'}_") for name in names
    ]


@pytest.mark.parametrize("card", [H100, A100, RTX_4090], ids=lambda card: card.name)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_type_and_size_is_fused(card, dtype):
    case = Case((9, 9), 3, dim=256, value_dim=384)
    inputs = abstract_inputs(case, dtype)
    step = jax.value_and_grad(lambda x: case.attend(x, None).astype("float32").sum())
    with device.assume_card(card):
        (call,) = jax_na.explain(case.attend, inputs, None)
        assert len(programs.custom_calls(step, inputs)) == 6
    assert (call.route, call.refusals) == ("fused", {})


@pytest.mark.parametrize(
    ("card", "case", "dtype", "reason"),
    [
        (H100, Case((9,), 3), "float8_e5m2", "float32, and the inputs are float8_e5m2"),
        (H100, Case((9,), 3, dim=520), "bfloat16", "query's head size is 520"),
        (H100, Case((9,), 3, value_dim=1032), "bfloat16", "value's head size is 1032"),
        (
            H100,
            Case((2048, 2048), 33, bias="GS"),
            "bfloat16",
            r"slots, and the kernels index 2\^32",
        ),
        (H100, Case((64,), 3, batch=2**24, dim=8), "bfloat16", r"2\^31 vectors"),
        (T4, Case((9,), 3), "float16", "compute capability 7.5"),
    ],
)
def test_refusal_is_explained_and_strict_when_named(card, case, dtype, reason):
    inputs = abstract_inputs(case, dtype)
    with device.assume_card(card):
        (call,) = jax_na.explain(case.attend, inputs, None)
        assert call.route == "xla"
        assert re.search(reason, call.refusals["fused"])
        with pytest.raises(NotImplementedError, match=reason):
            jax_na.explain(case.attend, inputs, "fused")


@pytest.mark.parametrize(
    ("varied", "expected"),
    [
        ((), ["forward"]),
        (("query",), ["forward", "query_gradient"]),
        (("rpb",), ["forward", "query_gradient"]),
        (("query", "key", "value", "rpb"), ["forward", "query_gradient", "key_gradient"]),
    ],
)
def test_only_the_needed_kernels_run(varied, expected):
    case = Case((20, 20), 5)

    def step(inputs):
        def loss(some):
            return case.attend(inputs | some, None).astype("float32").sum()

        return jax.value_and_grad(loss)({name: inputs[name] for name in varied})

    inputs = abstract_inputs(case, "bfloat16")
    assert custom_calls(step, inputs) == expected
    # Traced for a GPU, it keeps no remainder, so a CPU's backward finds that first.
    assert custom_calls(step, inputs, "cpu") == ["forward"] * bool(varied) + expected
    assert custom_calls(step, inputs, "tpu") == []


@pytest.mark.parametrize(
    ("precision", "default", "exact"),
    [
        (None, None, False),
        ("high", None, False),
        ("TF32_TF32_F32", None, False),
        ("default", "highest", False),
        ("highest", None, True),
        ("F32_F32_F32", None, True),
        (("default", "highest"), None, True),
        (None, "float32", True),
    ],
)
def test_precision_decides_on_tf32(precision, default, exact):
    with jax.default_matmul_precision(default):
        assert present_machine(precision).exact_float32 == exact


def test_a_named_route_refuses_to_compile_for_another_platform():
    case = Case((9,), 3)
    with pytest.raises(NotImplementedError, match="need a CPU or an NVIDIA GPU"):
        custom_calls(lambda x: case.attend(x, "fused"), abstract_inputs(case, "bfloat16"), "tpu")


def test_no_attention_weights_are_saved_for_the_backward():
    case = Case((64, 64), 13, heads=4)
    inputs = abstract_inputs(case, "bfloat16")
    with device.assume_card(H100):
        pull_back = jax.eval_shape(lambda x: jax.vjp(lambda x: case.attend(x, None), x)[1], inputs)
    saved = sum(x.size for x in jax.tree.leaves(pull_back))
    assert saved < 4.1 * inputs["query"].size  # query, key, value, out, and the log-sum-exp


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_machine_with_a_gpu():
    case = Case((9,), 3)
    on_cpu = jax.device_put(case.inputs("bfloat16"), jax.devices("cpu")[0])
    expected = case.attend(on_cpu, "fused")
    assert expected.devices() == {jax.devices("cpu")[0]}
    assert jnp.array_equal(case.attend(on_cpu, None), expected)
    assert jnp.array_equal(jax.jit(lambda x: case.attend(x, None))(on_cpu), expected)
