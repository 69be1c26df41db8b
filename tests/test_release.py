"""Programs and stored data of release 8202e13 keep working.

To record `release.msgpack`, run this file from a checkout of that release:

    PYTHONPATH=. JAX_PLATFORMS=cpu python path/to/test_release.py
"""

import functools
import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

import jax_na
import jax_na.linen
import jax_na.nnx

HERE = pathlib.Path(__file__).parent
RECORD = HERE / "release.msgpack"
EXACT = {"precision": "highest"}
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def wave(*shape, phase=0.0):
    return np.float32(np.sin(np.arange(np.prod(shape)) ** 1.3 + phase).reshape(shape))


def vectors(*shape):
    return [wave(*shape, phase=n) for n in range(3)]


@program
def neighborhood():
    q, k, v = vectors(1, 6, 7, 2, 4)
    extra = vectors(1, 2, 2, 4)[:2]
    options = {
        "rpb": jax_na.resize_rpb(wave(2, 3, 3), kernel_size=3, method="linear"),
        "boundary": ("truncate", "circular"),
        "key_mask": wave(1, 6, 7) < 0.8,
        "mask": wave(3, 3) < 0.9,
        "bias": wave(2, 3, 3),
        "return_lse": True,
        "implementation": None,
        "grid_axis_names": None,
    }
    found = jax_na.na2d(q, k, v, 3, (2, 1), (2, 1), (True, False), 0.3, *extra, **options, **EXACT)
    dropout = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "return_lse": True}
    first = jax_na.neighborhood_attention(query=q, key=k, value=v, kernel_size=3, **dropout)
    merged = jax_na.merge_attentions(outputs=[found[0], v], lses=[found[1], first[1]])
    line = jax_na.na1d(q[0], k[0], v[0], kernel_size=4, stride=2, dilation=1, is_causal=False)
    return found, merged, line, jax_na.na3d(q[None], k[None], v[None], (1, 3, 3))


@program
def parts():
    q, k, v = vectors(1, 9, 2, 4)
    window, options = (3, 2, 2, False), {"boundary": "truncate", "implementation": None}
    logits = jax_na.neighborhood_logits(q, k, *window, 0.3, rpb=wave(2, 5), **options)
    out = jax_na.neighborhood_apply(jax.nn.softmax(logits), v, *window, **options)
    return logits, out, jax_na.neighbor_indices((9,), *window, boundary="truncate")


@program
def dense():
    x, bias = vectors(2, 6, 2, 4), wave(1, 2, 6, 6)
    options = {"scale": 0.3, "is_causal": True, "local_window_size": (3, 0), "return_lse": True}
    options |= {"query_seq_lengths": np.int32([6, 5]), "key_value_seq_lengths": np.int32([4, 6])}
    with jax_na.use_implementation(implementation="xla"):
        first = jax_na.dot_product_attention(*x, bias, bias < 0.9, **options, **EXACT)
    return first, jax_na.dot_product_attention(*x, return_residual=True, implementation="xla")


@program
def triangle():
    x, mask = vectors(1, 3, 5, 2, 4), wave(1, 3, 5) < 0.7
    options = {"scale": 0.3, "implementation": None} | EXACT
    return jax_na.triangle_attention(*x, wave(1, 1, 2, 5, 5), mask, **options)


@program
def delta():
    q, k, v = vectors(1, 9, 2, 8)
    tokens = jax_na.l2norm(q, eps=1e-3), k, v, -np.abs(q[..., 0]), np.abs(k[..., 0])
    options = {"scale": 0.3, "qk_l2norm": True, "implementation": None}
    packed = {"initial_state": wave(2, 2, 8, 8), "cu_seqlens": [0, 4, 9], "batch_invariant": True}
    out, pool = jax_na.gated_delta_rule(*tokens, **packed, **options)
    token, fresh = (x[0, :3] for x in tokens), np.array([True, True, False])
    step = jax_na.gated_delta_rule_step(
        *token, pool, [1, -1, 0], has_initial_state=fresh, **options
    )
    return out, step


@program
def convolution():
    x, weight, bias = wave(1, 9, 8), wave(8, 3), wave(8)
    packed = {"initial_state": wave(2, 2, 8), "cu_seqlens": [0, 4, 9]}
    y, pool = jax_na.causal_conv1d(x, weight, bias, activation="silu", **packed)
    options = {"bias": bias, "activation": "silu", "has_initial_state": np.array([True, False])}
    return y, jax_na.causal_conv1d_step(x[0, :2], weight, pool, [1, 0], **options)


@program
def tools():
    def attend(x, size):
        return jax_na.na1d(x, x, x, size, implementation="xla", **EXACT)

    x = wave(1, 5, 1, 4)
    explanation, comparison = jax_na.explain(attend, x, size=3), jax_na.compare(attend, x, size=3)
    (call,), error = explanation, comparison.errors[0]
    assert (len(explanation), explanation.calls, explanation.helpers) == (1, (call,), ())
    assert (call.operation, call.route, call.named) == ("na1d", "xla", True)
    assert (call.dtype, call.refusals, call.is_helper) == (jnp.float32, {}, False)
    assert call.arguments.startswith("float32[1,5,1,4]")
    assert comparison.ok and comparison.calls["xla"] == 1 and "cudnn" in comparison.refusals
    assert error.ok and error.array == "output" and error.route in ("fused", "xla")
    assert max(error.overall, error.worst) < 1e-5
    policy = jax.checkpoint_policies.save_only_these_names(jax_na.RESIDUAL_NAME)
    step = jax.grad(jax.checkpoint(lambda x: (attend(x, 3) ** 2).sum(), policy=policy))
    return jax.export.export(jax.jit(step), disabled_checks=jax_na.export_checks())(x).call(x)


@program
def attention_functions():
    x, bias = vectors(1, 5, 2, 4), wave(1, 2, 5, 5)
    given = (
        *x,
        bias,
        bias < 0.9,
        False,
        jax.random.key(0),
        0.25,
        False,
        jnp.float32,
        "highest",
        None,
    )
    options = {"is_causal": True, "scale": 0.3, "local_window_size": 2, "implementation": None}
    options |= {"qk_attn_weights_einsum": None, "attn_weights_value_einsum": None}
    return [module.attention_fn(*given, **options) for module in (jax_na.nnx, jax_na.linen)]


@program
def weights_from_pytorch():
    natten = dict(np.load(HERE / "layers/pytorch_layers.npz"))
    qwen = dict(np.load(HERE / "layers/qwen_layers.npz"))
    first = jax_na.nnx.NeighborhoodAttention(3, 12, (3, 5), rngs=nnx.Rngs(0))
    second = jax_na.nnx.GatedDeltaNet(12, 2, 4, 8, 6, rngs=nnx.Rngs(0))
    first.load_weights(state=natten, prefix="natten", qkv_bias=True)
    second.load_weights(state=qwen, prefix="3_5")
    like = [nnx.to_pure_dict(nnx.state(layer)) for layer in (first, second)]
    return (
        jax_na.linen.NeighborhoodAttention.load_weights(like[0], natten, "natten", qkv_bias=True),
        jax_na.linen.GatedDeltaNet(2, 4, 8, 6).load_weights(like[1], qwen, "3_5"),
    )


INIT = jax.nn.initializers.normal(0.3)
COMMON = {"dtype": jnp.float32, "param_dtype": jnp.float32, "kernel_init": INIT} | EXACT
GRID = wave(1, 5, 5, 8)
# The options of each layer, its input, and the options of a call.
LAYERS = {
    "NeighborhoodAttention": (
        {"num_heads": 2, "kernel_size": (3, 3), "stride": 1, "dilation": (2, 1), "is_causal": False}
        | {"boundary": "truncate", "qkv_features": 12, "out_features": 6, "num_kv_heads": 1}
        | {"use_rpb": True, "use_bias": True, "dropout_rate": 0.1, "attention_dropout_rate": 0.1}
        | {"pad_input": True, "scale": 0.3, "out_kernel_init": INIT, "bias_init": INIT}
        | {"rpb_init": INIT},
        GRID,
        {"key_mask": GRID[..., 0] < 0.9, "mask": wave(3, 3) < 0.9, "bias": wave(3, 3)}
        | {"deterministic": True},
    ),
    "TriangleAttention": (
        {"num_heads": 2, "head_dim": 3, "node": "ending", "bias_orientation": "alphafold3"}
        | {"epsilon": 1e-3, "out_kernel_init": INIT},
        GRID,
        {"mask": GRID[..., 0] < 0.9},
    ),
    "GatedDeltaNet": (
        {"num_key_heads": 1, "num_value_heads": 2, "key_dim": 8, "value_dim": 4, "conv_width": 3}
        | {"epsilon": 1e-3, "batch_invariant": False},
        GRID[:, 0],
        {"cu_seqlens": [0, 2, 5]},
    ),
}


def layer_with(library, name, params=None):
    """The layer, ready to call, and its parameters. Without `params` they are new."""
    options, x, call = LAYERS[name]
    make = functools.partial(getattr(getattr(jax_na, library), name), implementation=None, **COMMON)
    if library == "linen":
        layer = make(**options)
        new = jax.jit(lambda: layer.init(jax.random.key(0), x, **call))
        like = new() if params is None else jax.eval_shape(new)
    else:
        layer = make(in_features=8, **options, rngs=nnx.Rngs(0))
        like = nnx.to_pure_dict(state := nnx.state(layer, nnx.Param))
    params = like if params is None else params
    assert jax.tree.map(np.shape, params) == jax.tree.map(lambda a: a.shape, like)
    if library == "linen":
        return layer.bind(params), params
    nnx.replace_by_pure_dict(state, params)
    nnx.update(layer, state)
    return layer, params


def output_of(layer, name):
    return layer(LAYERS[name][1], **LAYERS[name][2])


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
                    if hasattr(x, method):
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


@pytest.fixture(scope="module")
def recorded():
    return serialization.msgpack_restore(RECORD.read_bytes())


@pytest.fixture(autouse=True)
def _in_full_float32():
    # Flax's own layers promote ranks.
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def test_arguments_keep_their_names_positions_and_defaults(recorded):
    present = dict(public_callables())
    for path, released in recorded["arguments"].items():
        assert released.items() <= arguments(present[path]).items(), path


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, recorded):
    assert_same(PROGRAMS[name](), recorded["programs"][name])


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("name", LAYERS)
def test_checkpoint_and_cache(name, library, recorded):
    saved = recorded[library][name]
    layer, _ = layer_with(library, name, saved["params"])
    assert_same(output_of(layer, name), saved["output"])
    if name == "GatedDeltaNet":
        cache = serialization.from_state_dict(layer.init_cache(3), saved["cache"])
        assert type(cache) is jax_na.GatedDeltaCache
        assert_same(prefilled(layer), leaves(cache))
        assert_same(decoded(layer, cache), saved["decoded"])


def record():
    found = {
        "arguments": {path: arguments(function) for path, function in public_callables()},
        "programs": {name: leaves(run()) for name, run in PROGRAMS.items()},
    }
    for library in ("nnx", "linen"):
        for name in LAYERS:
            layer, params = layer_with(library, name)
            saved = {"params": params, "output": leaves(output_of(layer, name))}
            if name == "GatedDeltaNet":
                cache = prefilled(layer)
                saved["cache"] = serialization.to_state_dict(cache)
                saved["decoded"] = leaves(decoded(layer, cache))
            found.setdefault(library, {})[name] = saved
    RECORD.write_bytes(serialization.msgpack_serialize(found))


if __name__ == "__main__":
    record()
