"""What depends on cuDNN's version, the card and XLA's flags."""

import functools
import importlib.metadata
import os
import re

from jax_na._core import device

_TESTED = (9, 19), (9, 0)  # the version and the compute capability on which the tests have run
_DETERMINISTIC = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=[tT1]\w*)?(\s|$)"


@functools.cache
def installed() -> tuple[int, ...]:
    """Of the oldest cuDNN wheel. Empty if there is none, as with a system's own cuDNN."""
    wheels = (
        d for d in importlib.metadata.distributions() if re.match("nvidia.cudnn.cu", d.name or "")
    )
    return min((tuple(map(int, d.version.split(".")[:2])) for d in wheels), default=())


def takes_odd_lengths_with_a_bias() -> bool:
    """JAX refuses to train on these. They are right where they have been tested."""
    return (installed(), device.capability()) == _TESTED


def why_no_backward(capability: tuple[int, int], has_bias: bool) -> str | None:
    if capability[0] != 10 or not re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", "")):
        return None
    if has_bias:
        return "XLA_FLAGS asks for deterministic results, and on sm100 cuDNN then takes no bias"
    if installed() < (9, 18):
        return "XLA_FLAGS asks for deterministic results, which on sm100 need cuDNN 9.18"
    return None
