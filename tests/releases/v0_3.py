"""What the manual of release 0.3.0 adds."""

import jax.numpy as jnp
import numpy as np

import jax_na
from tests.releases.inputs import EXACT, GRID, INIT, vectors, wave


def functions():
    (q, k, v), slopes = vectors(1, 9, 2, 4), jnp.array([0.5, 0.25])

    def prefix(b, h, q, k):
        return (k < 3) | (k <= q)

    def alibi(score, b, h, q, k):
        return score - slopes[h] * jnp.abs(q - k).astype(score.dtype)

    def checkers(b, h, q, k):
        return (q[0] + q[1] + k[0] + k[1]) % 2 == 0

    blocks = jax_na.create_block_mask(prefix, None, None, 9, 9)
    key_mask = np.arange(9)[None] != 4
    return (
        jax_na.dot_product_attention(q, k, v, mask_mod=prefix, score_mod=alibi, **EXACT),
        jax_na.dot_product_attention(q, k, v, block_mask=blocks, key_mask=key_mask, **EXACT),
        jax_na.na2d(*vectors(1, 4, 5, 2, 4), 3, mask_mod=checkers, **EXACT),
    )


def lists():
    blocks = np.int32([[[[0, 3], [1, -1], [2, 2], [0, 1]]]])
    neighbors = np.int32([[[0, 4], [1, -1], [2, 2], [3, 0], [9, 1]]])
    return (
        jax_na.block_sparse_attention(*vectors(1, 4, 5, 2, 4), blocks, block_size=(2, 3), **EXACT),
        jax_na.indexed_attention(*vectors(1, 5, 2, 4), neighbors, bias=wave(2, 2), **EXACT),
    )


def pages():
    q, k, v = vectors(1, 20, 2, 16)
    where = {"page_table": np.int32([[2, 0], [1, 3]]), "lengths": np.int32([17, 2])}
    where["cu_seqlens"] = np.int32([0, 17, 19])
    pool = jnp.zeros((4, 16, 2, 16), jnp.float8_e4m3fn)
    keys, values = (jax_na.write_pages(pool, x, **where, scale=0.5) for x in (k, v))
    return (
        keys.astype(jnp.float32),
        jax_na.paged_attention(q, keys, values, **where, key_scale=0.5, value_scale=0.5, **EXACT),
        jax_na.paged_attention(q, keys, None, **where, value_dim=8, **EXACT),
    )


def windows():
    q, k, v = vectors(2, 6, 4, 2, 4)
    return (
        jax_na.na2d(q, k, v, 3, grid_lengths=np.int32([[6, 3], [4, 4]]), **EXACT),
        jax_na.na2d(q, k, v, (4, 3), (2, 1), is_causal=("block", False), **EXACT),
        jax_na.na2d(q, k, v, 2, 2, boundary="truncate", block_offset=1, **EXACT),
    )


def rotations():
    x, angles = wave(1, 3, 4, 2, 8), jax_na.axial_angles((3, 4), (1, 2), base=50)
    return jax_na.rope(x, angles, interleaved=False), jax_na.axial_rope(x, pairs=(1, 2))


PROGRAMS = [functions, lists, pages, windows, rotations]
# The options of each layer, its input, and the options of a call.
LAYERS = {
    "NeighborhoodAttention": (
        {"num_heads": 2, "kernel_size": (2, 3), "is_causal": (True, False), "decode": True}
        | {"rolling_cache": True, "keep_first": 1, "normalize_qk": "rms", "rpb_init": INIT},
        GRID,
        {},
    )
}
