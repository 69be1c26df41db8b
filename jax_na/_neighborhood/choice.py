"""Chooses between the patch kernels and the box kernels, from the shapes alone."""

import contextlib
import math
from collections.abc import Iterator
from typing import Literal

import jax

from jax_na._neighborhood.box import plan as box
from jax_na._neighborhood.patch.problem import Problem, spans
from jax_na._neighborhood.patch.tiling import PATCH_SHAPES

# What a pair costs on the patch kernels, where it costs 1 on the box kernels.
_PATCH_PAIR = 3.0
_START_OF_A_PATCH = 64  # in columns

_forced = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def force_kernel(name: Literal["patch", "box"]) -> Iterator[None]:
    """For tests and benchmarks: every pass that these kernels can take goes to them."""
    with _forced(name):
        yield


def prefers_box(problem: Problem, head_sizes: tuple[int, int]) -> bool:
    possible = (
        problem.card.capability == (9, 0)
        and head_sizes[0] == head_sizes[1] in box.HEAD_SIZES
        and not problem.has_table
        and all(axis.dilation == 1 for axis in problem.axes)
        and max(problem.batch, problem.heads) <= box.MOST_BLOCKS
    )
    if not possible or _forced.value:
        return possible and _forced.value == "box"
    box_pairs = box.choose_shapes(problem.axes, problem.rows_are_keys).pairs
    return box_pairs < _PATCH_PAIR * min(_patch_pairs(problem, patch) for patch in PATCH_SHAPES)


def _patch_pairs(problem: Problem, patch: tuple[int, ...]) -> int:
    along = [spans(x, problem.rows_are_keys, p) for x, p in zip(problem.axes, patch, strict=True)]
    patches, columns = math.prod(s.runs for s in along), math.prod(s.total for s in along)
    return 16 * (columns + patches * _START_OF_A_PATCH)
