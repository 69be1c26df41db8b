"""Which keys each query sees along one axis. Every route takes its geometry from here."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]


class Groups(NamedTuple):
    """Consecutive dilation groups of equal size, which therefore have the same windows.

    Member `i` of group `g` is position `i * dilation + g`. Query `i` sees keys `start[i]` to
    `end[i] - 1` of its own group, and neither bound ever decreases with `i`.
    """

    numbers: range
    keys: int
    start: Indices
    end: Indices

    def transposed(self) -> "Groups":
        """The same pairs with the roles swapped: for each key, the queries that see it."""
        key = np.arange(self.keys)
        first = np.searchsorted(self.end, key, side="right")
        return Groups(self.numbers, len(self.end), first, np.searchsorted(self.start, key, "right"))


@dataclasses.dataclass(frozen=True)
class Axis:
    """A sliding window. The default is the axis that pads a grid to three dimensions."""

    length: int = 1
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    is_causal: bool = False

    @property
    def key_length(self) -> int:
        return self.length

    @property
    def table_size(self) -> int:
        return 2 * self.kernel_size - 1

    def groups(self) -> list[Groups]:
        return [
            Groups(numbers, size, *self._bounds(size))
            for numbers, size in _group_sizes(self.length, self.dilation)
        ]

    def _bounds(self, size: int) -> tuple[Indices, Indices]:
        index = np.arange(size)
        block = index // self.stride * self.stride
        if self.is_causal:
            start = np.minimum(block + self.stride, size) - self.kernel_size
            return np.maximum(start, 0), index + 1
        start = block + self.stride // 2 - self.kernel_size // 2
        start = np.clip(start, 0, size - self.kernel_size)
        return start, start + self.kernel_size


@dataclasses.dataclass(frozen=True)
class DenseAxis:
    """Every query sees all `keys` keys of its dilation group, with no position bias."""

    length: int
    keys: int
    dilation: int = 1
    table_size: ClassVar[int] = 1

    @property
    def key_length(self) -> int:
        return self.keys * self.dilation

    def groups(self) -> list[Groups]:
        return [
            Groups(numbers, self.keys, np.zeros(size, np.int64), np.full(size, self.keys))
            for numbers, size in _group_sizes(self.length, self.dilation)
        ]


@dataclasses.dataclass(frozen=True)
class BandAxis:
    """Query `i` sees those of keys `i - left` to `i + right` that exist, with no position bias."""

    length: int
    left: int
    right: int
    dilation: ClassVar[int] = 1
    table_size: ClassVar[int] = 1

    @property
    def key_length(self) -> int:
        return self.length

    def groups(self) -> list[Groups]:
        index = np.arange(self.length)
        start, end = np.clip([index - self.left, index + self.right + 1], 0, self.length)
        return [Groups(range(1), self.length, start, end)]


AnyAxis = Axis | DenseAxis | BandAxis


@functools.lru_cache(maxsize=16)
def row_windows(axis: AnyAxis, rows_are_keys: bool) -> list[Groups]:
    """The columns that each row visits."""
    return [groups.transposed() if rows_are_keys else groups for groups in axis.groups()]


def three_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Routes work in three dimensions; a lower rank gets leading axes of length 1."""
    return (Axis(),) * (3 - len(axes)) + axes


def _group_sizes(length: int, dilation: int) -> list[tuple[range, int]]:
    size, longer = divmod(length, dilation)
    both = [(range(longer), size + 1), (range(longer, dilation), size)]
    return [(numbers, members) for numbers, members in both if numbers and members]
