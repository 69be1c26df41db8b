"""Folds the queries that share a key's position into heads, which then share that key.

The kernels look an rpb or a slot up by the difference of two positions on one grid, and a dilation
group's queries must be evenly spaced. This form gives them both, for a copy of the queries.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import broadcast
from jax_na._attention.functions.names import HEAD_VALUES, KEY_VALUES
from jax_na._attention.patterns.window import OF_EACH_QUERY
from jax_na._attention.score import PARAMETERS
from jax_na._transform.operation import Operands, among

Array = jax.Array


def folded(operands: Operands, ratios: Sequence[int]) -> Operands:
    rows, count = operands["query"].shape[:-1], math.prod(ratios)
    found = {name: _fold(x, rows, ratios) for name, x in among(operands, OF_EACH_QUERY).items()}
    for name, x in among(operands, PARAMETERS).items():
        if not x.ndim:
            continue
        heads, *rest = x.shape
        found[name] = broadcast(x[:, None], (heads, count, *rest)).reshape(-1, *rest)
    for name, x in among(operands, (*KEY_VALUES, *HEAD_VALUES)).items():
        found[name] = x if x.shape[-2] == 1 else x.repeat(count, -2)
    return operands | found


def unfolded(x: Array, ratios: Sequence[int]) -> Array:
    """Turns [batch, *coarse grid, heads * queries of a key, ...] into the queries' own grid."""
    rank = len(ratios)
    batch, *grid, heads = x.shape[: rank + 2]
    rest, heads = x.shape[rank + 2 :], heads // math.prod(ratios)
    x = x.reshape(batch, *grid, heads, *ratios, *rest)
    x = jnp.moveaxis(x, range(rank + 2, 2 * rank + 2), range(2, 2 * rank + 2, 2))
    return x.reshape(batch, *(n * r for n, r in zip(grid, ratios, strict=True)), heads, *rest)


def _fold(x: Array, rows: Sequence[int], ratios: Sequence[int]) -> Array:
    """`x` is [batch, *grid, heads, ...], and may share any of those. `rows` has their sizes."""
    rank = len(ratios)
    batch, *grid, heads = x.shape[: rank + 2]
    rest = x.shape[rank + 2 :]
    pairs = [(n // r, r) if n > 1 else (1, 1) for n, r in zip(grid, ratios, strict=True)]
    x = x.reshape(batch, *(size for pair in pairs for size in pair), heads, *rest)
    x = jnp.moveaxis(x, range(2, 2 * rank + 2, 2), range(rank + 2, 2 * rank + 2))
    leading = x.shape[: rank + 1]
    if math.prod(x.shape[rank + 1 : 2 * rank + 2]) == 1:
        return x.reshape(*leading, 1, *rest)
    x = broadcast(x, (*leading, rows[-1], *ratios, *rest))
    return x.reshape(*leading, rows[-1] * math.prod(ratios), *rest)
