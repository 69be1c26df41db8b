"""The gated delta network of Qwen3-Next, Qwen3.5 and Kimi Linear as an nnx module."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._delta import layer
from jax_na._delta.layer import GatedDeltaCache, Variant
from jax_na._delta.pool import step_axes
from jax_na._layers import delta_weights as weights
from jax_na._runtime.router import Implementation, check_implementation


class GatedDeltaNet(nnx.Module):
    """A gated delta network on `[batch, length, features]`.

    The projections `qkv`, `z`, `b` and `a`; the convolution `conv` with SiLU; the rule, with gates
    from `A_log` and `dt_bias`; an RMS norm `norm` times SiLU(z); the projection `out`.

    Args:
      in_features: Size of the last axis of the input and the result.
      num_key_heads: Heads of queries and keys. They divide `num_value_heads`.
      key_dim, value_dim: Sizes of a head.
      variant: "kimi" gives each channel of a key its own decay. It also projects `z` and `a`
        through `value_dim` features, and takes the sigmoid of `z`.
      allow_negative_eigenvalues: Doubles `beta`, so that a token can reflect the state.
      conv_width: Taps of the convolution.
      epsilon: Of the RMS norm. The default is the variant's own: 1e-6 for "qwen", 1e-5 for "kimi".
      batch_invariant, implementation: As in `jax_na.gated_delta_rule`.
      dtype: Of the computation. Gates and states are float32.
      precision: Of the projections.
    """

    def __init__(
        self,
        in_features: int,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int = 128,
        value_dim: int = 128,
        *,
        variant: Variant = "qwen",
        allow_negative_eigenvalues: bool = False,
        conv_width: int = 4,
        epsilon: float | None = None,
        batch_invariant: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = layer.default_kernel_init,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.in_features = in_features
        self.num_key_heads, self.num_value_heads = num_key_heads, num_value_heads
        self.key_dim, self.value_dim, self.conv_width = key_dim, value_dim, conv_width
        self.variant, self.allow_negative_eigenvalues = variant, allow_negative_eigenvalues
        self.epsilon, self.batch_invariant = epsilon, batch_invariant
        self.dtype, self.param_dtype, self.implementation = dtype, param_dtype, implementation
        sizes = layer.Sizes.of(self)
        options = {"dtype": dtype, "param_dtype": param_dtype, "precision": precision}
        for name, shape in sizes.projections(in_features).items():
            part = nnx.Linear(*shape, use_bias=False, kernel_init=kernel_init, **options, rngs=rngs)
            setattr(self, name, part)
        for name, (init, size) in sizes.arrays().items():
            setattr(self, name, nnx.Param(init(rngs.params(), size, param_dtype)))

    def __call__(
        self,
        x: jax.Array,
        *,
        cu_seqlens: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """Runs whole sequences, as in training.

        `cu_seqlens` or `segment_ids` packs several in a row.
        """
        return self._bound(x, "batch", "length").run(x, cu_seqlens, segment_ids)[0]

    def init_cache(self, slots: int) -> GatedDeltaCache:
        """Returns pools for so many sequences at a time."""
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
        """Runs the next piece of some sequences, and returns the cache after it too.

        `slots` and `has_initial_state` are those of `jax_na.gated_delta_rule_step`. `lengths`,
        integers `[batch]`, says how many tokens of each row come before its padding.
        """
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
        """Like `prefill`, for a token or a few of each sequence.

        `x` is `[*slots.shape, features]`.
        """
        bound = self._bound(x, *step_axes(slots))
        return bound.decode(x, cache, slots, initial_slots, has_initial_state)

    def load_weights(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Takes over the weights of a Hugging Face Qwen3-Next, Qwen3.5 or Kimi Linear layer.

        Args:
          state: Arrays by their PyTorch names.
          prefix: What this layer's names start with, such as "model.layers.0.linear_attn".

        Raises:
          ValueError: Weights are missing, misshapen or left over. The layer is then unchanged.
        """
        params = nnx.state(self, nnx.Param)
        loaded = weights.convert(nnx.to_pure_dict(params), layer.Sizes.of(self), state, prefix)
        nnx.replace_by_pure_dict(params, loaded)
        nnx.update(self, params)

    def _bound(self, x: jax.Array, *axes: str) -> layer.Bound:
        layer.check_input(x, axes, self.in_features)
        sizes = layer.Sizes.of(self)
        projections = {name: getattr(self, name) for name in sizes.projections(self.in_features)}
        return layer.Bound(
            self, projections, {name: getattr(self, name)[...] for name in sizes.arrays()}
        )
