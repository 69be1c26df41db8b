"""Arguments, routes, layouts and sharding of triangle attention, on any machine."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, T4
from tests.closeness import assert_close
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives, custom_calls
from tests.triangle.cases import Case


def abstract_inputs(case, dtype):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in case.shapes.items()}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("bias", (2, 3, 2, 5, 5)),
        ("bias", (3, 1, 2, 5, 5)),
        ("bias", (2, 2, 5, 5)),
        ("bias", (2, 1, 2, 3, 5)),
        ("key", (2, 3, 4, 2, 8)),
        ("value", (2, 3, 5, 3, 8)),
        ("mask", (2, 3, 1, 1, 5)),
    ],
)
def test_a_wrong_shape_is_named_beside_the_querys(name, shape):
    inputs = Case(2, 3, 5, dim=8).inputs("float32")
    inputs[name] = np.ones(shape, bool if name == "mask" else "float32")
    message = re.escape(f"{name} has shape {shape} and query has shape (2, 3, 5, 2, 8)")
    with pytest.raises(ValueError, match=message):
        jax_na.triangle_attention(**inputs)


def test_other_wrong_arguments():
    inputs = Case(2, 3, 5).inputs("float32")
    with pytest.raises(TypeError, match="mask has dtype float32"):
        jax_na.triangle_attention(**inputs, mask=np.ones((2, 3, 5), "float32"))
    with pytest.raises(ValueError, match=r"query has shape \(3, 5, 2, 32\)"):
        jax_na.triangle_attention(**inputs | {"query": inputs["query"][0]})


@pytest.mark.parametrize("case", [Case(0, 3, 5), Case(1, 0, 5), Case(1, 3, 0), Case(1, 3, 1)])
def test_empty_arrays_and_a_single_token(case):
    inputs = case.inputs("float32")
    found = case.attend(inputs, None)
    assert found.shape == inputs["value"].shape
    np.testing.assert_allclose(found, inputs["value"], 2**-20)  # a GPU's products keep 21 bits


@pytest.mark.parametrize(
    ("card", "dim", "dtype", "route"),
    [
        (H100, 16, "bfloat16", "fused"),
        (A100, 64, "float32", "fused"),
        (H100, 96, "float32", "fused"),
        (H100, 96, "float16", "fused"),
        (A100, 96, "float16", "fused"),
        (H100, 136, "float32", "fused"),
        (H100, 520, "float32", "xla"),
        (T4, 32, "float16", "xla"),
    ],
)
def test_route(card, dim, dtype, route):
    case = Case(2, 3, 50, dim=dim)
    inputs = abstract_inputs(case, dtype)
    step = jax.value_and_grad(lambda x: case.attend(x, None).astype("float32").sum())
    with device.assume_card(card):
        (call,) = jax_na.explain(case.attend, inputs, None)
        kernels = custom_calls(step, inputs)
    assert (call.route, len(kernels)) == (route, 0 if route == "xla" else 4)


@pytest.mark.parametrize("card", [H100, A100], ids=lambda card: card.name)
def test_a_learned_scale_trains_on_the_kernels(card):
    inputs = abstract_inputs(Case(2, 3, 50), "bfloat16")

    def loss(scale, x):
        out = jax_na.triangle_attention(**x, scale=scale, implementation="fused")
        return out.astype("float32").sum()

    with device.assume_card(card):
        kernels = custom_calls(jax.grad(loss), jnp.float32(0.2), inputs)
    assert [name.split("_", 3)[-1] for name in kernels] == ["forward", "query_gradient"]


def test_mapped_templates_are_one_call_and_a_fixed_bias_spares_a_pass():
    case = Case(1, 3, 50, mask=None)
    inputs = abstract_inputs(case, "bfloat16")
    inputs["query"] = jax.ShapeDtypeStruct((4, *case.shapes["query"]), "bfloat16")

    def step(x):
        attend = jax.vmap(lambda query: case.attend(x | {"query": query}, "fused"))
        return jax.value_and_grad(lambda query: attend(query).astype("float32").sum())(x["query"])

    with device.assume_card(H100):
        assert custom_calls(step, inputs) == [
            "jax_na_flash_forward",
            "jax_na_flash_query_gradient",
        ]


@pytest.mark.parametrize(
    "implementation", ["xla", *(pytest.param(r, marks=pytest.mark.gpu) for r in ("fused", "cudnn"))]
)
def test_memory_grows_with_the_square_of_the_tokens(implementation):
    def workspace(tokens):
        case = Case(1, tokens, tokens, 4, mask=None)
        inputs, mask = (
            abstract_inputs(case, "bfloat16"),
            jax.ShapeDtypeStruct((1, tokens, tokens), bool),
        )
        step = jax.jit(lambda x, d_out, mask: case.results(x, d_out, implementation, mask=mask))
        memory = step.lower(inputs, inputs["value"], mask).compile().memory_analysis()
        return memory.temp_size_in_bytes / (2 * math.prod(case.shapes["query"]))

    assert workspace(2048) < min(30, 1.3 * workspace(512))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("mode", "route"), [("explicit", "xla"), ("explicit", "fused"), ("auto", "fused")]
)
def test_split_rows_and_batch_gather_nothing(mode, route):
    case, mesh = Case(2, 8, 9), mesh_for(mode, (2, 4))
    inputs, d_out = case.inputs("float32"), case.cotangent("float32")
    placed = jax.device_put(
        (inputs | {"bias": None}, d_out, case.key_mask), NamedSharding(mesh, P("a", "b"))
    )
    placed[0]["bias"] = jax.device_put(inputs["bias"], NamedSharding(mesh, P("a")))
    step = jax.jit(lambda x, d_out, mask: case.results(x, d_out, route, mask=mask))
    compiled = step.lower(*placed).compile()
    assert collectives(compiled) == [("all-reduce", ["1,1,2,9,9"])]
    assert ("jax_na_cpu_key_gradient" in compiled.as_text()) == (route == "fused")
    assert_close(compiled(*placed), case.expected(inputs, d_out), "float32")


def test_compare_covers_it():
    case = Case(1, 3, 20)
    comparison = jax_na.compare(
        lambda x: case.attend(x, None), jax.tree.map(jnp.asarray, case.inputs("bfloat16"))
    )
    assert comparison.ok
    assert set(comparison.calls) == (
        {"fused", "cudnn", "xla"} if device.cuda_devices() else {"fused", "xla"}
    )
