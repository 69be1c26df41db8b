"""Fused attention for JAX. Flax layers are in `jax_na.nnx` and `jax_na.linen`."""

from jax_na._core.compare import compare
from jax_na._core.explain import explain
from jax_na._core.router import use_implementation
from jax_na._dense.api import dot_product_attention
from jax_na._neighborhood.api import na1d, na2d, na3d, neighborhood_attention

__version__ = "0.1.0"

__all__ = [
    "compare",
    "dot_product_attention",
    "explain",
    "na1d",
    "na2d",
    "na3d",
    "neighborhood_attention",
    "use_implementation",
]
