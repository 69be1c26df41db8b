"""What depends on cuDNN's version, the card and XLA's flags."""

import os
import re
from collections.abc import Collection

from jax._src.lib import cuda_versions

from jax_na._runtime.device import Capability

_TESTED = (9, 19), [(9, 0)]  # the version and the compute capability on which the tests have run
_DETERMINISTIC = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=[tT1]\w*)?(\s|$)"


def loaded() -> tuple[int, ...]:
    """The version of the cuDNN that XLA uses. Empty if JAX has no CUDA plugin."""
    number = cuda_versions.cudnn_get_version() if cuda_versions else 0
    return (number // 10000, number // 100 % 100, number % 100) if number else ()


def is_deterministic() -> bool:
    return bool(re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", "")))


def takes_odd_lengths_with_a_bias(capabilities: Collection[Capability]) -> bool:
    """JAX refuses to train on odd lengths. cuDNN is right on them where it has been tested."""
    return (loaded()[:2], list(capabilities)) == _TESTED


def why_no_forward(capabilities: Collection[Capability]) -> str | None:
    if any(major == 12 for major, _ in capabilities) and _is_before(9, 18, 1):
        return "cuDNN's attention is faulty on sm120 before version 9.18.1"
    return None


def why_no_backward(capabilities: Collection[Capability], keys: int, has_bias: bool) -> str | None:
    if keys % 128 and _is_before(9, 15, 1):
        return (
            "before version 9.15.1, cuDNN's backward is faulty in a CUDA graph unless the number "
            "of keys is a multiple of 128"
        )
    generations = {major for major, _ in capabilities} if is_deterministic() else set()
    asked = "XLA_FLAGS asks for deterministic results"
    if 12 in generations:
        return f"{asked}, and cuDNN's backward has none on sm120"
    if 10 in generations and has_bias:
        return f"{asked}, and on sm100 cuDNN then takes no bias"
    if 10 in generations and _is_before(9, 18):
        return f"{asked}, which on sm100 need cuDNN 9.18"
    return None


def _is_before(*version: int) -> bool:
    return () < loaded() < version
