"""The backends that tests name: a route, a dtype, and perhaps the kernels that must run."""

import dataclasses
from typing import NamedTuple

import pytest

from jax_na._attention.machine import force_kernel
from tests import closeness
from tests.neighborhood import cases as neighborhood
from tests.programs import custom_calls
from tests.triangle import cases as triangle


class Backend(NamedTuple):
    route: str
    kernels: str | None  # the start of their custom calls' names
    dtypes: tuple
    marks: tuple = ()


_GPU = pytest.mark.gpu
_FOR_FEW_QUERIES = {
    "jax_na_flash_step": "jax_na_flash_forward",
    "jax_na_cpu_lists_forward": "jax_na_cpu_forward",
    "jax_na_cpu_lists_backward": "jax_na_cpu_key_gradient",
}
BACKENDS = {
    "xla": Backend("xla", None, ("float32",)),
    "cpu": Backend("fused", "cpu", ("float32", "bfloat16"), (pytest.mark.cpu,)),
    "patch": Backend("fused", "patch", ("bfloat16", "float16", "float32"), (_GPU,)),
    "sm90": Backend("fused", "flash", ("bfloat16", "float16"), (_GPU, pytest.mark.sm90)),
    "sm80": Backend("fused", "flash", ("bfloat16", "float32", "float16"), (_GPU, pytest.mark.sm80)),
    "cudnn": Backend("cudnn", None, ("bfloat16", "float16"), (_GPU,)),
}


def within_reach(case, name):
    """Returns the case without the arguments that this backend lacks, or else None."""
    if isinstance(case, triangle.Case):
        return None if name == "patch" else case
    if isinstance(case, neighborhood.Case):
        if BACKENDS[name].kernels == "flash":
            return dataclasses.replace(case, mask=None, bias=None)
        return None if name == "cudnn" else case
    if name == "cudnn":
        # A scale for each head would round the query once more.
        scale = None if isinstance(case.scale, tuple) else case.scale
        return dataclasses.replace(case, cap=None, dropout=0.0, scale=scale)
    return None if name == "patch" and not _is_a_fixed_band(case) else case


def _is_a_fixed_band(case):
    arrays = case.bias, case.mask, case.segments, case.query_lengths, case.key_lengths, case.offset
    is_square = case.keys in (None, case.queries)
    is_fixed = not case.window or (min(case.window) >= 0 and not case.traces_window)
    return not any(arrays) and is_fixed and is_square


def check(case, name, dtype):
    """Holds a backend to the oracle, and makes sure that its kernels are the ones that run."""
    route, kernels, *_ = BACKENDS[name]
    is_triangle = isinstance(case, triangle.Case)
    with force_kernel(kernels if kernels in ("patch", "flash") else None):
        if kernels:
            given = case.inputs(dtype), (case.cotangent if is_triangle else case.cotangents)(dtype)
            platform = "cpu" if kernels == "cpu" else "cuda"
            calls = custom_calls(lambda *x: case.results(*x, route), *given, platform=platform)
            calls = [_FOR_FEW_QUERIES.get(name, name) for name in calls]
            assert {f"jax_na_{kernels}_forward", f"jax_na_{kernels}_key_gradient"} <= set(calls)
        return (triangle if is_triangle else closeness).check(case, route, dtype)
