"""An install without the native module: the pure wheel, or a source build with no compiler."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import jax_na
from jax_na._runtime import device, extension
from jax_na._tools import samples

ROOT = pathlib.Path(__file__).parents[2]

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


@pytest.fixture
def folder(tmp_path):
    """Holds a copy of the package with its Python alone."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "jax_na", tmp_path / "jax_na", ignore=ignored)
    return tmp_path


def first_call(folder):
    """What it prints and warns of. Without site.py, no editable install lends its module."""
    code = (
        "import jax, jax_na, jax_na.__main__ as main; x = jax.numpy.ones((1, 8, 1, 8)); "
        "print(*[call.route for call in jax_na.explain(jax_na.na1d, x, x, x, 3)]); "
        "print(dict(main.installation())['native module'])"
    )
    settings = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    options = {"cwd": folder, "env": os.environ | settings, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-S", "-c", code], check=True, **options)
    route, description = result.stdout.splitlines()
    assert route == "xla"
    return description, result.stderr


def configure(folder, **variables):
    """Runs CMake with only the programs in `folder` on PATH."""
    (folder / "make").symlink_to(shutil.which("make"))
    command = [shutil.which("cmake"), "-S", ROOT, "-B", folder / "build"]
    return subprocess.run(
        command, env={"PATH": str(folder), **variables}, capture_output=True, text=True
    )


def test_the_pure_package_says_how_to_get_kernels_when_asked(folder):
    description, warned = first_call(folder)
    assert "pure-Python" in description and "wheel for Linux" in description
    assert "jax_na" not in warned


def test_a_checkout_says_that_it_hides_an_installed_copy(folder):
    (folder / "CMakeLists.txt").touch()
    assert "pip install -e ." in first_call(folder)[0]


def test_a_damaged_module_gives_a_warning(folder):
    (folder / "jax_na" / "_native.so").write_text("not a library")
    assert all("did not load" in text for text in first_call(folder))


@needs_cmake
def test_a_build_without_a_compiler_says_so_then_and_on_the_first_call(folder):
    assert "no C++ compiler was found" in configure(folder).stderr
    subprocess.run(["cmake", "--install", folder / "build", "--prefix", folder], check=True)
    assert all("no C++ compiler was found" in text for text in first_call(folder))


@needs_cmake
@pytest.mark.parametrize("cause", ["a compiler that fails", "CXX"])
def test_a_build_fails_if_kernels_were_to_be_expected(cause, tmp_path):
    if cause == "a compiler that fails":
        (tmp_path / "c++").symlink_to(shutil.which("false"))
    result = configure(tmp_path, **({"CXX": "missing++"} if cause == "CXX" else {}))
    assert result.returncode and "enable_language" in result.stderr


@pytest.mark.parametrize("name", samples.QUICK | samples.THOROUGH)
@pytest.mark.parametrize("capability", ["it needs an NVIDIA GPU", ((9, 0),)])
def test_every_call_has_a_route_that_needs_no_module(name, capability, monkeypatch):
    monkeypatch.setattr(extension, "_load", ModuleNotFoundError)
    monkeypatch.setattr(device, "_present_card", extension.why_not_loaded)
    if not isinstance(capability, str):
        monkeypatch.setattr(device, "why_not_on_gpu", lambda *_: None)
        monkeypatch.setattr(device, "expects_cpu", lambda *_: False)
    monkeypatch.setattr(device, "capabilities", lambda: capability)
    sample = (samples.QUICK | samples.THOROUGH)[name]
    found = jax_na.explain(sample.function, *sample.types())
    routes = {call.route for call in (*found, *found.helpers)}
    assert routes and "fused" not in routes
    if name == "dense, local window":
        assert routes == {"xla" if isinstance(capability, str) else "cudnn"}
