"""Lists the columns of a footprint in the order that a warp visits them, and counts their steps."""

import functools
from typing import Any

import numpy as np

from jax_na._attention.backends.cuda.patch.problem import MAX_SLAB_EXTENT, Triple
from jax_na._attention.patterns.axes import Indices

COORDINATE_WEIGHTS = np.array([1 << 20, 1 << 10, 1])
PADDING_COLUMN = MAX_SLAB_EXTENT

# Each extent that footprints have along one axis, and its share of them.
Extents = tuple[tuple[int, float], ...]


def lane_addresses(cells: Indices, pitch: int) -> Indices:
    """Returns [steps, 32]: each lane's `ldmatrix` address, in 16 bytes from a footprint's corner.

    The low half of a word is for dot products and the high half for weighted sums.
    """
    lane = np.arange(32)
    units = cells.reshape(-1, 16) * (pitch // 16)
    for_products = units[:, lane % 8 + lane // 16 * 8] + lane // 8 % 2
    return for_products | (units[:, lane % 16] + lane // 16) << 16


@functools.lru_cache(maxsize=1024)
def footprint_columns(extent: Triple, cell_steps: Triple) -> Indices:
    """Returns [columns, 5]: the cell in the slab, packed coordinates, and the three coordinates.

    Whole steps of 16 are filled with masked copies of real columns. `ldmatrix` reads 8 columns at
    once, without a bank conflict if their cells differ modulo 8, so each residue gets its own
    place in every group of 8 for as long as the groups last.
    """
    coordinates = np.indices(extent).reshape(3, -1).T
    count = len(coordinates)
    if count == 0:
        return np.zeros((0, 5), np.int64)
    cells = coordinates @ np.array(cell_steps)
    groups = -(-count // 16) * 2
    by_residue = np.argsort(cells % 8, kind="stable")
    residue = cells[by_residue] % 8
    first_of_residue = np.searchsorted(residue, np.arange(8))
    rank = np.arange(count) - first_of_residue[residue]
    fits = rank < groups

    order = np.full(8 * groups, -1)
    order[8 * rank[fits] + residue[fits]] = by_residue[fits]
    holes = np.flatnonzero(order < 0)
    left_over = by_residue[~fits]
    order[holes[: len(left_over)]] = left_over
    padding = holes[len(left_over) :]
    order[padding] = by_residue[np.minimum(first_of_residue[padding % 8], count - 1)]

    packed = coordinates[order] @ COORDINATE_WEIGHTS
    packed[padding] = PADDING_COLUMN
    return np.column_stack([cells[order], packed, coordinates[order]])


def count_steps(extents: tuple[Extents, ...], cell_steps: Triple) -> tuple[float, float]:
    """Returns a footprint's mean steps, and the share of its reads that bank conflicts repeat."""
    return _count_steps(extents, tuple(step % 8 for step in cell_steps))


@functools.lru_cache(maxsize=4096)
def _count_steps(extents: tuple[Extents, ...], strides: Triple) -> tuple[float, float]:
    # The cells of each residue are a circular convolution over the axes, which is a product here.
    spectra, shares = zip(*map(_spectra, extents, strides), strict=True)
    cells = np.fft.ifft(np.einsum("ir,jr,kr->ijkr", *spectra)).real.round()
    share = np.einsum("i,j,k->ijk", *shares)
    steps = -(-cells.sum(-1) // 16)
    mean, reads = (float((share * x).sum()) for x in (steps, np.maximum(cells.max(-1) / 2, steps)))
    return mean, reads / max(mean, 1) - 1


@functools.lru_cache(maxsize=4096)
def _spectra(extents: Extents, stride: int) -> tuple[Any, Any]:
    """Returns for each extent: the Fourier transform of its count of cells by residue, and its
    share.
    """
    sizes, shares = np.reshape(extents, (-1, 2)).T
    cells = [np.bincount(np.arange(int(size)) * stride % 8, minlength=8) for size in sizes]
    return np.fft.fft(np.reshape(cells, (-1, 8))), shares
