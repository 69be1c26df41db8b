"""Describes the arrays of vectors that a pass reads, and on Hopper their TMA descriptors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_na._attention.backends.cuda.flash import blocks, records
from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.backends.cuda.records import Inputs, TangentArrays
from jax_na._attention.patterns.pages import SMALLEST_PAGE
from jax_na._runtime.cuda.records import Record, TensorMap
from jax_na._runtime.cuda.vectors import PANEL_CHANNELS, UNIT, WIDEST_SUMS, Vectors
from jax_na._runtime.custom_call import round_up


class _Extent(NamedTuple):
    """One axis of an array, as a launch reads it."""

    length: int
    copied: int  # tokens in one copy
    dilation: int = 1
    groups: range = range(1)


def needs_whole_heads(problem: Problem) -> bool:
    """On three axes, a descriptor has none left that ends with a head, so heads must be padded."""
    return blocks.uses_wgmma(problem) and problem.first_axis == 0


def narrower_value(problem: Problem, dim: int) -> int:
    """Beside a wide query, the values get a head size of their own. Otherwise it is zero."""
    dim = round_up(dim, PANEL_CHANNELS * (1 + (problem.kernel_dim > WIDEST_SUMS)))
    is_one_size = problem.kind is Pass.TANGENT or needs_whole_heads(problem)
    return 0 if is_one_size or problem.kernel_dim <= max(dim, 128) else dim


def can_reach_groups(problem: Problem) -> bool:
    """TMA selects a dilation group through a 32-bit coordinate."""
    last_group = 0
    for axis in problem.axes:
        last_group = last_group * max(axis.length, axis.key_length) + axis.dilation - 1
    return (last_group + 1) * (problem.heads + problem.other_heads) * problem.kernel_dim < 2**31


def describe(
    problem: Problem, schedule: records.Schedule, inputs: Inputs, arrays: Record, columns: int
) -> records.Sources:
    """`columns` is the most that a box holds."""
    of_queries, of_keys = [inputs.query], [inputs.key, inputs.value]
    assert inputs.additional
    additional = [inputs.additional.key, inputs.additional.value] * bool(problem.additional_keys)
    if isinstance(arrays, TangentArrays):
        given = arrays.given
        of_queries.append(given.query)
        of_keys += [given.key, given.value]
        additional += [given.additional.key, given.additional.value] * bool(additional)
    elif hasattr(arrays, "d_out"):
        of_queries.append(arrays.d_out)
    order = -1 if problem.rows_are_keys else 1
    heads, groups = (inputs.heads, inputs.kv_heads)[::order], []
    for x in schedule.axis:
        own = x.dilation, range(x.first_group, x.first_group + x.groups.by)
        groups.append((_Extent(x.rows, x.tile.by, *own), _Extent(x.columns, x.piece, *own)))
    line = _Extent(1, 1), _Extent(1, 1), _Extent(problem.additional_keys, columns)
    listed: list[Any] = [
        (some[n] if n < len(some) else None, own_heads, axes)
        for some, count, own_heads, axes in zip(
            (*(of_queries, of_keys)[::order], additional),
            (2, 4, 4),
            (*heads, heads[1]),
            (*zip(*groups, strict=True), line),
            strict=True,
        )
        for n in range(count)
    ]
    return records.Sources(
        [x and _tensor_map(problem, x, *rest) for x, *rest in listed if blocks.uses_wgmma(problem)],
        [x for x, *_ in listed],
        [x.token_units // x.head_units if x else 0 for x, *_ in listed],
        getattr(arrays, "statistics", None),
    )


def of_step(problem: Problem, inputs: Inputs, cache: Any) -> records.Sources:
    """TMA takes the cache as one line of tokens, of which each copy has a smallest page."""
    tokens, panel = math.prod(cache.shape[:-2]), min(blocks.dim_class(problem), PANEL_CHANNELS)

    def tensor_map(array: Vectors) -> TensorMap:
        assert array.data
        head, token = UNIT * array.head_units, UNIT * array.token_units
        sizes, strides = (head // 2, inputs.kv_heads, tokens, 1, 1), (head, token, token, token)
        return TensorMap(array.data, sizes, strides, (panel, 1, SMALLEST_PAGE, 1, 1), 2 * panel)

    columns = [inputs.key, inputs.value]
    maps = [None, None, *map(tensor_map, columns)] if blocks.uses_wgmma(problem) else []
    return records.Sources(maps, [inputs.query, None, *columns], [])


def _tensor_map(problem: Problem, array: Vectors, heads: int, axes: Sequence[_Extent]) -> TensorMap:
    """Describes the launch's dilation groups of [batch, *grid, heads, dim].

    A step along the grid stays in the group, and the head's coordinate selects the group.
    """
    assert array.data
    head, step = UNIT * array.head_units, UNIT * array.token_units
    sizes, strides, copied = [], [], []
    for axis in reversed(axes):
        heads += axis.groups[-1] * step // head
        sizes.append(len(range(axis.groups.start, axis.length, axis.dilation)))
        strides.append(step * axis.dilation)
        copied.append(axis.copied)
        step *= axis.length
    if needs_whole_heads(problem):
        sizes.insert(0, heads * head // 2)
    else:
        sizes, strides, copied = (
            [head // 2, heads, *sizes[:2]],
            [head, *strides[:2]],
            [1, *copied[:2]],
        )
    panel = min(blocks.dim_class(problem), PANEL_CHANNELS)
    batch = problem.batch * problem.copies
    return TensorMap(array.data, (*sizes, batch), (*strides, step), (panel, *copied, 1), 2 * panel)
