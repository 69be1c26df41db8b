"""What routing and planning need to know about the GPU, which lowering itself cannot see."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator

import jax

from jax_na._runtime import extension

Capability = tuple[int, int]

_OLDEST_CAPABILITY = (8, 0)
_RESERVED_SHARED_BYTES = 1024  # that the driver keeps for each block


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: Capability
    processors: int
    shared_bytes: int  # the most that one block may have

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    def shared_bytes_for(self, blocks: int) -> int:
        """What each of `blocks` blocks may have if they are to share a multiprocessor."""
        each = (self.shared_bytes + _RESERVED_SHARED_BYTES) // blocks // 128 * 128
        return each - _RESERVED_SHARED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        whole = self.shared_bytes + _RESERVED_SHARED_BYTES
        return whole // (shared_bytes + _RESERVED_SHARED_BYTES)


_assumed_card = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def assume_card(card: Card) -> Iterator[None]:
    """Routes and plans for `card` instead of the one present. Part of jit's cache key."""
    with _assumed_card(card):
        yield


def as_if_sm80() -> contextlib.AbstractContextManager[None]:
    """For tests and benchmarks: the present card runs the kernels that serve all but Hopper."""
    card = kernel_card()
    assert isinstance(card, Card), card
    return assume_card(dataclasses.replace(card, capability=_OLDEST_CAPABILITY))


def cuda_devices() -> list[jax.Device]:
    """This process's NVIDIA GPUs, if JAX's default backend has them."""
    return [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]


def kernel_card() -> Card | str:
    """The card that this library's CUDA kernels would run on, or why they cannot run."""
    card: Card | str = _assumed_card.value or _present_card()
    if isinstance(card, Card) and card.capability < _OLDEST_CAPABILITY:
        return _too_old(card.name, card.capability)
    return card


def capabilities() -> tuple[Capability, ...] | str:
    """Those of this process's GPUs, or why one has no fused attention. Needs no extension."""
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
    """Why this library's CUDA kernels cannot run on these arrays, whatever their shapes."""
    card = kernel_card()
    return card if isinstance(card, str) else why_not_on_gpu(*arrays)


@functools.cache
def _present_card() -> Card | str:
    """Cached, so a GPU that cannot be served is reported once."""
    devices = cuda_devices()
    if not devices:
        extension.warn_unless_loaded()
        return _no_gpu()
    card = extension.why_no_cuda() or _least_capable(devices)
    if isinstance(card, str):
        warnings.warn(f"jax_na cannot run its kernels on this GPU: {card}.", RuntimeWarning, 2)
    return card


def _least_capable(devices: list[jax.Device]) -> Card | str:
    """A plan for this card serves the others too."""
    native = extension.native()
    cards = []
    for device in devices:
        try:
            major, minor, processors, shared = native.describe_card(device.local_hardware_id)
        except RuntimeError as error:
            return (
                f"its CUDA {native.cuda_version // 1000} runtime reports '{error}'. Update the "
                "driver, or rebuild with an nvcc that suits it: "
                "`CUDACXX=/path/to/nvcc pip install <the jax_na folder>`"
            )
        cards.append(Card(device.device_kind, (major, minor), processors, shared))
        if cards[-1].capability < _OLDEST_CAPABILITY:
            return _too_old(device.device_kind, (major, minor))
        if reason := extension.why_not_built_for((major, minor)):
            return reason
    least = min(cards, key=lambda card: card.shared_bytes)
    if least.is_hopper and not all(card.is_hopper for card in cards):
        return dataclasses.replace(least, capability=_OLDEST_CAPABILITY)
    return least


def _too_old(name: str, capability: Capability) -> str:
    major, minor = capability
    return (
        f"{name} has compute capability {major}.{minor} and the kernels need 8.0. Use an "
        "Ampere or newer card, or pass implementation='xla'"
    )
