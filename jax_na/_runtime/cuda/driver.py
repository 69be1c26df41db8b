"""Asks NVIDIA's driver what JAX does not tell about a card."""

import importlib
from typing import Any, NamedTuple


class Facts(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one block may have
    cuda: int  # the newest major version of CUDA that the driver runs


def describe(ordinal: int) -> Facts:
    """Raises RuntimeError if the driver refuses."""
    api = importlib.import_module("cuda.bindings.driver")

    def checked(status: Any, value: Any = None) -> Any:
        if status:
            raise RuntimeError(status.name)
        return value

    checked(*api.cuInit(0))
    card = checked(*api.cuDeviceGet(ordinal))

    def read(name: str) -> int:
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(*api.cuDeviceGetAttribute(attribute, card)))

    return Facts(
        (read("COMPUTE_CAPABILITY_MAJOR"), read("COMPUTE_CAPABILITY_MINOR")),
        read("MULTIPROCESSOR_COUNT"),
        read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        checked(*api.cuDriverGetVersion()) // 1000,
    )
