"""The gated delta network of Qwen3-Next, Qwen3.5 and Kimi Linear as a linen module."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._delta import layer
from jax_na._delta.layer import GatedDeltaCache, Variant
from jax_na._delta.pool import step_axes
from jax_na._layers import delta_weights as weights
from jax_na._runtime.router import Implementation


class GatedDeltaNet(linen.Module):
    """A gated delta network on `[batch, length, features]`.

    The attributes, methods and parameters are those of `jax_na.nnx.GatedDeltaNet`. The input gives
    the number of features.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    conv_width: int = 4
    epsilon: float | None = None
    batch_invariant: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: Any = None
    kernel_init: Initializer = layer.default_kernel_init
    implementation: Implementation | None = None
    variant: Variant = "qwen"
    allow_negative_eigenvalues: bool = False

    def __call__(
        self,
        x: jax.Array,
        *,
        cu_seqlens: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> jax.Array:
        return self._bound(x, "batch", "length").run(x, cu_seqlens, segment_ids)[0]

    @linen.nowrap
    def init_cache(self, slots: int) -> GatedDeltaCache:
        return layer.init_cache(self, slots)

    def prefill(
        self,
        x: jax.Array,
        cache: GatedDeltaCache,
        slots: ArrayLike,
        *,
        has_initial_state: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
    ) -> tuple[jax.Array, GatedDeltaCache]:
        bound = self._bound(x, "batch", "length")
        return bound.prefill(x, cache, slots, has_initial_state, cu_seqlens, lengths)

    def decode(
        self,
        x: jax.Array,
        cache: GatedDeltaCache,
        slots: ArrayLike,
        *,
        initial_slots: ArrayLike | None = None,
        has_initial_state: ArrayLike | None = None,
    ) -> tuple[jax.Array, GatedDeltaCache]:
        bound = self._bound(x, *step_axes(slots))
        return bound.decode(x, cache, slots, initial_slots, has_initial_state)

    @linen.nowrap
    def load_weights(
        self, params: Mapping[str, Any], state: Mapping[str, Any], prefix: str = ""
    ) -> dict[str, Any]:
        """Returns parameters like `params`, which are this layer's, with the values of a PyTorch
        layer.
        """
        loaded = weights.convert(linen.meta.unbox(params), layer.Sizes.of(self), state, prefix)
        return dict(linen.meta.replace_boxed(dict(params), loaded))

    @linen.compact
    def _bound(self, x: jax.Array, *axes: str) -> layer.Bound:
        layer.check_input(x, axes)
        sizes = layer.Sizes.of(self)
        options = {
            "dtype": self.dtype,
            "param_dtype": self.param_dtype,
            "precision": self.precision,
        }
        projections: dict[str, Any] = {
            name: linen.Dense(
                outputs, use_bias=False, kernel_init=self.kernel_init, **options, name=name
            )
            for name, (_, outputs) in sizes.projections(x.shape[-1]).items()
        }
        arrays = {
            name: self.param(name, *spec, self.param_dtype) for name, spec in sizes.arrays().items()
        }
        return layer.Bound(self, projections, arrays)
