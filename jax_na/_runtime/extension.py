"""Loads the native module and registers its handlers with XLA."""

import functools
import importlib
import pathlib
import warnings
from types import ModuleType

import jax
from jaxlib import _jax

LAUNCHER = "jax_na_launch"  # the custom call target of every CUDA kernel

_REBUILD = "Reinstall with `pip install --force-reinstall --no-deps <the jax_na folder>`"
_FOLDER = pathlib.Path(__file__).parents[1]
_NO_COMPILER = _FOLDER / "_no_compiler"  # which CMakeLists.txt installs in the module's place


@functools.cache
def _load() -> ModuleType | ImportError:
    try:
        return importlib.import_module("jax_na._native")
    except ImportError as error:
        return error


def native() -> ModuleType:
    """Returns the native module. Raises ImportError if it is not there."""
    module = _load()
    if isinstance(module, ImportError):
        raise module
    return module


def cpu_instructions() -> str:
    """Names the widest instructions that the CPU kernels can use here."""
    return str(("portable", "AVX2", "AVX-512")[native().cpu_instructions])


def describe() -> str:
    module = _load()
    if isinstance(module, ImportError):
        return f"none: {_why_missing(module)}"
    return f"{cpu_instructions()} CPU kernels, built against jaxlib {module.jaxlib_version}"


def why_not_loaded() -> str | None:
    """Returns why no kernel can run, and what would help."""
    module = _load()
    if isinstance(module, ImportError):
        return _why_missing(module)
    # A handler built against a newer header than the runtime's would stop the whole backend.
    running = jax.lib.__version__
    if _release(running) < _release(module.jaxlib_version):
        return (
            f"the native module was built against jaxlib {module.jaxlib_version}, which is newer "
            f"than the running {running}. Upgrade jax, or rebuild jax_na with pip's defaults"
        )
    if refusal := _register_cpu_handlers(module):
        return (
            f"jaxlib {running} refuses the native module, which was built against jaxlib "
            f"{module.jaxlib_version} ({refusal}). Upgrade jax_na, or rebuild it against this "
            "jaxlib with `pip install --no-build-isolation <the jax_na folder>`"
        )
    return None


def _why_missing(error: ImportError) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return f"the native module in {_FOLDER} did not load ({error}). {_REBUILD}"
    if _NO_COMPILER.exists():
        return (
            "jax_na was built without its kernels, because no C++ compiler was found. Install GCC "
            f"or Clang. {_REBUILD}, adding `--no-cache-dir`"
        )
    if _FOLDER.with_name("CMakeLists.txt").exists():
        return (
            f"the source folder {_FOLDER} has no native module, and hides any installed copy. "
            "Run `pip install -e .` there, or start Python elsewhere"
        )
    return (
        "this is the pure-Python jax_na, which has no kernels. To get them, install the wheel for "
        "Linux or for macOS, or build from source there with GCC or Clang"
    )


@functools.cache
def _register_cpu_handlers(module: ModuleType) -> str | None:
    """Returns XLA's complaint, if any. It promises to load a handler for only twelve months.

    `jax.ffi` would wait until a backend starts, and a refusal then stops all of JAX.
    """
    try:
        for name, handler in module.cpu_handlers().items():
            _jax.register_custom_call_target(name, handler, "cpu", 1)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return None


def targets() -> list[str]:
    return [] if why_not_loaded() else [*native().cpu_handlers(), LAUNCHER]


def register_handlers() -> None:
    """Starts no backend. Done on import, because an exported program runs without being traced."""
    if not why_not_loaded():  # which registers those for the CPU
        jax.ffi.register_ffi_target(LAUNCHER, native().launcher(), platform="CUDA")


def warn_unless_loaded() -> None:
    """Reports kernels that an install should have brought, and that cannot be used."""
    is_expected = _NO_COMPILER.exists() or not isinstance(_load(), ModuleNotFoundError)
    if is_expected and (reason := why_not_loaded()):
        warnings.warn(f"jax_na cannot run its kernels: {reason}.", RuntimeWarning, 2)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())
