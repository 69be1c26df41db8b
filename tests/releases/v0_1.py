"""What the manual of release 0.1.0, commit 8202e13, shows."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from tests.releases.inputs import EXACT, GRID, INIT, vectors, wave

TESTS = pathlib.Path(__file__).parents[1]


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


def parts():
    q, k, v = vectors(1, 9, 2, 4)
    window, options = (3, 2, 2, False), {"boundary": "truncate", "implementation": None}
    logits = jax_na.neighborhood_logits(q, k, *window, 0.3, rpb=wave(2, 5), **options)
    out = jax_na.neighborhood_apply(jax.nn.softmax(logits), v, *window, **options)
    return logits, out, jax_na.neighbor_indices((9,), *window, boundary="truncate")


def dense():
    x, bias = vectors(2, 6, 2, 4), wave(1, 2, 6, 6)
    options = {"scale": 0.3, "is_causal": True, "local_window_size": (3, 0), "return_lse": True}
    options |= {"query_seq_lengths": np.int32([6, 5]), "key_value_seq_lengths": np.int32([4, 6])}
    with jax_na.use_implementation(implementation="xla"):
        first = jax_na.dot_product_attention(*x, bias, bias < 0.9, **options, **EXACT)
    return first, jax_na.dot_product_attention(*x, return_residual=True, implementation="xla")


def triangle():
    x, mask = vectors(1, 3, 5, 2, 4), wave(1, 3, 5) < 0.7
    options = {"scale": 0.3, "implementation": None} | EXACT
    return jax_na.triangle_attention(*x, wave(1, 1, 2, 5, 5), mask, **options)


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


def convolution():
    x, weight, bias = wave(1, 9, 8), wave(8, 3), wave(8)
    packed = {"initial_state": wave(2, 2, 8), "cu_seqlens": [0, 4, 9]}
    y, pool = jax_na.causal_conv1d(x, weight, bias, activation="silu", **packed)
    options = {"bias": bias, "activation": "silu", "has_initial_state": np.array([True, False])}
    return y, jax_na.causal_conv1d_step(x[0, :2], weight, pool, [1, 0], **options)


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


def weights_from_pytorch():
    natten = dict(np.load(TESTS / "layers/pytorch_layers.npz"))
    qwen = dict(np.load(TESTS / "layers/qwen_layers.npz"))
    first = jax_na.nnx.NeighborhoodAttention(3, 12, (3, 5), rngs=nnx.Rngs(0))
    second = jax_na.nnx.GatedDeltaNet(12, 2, 4, 8, 6, rngs=nnx.Rngs(0))
    first.load_weights(state=natten, prefix="natten", qkv_bias=True)
    second.load_weights(state=qwen, prefix="3_5")
    like = [nnx.to_pure_dict(nnx.state(layer)) for layer in (first, second)]
    return (
        jax_na.linen.NeighborhoodAttention.load_weights(like[0], natten, "natten", qkv_bias=True),
        jax_na.linen.GatedDeltaNet(2, 4, 8, 6).load_weights(like[1], qwen, "3_5"),
    )


PROGRAMS = [
    neighborhood,
    parts,
    dense,
    triangle,
    delta,
    convolution,
    tools,
    attention_functions,
    weights_from_pytorch,
]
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
