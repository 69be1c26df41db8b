"""Head sizes between the powers of two, whose vectors end within a copy, a store or a panel."""

import dataclasses
import re

import jax
import pytest

from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.closeness import check
from tests.neighborhood.cases import Case
from tests.neighborhood.test_flash import check_on_flash
from tests.neighborhood.test_kernels import check_tiled
from tests.neighborhood.tilings import random_tiling, staged_tiling
from tests.programs import launches, lowered_text
from tests.test_tangents import check as check_tangents

DIMS = [16, 48, 80, 96, 112]


HALF_UNITS = [
    Case((13, 18), 5, batch=2, heads=3, dim=12),
    Case((9, 10), 3, heads=4, kv_heads=2, dim=20, value_dim=16, key_mask="random"),
    Case((90,), 9, heads=3, kv_heads=1, dim=4, packed=True, dropout=0.2),
    Case((7, 8, 9), 3, heads=1, dim=60, value_dim=36, bias="S"),
    Case((13, 18), 5, heads=3, dim=12, additional=3),
]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", "flash"])
@pytest.mark.parametrize("case", HALF_UNITS, ids=lambda case: f"{case.dim}")
def test_heads_that_end_in_half_a_unit(case, kernel):
    with force_kernel(kernel):
        check(case, "fused", "bfloat16")


def with_additional_keys(dim):
    return Case((13, 18), 5, batch=2, heads=4, kv_heads=2, dim=dim, additional=3)


@pytest.mark.parametrize(
    ("kernel", "dtype", "dim", "kernel_dim"),
    [
        *((kernel, "bfloat16", dim, dim) for kernel in ("patch", "flash") for dim in (16, 48, 96)),
        ("patch", "bfloat16", 12, 16),
        ("patch", "float16", 72, 80),
        ("patch", "float16", 136, 192),
        ("patch", "float32", 16, 32),
        ("patch", "float32", 80, 96),
    ],
)
def test_kernels_are_compiled_for_the_head_size_and_nothing_is_padded(
    kernel, dtype, dim, kernel_dim
):
    case = Case((20, 20), 9, dim=dim, table=False)
    inputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in case.shapes.items()}
    step = jax.value_and_grad(lambda x: case.attend(x, "fused").astype("float32").sum())
    with device.assume_card(H100), force_kernel(kernel):
        sources = "".join(launch.kernel.source for launch in launches(step, inputs))
        assert "stablehlo.pad" not in lowered_text(step, inputs)
    assert re.findall(r"kDim = (\d+)", sources) == [str(kernel_dim)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [*((dim, "bfloat16") for dim in DIMS), (192, "float16"), (96, "float32"), (160, "float32")],
)
def test_halos_in_several_slabs(dim, dtype, monkeypatch):
    """The rpb pass parks its rows between them."""

    def in_slabs(problem):
        tiling = random_tiling(problem, 0)
        return dataclasses.replace(tiling, slab=(1, min(tiling.slab[1], 3), tiling.slab[2]))

    check_tiled(with_additional_keys(dim), dtype, in_slabs, "several slabs", monkeypatch)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("way", ["slabs", "lines"])
def test_in_a_ring(dim, way, monkeypatch):
    def staged(problem):
        return staged_tiling(problem, way)

    check_tiled(Case((18, 23), 7, dim=dim), "bfloat16", staged, f"ring of {way}", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", DIMS)
def test_flash_kernels(dim, hopper):
    case = dataclasses.replace(with_additional_keys(dim), key_mask="random", packed=True)
    check_on_flash(case, "bfloat16", hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["patch", pytest.param("flash", marks=pytest.mark.sm90)])
@pytest.mark.parametrize("dim", [48, 80])
def test_tangents(dim, kernel):
    check_tangents(with_additional_keys(dim), "fused", "float16", kernel)
