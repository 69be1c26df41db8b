"""The part of the NeighborhoodAttention layer that nnx and linen share. Imports no Flax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._neighborhood.api import neighborhood_attention
from jax_na._neighborhood.arguments import positive_integers

Array = jax.Array

default_kernel_init = jax.nn.initializers.lecun_normal()
default_rpb_init = jax.nn.initializers.truncated_normal(0.02)


def projection_sizes(
    num_heads: int, num_kv_heads: int | None, qkv_features: int
) -> tuple[int, int, int]:
    """Query heads, key and value heads, and the size of each."""
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    if num_heads < 1 or qkv_features < 1 or qkv_features % num_heads:
        raise ValueError(
            f"num_heads is {num_heads}, which does not divide {qkv_features} features; change it, "
            "or set qkv_features to a multiple of it."
        )
    if kv_heads < 1 or num_heads % kv_heads:
        raise ValueError(f"num_kv_heads is {kv_heads}; it must divide num_heads, {num_heads}.")
    return num_heads, kv_heads, qkv_features // num_heads


def fused_features(sizes: tuple[int, int, int]) -> int:
    heads, kv_heads, dim = sizes
    return (heads + 2 * kv_heads) * dim


def check_dropout_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate is {rate}; it must be between 0 and 1.")


def rank_of_window(*window: Any) -> int | None:
    """The number of grid axes, if some argument has a value for each."""
    return next((len(value) for value in window if np.ndim(value) == 1), None)


def rank_of_input(x: Array, expected: int | None) -> int:
    rank = x.ndim - 2
    if rank not in ((1, 2, 3) if expected is None else (expected,)):
        raise ValueError(
            f"the input has shape {x.shape}; this layer takes [batch, *grid, features] with "
            f"{expected or '1 to 3'} grid axes."
        )
    return rank


def table_shape(num_heads: int, kernel_size: Any, rank: int) -> tuple[int, ...]:
    return (num_heads, *(2 * k - 1 for k in positive_integers("kernel_size", kernel_size, rank)))


def attend(layer: Any, qkv: Array, sizes: tuple[int, int, int], rpb: Array | None) -> Array:
    """Attention on the fused projection [batch, *grid, query, key and value features]."""
    heads, kv_heads, dim = sizes
    qkv = qkv.reshape(*qkv.shape[:-1], heads + 2 * kv_heads, dim)
    query, key, value = jnp.split(qkv, [heads, heads + kv_heads], axis=-2)
    out: Array = neighborhood_attention(
        query,
        key,
        value,
        layer.kernel_size,
        layer.stride,
        layer.dilation,
        layer.is_causal,
        layer.scale,
        rpb=rpb,
        precision=layer.precision,
        implementation=layer.implementation,
    )
    return out.reshape(*out.shape[:-2], heads * dim)
