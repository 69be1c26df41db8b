"""Chooses the shape of a pass's blocks, tiles and boxes, from an estimate of their time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_na._attention.backends.cuda.flash import blocks
from jax_na._attention.backends.cuda.flash.blocks import Block
from jax_na._attention.backends.cuda.flash.extents import Extents, choose_extents, extents_for_lists
from jax_na._attention.backends.cuda.problem import Element, Pass, Problem
from jax_na._runtime.custom_call import round_up

# Nanoseconds that a multiprocessor of an H100 takes for 64 x 64 pairs with wgmma, by head size.
_BLOCK_TIMES = {
    Pass.FORWARD: {32: 260, 64: 310, 128: 420, 256: 850, 512: 3000},
    Pass.QUERY_GRADIENT: {32: 320, 64: 380, 128: 550, 256: 1500, 512: 6000},
    Pass.KEY_GRADIENT: {32: 480, 64: 580, 128: 860, 256: 2600, 512: 9000},
    Pass.BIAS_GRADIENT: {32: 320, 64: 380, 128: 600, 256: 1500, 512: 6000},
    Pass.TANGENT: {32: 540, 64: 630, 128: 920, 256: 3000},
}
_WITH_RPB = {Pass.FORWARD: 1.25, Pass.KEY_GRADIENT: 1.55}  # and 1.15 in the other passes
_WITH_MMA = {Element.TF32: 4.0, Element.FLOAT32: 12.0}  # and 1.9 in 16 bits
_GROUPS_TO_HIDE_WAITS = 2.5
_WITH_A_THIRD_GROUP = 0.85  # on a grid, where it hides waits and skips more boxes
_BYTES_FROM_L2 = 42  # for a multiprocessor, in a nanosecond
_BYTES_FOR_STATISTICS = 2048  # that take as long to copy as those of a box of queries
_START_OF_A_TILE = 2.0  # in stages
_LAUNCH = 6000
_WORKSPACE_BYTES = 32 << 20  # for a bias's partial gradients, besides the query's size


class Plan(NamedTuple):
    nanoseconds: float  # on an H100
    block: Block
    extents: Extents
    parts: int = 1  # into which the bias pass cuts its summands
    sums_rpb: bool = False  # along the diagonals of its blocks


def batch_run(problem: Problem) -> int:
    """Returns how many batch items in a row may join a tile: those that share a bias."""
    return problem.batch * problem.copies // (problem.bias[0] if problem.bias else 1)


def has_own_bias(problem: Problem) -> bool:
    """Whether each pair has an entry of its own, whose gradient the key pass can store."""
    tokens = problem.axes[2].length, problem.axes[2].key_length
    whole = problem.batch * problem.copies, problem.heads, *tokens
    return problem.bias == whole and not problem.functions.score


def skips_masked_boxes(problem: Problem) -> bool:
    """Whether XLA sorts the blocks of pairs into empty, partial and full ones first."""
    hides_some = problem.hides_keys and problem.axes[2].key_length > 128
    on_a_line = blocks.is_line(problem) and (problem.has_pair_masks or hides_some)
    return on_a_line or bool(problem.functions.blocks)


def bias_blocks(problem: Problem, block: Block) -> tuple[list[int], list[int]]:
    """Returns the bias's heads, tiles and boxes, and how many of the pass's share each."""
    rows, columns = problem.lengths()
    whole = problem.heads, -(-rows // block.rows), -(-columns // block.columns)
    own = [1 if size == 1 else n for size, n in zip(problem.bias[1:], whole, strict=True)]
    return own, [n // size for n, size in zip(whole, own, strict=True)]


def count_summands(problem: Problem, block: Block) -> int:
    return -(-batch_run(problem) // block.items) * math.prod(bias_blocks(problem, block)[1])


@functools.lru_cache(maxsize=1024)
def choose_plan(problem: Problem, sums_rpb: bool = False) -> Plan | None:
    """Returns None if no block fits the card, or no box the grid."""
    plans = (x for block in blocks.candidates(problem, sums_rpb) for x in plans_for(problem, block))
    best = min((plan for plan in plans if plan.nanoseconds < math.inf), default=None)
    return best and best._replace(sums_rpb=sums_rpb)


def plans_for(problem: Problem, block: Block) -> Iterator[Plan]:
    is_free = block.rows == 128 and block.items == 1 and not block.forms_dq
    may_spare = is_free and not (problem.bias or skips_masked_boxes(problem))
    settings = problem.rows_are_keys, problem.has_rpb, block.rows, block.columns, may_spare
    extents, processors = choose_extents(problem.axes, *settings), problem.card.processors
    if (lists := problem.functions.blocks) and lists.listed:
        extents = extents_for_lists(problem, lists, block.rows, block.columns)
    stage, run = _stage_time(problem, block), batch_run(problem)
    runs = problem.batch * problem.copies // run
    if problem.kind is not Pass.BIAS_GRADIENT:
        heads = problem.row_heads // problem.copies
        tiles = runs * -(-run // block.items) * heads * extents.tiles
        boxes = extents.visits / extents.tiles * problem.heads / heads
        boxes += -(-problem.additional_keys // block.columns)
        boxes += _START_OF_A_TILE / (2 if block.columns == 128 and blocks.is_line(problem) else 1)
        yield Plan(_LAUNCH + -(-tiles // processors) * boxes * stage, block, extents)
        return
    tiles = runs * math.prod(bias_blocks(problem, block)[0])
    summands, floats = count_summands(problem, block), tiles * block.rows * block.columns
    query = problem.batch * problem.copies * problem.heads * problem.lengths()[0]
    room = (query * problem.vector_bytes + _WORKSPACE_BYTES) // (4 * floats * block.items)
    if room == 0 and block.items > 1:
        return
    for most in range(1, max(min(summands, room, processors * block.resident), 1) + 1):
        each = -(-summands // most)
        parts = -(-summands // each)
        time = -(-tiles * parts // processors) * (each + _START_OF_A_TILE) * stage
        if parts * block.items > 1:  # whose sums are written, and read again
            time += 16 * parts * block.items * floats / (processors * _BYTES_FROM_L2)
        yield Plan(_LAUNCH + time, block, extents, parts)


def _stage_time(problem: Problem, block: Block) -> float:
    each: float = _BLOCK_TIMES[problem.kind][blocks.dim_class(problem)]
    each *= _WITH_RPB.get(problem.kind, 1.15) if problem.has_rpb else 1
    groups: float = round_up(block.rows, 32) / 64 * block.items
    if not blocks.uses_wgmma(problem):
        return each * _WITH_MMA.get(problem.element, 1.9) * groups * block.columns / 64
    if block.columns < 128 and blocks.is_line(problem):
        groups = max(groups, min(_GROUPS_TO_HIDE_WAITS, 256 / blocks.dim_class(problem)))
    elif block.groups == 3 and problem.rows_are_keys:
        each *= _WITH_A_THIRD_GROUP
    statistics = _BYTES_FOR_STATISTICS * block.items * problem.rows_are_keys
    copies = (blocks.stage_bytes(problem, block) + statistics) / _BYTES_FROM_L2
    # Products and copies overlap only in part.
    return float(((each * groups * block.columns / 64) ** 3 + copies**3) ** (1 / 3))
