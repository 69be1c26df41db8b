"""Triangle self-attention as a linen module."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._layers import triangle as layer
from jax_na._layers.triangle import BiasOrientation, Node
from jax_na._runtime.router import Implementation


class TriangleAttention(linen.Module):
    """Triangle self-attention on a pair array `[..., tokens, tokens, features]`.

    The attributes and the parameters are those of `jax_na.nnx.TriangleAttention`. The input gives
    the number of features.
    """

    num_heads: int
    head_dim: int | None = None
    node: Node = "starting"
    bias_orientation: BiasOrientation = "openfold3"
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: Any = None
    kernel_init: Initializer = layer.default_kernel_init
    out_kernel_init: Initializer | None = None
    implementation: Implementation | None = None

    @linen.compact
    def __call__(self, pair: jax.Array, mask: ArrayLike | None = None) -> jax.Array:
        layer.check_input(pair)
        sizes = layer.projection_sizes(self, pair.shape[-1])

        def part(name: str) -> linen.Module:
            common: dict[str, Any] = {
                "dtype": self.dtype,
                "param_dtype": self.param_dtype,
                "name": name,
            }
            if name == "norm":
                return linen.LayerNorm(self.epsilon, use_fast_variance=False, **common)
            init = (name == "out" and self.out_kernel_init) or self.kernel_init
            return linen.Dense(
                sizes[name][1], use_bias=False, precision=self.precision, kernel_init=init, **common
            )

        return layer.attend(self, part, pair, mask)
