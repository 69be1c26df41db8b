"""Loads the native module and registers its handlers with XLA."""

import functools
import importlib
import pathlib
from types import ModuleType

import jax

_REBUILD = "Reinstall with `pip install --force-reinstall --no-deps <the jax_na folder>`"


@functools.cache
def _load() -> ModuleType | ImportError:
    try:
        return importlib.import_module("jax_na._native")
    except ImportError as error:
        return error


def native() -> ModuleType:
    """The native module. Raises ImportError if it is not there."""
    module = _load()
    if isinstance(module, ImportError):
        raise module
    return module


def cpu_instructions() -> str:
    """The widest that the CPU kernels can use here."""
    return str(("portable", "AVX2", "AVX-512")[native().cpu_instructions])


def describe() -> str:
    module = _load()
    if isinstance(module, ImportError):
        return f"did not load: {module}"
    version = f"{module.cuda_version // 1000}.{module.cuda_version % 1000 // 10}"
    cuda = f"CUDA {version} kernels for {module.cuda_targets}" if module.cuda_version else "no CUDA"
    return f"{cpu_instructions()} CPU kernels, {cuda}, built against jaxlib {module.jaxlib_version}"


def why_not_loaded() -> str | None:
    """Why no kernel can run, and what would help."""
    module = _load()
    if isinstance(module, ImportError):
        folder = pathlib.Path(__file__).parents[1]
        return (
            f"the native module in {folder} did not load ({module}). {_REBUILD}; in a checkout, "
            "use `pip install -e .`, because the source folder hides an installed copy"
        )
    # A handler built against a newer header than the runtime's would stop the whole backend.
    running = jax.lib.__version__
    if _release(running) < _release(module.jaxlib_version):
        return (
            f"the native module was built against jaxlib {module.jaxlib_version}, which is newer "
            f"than the running {running}. Upgrade jax, or rebuild jax_na with pip's defaults"
        )
    return None


def why_no_cuda() -> str | None:
    if (reason := why_not_loaded()) or native().cuda_version:
        return reason
    return f"this build has no CUDA kernels. {_REBUILD}, adding `-C cmake.define.JAX_NA_CUDA=ON`"


def why_not_built_for(capability: tuple[int, int]) -> str | None:
    """A card runs code of its own generation that is no newer than itself, or else PTX."""
    targets, (major, minor) = native().cuda_targets.split(), capability
    if "compute_80" in targets or any(f"sm_{major}{n}" in targets for n in range(minor + 1)):
        return None
    return (
        f"this build is for {', '.join(targets)}, and the card is sm_{major}{minor}. {_REBUILD}, "
        "adding `-C cmake.define.JAX_NA_ARCHITECTURES=native`"
    )


def _handlers() -> dict[str, dict[str, object]]:
    return {
        "cpu": {} if why_not_loaded() else native().cpu_handlers(),
        "CUDA": {} if why_no_cuda() else native().cuda_handlers(),
    }


def targets() -> list[str]:
    return [name for handlers in _handlers().values() for name in handlers]


def register_handlers() -> None:
    """Starts no backend. Done on import, because an exported program runs without being traced."""
    for platform, handlers in _handlers().items():
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())
