"""What routing and planning need to know about the GPU, which lowering itself cannot see."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator

import jax

from jax_na._runtime import extension
from jax_na._runtime.cuda import driver, nvrtc

Capability = nvrtc.Capability

_OLDEST_CAPABILITY = (8, 0)
_RESERVED_SHARED_BYTES = 1024  # that the driver keeps for each block


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: Capability
    processors: int
    shared_bytes: int  # the most that one block may have
    # Those of the cards that will run the kernels, if they differ from the one that is planned for.
    compiled_for: tuple[Capability, ...] = ()

    @property
    def targets(self) -> tuple[Capability, ...]:
        return self.compiled_for or (self.capability,)

    def as_sm80(self) -> "Card":
        """Returns the same card, planned with the kernels that serve all but Hopper."""
        return dataclasses.replace(self, capability=_OLDEST_CAPABILITY, compiled_for=self.targets)

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    def shared_bytes_for(self, blocks: int) -> int:
        """Returns what each of `blocks` blocks may have if they are to share a multiprocessor."""
        each = (self.shared_bytes + _RESERVED_SHARED_BYTES) // blocks // 128 * 128
        return each - _RESERVED_SHARED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        whole = self.shared_bytes + _RESERVED_SHARED_BYTES
        return whole // (shared_bytes + _RESERVED_SHARED_BYTES)


_assumed_card = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def assume_card(card: Card) -> Iterator[None]:
    """Routes and plans for `card` instead of the one present. Part of jit's cache key.

    If there is a GPU, the kernels are still compiled for it, unless `card` says otherwise.
    """
    present = card.compiled_for or _capabilities_of(cuda_devices())
    with _assumed_card(dataclasses.replace(card, compiled_for=present)):
        yield


def as_if_sm80() -> contextlib.AbstractContextManager[None]:
    """For tests and benchmarks: the present card runs the kernels that serve all but Hopper."""
    card = kernel_card()
    assert isinstance(card, Card), card
    return assume_card(card.as_sm80())


def cuda_devices() -> list[jax.Device]:
    """Returns this process's NVIDIA GPUs, if JAX's default backend has them."""
    return [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]


def kernel_card() -> Card | str:
    """Returns the card that this library's CUDA kernels would run on, or why they cannot run."""
    card: Card | str = _assumed_card.value or _present_card()
    if isinstance(card, Card) and card.capability < _OLDEST_CAPABILITY:
        return _too_old(card.name, card.capability)
    return card


def capabilities() -> tuple[Capability, ...] | str:
    """Returns the GPUs' compute capabilities, or why one is too old. Needs no native module."""
    if card := _assumed_card.value:
        cards = [(card.capability, card.name)]
    else:
        cards = [(_parse(d.compute_capability), d.device_kind) for d in cuda_devices()]
    if not cards:
        return _no_gpu()
    oldest, name = min(cards)
    if oldest < _OLDEST_CAPABILITY:
        return _too_old(name, oldest)
    return tuple(sorted({capability for capability, _ in cards}))


def _capabilities_of(devices: list[jax.Device]) -> tuple[Capability, ...]:
    return tuple(sorted({_parse(device.compute_capability) for device in devices}))


def _parse(capability: str) -> Capability:
    major, minor = re.findall(r"\d+", capability)[:2]
    return int(major), int(minor)


def _no_gpu() -> str:
    return f"it needs an NVIDIA GPU, and JAX's backend is {jax.default_backend()}"


def expects_cpu(*arrays: object) -> bool:
    """Whether a call will run on a CPU, as far as tracing can tell."""
    if _assumed_card.value:
        return False
    return why_not_on_gpu(*arrays) is not None or (
        jax.default_backend() == "cpu" and not cuda_devices()
    )


def why_not_on_gpu(*arrays: object) -> str | None:
    """Says so if a call is known to run elsewhere. Under jit, only lowering knows for certain."""
    if _assumed_card.value:
        return None
    for x in arrays:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            on_cpu = next(iter(x.devices())).platform == "cpu"
            return "the arrays are on a CPU" if on_cpu else None
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    on_cpu = getattr(default, "platform", default) == "cpu"
    return "jax.default_device is a CPU" if on_cpu else None


def why_no_kernels(*arrays: object) -> str | None:
    """Returns why the CUDA kernels cannot run on these arrays, whatever their shapes."""
    card = kernel_card()
    return card if isinstance(card, str) else why_not_on_gpu(*arrays)


@functools.cache
def _present_card() -> Card | str:
    """Cached, so a GPU that cannot be served is reported once."""
    devices = cuda_devices()
    if not devices:
        extension.warn_unless_loaded()
        return _no_gpu()
    card = extension.why_not_loaded() or _least_capable(devices)
    if isinstance(card, str):
        warnings.warn(f"jax_na cannot run its kernels on this GPU: {card}.", RuntimeWarning, 2)
    return card


def _least_capable(devices: list[jax.Device]) -> Card | str:
    """Returns the least capable card, whose plans serve the others too."""
    oldest = min(devices, key=lambda device: _parse(device.compute_capability))
    if (capability := _parse(oldest.compute_capability)) < _OLDEST_CAPABILITY:
        return _too_old(oldest.device_kind, capability)
    targets = _capabilities_of(devices)
    if reason := nvrtc.why_not(targets):
        return reason
    try:
        facts = {x.device_kind: driver.describe(x.local_hardware_id) for x in devices}
    except RuntimeError as error:
        return f"NVIDIA's driver reports {error}. Update the driver"
    name, least = min(facts.items(), key=lambda item: item[1].shared_bytes)
    if least.cuda < nvrtc.version()[0]:
        return (
            f"the driver is that of CUDA {least.cuda}, and NVRTC is newer. Update the driver, or "
            f"install jax_na's `cuda{least.cuda}` extra"
        )
    card = Card(name, least.capability, least.processors, least.shared_bytes, targets)
    return card.as_sm80() if card.is_hopper and len(targets) > 1 else card


def _too_old(name: str, capability: Capability) -> str:
    major, minor = capability
    return (
        f"{name} has compute capability {major}.{minor} and the kernels need 8.0. Use an "
        "Ampere or newer card, or pass implementation='xla'"
    )
