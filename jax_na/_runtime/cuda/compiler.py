"""Gives a kernel's binary for a card: from memory, from the cache on disk, or from NVRTC."""

import functools
import hashlib
import os
import pathlib
import re
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from jax_na._runtime.cuda import cache, nvrtc
from jax_na._runtime.cuda.nvrtc import Capability
from jax_na._runtime.cuda.source import Kernel

_PACKAGE = pathlib.Path(__file__).parents[2]
# A wheel has the headers inside the package, and a checkout has them beside it.
HEADERS = (_PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent) / "csrc"
_ENTRY_HEAD = struct.Struct("<II")  # of an entry in the cache, before the cubin

_pool = ThreadPoolExecutor(os.cpu_count(), "jax_na_compiler")
_started: dict[tuple[Kernel, Capability], Future["Binary"]] = {}
_lock = threading.Lock()


class Binary(NamedTuple):
    cubin: bytes
    threads: int  # the launch bound, if there is one
    shared_bytes: int  # dynamic ones, if the header has declared them as `jax_na_shared_bytes`


def describe() -> str:
    if reason := nvrtc.why_not():
        return f"none: {reason}"
    return f"NVRTC {nvrtc.build()}, with its cache in {cache.folder()}"


def start(kernel: Kernel, capability: Capability) -> Future[Binary]:
    """Returns at once, so that several kernels compile side by side. Each compiles only once."""
    with _lock:
        if (kernel, capability) not in _started:
            _started[kernel, capability] = _pool.submit(_find, kernel, capability)
        return _started[kernel, capability]


def compile_kernel(
    kernel: Kernel, capability: Capability, *options: str
) -> tuple[Binary, nvrtc.Output]:
    """Returns the binary and all that NVRTC gives, without regard to any cache."""
    folders = [f"--include-path={folder}" for folder in (HEADERS, HEADERS / "common" / "std")]
    all_options = [*_options(capability), *folders, *options]
    output = nvrtc.compile_text(kernel.source, kernel.name, all_options)
    declared = (re.search(rf"{text} (\d+)", output.ptx) for text in (".maxntid", "shared_bytes ="))
    return Binary(output.cubin, *(int(found[1]) if found else 0 for found in declared)), output


def _options(capability: Capability) -> list[str]:
    suffix = "a" if capability == (9, 0) else ""  # for wgmma
    return [
        "--std=c++17",
        f"--gpu-architecture=sm_{capability[0]}{capability[1]}{suffix}",
        "--device-as-default-execution-space",  # or NVRTC 12.9 takes generic lambdas for host code
    ]


def _find(kernel: Kernel, capability: Capability) -> Binary:
    parts = nvrtc.build(), _options(capability), _digest_of_headers(), _ENTRY_HEAD.format, kernel
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    if entry := cache.read(key):
        return Binary(entry[_ENTRY_HEAD.size :], *_ENTRY_HEAD.unpack_from(entry))
    binary, _ = compile_kernel(kernel, capability)
    cache.write(key, _ENTRY_HEAD.pack(*binary[1:]) + binary.cubin)
    return binary


@functools.cache
def _digest_of_headers() -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(pathlib.Path.is_file, HEADERS.rglob("*"))):
        digest.update(str(path.relative_to(HEADERS)).encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()
