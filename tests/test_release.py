"""Programs and stored data of every release keep working.

To record a module of `releases`, run this file with that release's package first on the path:

    PYTHONPATH=path/to/release:. JAX_PLATFORMS=cpu python tests/test_release.py v0_2
"""

import functools
import inspect
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

import jax_na
import jax_na.linen
import jax_na.nnx
from tests.releases import v0_1, v0_2, v0_3
from tests.releases.inputs import EXACT, GRID, INIT

RELEASES = {"v0_1": v0_1, "v0_2": v0_2, "v0_3": v0_3}
COMMON = {"dtype": jnp.float32, "param_dtype": jnp.float32, "kernel_init": INIT} | EXACT
# The changelog has an upgrade step for each of these.
NEW_DEFAULTS = {f"jax_na.{x}.GatedDeltaNet.__init__": {"epsilon"} for x in ("nnx", "linen")}


class Layer:
    """A layer of either library. Its variables come from a checkpoint, or else are new."""

    def __init__(self, release, library, name, saved=None):
        options, x, self.options = RELEASES[release].LAYERS[name]
        make = getattr(getattr(jax_na, library), name)
        make = functools.partial(make, **options, implementation=None, **COMMON)
        self.input, self.decodes = x, options.get("decode", False)
        if library == "linen":
            self.module = make()
            new = jax.jit(lambda: self.module.init(jax.random.key(0), x, **self.options))
            like = new() if saved is None else jax.eval_shape(new)
        else:
            self.module = make(in_features=8, rngs=nnx.Rngs(0))
            if self.decodes:
                self.module.init_cache(x.shape)
            like = nnx.to_pure_dict(self._state())
        self.variables = like if saved is None else saved
        assert jax.tree.map(np.shape, self.variables) == jax.tree.map(lambda a: a.shape, like)

    def _state(self):
        return nnx.state(self.module, (nnx.Param, nnx.Cache))

    def bound(self):
        if isinstance(self.module, linen.Module):
            return self.module.bind(self.variables, mutable="cache")
        state = self._state()
        nnx.replace_by_pure_dict(state, jax.tree.map(jnp.asarray, self.variables))
        nnx.update(self.module, state)
        return self.module

    def output(self):
        """A layer that decodes goes on from the two frames in its cache."""
        return self.bound()(self.input[:, 2:] if self.decodes else self.input, **self.options)

    def fill_cache(self):
        (layer := self.bound())(self.input[:, :2], **self.options)
        is_linen = isinstance(layer, linen.Module)
        self.variables = jax.device_get(
            layer.variables if is_linen else nnx.to_pure_dict(self._state())
        )


def prefilled(layer):
    options = {"has_initial_state": np.array([False, False]), "cu_seqlens": [0, 2, 5]}
    return layer.prefill(GRID[:, 0], layer.init_cache(slots=3), [2, 0], **options)[1]


def decoded(layer, cache):
    return layer.decode(GRID[0, 1, :2], cache, [0, 2], has_initial_state=np.array([True, True]))


def public_callables():
    for module in (jax_na, jax_na.nnx, jax_na.linen):
        for name in module.__all__:
            x, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(x):
                yield path, x
            elif isinstance(x, type) and issubclass(x, nnx.Module | linen.Module):
                for method in ("__init__", "__call__", "init_cache", "prefill", "decode"):
                    if callable(getattr(x, method, None)):
                        yield f"{path}.{method}", getattr(x, method)


def arguments(function):
    """{name: "its position, if it has one, and its default"}."""
    found = {}
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        is_plain = isinstance(p.default, int | float | str | None) or p.default is p.empty
        if p.name not in ("parent", "name"):  # Flax's own
            found[p.name] = f"{p.kind == p.KEYWORD_ONLY or place} {p.default if is_plain else ''}"
    return found


def leaves(tree):
    return [np.asarray(x) for x in jax.tree.leaves(tree)]


def assert_same(found, recorded):
    for got, want in zip(leaves(found), recorded, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def record_of(release):
    return pathlib.Path(RELEASES[release].__file__).with_suffix(".msgpack")


@functools.cache
def recorded(release):
    return serialization.msgpack_restore(record_of(release).read_bytes())


@pytest.fixture(autouse=True)
def _in_full_float32():
    # Flax's own layers promote ranks.
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("release", RELEASES)
def test_arguments_keep_their_names_positions_and_defaults(release):
    present = dict(public_callables())
    for path, released in recorded(release)["arguments"].items():
        found = arguments(present[path])
        parameters = inspect.signature(present[path]).parameters
        for name, was in released.items():
            if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                continue  # which has neither a position nor a default
            kept = slice(1 if name in NEW_DEFAULTS.get(path, ()) else None)
            assert found[name].split()[kept] == was.split()[kept], (path, name)


@pytest.mark.parametrize(
    ("release", "program"), [(name, x) for name in RELEASES for x in RELEASES[name].PROGRAMS]
)
def test_program(release, program):
    assert_same(program(), recorded(release)["programs"][program.__name__])


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize(
    ("release", "name"), [(name, x) for name in RELEASES for x in RELEASES[name].LAYERS]
)
def test_checkpoint_and_cache(release, name, library):
    saved = recorded(release)[library][name]
    layer = Layer(release, library, name, saved["params"])
    assert_same(layer.output(), saved["output"])
    if name == "GatedDeltaNet":
        cache = serialization.from_state_dict(layer.bound().init_cache(3), saved["cache"])
        assert type(cache) is jax_na.GatedDeltaCache
        assert_same(prefilled(layer.bound()), leaves(cache))
        assert_same(decoded(layer.bound(), cache), saved["decoded"])


def record(release):
    found = {
        "arguments": {path: arguments(function) for path, function in public_callables()},
        "programs": {run.__name__: leaves(run()) for run in RELEASES[release].PROGRAMS},
    }
    for library in ("nnx", "linen"):
        for name in RELEASES[release].LAYERS:
            layer = Layer(release, library, name)
            if layer.decodes:
                layer.fill_cache()
            saved = {"params": layer.variables, "output": leaves(layer.output())}
            if name == "GatedDeltaNet":
                cache = prefilled(layer.bound())
                saved["cache"] = serialization.to_state_dict(cache)
                saved["decoded"] = leaves(decoded(layer.bound(), cache))
            found.setdefault(library, {})[name] = saved
    record_of(release).write_bytes(serialization.msgpack_serialize(found))


if __name__ == "__main__":
    record(sys.argv[1])
