"""What depends on cuDNN's version, the card and XLA's flags."""

import functools
import importlib.metadata
import os
import re

_TESTED = (9, 19), (9, 0)  # the version and the compute capability on which the tests have run
_DETERMINISTIC = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=[tT1]\w*)?(\s|$)"


@functools.cache
def installed() -> tuple[int, ...]:
    """The version of the oldest cuDNN wheel. Empty with a system's own cuDNN."""
    wheels = (
        d for d in importlib.metadata.distributions() if re.match("nvidia.cudnn.cu", d.name or "")
    )
    return min((tuple(map(int, d.version.split(".")[:2])) for d in wheels), default=())


def takes_odd_lengths_with_a_bias(capability: tuple[int, int] | str) -> bool:
    """JAX refuses to train on odd lengths. cuDNN is right on them where it has been tested."""
    return (installed(), capability) == _TESTED


def why_no_backward(capability: tuple[int, int], has_bias: bool) -> str | None:
    if capability[0] != 10 or not re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", "")):
        return None
    if has_bias:
        return "XLA_FLAGS asks for deterministic results, and on sm100 cuDNN then takes no bias"
    if installed() < (9, 18):
        return "XLA_FLAGS asks for deterministic results, which on sm100 need cuDNN 9.18"
    return None
