"""Brings the mask and score functions of neighborhood attention into the engine's form."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_na._arrays.dtypes import compute_dtype
from jax_na._attention import function_terms
from jax_na._attention.functions.remains import Functions
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.placed import Place
from jax_na._ops.function_arguments import checked_mask, checked_score_function
from jax_na._ops.neighborhood_arguments import slot_terms
from jax_na._transform.operation import Operands


def with_functions(
    operands: Operands,
    axes: Sequence[Axis],
    mesh_axes: Sequence[tuple[Any, ...]],
    places: Sequence[Place],
    mask_mod: Any,
    score_mod: Any,
) -> tuple[Functions, Operands]:
    """Returns what the functions leave for each pair, and the operands with the rest added."""
    query, rank = operands["query"], len(axes)
    grids = query.shape[1:-2], operands["key"].shape[1:-2]
    mask = checked_mask(mask_mod, rank)
    score = checked_score_function(score_mod, compute_dtype(query), rank)
    if not (mask or score) or query.size == 0:
        return Functions(), operands
    domain = function_terms.domain_of(query.shape[0], query.shape[-2], grids, mesh_axes)
    offsets = [place.first for place in places]
    mask, score = (x and function_terms.placed(x, domain, offsets) for x in (mask, score))
    if grids[0] == grids[1] and all(isinstance(x, int) for x in offsets):
        terms, mask, score = function_terms.as_window_terms(operands, domain, axes, mask, score)
        operands = _with_terms(operands, axes, terms)
    functions, values = function_terms.for_pairs(operands, domain, mask, score)
    return functions, operands | values


def _with_terms(operands: Operands, axes: Sequence[Axis], terms: Operands) -> Operands:
    """Joins an rpb, a mask and a bias with those that the caller has passed."""
    operands = dict(operands)
    if "rpb" in terms:
        whole = terms["rpb"] + operands.get("rpb", jnp.float32(0)).astype(
            compute_dtype(operands["query"])
        )
        operands["rpb"] = jnp.where(terms["rpb"] == -jnp.inf, -jnp.inf, whole)
    if not terms.keys() & {"mask", "bias"}:
        return operands
    mask, bias = (operands.pop(f"slot_{name}", None) for name in ("mask", "bias"))
    if (own := terms.get("mask")) is not None:
        mask = own if mask is None else mask & own
    if (own := terms.get("bias")) is not None:
        bias = own if bias is None else bias.astype(own.dtype) + own
    return operands | slot_terms(operands["query"], axes, mask, bias)
