"""Layers for `flax.nnx`."""

from jax_na._layers.flax_extra import require_flax

require_flax(__name__)

from jax_na.nnx._delta import GatedDeltaNet  # noqa: E402
from jax_na.nnx._dense import attention_fn  # noqa: E402
from jax_na.nnx._neighborhood import NeighborhoodAttention  # noqa: E402
from jax_na.nnx._triangle import TriangleAttention  # noqa: E402

__all__ = ["GatedDeltaNet", "NeighborhoodAttention", "TriangleAttention", "attention_fn"]
