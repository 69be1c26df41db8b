"""Neighborhood self-attention as an nnx module."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_na._layers import neighborhood as layer
from jax_na._layers import neighborhood_weights as weights
from jax_na._layers.neighborhood_cache import Cache
from jax_na._layers.neighborhood_masks import Masks
from jax_na._layers.projection import product_for
from jax_na._layers.query_key_norm import Norm
from jax_na._ops.function_arguments import MaskMod, ScoreMod
from jax_na._ops.grid_arguments import per_axis
from jax_na._ops.neighborhood_arguments import BoundaryPerAxis, CausalityPerAxis, IntPerAxis
from jax_na._ops.score_arguments import checked_soft_cap
from jax_na._runtime.router import Implementation, check_implementation


class NeighborhoodAttention(nnx.Module):
    """Neighborhood self-attention on `[batch, *grid, features]`, at any resolution.

    The layer projects with `qkv`, attends with the learned position bias `rpb`, projects with
    `out`, and applies dropout.

    Args:
      num_heads: Query heads.
      in_features: Size of the input's last axis.
      kernel_size, stride, dilation, is_causal, boundary, block_offset: As in
        `jax_na.neighborhood_attention`.
      rank: Number of grid axes. Needed for the rpb if no window argument is a sequence.
      qkv_features: Size of all query heads together; `in_features` by default.
      out_features: Size of the result's last axis; `in_features` by default.
      num_kv_heads: Key and value heads; `num_heads` by default.
      use_rpb: Learn a relative position bias. It stays in `param_dtype`.
      use_sinks: Learn a sink for each head, the parameter `sinks`.
      use_bias: Add a bias in the projections.
      normalize_qk: Put each head of the queries and keys through a layer norm, as Flax does,
        or with "rms" through an RMS norm.
      interleaved: How a call's `angles` pair the channels, as in `jax_na.rope`.
      qk_transform: A function from query and key to query and key. It follows the norms and the
        `angles`, and takes `[batch, *grid, heads, dim]`. A context's keys skip it. When
        decoding it also gets `offset`, the first token's position on each axis.
      context_features: Size of a context's last axis, which then has the projection `context_kv`.
        By default a context is like the input, and goes through `qkv`.
      dropout_rate: Of the dropout after the output projection.
      attention_dropout_rate: Of the dropout on attention weights.
      pad_input: Pad an axis that is shorter than `kernel_size * dilation` with zeros at its end,
        and crop the result, as DiNAT does. Queries see the padding.
      decode: Calls continue from the cache that `init_cache` has made.
      rolling_cache: New positions replace the cache's oldest, so that a stream has no end.
      keep_first: Every token of so many first positions on the first grid axis stays visible to all
        later positions, like a context, and their windows leave it out. This holds with or without
        a cache, and a rolling cache keeps those positions.
      deterministic: Turns both dropouts off, as `eval()` does.
      scale, logits_soft_cap, precision, implementation: As in `jax_na.neighborhood_attention`.
      dtype: Of the computation.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        kernel_size: IntPerAxis,
        stride: IntPerAxis = 1,
        dilation: IntPerAxis = 1,
        is_causal: CausalityPerAxis = False,
        *,
        boundary: BoundaryPerAxis = "shift",
        block_offset: IntPerAxis = 0,
        rank: int | None = None,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        use_rpb: bool = True,
        use_sinks: bool = False,
        use_bias: bool = True,
        normalize_qk: bool | Literal["rms"] = False,
        interleaved: bool = True,
        qk_transform: layer.QkTransform | None = None,
        context_features: int | None = None,
        dropout_rate: float = 0.0,
        attention_dropout_rate: float = 0.0,
        pad_input: bool = False,
        decode: bool = False,
        rolling_cache: bool = False,
        keep_first: int = 0,
        deterministic: bool = False,
        scale: float | None = None,
        logits_soft_cap: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = layer.default_kernel_init,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = jax.nn.initializers.zeros,
        rpb_init: Initializer = layer.default_rpb_init,
        sinks_init: Initializer = jax.nn.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        layer.check_dropout_rates(dropout_rate, attention_dropout_rate)
        window = {
            "kernel_size": kernel_size,
            "stride": stride,
            "dilation": dilation,
            "is_causal": is_causal,
            "boundary": boundary,
            "block_offset": block_offset,
        }
        if rank is None:
            rank = layer.rank_of_window(*window.values())
        if rank is None and use_rpb:
            raise ValueError(
                f"kernel_size is {kernel_size}, which does not say how many axes the rpb "
                f"has; pass a size for each, like ({kernel_size}, {kernel_size}), or rank."
            )
        if rank is not None:
            if rank not in (1, 2, 3):
                raise ValueError(f"the window has {rank} axes; a grid has 1, 2 or 3.")
            # As tuples, because nnx hashes static attributes.
            window = {name: per_axis(name, value, rank) for name, value in window.items()}
        for name, value in window.items():
            setattr(self, name, value)
        self.interleaved, self.rolling_cache, self.keep_first = (
            interleaved,
            rolling_cache,
            keep_first,
        )
        self.attention_dropout_rate, self.pad_input = attention_dropout_rate, pad_input
        self.logits_soft_cap = checked_soft_cap(logits_soft_cap)
        self.rank, self.in_features, self.decode = rank, in_features, decode
        for name in Cache._fields:
            setattr(self, name, nnx.data(None))
        self.qk_transform, self.context_features = qk_transform, context_features
        self.scale, self.precision, self.implementation = scale, precision, implementation

        qkv_features = in_features if qkv_features is None else qkv_features
        self.sizes = layer.projection_sizes(num_heads, num_kv_heads, qkv_features)
        linear = functools.partial(
            nnx.Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            bias_init=bias_init,
            dot_general=product_for(use_bias),
            rngs=rngs,
        )
        self.qkv = linear(in_features, layer.fused_features(self.sizes), kernel_init=kernel_init)
        rpb = None
        if use_rpb and rank:
            shape = layer.rpb_shape(num_heads, kernel_size, rank)
            rpb = nnx.Param(rpb_init(rngs.params(), shape, param_dtype))
        self.rpb = nnx.data(rpb)
        self.out = linear(
            qkv_features,
            in_features if out_features is None else out_features,
            kernel_init=out_kernel_init or kernel_init,
        )
        self.sinks = nnx.data(
            nnx.Param(sinks_init(rngs.params(), (num_heads,), param_dtype)) if use_sinks else None
        )
        self.context_kv = nnx.data(
            linear(*layer.context_projection(context_features, self.sizes), kernel_init=kernel_init)
            if context_features is not None
            else None
        )
        centers = layer.norm_centers(normalize_qk)
        kind: Any = functools.partial(nnx.LayerNorm, use_bias=False) if centers else nnx.RMSNorm
        norm = functools.partial(kind, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.query_ln = nnx.data(norm(self.sizes[2]) if normalize_qk else None)
        self.key_ln = nnx.data(norm(self.sizes[2]) if normalize_qk else None)
        self.dropout = nnx.Dropout(
            dropout_rate,
            deterministic=deterministic,
            rngs=rngs if dropout_rate or attention_dropout_rate else None,
        )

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
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> jax.Array:
        """The masks, the bias, the functions and the lengths are those of `neighborhood_attention`.

        `angles` rotate the queries and the keys after the norms, as in `jax_na.rope`.

        Every query also sees the tokens of `context`, which is `[batch, n, features]`, unless
        `context_mask`, bool `[batch, n]`, hides them. All hidden tokens are read as zeros.

        With `decode`, which overrides the layer's own, `x` has the next positions of the first grid
        axis: any number of them, or with a stride any number of its blocks. A step that overflows
        the cache or ends inside a block raises. Under `jit` it may give NaN instead, and then so
        does every later step.
        """
        self._check_input(x)
        cache = self._cache() if (self.decode if decode is None else decode) else None
        rpb, sinks = (None if p is None else p[...] for p in (self.rpb, self.sinks))
        masks = Masks(key_mask, mask, bias, mask_mod, score_mod, grid_lengths)
        rng = self._dropout_rng(deterministic, rngs)
        functions = self.qkv, self.out, self.context_kv, self.query_ln, self.key_ln
        learned = layer.Learned(self.sizes, *functions, self._norms(), rpb, sinks)
        additional = layer.context_arguments(self, learned, x, context, context_mask)
        y, cache = layer.attend(self, learned, x, masks, angles, additional, rng, cache)
        for name, value in zip(Cache._fields, cache or (), strict=False):
            getattr(self, name).set_value(value)
        return self.dropout(y, deterministic=deterministic, rngs=rngs)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Makes an empty cache, as `nnx.Cache` variables.

        Args:
          input_shape: That of the longest input, `[batch, *grid, features]`. The first grid axis
            must be causal. A rolling cache needs room for `keep_first`, the longest step, and the
            positions before a step that its windows reach.
          dtype: Of the cached keys and values; by default that of the computation.
        """
        self._check_input(jax.ShapeDtypeStruct(tuple(input_shape), jnp.float32))
        dtype = dtype or self.qkv.dtype or self.qkv.param_dtype
        for name, x in layer.empty_cache(self, self.sizes, input_shape, dtype)._asdict().items():
            setattr(self, name, nnx.Cache(x))

    def _cache(self) -> Cache:
        variables = [getattr(self, name) for name in Cache._fields]
        if variables[0] is None:
            raise ValueError("decode is set, but there is no cache; call init_cache first.")
        return Cache._make(x[...] for x in variables)

    def _norms(self) -> list[Norm] | None:
        norms = [x for x in (self.query_ln, self.key_ln) if x is not None]
        are_plain = len(norms) != 1 and all(
            type(x) in (nnx.LayerNorm, nnx.RMSNorm)
            and x.scale is not None
            and getattr(x, "bias", None) is None
            and (x.reduction_axes, x.feature_axes, x.axis_name) == (-1, -1, None)
            for x in norms
        )
        if not are_plain:
            return None
        return [Norm(x.scale[...], x.epsilon, type(x) is nnx.LayerNorm) for x in norms]

    def _check_input(self, x: Any) -> None:
        layer.rank_of_input(x, self.rank)
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"the input has shape {x.shape}; its last axis must be in_features, "
                f"{self.in_features}."
            )

    def _dropout_rng(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> jax.Array | None:
        if deterministic is None:
            deterministic = self.dropout.deterministic
        if deterministic or not self.attention_dropout_rate:
            return None
        source: Any = self.dropout.rngs if rngs is None else rngs
        key: jax.Array = source["dropout"]() if isinstance(source, nnx.Rngs) else source()
        return key

    def load_weights(
        self, state: Mapping[str, Any], prefix: str = "", *, qkv_bias: bool = True
    ) -> None:
        """Takes over the weights of a NATTEN or a Hugging Face DiNAT attention layer.

        Those have no sinks, norms or context, so the parameters for these stay as they are.

        Args:
          state: Arrays by their PyTorch names, such as `safetensors.numpy.load_file` returns.
          prefix: What this layer's names start with, such as "levels.0.blocks.1.attn".
          qkv_bias: False if the original has a bias in its output projection alone.

        Raises:
          ValueError: Weights are missing, misshapen or left over. The layer is then unchanged.
        """
        params = nnx.state(self, nnx.Param)
        loaded = weights.convert(nnx.to_pure_dict(params), state, prefix, qkv_bias)
        nnx.replace_by_pure_dict(params, loaded)
        nnx.update(self, params)
