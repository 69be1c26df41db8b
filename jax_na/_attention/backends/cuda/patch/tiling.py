"""Chooses patch, tile and slab shapes from a problem's shapes, by estimated time."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax_na._attention.backends.cuda.patch import sweep_counts, sweeps
from jax_na._attention.backends.cuda.patch.columns import count_steps
from jax_na._attention.backends.cuda.patch.cost import MICROSECONDS, estimate, estimate_sweep
from jax_na._attention.backends.cuda.patch.counts import Counts, count, stack
from jax_na._attention.backends.cuda.patch.plan import has_stencils
from jax_na._attention.backends.cuda.patch.problem import (
    MAX_COPIED_EXTENT,
    MAX_SLAB_EXTENT,
    SLAB_RING_BYTES,
    Problem,
    Tiling,
    Triple,
    line_floats,
    strides,
)
from jax_na._attention.patterns.axes import PATCH_SHAPES

_PATCHES_ALONG_AN_AXIS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MOST_PLANS = 20
_DOUBT_OF_A_SWEEP = 1.05  # of so many, the best is rated too well by chance
_WASTE_OF_A_PATCH = 1.06  # the most steps worth trying, over those of the best shape


class _Tile(NamedTuple):
    patch: Triple
    patches: Triple
    halo: Triple
    span: Triple


def choose_tiling(problem: Problem) -> Tiling:
    return _best(problem)[1]


def estimated_time(problem: Problem) -> float:
    """Returns the chosen tiling's microseconds on an H100, or infinity if slots fit no stencils."""
    return MICROSECONDS * _best(problem)[0]


@functools.lru_cache(maxsize=256)
def _best(problem: Problem) -> tuple[float, Tiling]:
    counts = counted_candidates(problem)
    times = dict(zip(counts, estimate(stack([*counts.values()])), strict=True))
    if swept := {x: sweep_counts.count(problem, x) for x in sweep_candidates(problem)}:
        rated = _DOUBT_OF_A_SWEEP * estimate_sweep(stack([*swept.values()]))
        times |= dict(zip(swept, rated, strict=True))
    checked: dict[Tiling, float] = {}
    for tiling in sorted(times, key=times.__getitem__):
        best = min(checked.values(), default=math.inf)
        if times[tiling] >= best or (
            len(checked) >= _MOST_PLANS and (best < math.inf or problem.bakes_slots)
        ):
            break
        if tiling.uses_tma or problem.bakes_slots:
            checked[tiling] = times[tiling] if has_stencils(problem, tiling) else math.inf
        else:
            checked[tiling] = estimate(as_planned(problem, tiling, counts[tiling]))
    tiling = min(checked, key=checked.__getitem__)
    return float(checked[tiling]) / (_DOUBT_OF_A_SWEEP if tiling.sweeps else 1), tiling


def sweep_candidates(problem: Problem) -> Iterator[Tiling]:
    for summed_steps in problem.summed_step_options * problem.can_sweep:
        for patch in _compact_patches(problem):
            yield from sweeps.candidates(problem, patch, summed_steps)


def counted_candidates(problem: Problem) -> dict[Tiling, Counts]:
    """Returns the candidates, and each again without stencils where that may be quicker."""
    counts = {tiling: count(problem, tiling) for tiling in candidates(problem)}
    counts = {x: counted for x, counted in counts.items() if not (x.slab_ring and counted.looks_up)}
    if not problem.has_quick_lookups:
        return counts
    return counts | {
        dataclasses.replace(tiling, stencils=False): counted._replace(looks_up=True)
        for tiling, counted in counts.items()
        if not (counted.looks_up or tiling.slab_ring)
    }


def as_planned(problem: Problem, tiling: Tiling, counts: Counts) -> Counts:
    """Only the plan shows whether a halo in slabs has few enough footprints for stencils."""
    if counts.looks_up or counts.slabs == 1:
        return counts
    return counts._replace(looks_up=not has_stencils(problem, tiling))


def candidates(problem: Problem) -> Iterator[Tiling]:
    """Yields the tilings that fit the card and are worth comparing, besides those that sweep."""
    longest_sums = max(problem.summed_step_options)
    for summed_steps in problem.summed_step_options:
        resident_warps = problem.resident_warps(summed_steps)
        # The longest sums leave registers for so few warps that nothing would hide a wait.
        buffer_options: tuple[int, ...] = (2,) if summed_steps == 16 else (1, 2)
        if problem.rows_stay_in_shared_memory:
            buffer_options = (1,)
        for tile in _compact_tiles(problem, resident_warps):
            if math.prod(tile.span) > 16 * summed_steps and summed_steps < longest_sums:
                continue  # longer sums would park dQ less often
            warps = math.prod(tile.patches)
            seen = set()
            for blocks, buffers, ring in itertools.product(
                range(1, resident_warps // warps + 1), buffer_options, {False, problem.suits_tma}
            ):
                if buffers == 1 and 2 * warps > resident_warps and problem.vector_bytes <= 64:
                    continue  # one block with one buffer overlaps nothing, and here two fit
                room = (
                    problem.card.shared_bytes_for(blocks)
                    - problem.job_state_bytes
                    - SLAB_RING_BYTES * ring
                )
                for slab in _slabs(problem, tile, room, buffers, summed_steps, ring):
                    if (slab, buffers, ring) not in seen:
                        seen.add((slab, buffers, ring))
                        sizes = tile.patch, tile.patches, slab
                        yield Tiling(*sizes, buffers, summed_steps, slab_ring=ring)


def _compact_patches(problem: Problem) -> list[Triple]:
    """Returns the shapes of patch that need the fewest steps."""

    def steps(patch: Triple) -> float:
        count = math.prod(s.runs for s in problem.spans(patch))
        return count * (math.prod(s.total for s in problem.spans(patch)) / count / 16 + 2)

    shapes = sorted(PATCH_SHAPES, key=lambda patch: (steps(patch), patch))
    return [x for x in shapes[:4] if steps(x) <= _WASTE_OF_A_PATCH * steps(shapes[0])]


def _compact_tiles(problem: Problem, most_warps: int) -> Iterator[_Tile]:
    """Yields the tiles with the smallest halos, for each compact patch and each size of block."""
    for patch in _compact_patches(problem):
        footprints = problem.spans(patch)
        options = [
            [n for n in _PATCHES_ALONG_AN_AXIS if n <= footprint.in_a_group]
            for footprint in footprints
        ]
        by_warps: dict[int, list[tuple[float, Triple]]] = {}
        for patches in itertools.product(*options):
            warps = math.prod(patches)
            if warps <= most_warps:
                halos = problem.spans(patch, patches)
                traffic = math.prod(s.total for s in halos)
                idle = 16 * warps * math.prod(s.runs for s in halos)
                by_warps.setdefault(warps, []).append((traffic + idle, patches))
        for warps, ranked in by_warps.items():
            if warps < min(max(by_warps), 2) and not problem.rows_stay_in_shared_memory:
                continue
            for _, patches in sorted(ranked)[: 2 + (warps % 4 == 0)]:
                halo = tuple(s.widest for s in problem.spans(patch, patches))
                yield _Tile(
                    patch, patches, halo, tuple(footprint.widest for footprint in footprints)
                )


def _slabs(
    problem: Problem, tile: _Tile, room: int, buffers: int, summed_steps: int, uses_tma: bool
) -> Iterator[Triple]:
    """Yields the largest slab that fits, if any, and the same with fewer bank conflicts."""
    warps = math.prod(tile.patches)
    left = room - warps * problem.patch_bytes - problem.additional_bytes
    longest = MAX_COPIED_EXTENT if uses_tma else MAX_SLAB_EXTENT

    def fits(slab: Sequence[int]) -> bool:
        parked = warps * problem.parked_bytes * any(map(operator.lt, slab, tile.halo))
        memory = problem.slab_memory(math.prod(slab), buffers, uses_tma)
        if memory.buffers + memory.token_list + parked > left or max(slab) > longest:
            return False
        if not summed_steps:
            return True
        footprint = [min(pair) for pair in zip(slab, tile.span, strict=True)]
        lines = 32 * warps * line_floats(footprint, tile.patch)
        return math.prod(footprint) <= 16 * summed_steps and lines <= room

    if slab := _largest_slab(tile.halo, longest, fits):
        yield slab
        yield from filter(fits, _padded(slab, tile.span))


@functools.lru_cache(maxsize=1024)
def _padded(slab: Triple, span: Triple) -> list[Triple]:
    """Lengthens lines and planes just enough to spread the widest footprint over the banks."""

    def conflicts(slab: Triple) -> float:
        only_the_widest = tuple(((size, 1),) for size in map(min, slab, span))
        return count_steps(only_the_widest, strides(slab))[1]

    if conflicts(slab) == 0:
        return []
    lines = range(slab[1], slab[1] + 1 + (slab[0] > 1))
    longer = [(slab[0], y, x) for y in lines for x in range(slab[2], slab[2] + 5)]
    return [min(longer, key=lambda padded: (1 + conflicts(padded)) ** 2 * math.prod(padded))]


def _largest_slab(
    whole: Triple, longest: int, fits: Callable[[Sequence[int]], bool]
) -> Triple | None:
    """Returns the largest slab that fits. Outer axes are cut first, to keep lines whole."""
    slab = list(whole)
    if fits(slab):
        return whole
    for axis, halo in enumerate(whole):
        slab[axis] = 1
        if not fits(slab):
            continue
        low, high = 1, min(halo, longest)
        while low < high:
            slab[axis] = (low + high + 1) // 2
            low, high = (slab[axis], high) if fits(slab) else (low, slab[axis] - 1)
        slab[axis] = -(-halo // -(-halo // low))  # as many slabs, of even size
        if axis == 2 and slab[axis] < halo and low >= 16:
            slab[axis] = min(-(-slab[axis] // 16), low // 16) * 16  # whole steps
        return tuple(slab)
    return None
