"""Additional keys in the main loop of the CUDA kernels."""

import jax
import pytest

from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import check
from tests.neighborhood.cases import Case
from tests.programs import custom_calls


@pytest.mark.parametrize(
    ("kernel", "count", "key_passes"), [("patch", 4, 1), ("patch", 77, 2), ("flash", 512, 2)]
)
def test_the_queries_have_one_pass_in_each_direction(kernel, count, key_passes):
    case = Case((32, 32), 7, additional=count)
    inputs = {name: jax.ShapeDtypeStruct(shape, "bfloat16") for name, shape in case.shapes.items()}
    step = jax.value_and_grad(lambda x: case.attend(x, "fused").astype("float32").sum())
    with device.assume_card(H100), force_kernel(kernel):
        passes = [name.removeprefix(f"jax_na_{kernel}_") for name in custom_calls(step, inputs)]
    assert passes == ["forward", "query_gradient"] + ["key_gradient"] * key_passes


# So many heads for each key head that the key pass repeats the window's keys.
MANY_HEADS = Case((6, 7), 3, heads=128, kv_heads=1, additional=3, additional_mask=True)


@pytest.mark.parametrize("kernel", ["patch", "flash"])
def test_a_key_pass_that_repeats_its_keys_lowers(kernel):
    given = MANY_HEADS.inputs("bfloat16"), MANY_HEADS.cotangents("bfloat16")
    with device.assume_card(H100), force_kernel(kernel):
        calls = custom_calls(lambda *x: MANY_HEADS.results(*x, "fused"), *given)
    assert calls[-1] == f"jax_na_{kernel}_key_gradient"


@pytest.mark.gpu
def test_beside_a_key_pass_that_repeats_its_keys():
    check(MANY_HEADS, "fused", "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", "flash"])
@pytest.mark.parametrize(
    ("count", "dim"),
    [(1, 32), (8, 64), (8, 128), (9, 32), (64, 32), (128, 64), (129, 128), (300, 32)],
)
def test_counts_around_the_size_of_a_step_a_chunk_and_a_box(count, dim, kernel, request):
    if kernel == "flash":
        request.getfixturevalue("hopper")
    case = Case((23, 26), 5, batch=2, dim=dim, additional=count, additional_mask=count % 2 == 0)
    with force_kernel(kernel):
        check(case, "fused", "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "key_mask"),
    [("float16", dim, None) for dim in (32, 64, 128)]
    + [("bfloat16", dim, "padding") for dim in (32, 64)],
)
def test_each_quick_variant(dtype, dim, key_mask):
    case = Case((14, 14), 5, batch=24, heads=1, dim=dim, additional=5, key_mask=key_mask)
    with force_kernel("patch"):
        check(case, "fused", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_beside_a_bias_on_the_window(dropout, count):
    check(Case((20, 31), 3, additional=count, bias="GHS", dropout=dropout), "fused", "float16")
