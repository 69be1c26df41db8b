"""What the manual of release 0.2.0, commit 24899fd, adds."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from tests.releases.inputs import EXACT, GRID, INIT, vectors, wave

DOCUMENTS = np.int32([[0, 0, 0, 1, 1, 1, 1, 0, 0]])


def neighborhood():
    (q, k, v), extra = vectors(1, 6, 7, 2, 8), vectors(1, 2, 2, 8)[:2]
    options = {"logits_soft_cap": 2.0, "sinks": wave(2), "rpb": wave(2, 5, 5)} | EXACT
    qkv = np.concatenate([jax_na.axial_rope(q, base=50, fraction=0.5, offset=(2, 0)), k, v], -2)
    hidden = {"additional_key_mask": np.array([[True, False]]), "num_kv_heads": 2}
    packed = jax_na.packed_neighborhood_attention(
        qkv, 3, 1, 1, False, 0.3, *extra, **hidden, **options
    )
    return packed, jax_na.na2d(q, k, v, (40, 30), is_causal=(True, False), boundary="truncate")


def other_grids():
    q, k, v = vectors(2, 6, 4, 2, 4)
    dropout = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    frames = {"is_causal": (True, False), "query_offset": (np.int32([4, 1]), 0)}
    return (
        jax_na.na2d(q[:, :2, :3], k, v, 3, query_offset=(3, 1), **dropout),
        jax_na.na2d(q[:, :2], k, v, 3, rpb=wave(2, 5, 5), **frames, **dropout),
        jax_na.na2d(q, k[:, :3, :2], v[:, :3, :2], 2, queries_per_key=2, **dropout),
    )


def dense():
    q, k, v = vectors(1, 9, 2, 4)
    options = {"is_causal": True, "logits_soft_cap": 2.0, "sinks": wave(2)} | EXACT
    dropout = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    ids = {"segment_ids": DOCUMENTS[:, 4:], "key_segment_ids": DOCUMENTS}
    window = {"query_offset": np.int32([3]), "local_window_size": (jnp.int32(2), -1)}
    return (
        jax_na.dot_product_attention(q[:, 4:], k, v, query_offset=4, **ids, **options, **dropout),
        jax_na.dot_product_attention(q[:, :2], k, v, **window, **options),
        jax_na.nnx.attention_fn(
            q, k, v, segment_ids=DOCUMENTS, fast_dropout=True, **options, **dropout
        ),
    )


def delta():
    q, k, v = vectors(1, 9, 2, 8)
    tokens = q, k, v, -np.abs(q), np.abs(k[..., 0])
    out, state = jax_na.gated_delta_rule(*tokens, segment_ids=DOCUMENTS, qk_l2norm=True)
    draft, pool = (x[:, :3] for x in tokens), jnp.concatenate([state] * 3)
    return out, jax_na.gated_delta_rule_step(
        *draft, pool, [[1, -1, 2]], initial_slots=[0], qk_l2norm=True
    )


def convolution():
    x, weight = wave(1, 9, 8), wave(8, 3)
    y, state = jax_na.causal_conv1d(x, weight, segment_ids=DOCUMENTS)
    pool = jnp.concatenate([state] * 3)
    return y, jax_na.causal_conv1d_step(x[:, :3], weight, pool, [[1, 1, 2]], initial_slots=[0])


def padded_prompts():
    layer = jax_na.nnx.GatedDeltaNet(8, 1, 2, 8, 4, kernel_init=INIT, **EXACT, rngs=nnx.Rngs(0))
    y, cache = layer.prefill(GRID[0, :2], layer.init_cache(4), [0, 1], lengths=[5, 2])
    return y, layer.decode(GRID[0, 2:4, :2], cache, [[2, 2], [3, -1]], initial_slots=[0, 1])


def rope(query, key, offset=0):
    return jax_na.axial_rope(query, offset=offset), jax_na.axial_rope(key, offset=offset)


PROGRAMS = [neighborhood, other_grids, dense, delta, convolution, padded_prompts]
# The options of each layer, its input, and the options of a call.
LAYERS = {
    "NeighborhoodAttention": (
        {"num_heads": 2, "kernel_size": (3, 3), "is_causal": (True, False), "decode": True}
        | {"use_sinks": True, "sinks_init": INIT, "logits_soft_cap": 2.0, "normalize_qk": True}
        | {"qk_transform": rope, "context_features": 6, "rpb_init": INIT},
        GRID,
        {"context": wave(1, 3, 6), "context_mask": np.array([[True, False, True]])},
    ),
    "GatedDeltaNet": (
        {"num_key_heads": 2, "num_value_heads": 2, "key_dim": 8, "value_dim": 8, "variant": "kimi"}
        # This was the default. The changelog's upgrade step names it.
        | {"allow_negative_eigenvalues": True, "epsilon": 1e-6},
        GRID[:, 0],
        {"segment_ids": DOCUMENTS[:, :5]},
    ),
}
