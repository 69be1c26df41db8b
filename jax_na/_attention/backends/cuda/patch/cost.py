"""Estimates how long tilings take, from their counts."""

from typing import Any, NamedTuple

import numpy as np

from jax_na._attention.backends.cuda.patch.counts import Counts
from jax_na._attention.backends.cuda.patch.sweep_counts import SweepCounts

MICROSECONDS = 0.00398  # in one unit of the estimate


class Weights(NamedTuple):
    """Relative costs, fitted to times by `python -m bench.tune`. A bare step costs 1."""

    product: float = 0.522
    conflict: float = 1.1
    rpb_sums: float = 0.947
    lookup: float = 1.89
    uncached: float = 0.317
    column_at_any_size: float = 0.866
    statistics: float = 1.33
    row_issue: float = 1.39
    stage_issue: float = 1.63
    ring_issue: float = 0.0829
    uneven_patches: float = 0.621
    evening: float = 1.98
    column_traffic: float = 0.103
    ring_traffic: float = 0.112
    row_traffic: float = 0.082
    ring_row_traffic: float = 0.00867
    full_memory: float = 0.818
    fullness_power: float = 10.1
    step_latency: float = 5.2
    bias_latency: float = 11.1
    stage_latency: float = 74.7
    parked_latency: float = 153
    unbuffered_traffic: float = 0.156
    hiding: float = 0.387
    last_round: float = 0.56
    idle_warps: float = 0.187
    lone_block: float = 0.778
    lone_ring: float = 0.396
    lone_buffer: float = 0.412
    forward_buffer: float = 0.589
    floor: float = 0.632
    ring_floor: float = 0.943
    unbuffered_floor: float = 0.0557
    overlap: float = 5.31
    block_start: float = 931
    rpb_flush: float = 130
    launch: float = 25.3
    stencil_launch: float = 861


def estimate(c: Counts, w: Weights = Weights(), xp: Any = np) -> Any:  # noqa: B008
    """Returns a smooth maximum of the work and the floor, plus the cost of starting blocks.

    The counts may be arrays, as `stack` makes them. `xp` is NumPy or `jnp`.
    """
    ring, sums_rpb = c.slab_ring > 0, c.summed_steps > 0
    bias = xp.where(c.looks_up > 0, w.lookup, w.uncached * c.uncached)
    step = 1 + w.product * c.products * c.size * (1 + w.conflict * c.conflicts)
    step += w.rpb_sums * sums_rpb + bias
    column = c.size + w.column_at_any_size + w.statistics * (c.products == 4)
    copied = column * xp.where(ring, c.slab_columns, c.columns)

    issue = c.steps * step * (1 + w.uneven_patches * c.uneven / c.blocks**w.evening)
    issue += copied * w.ring_issue * ring
    issue += c.warps * c.row_loads * (c.row_vectors + 1) * c.size * w.row_issue
    issue += c.warps * c.stages * w.stage_issue

    traffic = copied * xp.where(ring, w.ring_traffic, w.column_traffic)
    rows = c.tokens * c.size
    traffic += rows * (c.row_vectors + 1) * xp.where(ring, w.ring_row_traffic, w.row_traffic)
    traffic *= 1 + w.full_memory * c.fullness**w.fullness_power

    # What one block does in sequence, which only the other resident blocks can hide.
    chain = c.longest_steps * (step * w.step_latency + bias * w.bias_latency)
    chain += c.stages * (w.stage_latency + w.parked_latency * c.size * (1 - 1 / c.slabs) * sums_rpb)
    chain += traffic * w.unbuffered_traffic * (c.buffers == 1)
    chain /= c.blocks**w.hiding

    waiting = xp.where(c.products > 2, w.lone_buffer, w.forward_buffer)
    alone = xp.where(ring, w.lone_ring, w.lone_block) + waiting * (c.buffers == 1)
    losses = w.last_round * c.unfilled + w.idle_warps * c.idle + alone / c.blocks
    work = (issue + traffic + chain) * (1 + losses)

    # Each array passes through memory once: four of them forward, and six in the other passes.
    floor = rows * xp.where(c.products > 2, 6, 4) * xp.where(ring, w.ring_floor, w.floor)
    floor *= 1 + w.unbuffered_floor * (c.buffers == 1)
    limit = work * (1 + (floor / work) ** w.overlap) ** (1 / w.overlap)
    each_round = w.block_start + w.rpb_flush * c.slabs * c.summed_steps
    launches = w.launch + w.stencil_launch * (1 - c.looks_up)
    return limit + c.rounds * each_round + launches


class SweepWeights(NamedTuple):
    """The weights for blocks that sweep. In each pass, they share the mean error of `Weights`."""

    step: float = 1.92
    product: float = 1.83
    conflict: float = 2.42
    rpb_sums: float = 8.77
    uncached: float = 1.22
    visit: float = 9.29
    patch: float = 0.498
    row_issue: float = 0.179
    uneven: float = 0.107
    fill: float = 28.6
    producing: float = 14.3
    latency: float = 6.8
    traffic: float = 1.04
    parked: float = 6.41
    floor: float = 0.755
    rpb_pass: float = 0.831
    overlap: float = 3.19
    last_round: float = 0.00483
    block_start: float = 2010
    stall: float = 68
    late: float = 0.783


def estimate_sweep(c: SweepCounts, w: SweepWeights = SweepWeights(), xp: Any = np) -> Any:  # noqa: B008
    """Returns a smooth maximum of the instructions, one warp's latency, and the traffic."""
    step = w.step + w.product * c.products * c.size * (1 + w.conflict * c.conflicts)
    step += w.rpb_sums * (c.summed_steps > 0) + w.uncached * c.uncached
    work = c.steps * step + c.visits * w.visit
    work += c.patches * (w.patch + (c.row_vectors + 1) * c.size * w.row_issue)
    issue = work * (1 + w.uneven * c.uneven / c.blocks)
    # Without a producer, the slowest warp also starts the copies, which costs more.
    latency = work * c.busiest + c.releases * xp.where(c.producer > 0, w.producing, w.fill)
    latency *= w.latency / (c.warps * c.blocks)
    rows = c.tokens * c.size
    traffic = rows * (xp.where(c.products > 2, 6, 4) * w.floor + w.parked * c.parked)
    traffic += xp.maximum(c.columns * c.size - rows, 0) * w.traffic
    limit = (issue**w.overlap + latency**w.overlap + traffic**w.overlap) ** (1 / w.overlap)
    waits = c.visits * (c.stalls * w.stall + c.late * c.size * w.late) / (c.warps * c.blocks)
    limit = limit * (1 + w.last_round * c.unfilled) + waits
    limit *= xp.where(c.summed_steps > 0, w.rpb_pass, 1)
    each_start = w.block_start + Weights().rpb_flush * (1 + c.parked) * c.summed_steps
    return limit + c.starts * each_start + Weights().launch + Weights().stencil_launch
