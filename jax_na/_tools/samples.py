"""The calls that `python -m jax_na` checks and times."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.machine import force_kernel
from jax_na._delta.api import gated_delta_rule, gated_delta_rule_step
from jax_na._delta.conv.api import causal_conv1d, causal_conv1d_step
from jax_na._delta.norm import l2norm
from jax_na._layers import query_key_norm
from jax_na._ops.block_sparse import block_sparse_attention
from jax_na._ops.dense import dot_product_attention
from jax_na._ops.indexed import indexed_attention
from jax_na._ops.neighborhood import neighborhood_attention, packed_neighborhood_attention
from jax_na._ops.paged import paged_attention
from jax_na._ops.rope import rope
from jax_na._ops.triangle import triangle_attention
from jax_na._ops.unfused import neighborhood_apply, neighborhood_logits

Array = jax.Array
Shape = tuple[int, ...]


def as_in_a_trained_model(query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    """Gives normal NumPy arrays `[batch, ..., heads, dim]` the traits of a language model's.

    Keys and values get a large common part and a huge channel. The first key gets most of the
    weight of the queries that see it.
    """
    draw = np.random.default_rng(1).standard_normal
    direction = np.sign(draw(query.shape[-1]))
    query, key, value = query + direction, key.copy(), value + 3 * draw(value.shape[-2:])
    key[(slice(None), *[0] * (key.ndim - 3))] += 5 * direction / np.sqrt(direction.size)
    key += 30 * draw(key.shape[-2:])
    for x, factor in ((query, 1 / 8), (key, 8), (value, 8)):
        x[..., -1] *= factor
    return query, key, value


class Sample(NamedTuple):
    """A function of query, key and value, and then of float32 arrays."""

    function: Callable[..., Any]
    vectors: Shape
    others: tuple[Shape, ...] = ()
    dtype: Any = jnp.bfloat16
    is_trained: bool = False  # see `as_in_a_trained_model`

    def types(self) -> list[jax.ShapeDtypeStruct]:
        others = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in self.others]
        return [jax.ShapeDtypeStruct(self.vectors, self.dtype)] * 3 + others

    def arrays(self) -> list[Array]:
        draw = np.random.default_rng(0).standard_normal
        drawn = [draw(x.shape, np.float32) for x in self.types()]
        if self.is_trained:
            drawn[:3] = as_in_a_trained_model(*drawn[:3])
        return [
            jnp.asarray(x.astype(like.dtype)) for x, like in zip(drawn, self.types(), strict=True)
        ]


def _neighborhood(vectors: Shape, window: Shape, has_rpb: bool = True, **options: Any) -> Sample:
    def call(query: Array, key: Array, value: Array, rpb: Array | None = None) -> Any:
        return neighborhood_attention(query, key, value, window, rpb=rpb, **options)

    rpb = vectors[-2], *(2 * size - 1 for size in window)
    return Sample(call, vectors, (rpb,) * has_rpb, is_trained=True)


def _dense(vectors: Shape, has_bias: bool = False, **options: Any) -> Sample:
    _, length, heads, _ = vectors
    bias = 1, heads, length, length
    call = functools.partial(dot_product_attention, **options)
    # A soft cap would flatten the large logits that a common part of the keys gives.
    return Sample(call, vectors, (bias,) * has_bias, is_trained="logits_soft_cap" not in options)


def _triangle(vectors: Shape, mask: Any = None) -> Sample:
    batch, _, tokens, heads, _ = vectors
    call = functools.partial(triangle_attention, mask=mask)
    return Sample(call, vectors, ((batch, 1, heads, tokens, tokens),), is_trained=True)


def _gates(g: Array, beta: Array) -> tuple[Array, Array]:
    return -jax.nn.softplus(g) / 8, jax.nn.sigmoid(beta)


def _delta(vectors: Shape, gates_channels: bool = False, **options: Any) -> Sample:
    def call(query: Array, key: Array, value: Array, *gates: Array) -> Any:
        return gated_delta_rule(query, key, value, *_gates(*gates), qk_l2norm=True, **options)

    return Sample(call, vectors, (vectors if gates_channels else vectors[:-1], vectors[:-1]))


def _masked(query: Array, key: Array, value: Array, bias: Array, hidden: Array) -> Any:
    options: Any = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    return neighborhood_attention(query, key, value, 3, bias=bias, key_mask=hidden < 1, **options)


def _with_registers(query: Array, key: Array, value: Array) -> Any:
    qkv = jnp.concatenate([query, key, value], -2)
    return packed_neighborhood_attention(
        qkv, 5, additional_keys=query[:, 0, :4], additional_values=key[:, 1, :4]
    )


def _upsampling(query: Array, key: Array, value: Array, rpb: Array) -> Any:
    coarse = key[:, ::4, ::4], value[:, ::4, ::4]
    return neighborhood_attention(query, *coarse, 3, queries_per_key=4, rpb=rpb)


def _mixed_sizes(query: Array, key: Array, value: Array, rpb: Array) -> Any:
    lengths = jnp.array([[26, 35], [13, 21]])
    return neighborhood_attention(query, key, value, 5, rpb=rpb, grid_lengths=lengths)


def _atoms(query: Array, key: Array, value: Array, bias: Array) -> Any:
    return neighborhood_attention(query, key, value, 32, stride=8, bias=bias)


def _points(query: Array, key: Array, value: Array, bias: Array) -> Any:
    lists = np.random.default_rng(0).integers(-9, 150, (2, 150, 12))
    return indexed_attention(query, key, value, jnp.asarray(lists), bias=bias)


def _mesh(query: Array, key: Array, value: Array) -> Any:
    lists = (np.arange(600)[:, None] + np.arange(0, 200, 2)) % 600
    return indexed_attention(query, key, value, lists[None])


def _tangent(*vectors: Array) -> Any:
    call = functools.partial(neighborhood_attention, kernel_size=5)
    out, tangent = jax.jvp(call, vectors, vectors[::-1])
    return out, jax.lax.stop_gradient(tangent)


def _unfused(query: Array, key: Array, value: Array) -> Any:
    return neighborhood_apply(neighborhood_logits(query, key, 3), value, 3)


def _in_one_pass(query: Array, key: Array, value: Array) -> Any:
    with force_kernel("one pass"):  # which only a much larger call would choose
        return dot_product_attention(query, key, value, is_causal=True)


def _documents(query: Array, key: Array, value: Array, sinks: Array) -> Any:
    ids = jnp.indices(query.shape[:2])[1] // 90
    return dot_product_attention(
        query, key[:, :, :1], value[:, :, :1], is_causal=True, segment_ids=ids, sinks=sinks
    )


def _cache(query: Array, key: Array, value: Array) -> Any:
    offsets = jnp.array([5, 2000])
    return dot_product_attention(query[:, :2], key, value, is_causal=True, query_offset=offsets)


def _dropout(query: Array, key: Array, value: Array, bias: Array, hidden: Array) -> Any:
    return dot_product_attention(
        query, key, value, bias, hidden < 1, dropout_rate=0.1, dropout_rng=jax.random.key(0)
    )


def _functions(query: Array, key: Array, value: Array, table: Array, gates: Array) -> Any:
    def score_mod(s: Array, b: Array, h: Array, q: Array, k: Array) -> Array:
        return s * jax.nn.sigmoid(gates[b, k]) + table[h, q % 8, k % 16]

    return dot_product_attention(
        query, key, value, mask_mod=lambda b, h, q, k: (k <= q) | (k < 70), score_mod=score_mod
    )


def _buckets(query: Array, key: Array, value: Array, table: Array) -> Any:
    return dot_product_attention(
        query, key, value, score_mod=lambda s, b, h, q, k: s + table[h, jnp.clip(k - q + 8, 0, 15)]
    )


def _cubes(query: Array, key: Array, value: Array) -> Any:
    lists = np.random.default_rng(0).integers(0, 12, (1, 2, 12, 3))
    return block_sparse_attention(query, key, value, lists, 4)


def _combined(query: Array, key: Array, value: Array, hidden: Array) -> Any:
    ids = jnp.indices(query.shape[:2])[1] // 90
    call = functools.partial(
        dot_product_attention, mask=hidden < 1, segment_ids=ids, logits_soft_cap=5.0
    )
    out, tangent = jax.jvp(call, (query, key, value), (value, query, key))
    return out, jax.lax.stop_gradient(tangent)


def _large_window(query: Array, key: Array, value: Array, hidden: Array) -> Any:
    call = functools.partial(
        neighborhood_attention, kernel_size=15, key_mask=hidden < 1, logits_soft_cap=5.0
    )
    with force_kernel("flash"):
        out, tangent = jax.jvp(call, (query, key, value), (value, query, key))
    return out, jax.lax.stop_gradient(tangent)


def _paged(dim: int, queries: int = 1, is_float8: bool = False, **options: Any) -> Sample:
    def call(*vectors: Array) -> Any:
        query, *tokens = jax.lax.stop_gradient(vectors)  # pages are for inference
        keys, values = (x[:, :, :1].reshape(-1, 16, 1, dim) for x in tokens)
        if is_float8:
            keys, values = (x.astype(jnp.float8_e4m3fn) for x in (keys, values))
        table, lengths = jnp.arange(len(keys))[::-1].reshape(3, -1), jnp.array([640, 100, 333])
        pools = keys, None if "value_dim" in options else values
        return paged_attention(query[:, :queries], *pools, table, lengths, **options)

    return Sample(call, (3, 640, 4, dim))


def _normed(query: Array, key: Array, value: Array, scales: Array) -> Any:
    """What a layer does between its projection and attention."""
    qkv, angles = jnp.concatenate([query, key, value], -2), jnp.arange(8.0).reshape(1, 1, 1, 8)
    norms = [query_key_norm.Norm(scale, 1e-6, True) for scale in scales]
    if (
        found := query_key_norm.on_projection(qkv, key.shape[-2], norms, angles, False)
    ) is not None:
        return found
    normed = (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6) for x in (query, key))
    scaled = (x * scale[None, None, None] for x, scale in zip(normed, scales, strict=True))
    rotated = (rope(x, angles, interleaved=False) for x in scaled)
    return jnp.concatenate([*rotated, value], -2, dtype=qkv.dtype)


def _delta_step(**options: Any) -> Sample:
    def call(query: Array, key: Array, value: Array, g: Array, beta: Array, pool: Array) -> Any:
        given = query, key, value, *_gates(g, beta), pool, jnp.array([2, -1, 0])
        return gated_delta_rule_step(*given, qk_l2norm=True, **options)

    return Sample(call, (3, 2, 128), ((3, 2), (3, 2), (4, 2, 128, 128)))


def _convolution(x: Array, state: Array, _: Array, weight: Array) -> Any:
    weight = weight.astype(x.dtype)
    return causal_conv1d(l2norm(x), weight, activation="silu", initial_state=state[:, :3])


def _convolution_step(x: Array, pool: Array, _: Array, weight: Array) -> Any:
    slots = jnp.array([2, -1, 0])
    return causal_conv1d_step(x[0], weight.astype(x.dtype), pool, slots, activation="silu")


QUICK = {
    "neighborhood, with an rpb": _neighborhood((2, 13, 18, 2, 32), (5, 5)),
    "dense, causal with a bias": _dense((2, 75, 2, 32), True, is_causal=True),
    "dense, local window": _dense((2, 75, 2, 32), local_window_size=(9, 0)),
    "triangle": _triangle((2, 3, 37, 2, 32), np.arange(37) < np.reshape([37, 30, 0], (1, 3, 1))),
    "gated delta rule": _delta((2, 75, 2, 32)),
}

# With QUICK, these reach every kernel, but not every variant of each.
THOROUGH = {
    **{
        f"{name}, {jnp.dtype(dtype)}": QUICK[name]._replace(dtype=dtype)
        for name, dtype in [
            ("neighborhood, with an rpb", jnp.float16),
            ("neighborhood, with an rpb", jnp.float32),
            ("triangle", jnp.float32),
            ("gated delta rule", jnp.float16),
        ]
    },
    "neighborhood, 1D causal": _neighborhood((2, 301, 2, 64), (33,), dilation=2, is_causal=True),
    "neighborhood, 3D wrapped": _neighborhood(
        (1, 5, 9, 12, 2, 16), (3, 5, 5), boundary=("truncate", "shift", "circular")
    ),
    "neighborhood, large and strided": _neighborhood((1, 40, 48, 2, 128), (24, 32), stride=8),
    "neighborhood, masks and dropout": Sample(
        _masked, (2, 9, 11, 2, 32), ((2, 9, 11, 2, 3, 3), (2, 9, 11))
    ),
    "neighborhood, packed with registers": Sample(_with_registers, (2, 12, 14, 2, 64)),
    "neighborhood, upsampling": Sample(_upsampling, (2, 24, 28, 2, 64), ((2, 5, 5),)),
    "neighborhood, mixed sizes": Sample(_mixed_sizes, (2, 26, 35, 2, 32), ((2, 9, 9),)),
    "neighborhood, a bias of all items": Sample(_atoms, (5, 96, 2, 32), ((1, 96, 2, 32),)),
    "neighborhood, many images": _neighborhood((24, 56, 56, 2, 32), (7, 7)),
    "neighborhood, mask, cap and tangent": Sample(
        _large_window, (2, 32, 32, 2, 64), ((2, 32, 32),), jnp.float16
    ),
    "neighborhood, tangent": Sample(_tangent, (2, 12, 14, 2, 32)),
    "neighborhood, unfused": Sample(_unfused, (2, 12, 14, 2, 32)),
    "dense, long with a soft cap": _dense((1, 2100, 2, 128), is_causal=True, logits_soft_cap=5.0),
    "dense, dQ in the key pass": Sample(_in_one_pass, (1, 300, 2, 128), is_trained=True),
    "dense, heads of 256": _dense((1, 150, 2, 256), is_causal=True),
    "dense, heads of 512": _dense((1, 512, 2, 512)),
    "dense, documents and sinks": Sample(_documents, (2, 300, 4, 64), ((4,),), is_trained=True),
    "dense, a cache": Sample(_cache, (2, 2100, 2, 128)),
    "dense, bias, mask and dropout": Sample(
        _dropout, (3, 130, 2, 64), ((1, 2, 130, 130), (3, 1, 1, 130))
    ),
    "dense, mask, cap and tangent": Sample(_combined, (2, 200, 2, 64), ((2, 1, 200, 200),)),
    "dense, mask and score functions": Sample(_functions, (2, 200, 2, 64), ((2, 8, 16), (2, 200))),
    "dense, a learned bias by distance": Sample(
        _buckets, (2, 200, 2, 64), ((2, 16),), is_trained=True
    ),
    "paged, decoding from float8": _paged(128, is_float8=True),
    "paged, prefill": _paged(256, 99),
    "paged, latent": _paged(576, value_dim=512),
    "block-sparse, cubes": Sample(_cubes, (1, 5, 8, 11, 2, 64), is_trained=True),
    "indexed, points": Sample(_points, (2, 150, 2, 32), ((2, 150, 2, 12),), is_trained=True),
    "indexed, a mesh": Sample(_mesh, (1, 600, 2, 64), is_trained=True),
    "delta rule, a gate for each channel": _delta((2, 150, 2, 64), True),
    "delta rule, long with one head": _delta((1, 5200, 1, 128)),
    "delta rule, packed and batch invariant": _delta(
        (1, 150, 2, 128), cu_seqlens=(0, 70, 71, 150), batch_invariant=True
    ),
    "delta rule, a step": _delta_step(),
    "delta rule, a step that forks": _delta_step(initial_slots=np.array([0, 1, 2])),
    "convolution and norm": Sample(_convolution, (2, 150, 256), ((256, 4),)),
    "convolution, a step": Sample(_convolution_step, (4, 3, 256), ((256, 4),)),
    "norms and rotary positions": Sample(_normed, (2, 9, 2, 32), ((2, 32),)),
}

# These fit a card of 8 GB on every route.
TIMED = {
    "neighborhood 7 x 7": _neighborhood((64, 56, 56, 2, 32), (7, 7)),
    "neighborhood 5 x 7 x 7": _neighborhood((1, 14, 45, 90, 8, 32), (5, 7, 7)),
    "neighborhood 32 x 32": _neighborhood((1, 96, 96, 8, 128), (32, 32), False),
    "dense, causal": _dense((1, 4096, 16, 128), is_causal=True),
    "dense, short": _dense((64, 197, 12, 64)),
    "dense, with a bias": _dense((16, 512, 12, 64), True),
    "triangle": _triangle((1, 256, 256, 4, 32)),
    "gated delta rule": _delta((1, 4096, 16, 128)),
    "delta rule, a gate for each channel": _delta((1, 4096, 16, 64), True),
}
