"""The attention function for linen's own multi-head attention."""

from jax_na._layers.dense import attention_fn_sowing_to

attention_fn = attention_fn_sowing_to("intermediates", "jax_na.linen")
