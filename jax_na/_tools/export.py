"""What `jax.export` needs to know about the kernels."""

import jax

from jax_na._runtime import extension

_CUDNN_TARGETS = [
    f"__cudnn$fmha{bias}Softmax{direction}"
    for bias in ("", "ScaleBias")
    for direction in ("", "Backward")
]


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this library's kernels.

    The exported program runs where jax_na has been imported. It holds its CUDA kernels, which later
    releases run too. The CPU kernels need the same release.
    """
    targets = [*extension.targets(), *_CUDNN_TARGETS]
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
