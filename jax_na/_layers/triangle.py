"""The part of the TriangleAttention layer that nnx and linen share. Imports no Flax."""

import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import bool_array
from jax_na._arrays.dtypes import apply_norm
from jax_na._ops.triangle import triangle_attention

Array = jax.Array
Node = Literal["starting", "ending"]
BiasOrientation = Literal["openfold3", "alphafold3"]

default_kernel_init = jax.nn.initializers.lecun_normal()


def projection_sizes(layer: Any, features: int) -> dict[str, tuple[int, int]]:
    """Returns the inputs and outputs of each projection. Checks the layer's settings."""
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
    """Runs the whole layer. `part` gives the norm and the projections by name."""
    shape, is_ending = pair.shape, layer.node == "ending"
    pair = pair.reshape(math.prod(shape[:-3]), *shape[-3:])
    if mask is not None:
        mask, batch = bool_array("mask", mask), range(len(shape) - 3)
        mask = broadcast_checked("mask", mask, "[..., tokens, tokens]", shape[:-1], batch)
        mask = mask.reshape(pair.shape[:-1])
        # A masked pair is still a query and a bias, so it is kept unless it is not finite.
        pair = jnp.where(mask[..., None] | jnp.isfinite(pair), pair, 0)
    if is_ending:
        pair, mask = jax.tree.map(lambda x: x.swapaxes(1, 2), (pair, mask))
    x = apply_norm(part("norm"), pair)
    bias = jnp.moveaxis(part("pair_bias")(x), -1, 1)[:, None]
    if is_ending and layer.bias_orientation == "alphafold3":
        bias = bias.swapaxes(-1, -2)
    *flat, gate = (part(name)(x) for name in ("query", "key", "value", "gate"))
    dim = gate.shape[-1] // layer.num_heads
    query, key, value = (a.reshape(*x.shape[:-1], layer.num_heads, dim) for a in flat)
    options = {"precision": layer.precision, "implementation": layer.implementation}
    out = triangle_attention(query, key, value, bias, mask, **options)
    gated = out.reshape(gate.shape) * jax.nn.sigmoid(gate)
    # XLA can fuse a transpose with the gate, but not with the projection.
    y: Array = part("out")(gated.swapaxes(1, 2) if is_ending else gated)
    return y.reshape(shape)
