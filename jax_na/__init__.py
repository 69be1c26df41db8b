"""Fused attention for JAX. Flax layers are in `jax_na.nnx` and `jax_na.linen`."""

from jax_na._delta.api import gated_delta_rule, gated_delta_rule_step
from jax_na._delta.conv.api import causal_conv1d, causal_conv1d_step
from jax_na._delta.layer import GatedDeltaCache
from jax_na._delta.norm import l2norm
from jax_na._layers.neighborhood_weights import resize_rpb
from jax_na._ops.block_mask import BlockMask, create_block_mask
from jax_na._ops.block_sparse import block_sparse_attention
from jax_na._ops.dense import dot_product_attention
from jax_na._ops.indexed import indexed_attention
from jax_na._ops.locality import locality_order
from jax_na._ops.merge import merge_attentions
from jax_na._ops.neighborhood import (
    na1d,
    na2d,
    na3d,
    neighborhood_attention,
    packed_neighborhood_attention,
)
from jax_na._ops.paged import paged_attention, write_pages
from jax_na._ops.rope import axial_angles, axial_rope, rope
from jax_na._ops.triangle import triangle_attention
from jax_na._ops.unfused import neighbor_indices, neighborhood_apply, neighborhood_logits
from jax_na._runtime import extension as _extension
from jax_na._runtime.router import use_implementation
from jax_na._tools.compare import compare
from jax_na._tools.explain import explain
from jax_na._tools.export import export_checks
from jax_na._transform.derivatives import RESIDUAL_NAME

__version__ = "0.3.0"

__all__ = [
    "RESIDUAL_NAME",
    "BlockMask",
    "GatedDeltaCache",
    "axial_angles",
    "axial_rope",
    "block_sparse_attention",
    "causal_conv1d",
    "causal_conv1d_step",
    "compare",
    "create_block_mask",
    "dot_product_attention",
    "explain",
    "export_checks",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "indexed_attention",
    "l2norm",
    "locality_order",
    "merge_attentions",
    "na1d",
    "na2d",
    "na3d",
    "neighbor_indices",
    "neighborhood_apply",
    "neighborhood_attention",
    "neighborhood_logits",
    "packed_neighborhood_attention",
    "paged_attention",
    "resize_rpb",
    "rope",
    "triangle_attention",
    "use_implementation",
    "write_pages",
]

_extension.register_handlers()
