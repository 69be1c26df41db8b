"""Chooses between the patch kernels and the box kernels, by estimating both from the shapes."""

import dataclasses
import math

from jax_na._attention.backends.cuda.box.plan import can_reach_groups
from jax_na._attention.backends.cuda.box.records import KEYS_IN_BOX, TILE_ROWS
from jax_na._attention.backends.cuda.box.shapes import choose_shapes
from jax_na._attention.backends.cuda.patch.problem import Pass, Problem
from jax_na._attention.backends.cuda.patch.tiling import estimated_time
from jax_na._attention.patterns.axes import PATCH_SHAPES, RangeAxis, spans
from jax_na._runtime.custom_call import next_power_of_two, round_up

# Microseconds that a processor of an H100 takes for 128 x 128 pairs on the box kernels, by head
# size: without an rpb, and with one. bench/sweep.py shows how good the choices are.
_BOX_TIMES = {
    Pass.FORWARD: {32: (1.2, 1.4), 64: (1.3, 1.6), 128: (1.7, 2.2)},
    Pass.QUERY_GRADIENT: {32: (1.3, 1.4), 64: (1.5, 1.7), 128: (2.2, 2.6)},
    Pass.KEY_GRADIENT: {32: (2.0, 3.4), 64: (2.4, 3.6), 128: (3.5, 5.3)},
}
_LAUNCH = 6.0  # microseconds
# No tiling of the patch kernels computes a pair in less than so many times the box kernels' time.
_LEAST_RATIO = {32: 1.1, 64: 1.6, 128: 2.2}


def prefers_box(problem: Problem, forced: str | None) -> bool:
    if forced == "patch" or not _box_takes(problem):
        return False
    if forced == "box" or isinstance(problem.axes[2], RangeAxis) or _is_clearly_large(problem):
        return True
    return _box_time(problem) < estimated_time(problem)


def box_sums_rpb(of_queries: Problem, of_keys: Problem, forced: str | None) -> bool:
    """Whether the rpb's gradient should come from a box key pass, not from a patch query pass."""
    if not (prefers_box(of_queries, forced or "box") and prefers_box(of_keys, forced or "box")):
        return False
    if forced == "box" or _is_clearly_large(of_keys):
        return True
    of_rpb = dataclasses.replace(of_queries, kind=Pass.RPB_GRADIENT)
    query, key = (min(_box_time(x), estimated_time(x)) for x in (of_queries, of_keys))
    return query + _box_time(of_keys) < estimated_time(of_rpb) + key


def _box_takes(problem: Problem) -> bool:
    channels = (problem.heads + problem.other_heads) * problem.kernel_dim
    return (
        problem.card.is_hopper
        and problem.element.bytes == 2
        and _timed_dim(problem) in _LEAST_RATIO
        and not (problem.has_slots or problem.has_dropout)
        and can_reach_groups(problem.axes, channels)
        and _box_pairs(problem) < math.inf
    )


def _is_clearly_large(problem: Problem) -> bool:
    """Spares the planning of the patch kernels, which is slow for large windows."""
    patch_pairs = min(
        math.prod(
            spans(axis, problem.rows_are_keys, rows).total
            for axis, rows in zip(problem.axes, patch, strict=True)
        )
        for patch in PATCH_SHAPES
    )
    dim = _timed_dim(problem)
    return _box_pairs(problem) < _LEAST_RATIO[dim] * problem.kernel_dim / dim * 16 * patch_pairs


def _timed_dim(problem: Problem) -> int:
    """The head size in the tables that takes at least as long as this one."""
    return max(next_power_of_two(problem.kernel_dim), 32)


def _box_pairs(problem: Problem) -> float:
    """Of one head of one batch item."""
    additional = round_up(problem.additional_keys, KEYS_IN_BOX)
    shapes = choose_shapes(problem.axes, problem.rows_are_keys, problem.has_rpb)
    return shapes.pairs + shapes.tiles * TILE_ROWS * additional


def _box_time(problem: Problem) -> float:
    kind, factor = problem.kind, 1.0
    if kind is Pass.TANGENT:
        kind, factor = Pass.QUERY_GRADIENT, 5 / 3  # by their products
    tiles = choose_shapes(problem.axes, problem.rows_are_keys, problem.has_rpb).tiles
    busy = min(problem.card.processors, tiles * problem.batch * problem.row_heads)
    pairs = _box_pairs(problem) * problem.batch * problem.copies * problem.heads / busy
    each = factor * _BOX_TIMES[kind][_timed_dim(problem)][problem.has_rpb]
    return _LAUNCH + each * pairs / (TILE_ROWS * KEYS_IN_BOX)
