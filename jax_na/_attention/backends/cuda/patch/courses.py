"""Orders the tiles of the swept axis, and numbers the lines that the ring brings for them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jax_na._attention.backends.cuda.patch.problem import Problem, Tiling
from jax_na._attention.backends.cuda.patch.tiles import TileClass, classes_along, footprint_kinds
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.patterns.axes import Indices
from jax_na._runtime.custom_call import round_up


@dataclasses.dataclass(frozen=True, eq=False)
class Course:
    """Tiles in the order in which a block takes them.

    A tile whose halo meets that of the one before may share its lines. Any other starts with a new
    buffer.
    """

    classes: Indices  # [tiles]
    origins: Indices  # [tiles, 2]: the positions of the first row, and of the first buffer's line
    first_buffers: Indices  # [tiles]
    tile_buffers: Indices  # [tiles]: how many from there on it needs
    # [tiles, slabs, patches], counted from that buffer. From the lowest bit on: 8 bits for the
    # first buffer that the warp keeps, 8 for the end of those that it reads, 5 for the kind of
    # footprint, and 11 for its first line.
    visits: Indices
    extents: Indices  # [classes of the axis, slabs, patches]: the lines of each footprint
    kinds: Indices  # [classes of the axis, slabs, patches]; the most frequent kind comes first
    examples: Indices  # [kinds, 3], as in `FootprintKinds`
    # [tiles, slabs, patches]: with so many buffers, the next visit's lines come during this one.
    double_buffered: Indices
    buffers: int
    member_buffers: int  # of a tile for each query head, if there are several
    least_buffers: int  # with fewer, some warp would wait forever
    longest_jump: int


def courses_of(problem: Problem, tiling: Tiling) -> list[Course]:
    a = problem.first_axis
    sizes = tiling.patch[a], tiling.patches[a], tiling.slab[a], tiling.buffer_lines
    return _courses(problem, *sizes, tiling.shares_lines)


def most_kinds(problem: Problem, tiling: Tiling) -> int:
    return max(len(course.examples) for course in courses_of(problem, tiling))


@functools.lru_cache(maxsize=1024)
def _courses(
    problem: Problem, patch: int, patches: int, slab: int, lines: int, shares: bool
) -> list[Course]:
    """A course of one class needs fewer stencils, and the rpb pass sums over like tiles."""
    classes = classes_along(problem, problem.axes[problem.first_axis], patch, patches, True)
    numbers = range(len(classes))
    is_mixed = shares and problem.kind is not Pass.RPB_GRADIENT
    sets = [[*numbers]] if is_mixed else [[n] for n in numbers]
    return [_course(problem, classes, own, slab, lines, shares) for own in sets]


@functools.lru_cache(maxsize=1024)
def _kinds(
    classes: tuple[TileClass, ...], own: tuple[int, ...], slab: int, has_rpb: bool
) -> tuple[Indices, Indices]:
    """Numbers the kinds of footprint that these classes have, and gives an example of each."""
    slabs = max(classes[n].slabs(slab) for n in own)
    found = footprint_kinds([classes[n] for n in own], slab, has_rpb, slabs)
    kinds = np.array(found.of_footprint)
    tiles = np.array([len(classes[n].origins) for n in own]).repeat(kinds[0].size)
    order = np.argsort(-np.bincount(kinds.ravel(), tiles), kind="stable")
    of_classes = np.zeros((len(classes), *kinds.shape[1:]), np.int64)
    of_classes[[*own]] = order.argsort()[kinds]
    examples = found.examples[order]
    examples[:, 0] = np.array(own)[examples[:, 0]]
    return of_classes, examples


def _course(
    problem: Problem,
    every: list[TileClass],
    own: Sequence[int],
    slab: int,
    buffer_lines: int,
    shares: bool,
) -> Course:
    dilation = problem.axes[problem.first_axis].dilation
    classes = np.repeat(own, [len(every[n].origins) for n in own])
    origins = np.concatenate([every[n].origins for n in own])
    order = np.lexsort((origins[:, 0], origins[:, 0] % dilation))
    classes, origins = classes[order], origins[order]

    spans = np.array([tile.spans for tile in every])[:, None]
    steps = slab * np.arange(max(every[n].slabs(slab) for n in own))[:, None]
    extents = np.clip(spans[..., 1] - spans[..., 0] - steps, 0, slab)
    # The rpb pass takes one slab through all tiles, and the ring then starts so much later.
    steps *= problem.kind is not Pass.RPB_GRADIENT
    begins = np.minimum(spans[..., 0] + steps, spans[..., 1])
    halos = (begins + extents).max((1, 2))[classes]
    member_lines = round_up(max(x.halo for x in every), buffer_lines) * (problem.members > 1)

    starts, groups = np.divmod(origins[:, 1], dilation)
    joins = shares & (groups[1:] == groups[:-1]) & (starts[1:] <= (starts + halos)[:-1])
    if member_lines:
        halos = np.full_like(halos, problem.members * member_lines)
    opens = np.append(True, ~joins)
    firsts, sweeps = np.flatnonzero(opens), opens.cumsum() - 1
    lengths = np.maximum.reduceat(starts + halos, firsts) - starts[firsts]
    lengths = -(-lengths // buffer_lines) * buffer_lines
    first_lines = (lengths.cumsum() - lengths - starts[firsts])[sweeps] + starts

    # A warp keeps what its next patch needs, even while it works on later lines.
    first_buffers, leads = np.divmod(first_lines, buffer_lines)
    begin = leads[:, None, None] + begins[classes]
    later = (
        np.roll(begin[:, :1], -1, 0)
        + buffer_lines * np.diff(first_buffers, append=0)[:, None, None]
    )
    kept = (
        np.where(np.append(joins, False)[:, None, None], np.minimum(begin, later), begin)
        // buffer_lines
    )
    ends = -(-(begin + extents[classes]) // buffer_lines)
    kinds, examples = _kinds(tuple(every), tuple(own), slab, problem.has_rpb)
    tile_buffers = -(-(leads + halos) // buffer_lines)
    origins[:, 1] -= dilation * leads
    buffers, of_member = int(lengths.sum()) // buffer_lines, member_lines // buffer_lines
    next_ends = np.roll(ends, -1, 0)
    next_ends += of_member or np.diff(first_buffers, append=buffers)[:, None, None]
    if problem.kind is not Pass.RPB_GRADIENT:
        next_ends = np.concatenate([ends[:, 1:], next_ends[:, :1]], 1)
    return Course(
        classes,
        origins,
        first_buffers,
        tile_buffers,
        kept | ends << 8 | kinds[classes] << 16 | begin << 21,
        extents,
        kinds,
        examples,
        next_ends - kept,
        buffers,
        member_buffers=of_member,
        least_buffers=max(int((ends - kept).max()), 1),
        longest_jump=_longest_jump(kept, tile_buffers, of_member),
    )


def _longest_jump(kept: Indices, counts: Indices, of_member: int) -> int:
    """Bounds the buffers that a warp leaves at once, wherever its job starts and ends."""
    to_end = (of_member or counts[:, None]) - kept[:, -1]
    return int(to_end.max(initial=0) + kept[:, 0].max() + np.diff(kept, axis=1).max(initial=0))
