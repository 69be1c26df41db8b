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


def describe() -> str:
    module = _load()
    if isinstance(module, ImportError):
        return f"did not load: {module}"
    version = f"{module.cuda_version // 1000}.{module.cuda_version % 1000 // 10}"
    kernels = (
        f"CUDA {version} kernels for sm80, sm90a and PTX" if module.cuda_version else "no CUDA"
    )
    return f"{kernels}, built against jaxlib {module.jaxlib_version}"


@functools.cache
def register_cuda_handlers() -> str | None:
    """Registers the CUDA handlers, or says why that cannot be done and what would help."""
    module = _load()
    if isinstance(module, ImportError):
        folder = pathlib.Path(__file__).parents[1]
        return (
            f"the native module in {folder} did not load ({module}). {_REBUILD}; in a checkout, "
            "use `pip install -e .`, because the source folder hides an installed copy"
        )
    if not module.cuda_version:
        return (
            f"this build has no CUDA kernels. {_REBUILD}, adding `-C cmake.define.JAX_NA_CUDA=ON`"
        )
    # A handler built against a newer header than the runtime's would stop the whole backend.
    running = jax.lib.__version__
    if _release(running) < _release(module.jaxlib_version):
        return (
            f"the native module was built against jaxlib {module.jaxlib_version}, which is newer "
            f"than the running {running}. Upgrade jax, or rebuild jax_na with pip's defaults"
        )
    for name, handler in module.cuda_handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())
