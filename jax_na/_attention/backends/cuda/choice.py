"""Chooses between the patch kernels and the flash kernels, by estimating both from the shapes."""

import dataclasses
import math

from jax_na._attention.backends.cuda.flash import blocks
from jax_na._attention.backends.cuda.flash.plan import Plan, choose_plan
from jax_na._attention.backends.cuda.flash.sources import can_reach_groups
from jax_na._attention.backends.cuda.patch.problem import Problem
from jax_na._attention.backends.cuda.patch.tiling import estimated_time
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.patterns.axes import PATCH_SHAPES, spans

# By head size: the least time that the patch kernels take for a pair, over the flash kernels' time.
# The first figure is with wgmma, and the second with mma.sync.
_LEAST_RATIO = {32: (1.1, 0.9), 64: (1.6, 1.1), 128: (2.2, 1.3), 256: (2.2, 1.3)}


def flash_plan(problem: Problem, forced: str | None, sums_rpb: bool = False) -> Plan | None:
    """Returns the plan of a pass if the flash kernels should take it."""
    if problem.needs_flash:
        return choose_plan(problem, sums_rpb) or choose_plan(problem)
    if forced == "patch" or problem.needs_patches or not can_reach_groups(problem):
        return None
    plan = choose_plan(problem, sums_rpb)
    if not plan or forced == "flash" or _is_clearly_large(problem, plan):
        return plan
    return plan if plan.nanoseconds < 1000 * estimated_time(problem) else None


def flash_sums_rpb(of_queries: Problem, of_keys: Problem, forced: str | None) -> bool:
    """Whether the rpb's gradient should come from a flash key pass, not from a patch query pass."""
    if of_queries.needs_flash:
        return True
    query, key = (
        flash_plan(of_queries, forced or "flash"),
        flash_plan(of_keys, forced or "flash", True),
    )
    if not (query and key):
        return False
    if forced == "flash" or _is_clearly_large(of_keys, key):
        return True
    of_rpb = dataclasses.replace(of_queries, kind=Pass.RPB_GRADIENT)
    rpb, *patch = (1000 * estimated_time(x) for x in (of_rpb, of_queries, of_keys))
    on_flash = min(query.nanoseconds, patch[0]) + key.nanoseconds
    return on_flash < rpb + min(key.nanoseconds, patch[1])


def _is_clearly_large(problem: Problem, plan: Plan) -> bool:
    """Whether the flash kernels must win.

    This spares planning the patch kernels, which is slow for large windows.
    """
    patch_pairs = 16 * min(
        math.prod(
            spans(axis, problem.rows_are_keys, rows).total
            for axis, rows in zip(problem.axes, patch, strict=True)
        )
        for patch in PATCH_SHAPES
    )
    dim, (rows, columns, *_) = blocks.dim_class(problem), plan.block
    pairs = rows * columns * (plan.extents.visits + 2.6 * plan.extents.tiles)
    ratio = _LEAST_RATIO[dim][not blocks.uses_wgmma(problem)] * problem.kernel_dim / dim
    return pairs < ratio * patch_pairs
