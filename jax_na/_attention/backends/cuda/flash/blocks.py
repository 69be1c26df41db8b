"""The shapes of thread block that suit a pass, and the resources that they need."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_na._attention.backends.cuda.flash import values
from jax_na._attention.backends.cuda.flash.records import BARRIER_BYTES, GROUP_ROWS
from jax_na._attention.backends.cuda.problem import Element, Pass, Problem
from jax_na._attention.patterns.axes import BandAxis, DenseAxis
from jax_na._runtime.cuda.vectors import PANEL_CHANNELS, WIDEST_SUMS
from jax_na._runtime.custom_call import next_power_of_two, round_up

# On Hopper, by head size: the most warpgroups whose registers hold boxes of 64 columns.
_MOST_GROUPS = {
    Pass.FORWARD: {32: 4, 64: 4, 128: 3},
    Pass.QUERY_GRADIENT: {32: 4, 64: 3, 128: 2},
    Pass.KEY_GRADIENT: {32: 3, 64: 3, 128: 2},
    Pass.BIAS_GRADIENT: {32: 3, 64: 3, 128: 3},
}
_SHORT = 1024  # rows, up to which the way that tiles divide them matters most
_ROWS_TO_FILL = 768  # for each multiprocessor
_RPB_BYTES, _RPB_GRADIENT_BYTES = 4224, 16640  # of a stage


class Block(NamedTuple):
    rows: int = 128  # of a tile, for each of its batch items
    columns: int = 64  # of a box
    items: int = 1
    width: int = 0  # the columns that a warp takes at a time, if not all
    strips: int = 1  # of 16 rows, for each warp
    rows_in_registers: bool = False
    overlaps: bool = False  # the forward's softmax runs beside its products
    runs_on: bool = False  # a stage's last products run on into the next stage
    resident: int = 1  # blocks on a multiprocessor
    slices: int = 1  # warps that take the same rows, and share out their sums
    forms_dq: bool = False  # the key pass forms dQ too

    @property
    def groups(self) -> int:
        return -(-self.rows // GROUP_ROWS) * self.items


def uses_wgmma(problem: Problem) -> bool:
    return problem.card.is_hopper and problem.element.bytes == 2


def is_line(problem: Problem) -> bool:
    """Whether the pass is one of dense attention, whose tiles are runs of tokens."""
    before, axis = problem.axes[1:]
    is_dense = isinstance(axis, BandAxis | DenseAxis) and axis.dilation == 1
    return is_dense and not isinstance(before, DenseAxis)


def dim_class(problem: Problem) -> int:
    return max(next_power_of_two(problem.kernel_dim), 32)


def row_arrays(problem: Problem) -> int:
    return 1 if problem.kind is Pass.FORWARD else 2


def token_bytes(problem: Problem, arrays: int) -> int:
    """Returns the shared memory for a token's key, and with two arrays for its value too."""
    if not uses_wgmma(problem):
        return arrays * (problem.vector_bytes + 16)
    panel = min(dim_class(problem), PANEL_CHANNELS)
    return 2 * sum(round_up(x, panel) for x in (problem.kernel_dim, problem.value_dim)[:arrays])


def gives_both_gradients(problem: Problem, block: Block) -> bool:
    """Whether one launch of the key pass holds the sums of dK and dV."""
    if block.slices > 1:
        return problem.kernel_dim <= WIDEST_SUMS
    has_room = uses_wgmma(problem) and block.columns == 32
    return problem.kernel_dim + problem.value_dim <= WIDEST_SUMS + 64 * has_room


def bias_pitch(problem: Problem) -> int:
    """Returns the shared memory for one query's 64 entries of a pair bias.

    It avoids bank conflicts.
    """
    return 128 if problem.bias_bytes == 2 else 4 * (68 if problem.rows_are_keys else 72)


def row_bytes(problem: Problem, block: Block) -> int:
    return block.items * block.rows * token_bytes(problem, row_arrays(problem))


def stage_bytes(problem: Problem, block: Block) -> int:
    """Returns the vectors and the pair bias that each stage brings."""
    tokens = problem.sources * block.items * block.columns
    columns = tokens * token_bytes(problem, problem.column_arrays)
    if problem.kind is Pass.BIAS_GRADIENT:
        return columns + row_bytes(problem, block)
    queries, keys = (block.rows, block.columns)[:: -1 if problem.rows_are_keys else 1]
    bias = problem.sources * queries * -(-keys // 64) * bias_pitch(problem)
    return columns + bias * bool(problem.bias)


def bytes_of_ones(problem: Problem, block: Block) -> int:
    """Returns the shared memory for a matrix of ones, whose product with a tile sums its rows.

    That reads the same 128 bytes twice, but compute-sanitizer expects room for both.
    """
    of_queries = problem.kind is Pass.QUERY_GRADIENT and problem.kernel_dim <= 64
    return 256 * (uses_wgmma(problem) and (of_queries or block.forms_dq))


def stages_that_fit(problem: Problem, block: Block, sums_rpb: bool = False) -> int:
    """Returns a lower bound. `Layout` in csrc/attention/flash/stage.cuh has the exact number."""
    words = (
        problem.hides_keys + problem.has_dropout + problem.has_ranges + 3 * problem.rows_are_keys
    )
    words = (words + bool(problem.additional_keys)) * block.columns
    words += 4 * block.rows * (problem.kind is Pass.BIAS_GRADIENT)
    extras = 4 * block.items * words + 1024 * bool(problem.bias) * (1 + problem.hides_keys) + 168
    of_rpb = 4 * (block.rows + block.columns) + 128 if is_line(problem) else _RPB_BYTES
    extras += problem.has_rpb * problem.sources * of_rpb + sums_rpb * _RPB_GRADIENT_BYTES
    extras += problem.has_squares * (block.rows * block.columns // 8 + 16)
    extras += block.columns * values.bytes_of_a_token(problem, "columns")
    fixed = 48 * (block.columns + 1) // (3 if is_line(problem) else 1) + BARRIER_BYTES + 128
    fixed += bytes_of_ones(problem, block)
    if problem.functions.arguments:
        fixed += block.rows * values.bytes_of_a_token(problem, "rows") + 64
    if problem.kind is not Pass.BIAS_GRADIENT:
        fixed += row_bytes(problem, block)
    if uses_wgmma(problem) and not (problem.bias or problem.rows_are_keys):
        fixed += 2 * extras  # a ring of two has twice as many
    room = problem.card.shared_bytes_for(block.resident) - fixed
    return room // (stage_bytes(problem, block) + extras)


def candidates(problem: Problem, sums_rpb: bool = False) -> list[Block]:
    """Returns the shapes that fit the card. An rpb's sums take tiles of 128 and boxes of 64."""

    def fitting(blocks: Iterator[Block], stages: int) -> list[Block]:
        return [
            block
            for block in blocks
            if stages_that_fit(problem, block, sums_rpb) >= max(stages, 1 + block.overlaps)
            and (block.items == 1 or not problem.functions.arguments)
            and (not sums_rpb or (block[:2] == (128, 64) and problem.element.bytes == 2))
        ]

    if problem.kernel_dim > WIDEST_SUMS:
        return (fitting(_for_widest(problem), 2) or fitting(_for_widest(problem), 1))[:1]
    if uses_wgmma(problem) and problem.kernel_dim > 128:
        return fitting(_for_wide(problem), 2)[:1]
    if uses_wgmma(problem):
        return fitting(_for_wgmma(problem, sums_rpb), 2) or fitting(iter([Block(64, 32)]), 2)
    # Narrow float32 heads gain more from wide boxes than from a second stage.
    stages = 1 if problem.element is Element.TF32 and problem.vector_bytes <= 128 else 2
    return (
        fitting(_for_mma(problem, sums_rpb), stages) or fitting(_for_mma(problem, sums_rpb), 1)
    )[:1]


def for_step(problem: Problem, is_decoding: bool) -> Block | None:
    """Returns None if no shape fits the card."""
    shapes = _for_step(problem, is_decoding)
    return next((x for x, stages in shapes if stages_that_fit(problem, x) >= stages), None)


def _for_step(problem: Problem, is_decoding: bool) -> Iterator[tuple[Block, int]]:
    """The best shape comes first. Each comes with the stages that it needs."""
    slices = 1 + (problem.value_dim > WIDEST_SUMS)
    if not uses_wgmma(problem):
        for stages, rows, resident, columns in itertools.product(
            (2, 1), (64, 32, 16), (2, 1), (64, 32)
        ):
            yield Block(rows, columns, width=32, resident=resident, slices=slices), stages
        return
    if slices == 1 and not is_decoding:
        yield from ((Block(128, columns, overlaps=True), 4) for columns in (64, 32))
    if problem.value_dim <= 128:
        yield Block(64, 32, resident=2), 3
    yield Block(64, 32, slices=slices), 2 + problem.values_are_in_keys * (slices > 1)


def _for_wide(problem: Problem) -> Iterator[Block]:
    """Yields Hopper's shapes for heads of 129 to 256, best first."""
    if problem.kind is Pass.FORWARD:
        if problem.value_dim <= 128:
            yield Block(128, 128, overlaps=not problem.bias)
        yield Block(128, 64, overlaps=not problem.bias)
    elif problem.rows_are_keys:
        yield (
            Block(128, 32)
            if gives_both_gradients(problem, Block(128, 32))
            else Block(64, 64, slices=2)
        )
    elif problem.kind is Pass.QUERY_GRADIENT and problem.kernel_dim <= 192:
        yield Block(128, 64)
    yield from (Block(128, 32), Block(64, 32))


def _for_widest(problem: Problem) -> Iterator[Block]:
    """Yields shapes for heads over 256.

    The tangent pass has no slices, and the bias pass needs none.
    """
    slices = 1 if problem.kind is Pass.BIAS_GRADIENT else 2
    if problem.kind is Pass.TANGENT:
        return
    if uses_wgmma(problem):
        overlaps = problem.kind is Pass.FORWARD and not problem.bias
        yield Block(64, 32, overlaps=overlaps, slices=slices)
    else:
        yield from (Block(rows, 32, width=16, slices=slices) for rows in (64, 32))


def _for_wgmma(problem: Problem, sums_rpb: bool) -> Iterator[Block]:
    kind, dim = problem.kind, dim_class(problem)
    if kind is Pass.TANGENT:
        yield from (Block(128, 128),) * (dim < 128 and not problem.bias) or (Block(), Block(64))
        return
    rows = problem.lengths()[0]
    needs_more = problem.is_capped or (problem.has_dropout and problem.rows_are_keys)
    most = max(_MOST_GROUPS[kind][dim] - (needs_more and kind is not Pass.FORWARD), 2)
    all_rows = problem.batch * problem.row_heads * rows
    fills_card = rows > _SHORT and all_rows >= _ROWS_TO_FILL * problem.card.processors
    if sums_rpb:
        yield Block()
        return
    if own := _for_functions(problem):
        yield from (own, Block(), Block(64))[: 2 + is_line(problem)]
        return
    if is_line(problem) and not problem.bias and dim <= 64 and fills_card:
        yield _with_boxes_of_64(problem, most, 1)  # at any length, so that none compiles anew
        return
    if not problem.bias:
        if kind is Pass.FORWARD:
            yield Block(128, 128, rows_in_registers=True, overlaps=True)
        elif kind is Pass.QUERY_GRADIENT:  # the slopes of a soft cap take half of the registers
            yield Block() if problem.is_capped else Block(128, 128)
        else:
            yield Block()
            if most > 2 and not (is_line(problem) or problem.has_rpb or problem.needs_flash):
                yield Block(3 * GROUP_ROWS)
    is_short = rows <= (GROUP_ROWS if kind is Pass.FORWARD else _SHORT)
    if is_line(problem) and (problem.bias or dim <= 64 or is_short):
        for across, items in itertools.product(range(1, most + 1), repeat=2):
            if across * items <= most:
                yield _with_boxes_of_64(problem, across, items)


def has_small_blocks(problem: Problem) -> bool:
    """Whether each group of rows has a list of its own."""
    blocks = problem.functions.blocks
    return bool(blocks and blocks.listed and math.prod(blocks.size) % (2 * GROUP_ROWS))


def _for_functions(problem: Problem) -> Block | None:
    """Returns None if the shapes of a plain call suit."""
    kind, functions, is_narrow = problem.kind, problem.functions, dim_class(problem) <= 64
    is_forward = kind is Pass.FORWARD
    if has_small_blocks(problem):  # so no group may wait for another's products
        return Block(GROUP_ROWS * (4 if is_forward and is_narrow else 2))
    if not (functions.score or (functions.in_rpb and is_narrow)):
        return None
    is_light = functions.only_adds and not (problem.is_capped or problem.has_dropout)
    is_light &= values.entries(problem, values.Summing.BY_PRODUCTS) <= 32
    # Reads of shared memory wait least beside many warps, or else beside a wide product.
    if functions.score and is_narrow and is_line(problem) and (is_light or is_forward):
        return Block(GROUP_ROWS * _MOST_GROUPS[kind][64], runs_on=is_forward)
    if problem.bias:
        return Block()
    if is_forward:
        return (
            Block(128, 128, overlaps=True) if functions.score else _with_boxes_of_64(problem, 3, 1)
        )
    return Block(128, 128) if kind is Pass.QUERY_GRADIENT and is_light else Block()


def _with_boxes_of_64(problem: Problem, across: int, items: int) -> Block:
    is_forward, dim = problem.kind is Pass.FORWARD, dim_class(problem)
    if is_forward and not problem.bias and dim * across * items <= 192:
        return Block(GROUP_ROWS * across, 64, items, rows_in_registers=True, overlaps=True)
    return Block(GROUP_ROWS * across, 64, items, runs_on=is_forward and dim == 32)


def _for_mma(problem: Problem, sums_rpb: bool) -> Iterator[Block]:
    """The best shape comes first, and then those that need less shared memory."""
    best = _best_for_mma(problem)
    if problem.functions.score and problem.kind is not Pass.FORWARD:
        best = Block(width=32, rows_in_registers=problem.vector_bytes <= 128)
    if has_small_blocks(problem) and best.rows > GROUP_ROWS:  # warps go from box to box together
        best = best._replace(rows=GROUP_ROWS, strips=1, resident=2)
    most_rows = max(next_power_of_two(problem.lengths()[0]), 64) if is_line(problem) else 256
    most_rows = 128 if sums_rpb else min(most_rows, best.rows, 128 if problem.has_rpb else 256)
    for rows, resident, columns in itertools.product(
        (256, 128, 64, 32), range(best.resident, 0, -1), (64, 32)
    ):
        if 32 * best.strips <= rows <= most_rows:
            strips = 1 if problem.element.bytes == 4 and rows < best.rows else best.strips
            yield best._replace(rows=rows, resident=resident, columns=columns, strips=strips)


def _best_for_mma(problem: Problem) -> Block:
    """Two strips halve the reads of shared memory, wherever the registers hold their sums."""
    kind, vector = problem.kind, problem.vector_bytes
    if kind is Pass.BIAS_GRADIENT:
        return Block(64, resident=3) if vector <= 128 else Block()
    if kind is Pass.TANGENT or problem.kernel_dim > 128:
        width = (
            32 if problem.kernel_dim <= 64 or kind in (Pass.FORWARD, Pass.QUERY_GRADIENT) else 16
        )
        return Block(width=width, rows_in_registers=vector <= 256)
    if problem.element is Element.TF32 and vector <= 128:
        return Block(width=16 if problem.rows_are_keys else 32, strips=2, resident=2)
    if problem.element.bytes == 4:
        if kind is Pass.FORWARD and vector > 256:
            return Block(256, strips=2)
        return Block(width=64 if kind is Pass.FORWARD else 32, rows_in_registers=vector <= 256)
    if kind is Pass.FORWARD and is_line(problem) and problem.lengths()[0] <= 64 and vector <= 64:
        return Block(64, rows_in_registers=True, resident=4)
    if kind is Pass.FORWARD:
        return Block(strips=2, rows_in_registers=vector <= 128, resident=2 + (vector <= 64))
    if vector <= 128:
        keeps_rows = vector <= 64 or kind is Pass.QUERY_GRADIENT
        return Block(width=32, strips=2, rows_in_registers=keeps_rows, resident=2)
    return Block(64, resident=2)
