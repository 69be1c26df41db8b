"""The part of the TriangleAttention layer that nnx and linen share. Imports no Flax."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jax_na._core.arguments import bool_array, check_shape
from jax_na._triangle.api import triangle_attention

Array = jax.Array
Node = Literal["starting", "ending"]
BiasOrientation = Literal["openfold3", "alphafold3"]

default_kernel_init = jax.nn.initializers.lecun_normal()


def projection_sizes(layer: Any, features: int) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each projection. Checks the layer's settings."""
    for name, kind in (("node", Node), ("bias_orientation", BiasOrientation)):
        if getattr(layer, name) not in get_args(kind):
            raise ValueError(f"{name} is {getattr(layer, name)!r}; pass one of {get_args(kind)}.")
    heads, dim = layer.num_heads, layer.head_dim
    if heads < 1 or (features % heads if dim is None else dim < 1):
        raise ValueError(
            f"num_heads is {heads} and head_dim is {dim}; both must be at least 1, and without a "
            f"head_dim, num_heads must divide the {features} features."
        )
    inner = features if dim is None else heads * dim
    sizes = dict.fromkeys(("query", "key", "value", "gate"), (features, inner))
    return sizes | {"pair_bias": (features, heads), "out": (inner, features)}


def check_input(pair: Array, features: int | None = None) -> None:
    if pair.ndim < 3 or pair.shape[-3] != pair.shape[-2] or features not in (None, pair.shape[-1]):
        raise ValueError(
            f"the input has shape {pair.shape}; this layer takes "
            f"[..., tokens, tokens, {features or 'features'}]."
        )


def attend(layer: Any, part: Callable[[str], Any], pair: Array, mask: Any) -> Array:
    """The whole layer. `part` gives the norm and the projections by name."""
    shape, is_ending = pair.shape, layer.node == "ending"
    pair = pair.reshape(-1, *shape[-3:])
    if mask is not None:
        mask = bool_array("mask", mask)
        check_shape("mask", mask, "[..., tokens, tokens]", shape[:-1])
        mask = mask.reshape(pair.shape[:-1])
    if is_ending:
        pair, mask = jax.tree.map(lambda x: x.swapaxes(1, 2), (pair, mask))
    x = part("norm")(pair)
    bias = jnp.moveaxis(part("pair_bias")(x), -1, 1)[:, None]
    if is_ending and layer.bias_orientation == "alphafold3":
        bias = bias.swapaxes(-1, -2)
    query, key, value = (
        part(name)(x).reshape(*x.shape[:-1], layer.num_heads, -1)
        for name in ("query", "key", "value")
    )
    options = {"precision": layer.precision, "implementation": layer.implementation}
    out = triangle_attention(query, key, value, bias, mask, **options)
    y: Array = part("out")(out.reshape(*x.shape[:-1], -1) * jax.nn.sigmoid(part("gate")(x)))
    return (y.swapaxes(1, 2) if is_ending else y).reshape(shape)
