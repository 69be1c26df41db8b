"""Cuts one axis into tiles, and sorts them into classes of equal geometry."""

import dataclasses
import functools

import numpy as np

from jax_na._attention.backends.cuda.problem import Problem
from jax_na._attention.patterns.axes import AnyAxis, Indices, queries_of_a_key, row_windows


@dataclasses.dataclass(frozen=True, eq=False)
class TileClass:
    """Tiles whose rows have the same windows, counted from the start of the halo."""

    rows: int  # that lie in the grid
    lead: int  # first column minus first row, in positions of the keys
    phase: int  # on a fine axis: the queries of the first one's key that come before it
    ratios: tuple[int, int]  # the rows and the columns for each of those positions
    before: int  # columns of the halo that wrap around from the other end
    until: int  # the first that wraps around from the start, or the halo's size
    windows: Indices  # [patches, patch, 2]; empty for rows past the grid
    origins: Indices  # [tiles, 2]: the positions of the first row and the first column
    is_swept: bool = False  # each patch then counts its slabs from its own first column
    is_edge: bool = False  # as in edges.py

    @functools.cached_property
    def spans(self) -> Indices:
        """[patches, 2]: the columns that some row of each patch sees."""
        return np.stack([self.windows[:, 0, 0], self.windows[:, :, 1].max(1)], 1)

    @functools.cached_property
    def halo(self) -> int:
        return int(self.spans[:, 1].max())

    @property
    def widest_span(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).max())

    def slabs(self, slab: int) -> int:
        return max(-(-(self.widest_span if self.is_swept else self.halo) // slab), 1)

    def footprints(self, slab: int, slabs: int = 0) -> tuple[Indices, Indices]:
        """Each footprint's first column and extent, both [slabs, patches]."""
        origin = (
            np.arange(slabs or self.slabs(slab))[:, None] * slab + self.is_swept * self.spans[:, 0]
        )
        begin = np.maximum(self.spans[:, 0], origin)
        return begin, np.maximum(np.minimum(self.spans[:, 1], origin + slab) - begin, 0)


def classes_along(
    problem: Problem, axis: AnyAxis, patch: int, patches: int, is_swept: bool
) -> list[TileClass]:
    needs_lead = problem.has_rpb or problem.needs_patches
    classes = _tile_classes(axis, problem.rows_are_keys, patch, patches, needs_lead, is_swept)
    if not problem.bakes_slots:
        return classes
    return [dataclasses.replace(x, origins=origin[None]) for x in classes for origin in x.origins]


@functools.lru_cache(maxsize=256)
def _tile_classes(
    axis: AnyAxis, rows_are_keys: bool, patch: int, patches: int, needs_lead: bool, is_swept: bool
) -> list[TileClass]:
    """Returns the classes of one axis. A lead that is not needed is left at zero."""
    size, dilation = patch * patches, axis.dilation
    # The kernels count from the rpb's middle, where a shard's first query does not lie.
    shift = (axis.rpb_origin - axis.rpb_size // 2) * (-1 if rows_are_keys else 1)
    ratios = (queries_of_a_key(axis) if needs_lead else 1, 1)[:: -1 if rows_are_keys else 1]
    found: dict[bytes, tuple[Indices, list[Indices]]] = {}
    for groups in row_windows(axis, rows_are_keys):
        length = len(groups.start)
        first_row = np.arange(0, length, size)
        first_column = groups.start[first_row]
        bounds = np.full((len(first_row) * size, 2), groups.start[0])
        bounds[:length, 0], bounds[:length, 1] = groups.start, groups.end
        last_column = groups.end[np.minimum(first_row + size, length) - 1]
        phases = first_row % ratios[0]
        signatures = np.column_stack(
            [
                np.minimum(length - first_row, size),
                (first_column // ratios[1] - first_row // ratios[0] + shift) * needs_lead,
                np.where(phases + size > ratios[0], phases, 0),  # which matters only then
                np.maximum(-first_column, 0),
                np.minimum(last_column, groups.keys) - first_column,
                np.maximum(bounds.reshape(len(first_row), -1) - first_column[:, None], 0),
            ]
        )
        corners = np.stack([first_row, first_column], 1)[:, None] * dilation
        origins = corners + np.array(groups.numbers)[:, None]
        changes = np.flatnonzero((signatures[1:] != signatures[:-1]).any(1)) + 1
        for begin, end in zip([0, *changes], [*changes, len(first_row)], strict=True):
            _, members = found.setdefault(signatures[begin].tobytes(), (signatures[begin], []))
            members.append(origins[begin:end].reshape(-1, 2))
    return [
        TileClass(
            int(s[0]),
            int(s[1]),
            int(s[2]),
            (ratios[0], ratios[1]),
            int(s[3]),
            int(s[4]),
            s[5:].reshape(patches, patch, 2),
            np.concatenate(members),
            is_swept,
        )
        for s, members in found.values()
    ]


def footprint_extents(classes: list[TileClass], slab: int) -> Indices:
    """Every extent that a footprint can have, zero included, in increasing order."""
    begin, end = np.concatenate([tile.spans for tile in classes]).T
    if classes[0].is_swept:
        begin, end = 0 * begin, end - begin
    first_end = np.minimum(end, (begin // slab + 1) * slab)
    whole_slabs, last = np.divmod(end - first_end, slab)
    return np.unique(np.concatenate([[0], first_end - begin, last, slab * (whole_slabs > 0)]))


@dataclasses.dataclass(frozen=True)
class FootprintKinds:
    """Footprints along one axis with the same mask and rpb entries share a kind."""

    of_footprint: list[Indices]  # for each class, [slabs, patches]
    examples: Indices  # [kinds, 3]: class, slab, patch


def footprint_kinds(
    classes: list[TileClass], slab: int, has_rpb: bool, slabs: int = 0, are_distinct: bool = False
) -> FootprintKinds:
    """Each class has its own number of slabs, unless `slabs` says how many."""
    kinds: dict[bytes, int] = {}
    examples: list[tuple[int, ...]] = []
    of_footprint = []
    for number, tile in enumerate(classes):
        patches, patch, _ = tile.windows.shape
        begin, extent = tile.footprints(slab, slabs)
        inside = np.clip(tile.windows - begin[..., None, None], 0, extent[..., None, None])
        rows = np.divmod(tile.phase + np.arange(patches) * patch, tile.ratios[0])
        columns = np.divmod(begin, tile.ratios[1])
        phases = np.maximum(rows[1] + patch, tile.ratios[0]) + columns[1]  # if they matter
        own = (np.arange(begin.size).reshape(begin.shape) * len(classes) + number) * are_distinct
        places = np.stack([(tile.lead + columns[0] - rows[0]) * has_rpb, phases * has_rpb, own], -1)
        signatures = np.concatenate(
            [inside.reshape(*begin.shape, -1), places * (extent > 0)[..., None]], -1
        )
        kind = np.empty_like(begin)
        for footprint in np.ndindex(begin.shape):
            kind[footprint] = kinds.setdefault(signatures[footprint].tobytes(), len(kinds))
            if kind[footprint] == len(examples):
                examples.append((number, *footprint))
        of_footprint.append(kind)
    return FootprintKinds(of_footprint, np.array(examples))
