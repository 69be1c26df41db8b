"""An order of points in which near ones follow each other."""

import numpy as np
import numpy.typing as npt

from jax_na._arrays.checks import is_traced

_TILE, _LEAF = 128, 16  # tokens


def locality_order(points: npt.ArrayLike) -> npt.NDArray[np.int32]:
    """Returns a permutation that puts near points into the same tiles, for `indexed_attention`.

    Token `i` of the new order is token `order[i]` of the old. It runs on the host, once for a mesh.

    Args:
      points: Finite numbers `[tokens, coordinates]`, which are not traced.
    """
    if is_traced(points):
        raise TypeError("points is traced; locality_order runs on the host, outside jit.")
    coordinates = np.asarray(points, np.float64)
    if coordinates.ndim != 2 or coordinates.shape[1] == 0:
        raise ValueError(f"points has shape {coordinates.shape}; it must be [tokens, coordinates].")
    if not np.isfinite(coordinates).all():
        raise ValueError("points has a NaN or an infinity; give padding a finite place.")
    order = np.arange(len(coordinates), dtype=np.int32)
    # The leaves of a k-d tree, whose cuts fall between tiles.
    cells = [order]
    while cells:
        if len(cell := cells.pop()) <= _LEAF:
            continue
        own = coordinates[cell]
        cell[:] = cell[own[:, own.var(0).argmax()].argsort(kind="stable")]
        step = min(_TILE, 1 << (len(cell) - 1).bit_length() - 1)
        cells += np.split(cell, [max(round(len(cell) / 2 / step), 1) * step])
    return order
