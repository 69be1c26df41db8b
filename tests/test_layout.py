"""Imports run one way."""

import ast
import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("jax_na/**/*.py")
}
# Each may import those before it.
PACKAGES = ["_core", "_cudnn", "_neighborhood", "_dense", "_triangle", "_delta", "nnx", "linen"]


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in inner}
    return found & MODULES.keys()


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_packages_import_only_those_below_them():
    for module in MODULES.keys() - {"jax_na", "jax_na.__main__"}:
        allowed = set(PACKAGES[: PACKAGES.index(module.split(".")[1]) + 1])
        assert {f"{name}.".split(".")[1] for name in imports(module)} <= allowed, module


def test_kernels_include_no_xla_or_python_header():
    for path in ROOT.glob("csrc/**/*.*"):
        assert not re.search(r'#include [<"](xla|nanobind|Python)', path.read_text()), path
