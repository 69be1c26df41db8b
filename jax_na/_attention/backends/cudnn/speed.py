"""Where cuDNN is faster than this library's kernels. bench/dense.py shows where they cross."""

import math

import jax.numpy as jnp

from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.backends.cudnn.band import bias_shape
from jax_na._attention.backends.cudnn.window import as_band
from jax_na._attention.machine import Machine
from jax_na._attention.native.few_queries import choose_fold
from jax_na._attention.patterns.axes import LONGEST_RUN
from jax_na._attention.patterns.band import BAND_TERMS, PAIR_TERMS, Band, has_lengths
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.window import Window
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands

# cuDNN works in tiles of 128, which narrower windows and smaller grids waste.
_NARROWEST_WINDOW, _SMALLEST_GRID = 97, 192
# On Hopper, by head size. The patch kernels are faster on sequences up to this length, and the box
# kernels' forward in bfloat16 where a query can see this many keys or more.
_SHORT = {32: 256, 64: 96, 128: 96}
_WIDE = {32: 4096, 64: 4096, 128: 2048}
_LONG_CACHE = 2048  # from here on, splitting the keys beats cuDNN for several queries
# The sm80 biased kernels win if so many rows share a bias, with heads of 32 or up to this length.
_MANY_ROWS, _SHORT_ROW = 128, 256


def beats_fused(pattern: Pattern, operands: Operands, machine: Machine) -> bool:
    """In the forward pass. Whether either takes the call is another question."""
    query, key = operands["query"], operands["key"]
    queries, keys = (math.prod(x.shape[1:-2]) for x in (query, key))
    card = machine.card
    hopper = card if isinstance(card, Card) and card.is_hopper else None
    if isinstance(pattern, Window):
        band = as_band(operands, pattern.axes) if pattern.is_whole else None
        # cuDNN would need an rpb spread over all pairs.
        if band is None or "rpb" in operands or queries < _SMALLEST_GRID:
            return False
    elif not isinstance(pattern, Band):
        return not hopper and max(query.shape[-1], operands["value"].shape[-1]) > 64
    elif is_symbolic(query.shape[0], queries, keys):
        return True
    elif "keep" in operands or "query_seeds" in operands:
        return False
    elif "bias" in operands and operands["bias"].shape[0] not in (1, query.shape[0]):
        return False  # from vmap, and cuDNN would need it spread over the batch
    elif operands.keys() & PAIR_TERMS:
        return not (_suits_hopper(operands) if hopper else _suits_sm80(operands, pattern))
    elif bias_shape(operands, band := pattern):
        return False
    width = keys if band.left is None else band.left + 1
    if width < min(_NARROWEST_WINDOW, keys // 2 + 1):
        return False

    dim = query.shape[-1]
    if not hopper or dim not in _WIDE or dim != operands["value"].shape[-1]:
        return True  # nothing has been measured to beat it
    # Clearing padding, or the rest of a cache, costs cuDNN a copy of its inputs.
    if has_lengths(operands) or (band.right is not None and queries < keys):
        return False
    if max(queries, keys) <= _SHORT[dim]:
        return False
    if queries == 1:
        return True
    is_long_cache = isinstance(pattern, Band) and keys >= _LONG_CACHE
    if is_long_cache and choose_fold(operands, hopper.processors):
        return False
    return query.dtype != jnp.bfloat16 or queries < LONGEST_RUN or width < _WIDE[dim]


def _suits_hopper(operands: Operands) -> bool:
    """The biased kernels lose only for one query, and with nothing but a pair mask."""
    has_pair_mask_alone = "bias" not in operands and "mask" in operands
    return operands["query"].shape[1] > 1 and not has_pair_mask_alone


def _suits_sm80(operands: Operands, band: Band) -> bool:
    """Whether the call is like triangle attention, with many rows that are short or narrow."""
    if "bias" not in operands or "mask" in operands:
        return False
    (batch, queries, heads, dim), (_, keys, key_heads, value_dim) = (
        operands[name].shape for name in ("query", "value")
    )
    items, *plane = operands["bias"].shape
    has_more = operands.keys() & BAND_TERMS or not band.is_full or key_heads != heads
    if has_more or plane != [heads, queries, keys] or batch // items < _MANY_ROWS:
        return False
    widest = max(dim, value_dim)
    return widest <= 32 or (widest <= 64 and max(queries, keys) <= _SHORT_ROW)
