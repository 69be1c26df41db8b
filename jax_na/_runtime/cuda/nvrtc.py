"""Finds NVIDIA's run-time compiler, says whether it may be used, and calls it."""

import functools
import importlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Capability = tuple[int, int]

# NVIDIA lists miscompiles in the versions before 13.3, so of those only some are accepted.
_FIRST_SOUND_VERSION = (13, 3)
_OLDER_VERSIONS = ((12, 9), (13, 0))
_REMEDY = "Install jax_na's `cuda13` extra, or `cuda12` if that is the CUDA of your JAX"


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message is the compiler's."""


class Output(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def _api() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise CompileError(f"NVRTC reports {status.name}.")
    return values[0] if len(values) == 1 else tuple(values)


def version() -> tuple[int, int]:
    major, minor = _checked(_api().nvrtcVersion())
    return major, minor


@functools.cache
def build() -> str:
    """Returns the full version, such as "13.3.33". NVRTC tells it only in what it writes."""
    found = re.search(r"V(\d+\.\d+\.\d+)", compile_text("", "empty", ["-arch=sm_80"]).ptx)
    assert found
    return found[1]


def why_not(capabilities: Sequence[Capability] = ()) -> str | None:
    """Returns why no kernel can be compiled for these cards, and what would help."""
    try:
        found = version()
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        return f"NVRTC, which compiles the kernels, did not load ({cause}). {_REMEDY}"
    if found < _FIRST_SOUND_VERSION and found not in _OLDER_VERSIONS:
        return f"NVRTC {found[0]}.{found[1]} may miscompile the kernels. {_REMEDY}"
    known = _checked(_api().nvrtcGetSupportedArchs())
    for major, minor in capabilities:
        if 10 * major + minor not in known:
            return (
                f"NVRTC {found[0]}.{found[1]} does not know sm_{major}{minor}. Upgrade it with "
                "`pip install --upgrade nvidia-cuda-nvrtc`, beside a JAX for CUDA 13"
            )
    return None


def compile_text(source: str, name: str, options: Sequence[str]) -> Output:
    api = _api()
    program = _checked(api.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))

    def fetch(part: str) -> bytes:
        content = bytes(_checked(getattr(api, f"nvrtcGet{part}Size")(program)))
        _checked(getattr(api, f"nvrtcGet{part}")(program, content))
        return content

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise CompileError(f"NVRTC could not compile {name} ({status.name}):\n{log}")
        return Output(fetch("CUBIN"), fetch("PTX").decode(), log)
    finally:
        api.nvrtcDestroyProgram(program)
