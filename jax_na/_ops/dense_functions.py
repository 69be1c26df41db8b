"""Brings the mask and score functions of dense attention into the engine's form."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.checks import (
    is_traced,
)
from jax_na._arrays.dtypes import compute_dtype
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention import function_terms
from jax_na._attention.functions.blocks import Blocks
from jax_na._attention.functions.names import KEY_VALUES, QUERY_VALUES
from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.band import FAR, Band, whole_lengths
from jax_na._ops.block_mask import checked_block_mask
from jax_na._ops.dense_arguments import checked_offset, in_int32
from jax_na._ops.function_arguments import checked_mask, checked_score_function
from jax_na._transform.operation import Operands, among


def with_functions(
    operands: Operands,
    band: Band,
    offset: Any,
    batch: tuple[int, ...],
    mask_mod: Any,
    score_mod: Any,
    block_mask: Any,
) -> tuple[Functions, Operands]:
    """Returns what the functions leave for each pair, and the operands with their values added."""
    query, (queries, keys) = operands["query"], whole_lengths(operands, band.mesh_axes)
    items, _, heads, _ = query.shape
    offset = checked_offset(offset, batch)
    has_offset = not isinstance(offset, int) or offset != 0
    mask, score = checked_mask(mask_mod), checked_score_function(score_mod, compute_dtype(query))
    if block_mask is not None:
        if mask:
            raise ValueError("mask_mod and block_mask are both given; join them in one function.")
        mask = checked_block_mask(block_mask, (items, heads, queries, keys), has_offset)
    if not (mask or score) or 0 in (query.size, keys):
        return Functions(), operands
    # The offset is static only under jit, or an eager loop would compile at every position.
    is_static = (
        isinstance(offset, int) and abs(offset) < FAR and (is_traced(operands) or not offset)
    )
    domain = function_terms.domain_of(items, heads, [(queries,), (keys,)])
    offsets = [offset if is_static else in_int32(offset)]
    mask, score = (x and function_terms.placed(x, domain, offsets) for x in (mask, score))
    may_add_bias = "bias" not in operands and not band.mesh_axes
    found, values = function_terms.for_band(operands, domain, mask, score, may_add_bias)
    for name, x in among(values, {*QUERY_VALUES, *KEY_VALUES} if band.mesh_axes else ()).items():
        share = x.shape[1] // jax.lax.axis_size(band.mesh_axes)
        first = share * jax.lax.axis_index(band.mesh_axes)
        values[name] = jax.lax.dynamic_slice_in_dim(x, first, share, 1)
    if block_mask is not None and not has_offset:
        values["blocks"] = block_mask.blocks.astype(jnp.uint8)
    elif mask and not is_symbolic(items, queries, keys) and not band.is_narrow(keys):
        values |= function_terms.classified(mask, domain)
    return found._replace(blocks=Blocks() if "blocks" in values else None), operands | values
