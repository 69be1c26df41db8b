"""Imports run one way."""

import ast
import graphlib
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("jax_na/**/*.py")
}
# Each may import those before it.
PACKAGES = ["_arrays", "_runtime", "_transform", "_attention", "_delta", "_ops", "_layers"]
PACKAGES += ["_tools", "nnx", "linen"]
# The same inside the engine.
ENGINE = [
    "softmax",
    "float16",
    "dropout",
    "functions",
    "score",
    "scale",
    "results",
    "parts",
    "sinks",
    "row_sums",
    "patterns",
    "function_terms",
    "placed",
    "zigzag",
    "ring",
    "machine",
    "backend",
]
ENGINE += ["native", "backends", "routing", "engine", "unfused", "paged"]
SHARED_BY_FRONTS = {"score_arguments", "grid_arguments", "function_arguments", "block_mask"}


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


def parts_below(package, modules):
    """The first names after `package`, in those modules that lie inside it."""
    prefix = f"{package}."
    return {name.removeprefix(prefix).split(".")[0] for name in modules if name.startswith(prefix)}


@pytest.mark.parametrize(
    ("package", "order"), [("jax_na", PACKAGES), ("jax_na._attention", ENGINE)]
)
def test_parts_import_only_those_below_them(package, order):
    assert parts_below(package, MODULES) - {"__main__"} == set(order)
    for module in MODULES.keys() - {"jax_na.__main__"}:
        for own in parts_below(package, [module]):
            allowed = order[: order.index(own) + 1]
            assert parts_below(package, imports(module)) <= set(allowed), module


def test_no_backend_imports_another():
    for module in MODULES:
        if own := parts_below("jax_na._attention.backends", [module]):
            assert parts_below("jax_na._attention.backends", imports(module)) <= own, module


@pytest.mark.parametrize("front", ["neighborhood", "dense", "triangle", "block_sparse", "indexed"])
def test_a_front_knows_no_other_front_and_no_backend(front):
    own = {name for name in MODULES if name.startswith(f"jax_na._ops.{front}")}
    for module in own:
        found = imports(module)
        assert parts_below("jax_na._ops", found - own) <= SHARED_BY_FRONTS
        assert not parts_below("jax_na._attention", found) & {"backends", "native", "routing"}


def test_transformations_and_the_runtime_name_no_operand():
    names = {"query", "key", "value", "scale", "rpb", "bias", "mask", "state", "heads", "kv_heads"}
    for path in [*ROOT.glob("jax_na/_transform/*.py"), *ROOT.glob("jax_na/_runtime/*.py")]:
        nodes = ast.walk(ast.parse(path.read_text()))
        assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & names, path


def test_kernels_include_no_xla_or_python_header():
    for path in ROOT.glob("csrc/**/*.*"):
        assert not re.search(r'#include [<"](xla|nanobind|Python)', path.read_text()), path
