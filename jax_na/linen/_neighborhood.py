"""Neighborhood self-attention as a linen module."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._arrays.dtypes import apply_norm
from jax_na._layers import neighborhood as layer
from jax_na._layers import neighborhood_weights as weights
from jax_na._layers.neighborhood_cache import Cache
from jax_na._layers.neighborhood_masks import Masks
from jax_na._layers.projection import product_for
from jax_na._layers.query_key_norm import Norm
from jax_na._ops.function_arguments import MaskMod, ScoreMod
from jax_na._ops.neighborhood_arguments import BoundaryPerAxis, CausalityPerAxis, IntPerAxis
from jax_na._runtime.router import Implementation


class NeighborhoodAttention(linen.Module):
    """Neighborhood self-attention on `[batch, *grid, features]`, at any resolution.

    The attributes, the parameters and the arguments of a call are those of
    `jax_na.nnx.NeighborhoodAttention`. The input gives the rank and the number of features.

    With `decode`, `init` makes the collection "cache" for an input as long as its own. A
    rolling cache holds that many positions.
    """

    num_heads: int
    kernel_size: IntPerAxis
    stride: IntPerAxis = 1
    dilation: IntPerAxis = 1
    is_causal: CausalityPerAxis = False
    qkv_features: int | None = None
    out_features: int | None = None
    num_kv_heads: int | None = None
    use_rpb: bool = True
    use_bias: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    scale: float | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: Any = None
    kernel_init: Initializer = layer.default_kernel_init
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = jax.nn.initializers.zeros
    rpb_init: Initializer = layer.default_rpb_init
    implementation: Implementation | None = None
    # Keyword-only, because the attributes above may be given by position.
    _: dataclasses.KW_ONLY
    boundary: BoundaryPerAxis = "shift"
    attention_dropout_rate: float = 0.0
    pad_input: bool = False
    logits_soft_cap: float | None = None
    use_sinks: bool = False
    sinks_init: Initializer = jax.nn.initializers.zeros
    normalize_qk: bool | Literal["rms"] = False
    qk_transform: layer.QkTransform | None = None
    context_features: int | None = None
    decode: bool = False
    block_offset: IntPerAxis = 0
    interleaved: bool = True
    rolling_cache: bool = False
    keep_first: int = 0

    @linen.compact
    def __call__(
        self,
        x: jax.Array,
        *,
        key_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        mask_mod: MaskMod | None = None,
        score_mod: ScoreMod | None = None,
        grid_lengths: ArrayLike | Sequence[Sequence[int]] | None = None,
        angles: ArrayLike | None = None,
        context: ArrayLike | None = None,
        context_mask: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        layer.check_dropout_rates(self.dropout_rate, self.attention_dropout_rate)
        if self.dropout_rate or self.attention_dropout_rate:
            deterministic = linen.merge_param("deterministic", self.deterministic, deterministic)
        window = self.kernel_size, self.stride, self.dilation, self.is_causal, self.boundary
        rank = layer.rank_of_input(x, layer.rank_of_window(*window))
        qkv_features = x.shape[-1] if self.qkv_features is None else self.qkv_features
        out_features = x.shape[-1] if self.out_features is None else self.out_features
        sizes = layer.projection_sizes(self.num_heads, self.num_kv_heads, qkv_features)
        dense = functools.partial(
            linen.Dense,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            bias_init=self.bias_init,
            dot_general=product_for(self.use_bias),
        )
        qkv = dense(layer.fused_features(sizes), kernel_init=self.kernel_init, name="qkv")
        rpb = None
        if self.use_rpb:
            shape = layer.rpb_shape(self.num_heads, self.kernel_size, rank)
            rpb = self.param("rpb", self.rpb_init, shape, self.param_dtype)
        sinks = None
        if self.use_sinks:
            sinks = self.param("sinks", self.sinks_init, (self.num_heads,), self.param_dtype)
        context_kv = None
        if self.context_features is not None:
            inputs, outputs = layer.context_projection(self.context_features, sizes)
            context_kv = dense(outputs, kernel_init=self.kernel_init, name="context_kv")
            if self.is_initializing():  # with or without a context
                context_kv(jnp.zeros((1, inputs), x.dtype))
        out = dense(out_features, kernel_init=self.out_kernel_init or self.kernel_init, name="out")
        drops = self.attention_dropout_rate and not deterministic
        rng = self.make_rng("dropout") if drops else None
        learned = layer.Learned(sizes, qkv, out, context_kv, *self._norms(sizes[2]), rpb, sinks)
        additional = layer.context_arguments(self, learned, x, context, context_mask)
        masks = Masks(key_mask, mask, bias, mask_mod, score_mod, grid_lengths)
        y, cache = layer.attend(self, learned, x, masks, angles, additional, rng, self._cache())
        if self.decode:
            cache = cache or layer.empty_cache(self, sizes, x.shape, y.dtype)
            for name, value in cache._asdict().items():
                self.put_variable("cache", name, value)
        if not self.dropout_rate:
            return y
        return linen.Dropout(self.dropout_rate)(y, deterministic=deterministic)

    @linen.nowrap
    def _cache(self) -> Cache | None:
        if not self.decode or self.is_initializing():
            return None
        if not self.has_variable("cache", Cache._fields[0]):
            raise ValueError(
                'decode is set, but the variables have no "cache"; this layer\'s init makes it.'
            )
        return Cache._make(self.get_variable("cache", name) for name in Cache._fields)

    @linen.nowrap
    def _norms(self, dim: int) -> tuple[Any, Any, list[Norm]]:
        if not self.normalize_qk:
            return None, None, []
        centers, described = layer.norm_centers(self.normalize_qk), []
        kind: Any = functools.partial(linen.LayerNorm, use_bias=False) if centers else linen.RMSNorm
        query_ln, key_ln = (
            kind(dtype=self.dtype, param_dtype=self.param_dtype, name=name)
            for name in ("query_ln", "key_ln")
        )
        for norm in query_ln, key_ln:
            apply_norm(norm, jnp.zeros((1, dim), self.param_dtype))  # which makes its parameter
            scale = linen.meta.unbox(norm.variables["params"]["scale"])
            described.append(Norm(scale, norm.epsilon, centers))
        return query_ln, key_ln, described

    @staticmethod
    def load_weights(
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        prefix: str = "",
        *,
        qkv_bias: bool = True,
    ) -> dict[str, Any]:
        """Returns parameters like `params`, which are one layer's, with the values of a PyTorch
        layer.

        The other arguments are those of `jax_na.nnx.NeighborhoodAttention.load_weights`.
        """
        loaded = weights.convert(linen.meta.unbox(params), state, prefix, qkv_bias)
        return linen.meta.replace_boxed(params, loaded)  # type: ignore[no-any-return]
