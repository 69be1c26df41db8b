"""A pair bias on the flash kernels: their blocks, their plans, and their need for memory."""

import dataclasses
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jax_na
import jax_na.linen
from jax_na._attention.backends.cuda.flash import blocks, plan
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.machine import force_kernel
from jax_na._attention.patterns.axes import Axis, DenseAxis
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090
from tests.closeness import assert_close, check, worst_row
from tests.dense.cases import BANDS, SM80, SM90, WITH_A_BIAS, XLA, Case
from tests.programs import lowered_text

both_generations = pytest.mark.parametrize(("implementation", "dtype"), [SM80[0], SM90[0]])


@both_generations
@pytest.mark.parametrize("name", ["offsets", "negative_left", "nothing_visible", "lengths"])
def test_bands_beside_a_bias(name, implementation, dtype):
    check(dataclasses.replace(BANDS[name], bias="1HTS"), implementation, dtype)


@pytest.mark.parametrize(("implementation", "dtype"), [*SM80, *SM90])
def test_logits_that_keep_growing(implementation, dtype):
    """Each tile of keys moves the softmax's shift: by a little, a lot, or from far below."""
    case = Case(1, 64, 330, 4, bias="1HTS", bias_dtype="float32", with_lse=True)
    steps = np.float32([[0, 3, 9, 14, 30, 31], [-900, -50, -40, 0, 70, 200]])
    growth = np.repeat(np.concatenate([steps, steps[:, ::-1]]), 64, 1)[None, :, None, :330]
    check(case, implementation, dtype, bias=case.inputs(dtype)["bias"] + growth)


@pytest.mark.parametrize(("implementation", "dtype"), [*SM80[:2], *SM90])
@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize("rise", [12, 40, 150])
def test_products_that_keep_growing(rise, dim, implementation, dtype):
    case = Case(1, 140, 600, 1, dim=dim, with_lse=True)
    inputs = case.inputs(dtype)
    inputs["query"][..., 0] = 8
    inputs["key"][0, :, 0, 0] = np.linspace(0, rise * dim**0.5 / 8, 600)
    with force_kernel("flash"):
        check(case, implementation, dtype, **inputs)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(
    ("across", "items"), [(1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2), (1, 4), (4, 1)]
)
@pytest.mark.parametrize("kilobytes", [130, 227])
def test_each_shape_on_blocks_with_many_tiles(across, items, kilobytes, monkeypatch, hopper):
    candidates = blocks.candidates

    def only_this_shape(problem, sums_rpb):
        found = candidates(problem, sums_rpb)
        return [x for x in found if (x.rows, x.items) == (64 * across, items)] or found

    monkeypatch.setattr(blocks, "candidates", only_this_shape)
    # A card of its own, so that no cache has a plan with another shape.
    own = {"name": f"{across} x {items}", "processors": 2, "shared_bytes": 1024 * kilobytes}
    with device.assume_card(dataclasses.replace(hopper, **own)):
        check(Case(5, 270, 200, 2, bias="1HTS", mask="B11S", is_causal=True), "fused", "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_with_the_shared_memory_of_a_small_card(dtype):
    with device.assume_card(RTX_4090):
        check(WITH_A_BIAS["t5"], "fused", dtype)


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("bias_bytes", [2, 4])
def test_every_call_has_a_plan_that_keeps_the_card_busy(dim, bias_bytes):
    passes = Pass.FORWARD, Pass.QUERY_GRADIENT, Pass.KEY_GRADIENT, Pass.BIAS_GRADIENT
    for batch, tokens, kind in itertools.product((1, 3, 64, 8192), (1, 49, 500, 4096), passes):
        axes, bias = (Axis(), Axis(), DenseAxis(tokens, tokens)), (1, 6, tokens, tokens)
        problem = Problem(
            kind, axes, batch, 6, 6, dim, False, H100, bias=bias, bias_bytes=bias_bytes
        )
        _, block, _, parts, _ = plan.choose_plan(problem)
        if batch * tokens > 10**5 and dim < 128:
            assert block.groups >= (3 if dim == 32 else 2), problem
        if kind is Pass.BIAS_GRADIENT and (copies := parts * block.items) > 1:
            assert 4 * copies * math.prod(bias) <= 2 * batch * tokens * 6 * dim + 2**25


def largest_array(function, *args, card=H100):
    """The most elements that any array has in the program for a card."""
    with device.assume_card(card):
        text = lowered_text(function, *args)
    assert "jax_na_flash" in text
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", text)
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize("card", [A100, H100])
@pytest.mark.parametrize("shape", ["1HTS", "B11S", "BH1S", "BHT1", "11TS"])
def test_no_array_has_an_entry_for_each_item_and_pair(shape, card):
    case = Case(64, 2048, heads=2, bias=shape, is_causal=True, dropout=0.1)
    vectors = jax.ShapeDtypeStruct((64, 2048, 2, 32), "bfloat16")
    inputs = dict.fromkeys(("query", "key", "value"), vectors)
    inputs["bias"] = jax.ShapeDtypeStruct(case.shape(shape), "bfloat16")

    def step(inputs, mask):
        return jax.vjp(lambda x: case.attend(x, None, mask=mask), inputs)[1](inputs["query"])

    largest = largest_array(step, inputs, jax.ShapeDtypeStruct(case.shape("B11S"), bool), card=card)
    assert largest <= 64 * 2 * 256 * 2048  # a tile of queries, for a bias that they share


def shifted_windows(inputs, implementation):
    """Swin's way: [windows, images, ...], and a bias for each window that the images share."""
    return jax.vmap(lambda x: Case().attend(x, implementation))(inputs)


def test_a_mapped_bias_stays_shared_by_its_batch():
    x = jax.ShapeDtypeStruct((4, 4096, 49, 3, 32), "bfloat16")
    inputs = dict.fromkeys(("query", "key", "value"), x)
    inputs["bias"] = jax.ShapeDtypeStruct((4, 3, 49, 49), "bfloat16")
    step = jax.grad(lambda x: shifted_windows(x, None).astype("float32").sum())
    assert largest_array(step, inputs) == x.size


@both_generations
def test_a_mapped_bias_gets_each_gradient(implementation, dtype):
    case = Case(5, 49, heads=3, bias="1HTS")
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    each = [inputs, {name: x[..., ::-1] for name, x in inputs.items()}]
    both = jax.tree.map(lambda *x: np.stack(x), *each)
    out, pull_back = jax.vjp(jax.jit(lambda x: shifted_windows(x, implementation)), both)
    (gradients,) = pull_back(np.stack([cotangents[0]] * 2))
    for n, own in enumerate(each):
        found = {"out": out[n]} | {f"d_{name}": x[n] for name, x in gradients.items()}
        assert_close(found, case.expected(own, cotangents), dtype)


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, SM80[0], SM90[0]])
@pytest.mark.parametrize("broadcast", [True, False])
def test_flax_dropout_and_its_gradients(broadcast, implementation, dtype):
    case = Case(3, 70, 140, 2, bias="1HTS")
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1), "precision": "highest"}
    options["broadcast_dropout"] = broadcast

    def results(attend, dtype_of_inputs):
        inputs = jax.tree.map(lambda x: x.astype(dtype_of_inputs), case.inputs(dtype))
        out, pull_back = jax.vjp(jax.jit(lambda x: attend(**x, **options)), inputs)
        return jax.tree.leaves((out, pull_back(case.cotangents(dtype)[0].astype(out.dtype))))

    with jax_na.use_implementation(implementation):
        found = results(jax_na.linen.attention_fn, dtype)
    for ours, flax in zip(found, results(linen.dot_product_attention, "float32"), strict=True):
        assert worst_row(ours, flax) < 2 * float(jnp.finfo(dtype).eps) + 1e-5


@both_generations
def test_full_size_matches_the_decomposed_route_and_repeats_its_bits(implementation, dtype):
    case = Case(32, 512, heads=12, dim=64, bias="1HTS", mask="B11S", dropout=0.1)
    given = jax.device_put((case.inputs(dtype), case.cotangents(dtype)))
    run, routes = jax.jit(case.results, static_argnums=2), [implementation] * 2 + ["xla"]
    found, again, expected = (run(*given, route) for route in routes)
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.04, name
        assert jnp.array_equal(found[name], again[name])
