"""Neighborhood self-attention as an nnx module."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jax_na._core.router import Implementation, check_implementation
from jax_na._neighborhood import layer
from jax_na._neighborhood.arguments import BoolPerAxis, IntPerAxis, per_axis


class NeighborhoodAttention(nnx.Module):
    """Neighborhood self-attention on `[batch, *grid, features]`, at any resolution.

    One projection `qkv`, attention with the learned table `rpb`, the projection `out`, dropout.

    Args:
      num_heads: Query heads.
      in_features: Size of the input's last axis.
      kernel_size, stride, dilation, is_causal: As in `jax_na.neighborhood_attention`.
      rank: Number of grid axes. Needed for the table if no window argument is a sequence.
      qkv_features: Size of all query heads together; `in_features` by default.
      out_features: Size of the result's last axis; `in_features` by default.
      num_kv_heads: Key and value heads; `num_heads` by default.
      use_rpb: Learn a relative position bias. It stays in `param_dtype`.
      use_bias: Add a bias in both projections.
      dropout_rate: Of the dropout after the output projection.
      deterministic: Turns dropout off, as `eval()` does.
      scale, precision, implementation: As in `jax_na.neighborhood_attention`.
      dtype: Of the computation. float16 or bfloat16 selects the fused kernels on a GPU.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        kernel_size: IntPerAxis,
        stride: IntPerAxis = 1,
        dilation: IntPerAxis = 1,
        is_causal: BoolPerAxis = False,
        *,
        rank: int | None = None,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        use_rpb: bool = True,
        use_bias: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        scale: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = layer.default_kernel_init,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = jax.nn.initializers.zeros,
        rpb_init: Initializer = layer.default_rpb_init,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        layer.check_dropout_rate(dropout_rate)
        window = {
            "kernel_size": kernel_size,
            "stride": stride,
            "dilation": dilation,
            "is_causal": is_causal,
        }
        if rank is None:
            rank = layer.rank_of_window(*window.values())
        if rank is None and use_rpb:
            raise ValueError(
                f"kernel_size is {kernel_size}, which does not say how many axes the position "
                f"table has; pass a size for each, like ({kernel_size}, {kernel_size}), or rank."
            )
        if rank is not None:
            if rank not in (1, 2, 3):
                raise ValueError(f"the window has {rank} axes; a grid has 1, 2 or 3.")
            # As tuples, because nnx hashes static attributes.
            window = {name: per_axis(name, value, rank) for name, value in window.items()}
        self.kernel_size, self.stride, self.dilation, self.is_causal = window.values()
        self.rank, self.in_features = rank, in_features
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
            rngs=rngs,
        )
        self.qkv = linear(in_features, layer.fused_features(self.sizes), kernel_init=kernel_init)
        table = None
        if use_rpb and rank:
            shape = layer.table_shape(num_heads, kernel_size, rank)
            table = nnx.Param(rpb_init(rngs.params(), shape, param_dtype))
        self.rpb = nnx.data(table)
        self.out = linear(
            qkv_features,
            in_features if out_features is None else out_features,
            kernel_init=out_kernel_init or kernel_init,
        )
        self.dropout = nnx.Dropout(
            dropout_rate, deterministic=deterministic, rngs=rngs if dropout_rate else None
        )

    def __call__(
        self, x: jax.Array, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> jax.Array:
        layer.rank_of_input(x, self.rank)
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"the input has shape {x.shape}; its last axis must be in_features, "
                f"{self.in_features}."
            )
        table = None if self.rpb is None else self.rpb[...]
        y = self.out(layer.attend(self, self.qkv(x), self.sizes, table))
        return self.dropout(y, deterministic=deterministic, rngs=rngs)
