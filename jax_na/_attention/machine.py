"""What backends know of the hardware. It is noted while tracing, because lowering cannot see it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax

from jax_na._arrays.dtypes import needs_exact_float32
from jax_na._runtime import device

_forced = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class Machine:
    card: device.Card | str  # or why this library's CUDA kernels cannot run
    capabilities: tuple[device.Capability, ...] | str  # or why cuDNN's attention cannot run
    forced: str | None = None  # see `force_kernel`
    exact_float32: bool = False  # rules out TF32
    forces_one_pass: bool = False  # on the backward of the flash kernels


@contextlib.contextmanager
def force_kernel(name: Literal["patch", "flash", "one pass", "portable", "avx2"]) -> Iterator[None]:
    """For tests and benchmarks: every pass that these kernels can take goes to them."""
    with _forced(name):
        yield


def present_machine(precision: Any = None) -> Machine:
    exact = needs_exact_float32(precision)
    one_pass = _forced.value == "one pass"
    forced = "flash" if one_pass else _forced.value
    return Machine(device.kernel_card(), device.capabilities(), forced, exact, one_pass)
