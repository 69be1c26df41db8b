"""The calls whose forward pass cuDNN takes by default. bench/dense.py shows where it is faster."""

import math

from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.backends.cudnn.band import has_native_band
from jax_na._attention.backends.cudnn.window import as_band
from jax_na._attention.machine import Machine
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import VECTORS
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands
from jax_na._transform.packing import PACKED

_TILE = 128  # of cuDNN, which fewer tokens and narrower windows waste
_MANY_ROWS = 128  # that share a bias, as in triangle attention, where cuDNN is slow


def is_faster_and_right(pattern: Pattern, operands: Operands, machine: Machine) -> bool:
    """Whether cuDNN accepts the call is another question.

    It gets no masks, lengths or caches, for which it needs a merged bias or a cleared copy.
    """
    band: Pattern | None = pattern
    if isinstance(pattern, Window) and pattern.is_whole:
        band = as_band(operands, pattern.axes)
    terms = operands.keys() - {*VECTORS, PACKED, "scale", "sinks"}
    if not isinstance(band, Band) or terms - {"bias"}:
        return False
    query, value = operands["query"], operands["value"]
    queries, keys = (math.prod(x.shape[1:-2]) for x in (query, value))
    if is_symbolic(len(query), queries, keys) or 1 < queries <= _TILE:
        return False
    if isinstance(machine.card, Card) and machine.card.is_hopper:
        # It lets a hidden key's NaN through, and is at most a little faster where it hides any.
        starts_sooner = keys <= _TILE and query.shape[-1] > 64
        return band.is_full and not terms and (queries == 1 or starts_sooner)
    # Nothing has been measured to beat it on the other cards.
    if band.right is not None and (band.right, queries) != (0, keys):
        return False
    if "bias" in terms:
        items = len(operands["bias"])
        return band.left is None and (items == len(query) or items == 1 < len(query) < _MANY_ROWS)
    return has_native_band(operands, band) and (band.left is None or band.left >= _TILE)
