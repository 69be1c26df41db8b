"""Lists the tilings whose blocks sweep."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_na._attention.backends.cuda.patch.columns import count_steps
from jax_na._attention.backends.cuda.patch.courses import courses_of, most_kinds
from jax_na._attention.backends.cuda.patch.problem import (
    ALIGNED_CELLS,
    MAX_BUFFERS,
    MAX_COPIED_EXTENT,
    Problem,
    Tiling,
    Triple,
)
from jax_na._attention.backends.cuda.patch.sweep_counts import stencil_bytes

_TILES = 3  # for each patch and each number of blocks on a multiprocessor
_COLUMNS_OF_A_WARP = 200  # that take about as long to copy as its patch takes to compute
_BUFFER_BYTES = 44 << 10
_LEAST_COLUMNS = 64  # of a visit
_MOST_LINES = 1 << 11  # from a tile's first buffer on, which a visit's word can number
_MOST_SPARE_BYTES = 96 << 10  # of a multiprocessor's rings, for lines on their way


def candidates(problem: Problem, patch: Triple, summed_steps: int) -> Iterator[Tiling]:
    resident = problem.resident_warps(summed_steps)
    # The warps meet for additional keys. Otherwise only the rpb pass has too few to spare one.
    producers = [False] if problem.additional_keys else [True, False][: 1 + bool(summed_steps)]
    # A row goes through one query head after the other.
    sharing = (False, True)[: 1 + (problem.members == 1)]
    for blocks, producer, shares in itertools.product((1, 2), producers, sharing):
        tiles = _tiles(problem, patch, resident // blocks - producer, shares)
        bare = (Tiling(patch, x, (), 0, summed_steps, 0, 0, shares, producer) for x in tiles)
        found = ([*_rings(problem, tiling, blocks)] for tiling in bare)
        for tilings in itertools.islice(filter(None, found), _TILES - (blocks > 1)):
            yield from tilings


@functools.lru_cache(maxsize=256)
def _tiles(problem: Problem, patch: Triple, most_warps: int, shares: bool) -> list[Triple]:
    """Returns the patches of each tile worth trying, by fewest copied columns and idle warps."""
    a, counts = problem.first_axis, [x.in_a_group for x in problem.spans(patch)]
    even = [{-(-count // -(-count // n)) for n in range(1, most_warps + 1)} for count in counts]
    tiles = []
    for patches in map(list, itertools.product(*even[:a], [1], *even[a + 1 :])):
        if layers := [n for n in even[a] if n * math.prod(patches) <= most_warps]:
            patches[a] = max(layers)
            tiles.append(tuple(patches))

    def cost(patches: Triple) -> float:
        halos = problem.spans(patch, patches)
        lines = problem.lengths(a)[1] if shares else halos[a].total
        columns = lines * math.prod(x.total for x in halos[a + 1 :])
        # In three dimensions the ring is short, so patches that lie on other planes must wait.
        waiting = (
            halos[a].widest / max(problem.spans(patch)[a].widest, 1) if a == 0 and not shares else 1
        )
        return columns + _COLUMNS_OF_A_WARP * most_warps * waiting * math.prod(
            x.runs for x in halos
        )

    return sorted(tiles, key=lambda patches: (cost(patches), patches))


def _rings(problem: Problem, bare: Tiling, blocks: int) -> Iterator[Tiling]:
    """Yields, for a few sizes of slab and of buffer, the longest ring that fits and is of use."""
    patch, patches, summed_steps = bare.patch, bare.patches, bare.summed_steps
    a, span = problem.first_axis, tuple(x.widest for x in problem.spans(patch))
    halo = tuple(x.widest for x in problem.spans(patch, patches))
    is_too_wide = max(halo[a + 1 :], default=0) > MAX_COPIED_EXTENT - ALIGNED_CELLS
    if is_too_wide or halo[a] >= _MOST_LINES or 0 in halo:
        return
    line_bytes = problem.ring_memory(math.prod(halo[a + 1 :])).buffers
    fit = min(max(_BUFFER_BYTES // blocks // line_bytes, 1), MAX_COPIED_EXTENT)
    for slab in _slab_sizes(problem, span, summed_steps):
        lines = 1 << min(fit, (slab, slab + 1, halo[a])[a]).bit_length() - 1
        if a == 0 and not bare.shares_lines and slab in (2, 4):
            lines = slab  # one copy for each visit
        extents = (*halo[:a], slab, *halo[a + 1 :])
        least = _padded(problem, dataclasses.replace(bare, slab=extents, buffer_lines=lines), span)
        lines = least.buffer_lines
        least = dataclasses.replace(least, kinds=most_kinds(problem, least))
        jump = max(course.longest_jump for course in courses_of(problem, least))
        if (
            least.kinds > least.most_listed_slabs
            or jump > MAX_BUFFERS
            or halo[a] + lines > min(_MOST_LINES, 2 * MAX_BUFFERS * lines)
        ):
            continue
        each = problem.ring_memory(lines * least.cell_steps(problem)[a]).buffers
        needed = max(course.least_buffers for course in courses_of(problem, least))
        room = problem.card.shared_bytes_for(blocks) - least.shared_bytes(problem)
        in_use = max(needed, -(-_lines_in_use(problem, least) // lines))
        room += least.slab_memory(problem).buffers if room >= 0 else 0
        most = min(in_use + -(-_MOST_SPARE_BYTES // blocks // each), MAX_BUFFERS)
        if problem.additional_keys:  # for which the warps meet before each item
            needed = max(needed, -(-halo[a] // lines) + 1)
        fitting = {min((room - kept) // each, most) for kept in (0, stencil_bytes(problem, least))}
        yield from (dataclasses.replace(least, buffers=n) for n in sorted(fitting) if n >= needed)


def _slab_sizes(problem: Problem, span: Triple, summed_steps: int) -> list[int]:
    """Shorter slabs let warps release lines sooner, but each visit has a cost."""
    lines, columns = span[problem.first_axis], math.prod(span[problem.first_axis + 1 :])
    if summed_steps:
        most = 16 * summed_steps // columns
        is_whole = most >= lines or summed_steps == max(problem.summed_step_options)
        return [-(-lines // -(-lines // most))] if most and is_whole else []
    if problem.additional_keys:
        return [lines]
    sizes = {-(-lines // n) for n in range(1, min(lines, 16) + 1)}
    return sorted(n for n in sizes if n == lines or n * columns >= _LEAST_COLUMNS)[:4]


def _padded(problem: Problem, tiling: Tiling, span: Triple) -> Tiling:
    """Lengthens the lines, so that buffers are aligned and footprints spread over the banks."""
    a, (planes, lines, tokens) = problem.first_axis, tiling.slab
    if a == 2:
        return dataclasses.replace(tiling, buffer_lines=max(tiling.buffer_lines, ALIGNED_CELLS))
    widest = tuple(((size, 1),) for size in map(min, tiling.slab, span))

    def cost(padded: Tiling) -> float:
        steps = padded.cell_steps(problem)
        if steps[a] * padded.buffer_lines % ALIGNED_CELLS:
            return math.inf
        return (1 + count_steps(widest, steps)[1]) ** 2 * steps[a]

    slabs = ((planes, lines, tokens + more) for more in range(5))
    return min((dataclasses.replace(tiling, slab=slab) for slab in slabs), key=cost)


def _lines_in_use(problem: Problem, tiling: Tiling) -> int:
    """Returns the lines that all warps together read at a time, if none waits for another."""
    a = problem.first_axis
    span, halo = tiling.cut_extents(problem)[a], tiling.halo(problem)[a]
    if tiling.summed_steps or not tiling.shares_lines:
        return halo - span + tiling.slab[a]
    advance = halo - span + tiling.patch[a]
    return min(abs(span - advance) + 2 * tiling.slab[a], halo)
