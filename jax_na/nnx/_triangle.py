"""Triangle self-attention as an nnx module."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._layers import triangle as layer
from jax_na._layers.triangle import BiasOrientation, Node
from jax_na._runtime.router import Implementation, check_implementation


class TriangleAttention(nnx.Module):
    """Triangle self-attention on a pair array `[..., tokens, tokens, features]`.

    The layer norm `norm`; the projections `query`, `key`, `value` and `pair_bias`; attention; the
    sigmoid of the projection `gate`; the projection `out`. No projection has a bias.

    Args:
      num_heads: Attention heads.
      in_features: Size of the last axis of the input and the result.
      head_dim: Size of a head; `in_features // num_heads` by default.
      node: Pair (i, j) attends to the pairs (i, k) if "starting", and to (k, j) if "ending".
      bias_orientation: At the ending node, the bias comes from pair (k, i) as in "openfold3", or
        from (i, k) as in "alphafold3".
      epsilon: Of the layer norm.
      precision, implementation: As in `jax_na.triangle_attention`.
      dtype: Of the computation.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        head_dim: int | None = None,
        *,
        node: Node = "starting",
        bias_orientation: BiasOrientation = "openfold3",
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = layer.default_kernel_init,
        out_kernel_init: Initializer | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.num_heads, self.in_features, self.head_dim = num_heads, in_features, head_dim
        self.node, self.bias_orientation = node, bias_orientation
        self.precision, self.implementation = precision, implementation
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        self.norm = nnx.LayerNorm(in_features, epsilon=epsilon, use_fast_variance=False, **common)
        for name, sizes in layer.projection_sizes(self, in_features).items():
            init = (name == "out" and out_kernel_init) or kernel_init
            linear = nnx.Linear(
                *sizes, use_bias=False, precision=precision, kernel_init=init, **common
            )
            setattr(self, name, linear)

    def __call__(self, pair: jax.Array, mask: ArrayLike | None = None) -> jax.Array:
        """`mask` is bool `[..., tokens, tokens]`. No query sees a pair where it is False."""
        layer.check_input(pair, self.in_features)
        return layer.attend(self, lambda name: getattr(self, name), pair, mask)
