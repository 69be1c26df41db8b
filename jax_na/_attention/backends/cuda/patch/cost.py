"""Estimates how long tilings take, from their counts."""

from typing import Any, NamedTuple

import numpy as np

from jax_na._attention.backends.cuda.patch.counts import Counts


class Weights(NamedTuple):
    """Relative costs, fitted to times by `python -m bench.tune`. A bare step costs 1."""

    product: float = 0.658
    conflict: float = 1.39
    rpb_sums: float = 1.41
    lookup: float = 1.67
    uncached: float = 0.321
    column_at_any_size: float = 7.03
    statistics: float = 1.86
    row_issue: float = 0.698
    stage_issue: float = 0.262
    column_issue: float = 0.00216
    ring_issue: float = 0.0398
    uneven_patches: float = 0.31
    evening: float = 1.39
    column_traffic: float = 0.0402
    ring_traffic: float = 0.031
    row_traffic: float = 0.253
    full_memory: float = 0.536
    fullness_power: float = 8.76
    step_latency: float = 4.67
    bias_latency: float = 6.37
    stage_latency: float = 92.3
    parked_latency: float = 99.1
    unbuffered_traffic: float = 0.254
    hiding: float = 0.579
    overlap: float = 3
    last_round: float = 0.576
    idle_warps: float = 0.244
    lone_block: float = 0.689
    lone_ring: float = 0.242
    lone_buffer: float = 0.296
    block_start: float = 10
    rpb_flush: float = 66.8
    launch: float = 600
    stencil_launch: float = 434


def estimate(c: Counts, w: Weights = Weights(), xp: Any = np) -> Any:  # noqa: B008
    """A time in any unit: a smooth maximum of three limits, plus what starts cost.

    The counts may be arrays, as `stack` makes them. `xp` is NumPy or `jnp`.
    """
    ring, sums_rpb = c.tensor_copies * (1 - c.looks_up) > 0, c.summed_steps > 0
    bias = xp.where(c.looks_up > 0, w.lookup, w.uncached * c.uncached)
    step = 1 + w.product * c.products * c.size * (1 + w.conflict * c.conflicts)
    step += w.rpb_sums * sums_rpb + bias
    column = c.size + w.column_at_any_size + w.statistics * (c.products == 4)
    copied = column * xp.where(ring, c.slab_columns, c.columns)

    issue = c.steps * step * (1 + w.uneven_patches * c.uneven / c.blocks**w.evening)
    issue += copied * xp.where(ring, w.ring_issue, w.column_issue)
    issue += c.warps * c.row_loads * (c.row_vectors + 1) * c.size * w.row_issue
    issue += c.warps * c.stages * w.stage_issue

    traffic = copied * xp.where(ring, w.ring_traffic, w.column_traffic)
    traffic += c.tokens * c.size * (c.row_vectors + 1) * w.row_traffic
    traffic *= 1 + w.full_memory * c.fullness**w.fullness_power

    # What one block does in sequence, which only the other resident blocks can hide.
    chain = c.longest_steps * (step * w.step_latency + bias * w.bias_latency)
    chain += c.stages * (w.stage_latency + w.parked_latency * c.size * (1 - 1 / c.slabs) * sums_rpb)
    chain += traffic * w.unbuffered_traffic * (c.buffers == 1)
    chain /= c.blocks**w.hiding

    limit = (issue**w.overlap + traffic**w.overlap + chain**w.overlap) ** (1 / w.overlap)
    alone = xp.where(ring, w.lone_ring, w.lone_block) + w.lone_buffer * (c.buffers == 1)
    losses = w.last_round * c.unfilled + w.idle_warps * c.idle + alone / c.blocks
    each_round = w.block_start + w.rpb_flush * c.slabs * c.summed_steps
    launches = w.launch + w.stencil_launch * (1 - c.looks_up)
    return limit * (1 + losses) + c.rounds * each_round + launches
