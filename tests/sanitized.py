"""A pytest plugin that swaps in the native module that `make sanitize` has built."""

import importlib.util
import pathlib
import sys

(path,) = pathlib.Path(__file__).parents[1].glob(".build/sanitized/jax_na/_native*.so")
assert b"__asan_report" in path.read_bytes(), f"{path} has no sanitizer"
assert "jax_na" not in sys.modules
spec = importlib.util.spec_from_file_location("jax_na._native", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
