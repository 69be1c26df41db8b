"""The attention function for nnx's own multi-head attention."""

from flax import nnx

from jax_na._layers.dense import attention_fn_sowing_to

attention_fn = attention_fn_sowing_to(nnx.Intermediate, "jax_na.nnx")
