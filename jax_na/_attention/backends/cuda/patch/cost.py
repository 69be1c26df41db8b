"""Estimates how long tilings take, from their counts."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jax_na._attention.backends.cuda.patch.counts import Counts


class Weights(NamedTuple):
    """Relative costs, fitted to times on an H100 by `python -m bench.tune`. A step costs 1."""

    step_at_any_size: float = 4.33
    lookup: float = 1.34
    crowded_cache: float = 0.131
    uncached: float = 0.561
    uncached_latency: float = 25
    cache_knee: float = 0.0135
    row_issue: float = 11.8
    memory: float = 0.00936
    column_traffic: float = 0.182
    row_traffic: float = 5.19
    parked_traffic: float = 3.59
    step_latency: float = 77.1
    stage_latency: float = 408
    unbuffered_latency: float = 628
    unbuffered_traffic: float = 0.065
    row_latency: float = 57
    rpb_flush: float = 1660
    buffered_wait: float = 0.0539
    hiding: float = 1.86
    overlap: float = 3.91
    full_memory: float = 3.39
    idle_warps: float = 0.102
    uneven_schedulers: float = 0.289
    short_jobs: float = 0.096
    lone_block: float = 0.0663
    key_columns: float = 1.42
    fullness_power: float = 2.12
    block_start: float = 1370
    long_sums: float = 0.0175
    lone_buffer: float = 0.0925
    lone_rpb: float = 0.0176
    large_blocks: float = 0.0292
    unbuffered_slabs: float = 0.089


def estimate(counts: npt.ArrayLike, w: Weights = Weights()) -> npt.NDArray[np.float64]:  # noqa: B008
    """For each `Counts` of a list, a time in any unit: a smooth maximum of three limits."""
    c = Counts(*np.asarray(counts, float).T)
    sums_rpb = c.summed_steps > 0
    crowded = w.crowded_cache * c.crowding / (c.crowding + w.cache_knee)
    bias = np.where(c.looks_up, w.lookup, (crowded + w.uncached) * c.uncached)
    step = (w.step_at_any_size + c.products * c.size / 3) / (w.step_at_any_size + 1) + bias
    rows = c.row_loads * (c.row_vectors + 1) * c.size
    parked = c.stages * c.size * (c.slabs - 1) / c.slabs * sums_rpb
    columns = c.columns * c.size * np.where(c.products == 4, w.key_columns, 1)

    warps = np.round(c.blocks) * c.warps
    issue = c.steps * step + c.warps * rows * w.row_issue
    issue *= 1 + w.uneven_schedulers * (-warps % 4) / warps
    traffic = c.tokens * c.size * (c.row_vectors + 3) * w.memory + columns * w.column_traffic
    traffic += c.warps * (rows * w.row_traffic + parked * w.parked_traffic)
    traffic *= 1 + w.full_memory * c.fullness**w.fullness_power
    # What one block does in sequence, which only the other resident blocks can hide.
    chain = c.longest_steps * step * w.step_latency + c.stages * w.stage_latency
    chain += rows * w.row_latency
    chain += c.stages * w.uncached_latency * np.maximum(c.uncached, c.looks_up)
    limits = issue**w.overlap + traffic**w.overlap + (chain / c.blocks) ** w.overlap

    # With one buffer a block waits for every copy; with two, only for a place in the queue.
    every_copy = c.stages * w.unbuffered_latency + traffic * w.unbuffered_traffic
    waiting = np.where(c.buffers == 1, every_copy, traffic * w.buffered_wait) / c.blocks**w.hiding
    each_round = w.block_start + c.slabs * w.rpb_flush * sums_rpb
    losses = w.idle_warps * c.idle + w.short_jobs * np.minimum(c.rounds - 1, 2)
    losses += w.lone_block / c.blocks
    losses += (w.lone_buffer * (c.buffers == 1) + w.lone_rpb * sums_rpb) * (c.blocks < 2)
    losses += w.long_sums * (c.summed_steps == 16)
    losses += (w.large_blocks * c.warps / 8 + w.unbuffered_slabs * (c.buffers == 1)) * (c.slabs > 1)
    return np.asarray((limits ** (1 / w.overlap) + waiting + c.rounds * each_round) * (1 + losses))
