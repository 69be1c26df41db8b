"""Chooses between the patch kernels and the box kernels, from the shapes alone."""

import math

from jax_na._attention.backends.cuda.box.plan import can_reach_groups
from jax_na._attention.backends.cuda.box.shapes import KEYS_IN_BOX, choose_shapes
from jax_na._attention.backends.cuda.patch.problem import Element, Pass, Problem
from jax_na._attention.patterns.axes import PATCH_SHAPES, spans
from jax_na._runtime.custom_call import round_up

# What a pair costs on the patch kernels, by head size, where it costs 1 on the box kernels.
# bench/sweep.py shows where the two cross.
_PATCH_PAIR = {32: 1.9, 64: 2.8, 128: 4.2}
_WITH_RPB_GRADIENT = 1.3  # a factor on that
_START_OF_A_PATCH = 64  # in columns


def prefers_box(problem: Problem, forced: str | None) -> bool:
    channels = (problem.heads + problem.other_heads) * problem.kernel_dim
    if (
        problem.card.capability != (9, 0)
        or problem.element.bytes != 2
        or not (problem.is_linear or problem.element is Element.BFLOAT16)
        or problem.kernel_dim not in _PATCH_PAIR
        or problem.has_slots
        or problem.has_dropout
        or not can_reach_groups(problem.axes, channels)
    ):
        return False
    if forced == "patch":
        return False
    shapes = choose_shapes(problem.axes, problem.rows_are_keys, problem.has_rpb)
    if forced == "box":
        return shapes.pairs < math.inf
    patch_pairs = min(_patch_pairs(problem, patch) for patch in PATCH_SHAPES)
    patch_cost = _PATCH_PAIR[problem.kernel_dim] * patch_pairs
    if problem.kind is Pass.RPB_GRADIENT:
        patch_cost *= _WITH_RPB_GRADIENT
    queries = math.prod(axis.length for axis in problem.axes)
    return shapes.pairs + queries * round_up(problem.additional_keys, KEYS_IN_BOX) < patch_cost


def _patch_pairs(problem: Problem, patch: tuple[int, ...]) -> int:
    along = [spans(x, problem.rows_are_keys, p) for x, p in zip(problem.axes, patch, strict=True)]
    patches, columns = math.prod(s.runs for s in along), math.prod(s.total for s in along)
    return 16 * (columns + patches * (_START_OF_A_PATCH + round_up(problem.additional_keys, 16)))
