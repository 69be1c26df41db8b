"""Windows that go to cuDNN."""

import jax
import pytest

import jax_na
from jax_na._runtime import device, router
from jax_na._runtime.cards import A100, H100
from tests.closeness import check
from tests.neighborhood.cases import Case

DENSE_IN_DISGUISE = {
    "whole_grid": Case((14, 15), (14, 15), stride=(1, 4), kv_heads=1, additional=5, table=False),
    "whole_grid_with_a_table": Case((3, 4, 5), (3, 4, 5), additional=2, batch=2),
    "causal": Case((600,), 300, is_causal=True, table=False),
    "causal_with_a_table": Case((1, 90), (1, 20), is_causal=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE_IN_DISGUISE)
def test_on_cudnn(name):
    check(DENSE_IN_DISGUISE[name], "cudnn", "bfloat16")


@pytest.mark.parametrize("name", DENSE_IN_DISGUISE)
def test_dense_form_means_the_same(name):
    """Compiled for a CPU, the cuDNN route runs its dense form on the decomposed route."""
    cpu = jax.default_device(jax.devices("cpu")[0])
    with device.assume_card(H100), cpu, router.try_route("cudnn"):
        check(DENSE_IN_DISGUISE[name], None, "float16")


@pytest.mark.parametrize(
    ("case", "route"),
    [
        (Case((20, 20), 20, table=False), "cudnn"),
        (DENSE_IN_DISGUISE["whole_grid"], "fused"),
        (DENSE_IN_DISGUISE["causal"], "cudnn"),
        (Case((7, 7), 7, table=False), "fused"),
        (Case((20, 20), 20), "fused"),
        (Case((600,), 30, is_causal=True, table=False), "fused"),
        (Case((20, 20), (20, 19), table=False), "fused"),
        (Case((7, 7), 7, dim=256), "fused"),
        (Case((20, 20), 20, table=False, key_mask="random"), "fused"),
        (Case((20, 20), 20, table=False, boundary="truncate"), "fused"),
    ],
)
def test_routing(case, route):
    with device.assume_card(A100):
        (call,) = jax_na.explain(case.attend, case.inputs("bfloat16"), None)
    assert call.route == route


@pytest.mark.gpu
def test_a_long_causal_window():
    check(Case((2200,), 2050, is_causal=True, table=False, dim=128, heads=1), None, "bfloat16")


def test_other_windows_are_refused():
    case = Case((20, 20), 7)
    with device.assume_card(H100), pytest.raises(NotImplementedError, match="covers the grid"):
        case.attend(case.inputs("bfloat16"), "cudnn")
