"""`attention_fn` for nnx and linen. Imports no Flax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_na._arrays.broadcasting import broadcast_together
from jax_na._arrays.checks import any_array, float_array, random_key
from jax_na._arrays.dtypes import broadcast
from jax_na._attention import dropout, engine
from jax_na._attention.backends.decomposed.band import attention_weights
from jax_na._ops import dense_arguments as arguments
from jax_na._ops.block_mask import BlockMask
from jax_na._ops.dense_functions import with_functions
from jax_na._ops.function_arguments import MaskMod, ScoreMod
from jax_na._ops.score_arguments import checked_rate, checked_score
from jax_na._runtime.router import Implementation

Array = jax.Array


def attention_fn_sowing_to(collection: Any, module_name: str) -> Callable[..., Array]:
    """Makes the function for nnx or linen, which differ only in where they sow the weights."""

    # Linen passes only the keywords that this signature names.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: Any = None,
        module: Any = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        key_mask: ArrayLike | None = None,
        local_window_size: ArrayLike | Sequence[ArrayLike] | None = None,
        query_offset: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        key_segment_ids: ArrayLike | None = None,
        mask_mod: MaskMod | None = None,
        score_mod: ScoreMod | None = None,
        block_mask: BlockMask | None = None,
        logits_soft_cap: float | None = None,
        sinks: Array | None = None,
        fast_dropout: bool = False,
        implementation: Implementation | None = None,
        force_fp32_for_softmax: bool = False,
        einsum_dot_general: None = None,
        qk_attn_weights_einsum: None = None,
        attn_weights_value_einsum: None = None,
    ) -> Array:
        """A replacement for Flax's `dot_product_attention` in its multi-head attention layer.

        Arrays are `[batch..., length, heads, dim]`, and a mask is nonzero where a key is visible.
        Bind `bias`, `implementation`, or any of the keywords from `scale` to `sinks` with
        `functools.partial`. They mean what they do in `jax_na.dot_product_attention`.

        Dropout drops the weights that Flax's own function drops for the same key. With
        `fast_dropout` it drops those of `jax_na.dot_product_attention` instead, which the kernels
        draw themselves: each on its own, whatever `broadcast_dropout` says.

        With `module`, the weights are also computed in full and sown as "attention_weights". The
        softmax is always in float32, and `force_fp32_for_softmax` keeps the sown weights so.
        """
        if einsum_dot_general or qk_attn_weights_einsum or attn_weights_value_einsum:
            raise NotImplementedError(
                "attention_fn takes no custom einsum or einsum_dot_general, because its products "
                "run inside kernels; use Flax's own function for that."
            )
        if dtype is not None:
            query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
        query, key, value = _with_equal_batches(query, key, value)
        operands = arguments.vectors(*map(_one_batch_axis, (query, key, value)))
        pairs = (*query.shape[:-3], operands["query"].shape[2], query.shape[-3], key.shape[-3])
        if bias is not None:
            operands["bias"] = _per_pair("bias", float_array("bias", bias), pairs)
        if mask is not None:
            operands["mask"] = _per_pair("mask", any_array("mask", mask).astype(bool), pairs)
        keeps_all = deterministic or dropout_rate is None
        if rate := 0.0 if keeps_all else checked_rate("dropout_rate", dropout_rate):
            if dropout_rng is None:
                raise ValueError("dropout_rng is None; pass a key, or deterministic=True.")
            operands |= (
                dropout.draw_seeds(dropout_rng, operands)
                if fast_dropout
                else {"keep": _kept_by_flax(rate, dropout_rng, broadcast_dropout, pairs)}
            )

        is_decoding = operands["query"].shape[1] == 1 != pairs[-1] and query_offset is None
        if is_decoding and mask is not None:
            is_causal = False  # Flax's mask ends at the token that is being decoded
        placed = local_window_size, mask_mod, score_mod, block_mask
        if is_decoding and (is_causal or any(x is not None for x in placed)):
            raise ValueError(
                "is_causal, local_window_size and the functions count positions from the first "
                "key, which is wrong for one query against a cache; when decoding, pass "
                "query_offset, or express them in the mask."
            )
        batch = pairs[:-3]
        operands = arguments.with_key_mask(operands, key_mask, batch)
        band, sides = arguments.band(operands, local_window_size, is_causal, query_offset, batch)
        operands |= sides | arguments.segments(operands, segment_ids, key_segment_ids, batch)
        functions, operands = with_functions(
            operands, band, query_offset, batch, mask_mod, score_mod, block_mask
        )
        score, operands = checked_score(
            operands,
            scale,
            precision,
            rate,
            soft_cap=logits_soft_cap,
            sinks=sinks,
            functions=functions,
        )
        out, _ = engine.attend(
            "dot_product_attention", band, score, operands, False, implementation
        )
        if module is not None:
            weights = attention_weights(operands, band, score)
            weights = weights if force_fp32_for_softmax else weights.astype(out.dtype)
            module.sow(collection, "attention_weights", weights.reshape(pairs))
        return out.reshape(*pairs[:-3], *out.shape[1:])

    attention_fn.__module__, attention_fn.__qualname__ = module_name, "attention_fn"
    return attention_fn


def _with_equal_batches(query: Array, key: Array, value: Array) -> list[Array]:
    arrays = {"query": query, "key": key, "value": value}
    for axis in range(query.ndim - 3):
        arrays = broadcast_together(arrays, axis)
    if query.ndim < 3 or len({(x.ndim, x.shape[:-3]) for x in arrays.values()}) > 1:
        raise ValueError(
            f"query, key and value have shapes {query.shape}, {key.shape} and {value.shape}; they "
            "must be [batch..., length, heads, dim] with the same batch axes."
        )
    return [*arrays.values()]


def _one_batch_axis(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _per_pair(name: str, x: Array, pairs: tuple[int, ...]) -> Array:
    x = arguments.per_pair(name, x, pairs)
    shared = math.prod(x.shape[:-3]) == 1
    return _one_batch_axis(x if shared else broadcast(x, pairs[:-3] + x.shape[-3:]))


def _kept_by_flax(rate: float, key: Any, is_shared: bool, pairs: tuple[int, ...]) -> Array:
    """Draws as Flax's own function does, so the same key drops the same weights."""
    shape = (1,) * (len(pairs) - 2) + pairs[-2:] if is_shared else pairs
    keep = jax.random.bernoulli(random_key("dropout_rng", key), 1 - rate, shape)
    return _per_pair("keep", keep, pairs)
