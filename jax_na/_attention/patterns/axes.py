"""Which keys each query sees along one axis. Every route takes its geometry from here."""

import dataclasses
import functools
import itertools
import math
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]
Causality = bool | Literal["block"]
Boundary = Literal["shift", "truncate", "circular"]

# The ways to arrange 16 rows on three axes.
PATCH_SHAPES = [p for p in itertools.product((1, 2, 4, 8, 16), repeat=3) if math.prod(p) == 16]
LONGEST_RUN = 128


class Groups(NamedTuple):
    """Consecutive dilation groups of equal size, which therefore have the same windows.

    Member `i` of group `g` is position `i * dilation + g`. Query `i` sees keys `start[i]` to
    `end[i] - 1` of its own group, and neither bound ever decreases with `i`. Where the group
    wraps, keys below 0 and from `keys` on are those at its other end.
    """

    numbers: range
    keys: int
    start: Indices
    end: Indices
    wraps: bool = False

    def of_runs(self, rows: int) -> tuple[Indices, Indices]:
        """Returns the start and the end of the keys that each run of `rows` queries sees."""
        start = self.start[::rows]
        return start, np.append(self.end[rows - 1 :: rows], self.end[-1])[: len(start)]

    def transposed(self) -> "Groups":
        """Returns the same pairs with the roles swapped: for each key, the queries that see it."""
        key = np.arange(self.keys)
        start, end, skipped = self.start, self.end, 0
        if self.wraps:
            laps = self.keys * np.array([[-1], [0], [1]])
            start, end, skipped = (start + laps).ravel(), (end + laps).ravel(), self.keys
        first, last = (np.searchsorted(x, key, "right") - skipped for x in (end, start))
        return Groups(self.numbers, len(self.end), first, last, self.wraps)


@dataclasses.dataclass(frozen=True)
class Axis:
    """A sliding window. The default is the axis that pads a grid to three dimensions."""

    length: int = 1
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    is_causal: Causality = False
    boundary: Boundary = "shift"  # which a causal axis always has
    block_offset: int = 0  # blocks of `stride` members start at minus this
    # Each batch item has a length of its own. `bounds` then hold the windows at every length.
    is_sized: bool = False

    @property
    def whole(self) -> "Axis":
        return self

    @property
    def key_length(self) -> int:
        return self.length

    @property
    def rpb_size(self) -> int:
        return 2 * self.kernel_size - 1

    @property
    def rpb_origin(self) -> int:
        """The rpb's entry for the first query and the first key."""
        return self.kernel_size - 1

    def groups(self) -> list[Groups]:
        return [
            Groups(numbers, size, *self.bounds(size), wraps(self))
            for numbers, size in _group_sizes(self.length, self.dilation)
        ]

    def block_of(self, member: Any) -> Any:
        """Returns the first member of this member's block, which may lie before the group."""
        return member - (member + self.block_offset) % self.stride

    def starts_block(self, position: Any) -> Any:
        return (position + self.block_offset * self.dilation) % (self.stride * self.dilation) == 0

    def last_visible(self, member: Any) -> Any:
        """Returns the last key that a member sees on a causal axis.

        It may lie past the group's end.
        """
        return self.block_of(member) + self.stride - 1 if self.is_causal == "block" else member

    def first_key(self, member: Any, size: Any, xp: Any = np) -> Any:
        """Returns the key of slot 0, in a group of `size`. `xp` is NumPy or `jnp`."""
        block = self.block_of(member)
        if self.is_causal:
            return xp.maximum(xp.minimum(block + self.stride, size) - self.kernel_size, 0)
        first = block + self.stride // 2 - self.kernel_size // 2
        last = xp.maximum(size - self.kernel_size, 0)
        return xp.clip(first, 0, last) if self.boundary == "shift" else first

    def window_of(self, member: Any, size: Any, xp: Any = np) -> tuple[Any, Any]:
        """Returns the first key and the end.

        A window that is longer than its group is cut to it.
        """
        start = self.first_key(member, size, xp)
        if wraps(self):
            width = xp.minimum(size, self.kernel_size)
            start = xp.clip(member - size // 2, start, start + self.kernel_size - width)
            return start, start + width
        end = self.last_visible(member) + 1 if self.is_causal else start + self.kernel_size
        return xp.maximum(start, 0), xp.minimum(end, size)

    def bounds(self, size: int) -> tuple[Indices, Indices]:
        member = np.arange(size)
        start, end = self.window_of(member, size)
        if self.is_sized and not wraps(self):  # a window reaches back furthest from an item's end
            start = self.window_of(member, member + 1)[0]
        return start, end


@dataclasses.dataclass(frozen=True)
class ShardAxis:
    """A run of an axis's queries. Each group's keys start and end so many members further out."""

    whole: Axis
    first: int
    length: int
    before: int
    after: int

    @property
    def dilation(self) -> int:
        """A run that is shorter than the dilation leaves out the groups that it does not meet."""
        return min(self.whole.dilation, self.length)

    @property
    def key_length(self) -> int:
        return self.length + (self.before + self.after) * self.dilation

    @property
    def rpb_size(self) -> int:
        return self.whole.rpb_size

    @property
    def rpb_origin(self) -> int:
        return self.whole.rpb_origin - self.before

    def groups(self) -> list[Groups]:
        step = self.whole.dilation
        changes = (end % step for end in (-self.first, self.whole.length - self.first, self.length))
        cuts = sorted({0, self.dilation} | {cut for cut in changes if cut < self.dilation})
        found = []
        for begin, end in itertools.pairwise(cuts):
            skipped, group = divmod(self.first + begin, step)
            rows = len(range(begin, self.length, step))
            bounds = self.whole.bounds(len(range(group, self.whole.length, step)))
            start, stop = (x[skipped : skipped + rows] - skipped + self.before for x in bounds)
            found.append(Groups(range(begin, end), self.before + rows + self.after, start, stop))
        return found

    def signature(self) -> bytes:
        return window_table(self, False).tobytes()


@dataclasses.dataclass(frozen=True)
class FineAxis:
    """`ratio` queries for each of those of `coarse`, all with its window and its rpb entries.

    `coarse` has no dilation and does not wrap. With a dilation, which divides the ratio, each key
    comes so many times, and each repeat serves a share of its queries.
    """

    coarse: Axis | ShardAxis
    ratio: int
    dilation: int = 1

    @property
    def whole(self) -> Axis:
        return self.coarse.whole

    @property
    def rpb_size(self) -> int:
        return self.coarse.rpb_size

    @property
    def rpb_origin(self) -> int:
        return self.coarse.rpb_origin

    @property
    def length(self) -> int:
        return self.coarse.length * self.ratio

    @property
    def key_length(self) -> int:
        return self.coarse.key_length * self.dilation

    def groups(self) -> list[Groups]:
        (own,) = self.coarse.groups()
        start, end = (np.repeat(x, self.ratio // self.dilation) for x in (own.start, own.end))
        return [Groups(range(self.dilation), own.keys, start, end)]


@dataclasses.dataclass(frozen=True)
class DenseAxis:
    """Every query sees all `keys` keys of its dilation group, with no position bias."""

    length: int
    keys: int
    dilation: int = 1
    rpb_size: ClassVar[int] = 1
    rpb_origin: ClassVar[int] = 0

    @property
    def key_length(self) -> int:
        return self.keys * self.dilation

    def groups(self) -> list[Groups]:
        return [
            Groups(numbers, self.keys, np.zeros(size, np.int64), np.full(size, self.keys))
            for numbers, size in _group_sizes(self.length, self.dilation)
        ]


@dataclasses.dataclass(frozen=True)
class RangeAxis(DenseAxis):
    """Each row sees a range of those columns, which is known only at run time.

    If there is a `run`, a power of two from 16 on, no tile may mix rows of different runs.
    """

    run: int | None = None


@dataclasses.dataclass(frozen=True)
class BandAxis:
    """Query `i` sees those of keys `i - left` to `i + right` that exist, with no position bias."""

    length: int
    left: int
    right: int
    dilation: ClassVar[int] = 1
    rpb_size: ClassVar[int] = 1
    rpb_origin: ClassVar[int] = 0

    @property
    def key_length(self) -> int:
        return self.length

    def groups(self) -> list[Groups]:
        index = np.arange(self.length)
        start, end = np.clip([index - self.left, index + self.right + 1], 0, self.length)
        return [Groups(range(1), self.length, start, end)]


WindowAxis = Axis | ShardAxis
AnyAxis = WindowAxis | FineAxis | DenseAxis | BandAxis


def queries_of_a_key(axis: AnyAxis) -> int:
    """How many queries of a dilation group stand at the position of one key."""
    return axis.ratio // axis.dilation if isinstance(axis, FineAxis) else 1


def wraps(axis: AnyAxis) -> bool:
    """Whether windows wrap around. Those of a shard do not, since its halo has already."""
    return isinstance(axis, Axis) and axis.boundary == "circular"


@functools.lru_cache(maxsize=16)
def row_windows(axis: AnyAxis, rows_are_keys: bool) -> list[Groups]:
    """Returns the columns that each row visits."""
    return [groups.transposed() if rows_are_keys else groups for groups in axis.groups()]


def window_table(axis: AnyAxis, rows_are_keys: bool) -> npt.NDArray[np.int32]:
    """Returns [position, 2]: each row's first column and end, in its group.

    Ranges need no table.
    """
    if isinstance(axis, RangeAxis):
        return np.empty((0, 2), np.int32)
    table = np.empty((axis.key_length if rows_are_keys else axis.length, 2), np.int32)
    for groups in row_windows(axis, rows_are_keys):
        positions = np.arange(len(groups.start))[:, None] * axis.dilation + groups.numbers
        table[positions] = np.stack([groups.start, groups.end], 1)[:, None]
    return table


class Spans(NamedTuple):
    """The columns that runs of consecutive rows see, along one axis."""

    runs: int
    in_a_group: int
    total: int
    widest: int


@functools.lru_cache(maxsize=4096)
def spans(axis: AnyAxis, rows_are_keys: bool, rows: int) -> Spans:
    count = total = widest = in_a_group = 0
    for groups in row_windows(axis, rows_are_keys):
        start, end = groups.of_runs(rows)
        width = end - start
        count += len(groups.numbers) * len(width)
        total += len(groups.numbers) * int(width.sum())
        widest, in_a_group = max(widest, int(width.max())), max(in_a_group, len(width))
    return Spans(count, in_a_group, total, widest)


def three_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Routes work in three dimensions; a lower rank gets leading axes of length 1."""
    return (Axis(),) * (3 - len(axes)) + axes


def _group_sizes(length: int, dilation: int) -> list[tuple[range, int]]:
    size, longer = divmod(length, dilation)
    both = [(range(longer), size + 1), (range(longer, dilation), size)]
    return [(numbers, members) for numbers, members in both if numbers and members]
