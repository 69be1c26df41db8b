"""The calls whose forward pass cuDNN takes although nobody has named it."""

import math

from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.backends.cudnn.band import bias_shape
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


def why_not_by_default(pattern: Pattern, operands: Operands) -> str | None:
    band = _as_band(pattern, operands)
    if band is None or "rpb" in operands or bias_shape(operands, band):
        return "a hidden key's NaN would pass through cuDNN's bias, so it runs only if it is named"
    return None


def goes_first(pattern: Pattern, operands: Operands, machine: Machine) -> bool:
    """Whether cuDNN is faster than our kernels, if it accepts the call. bench/dense.py times both.

    It gets no lengths or caches, for which it needs a cleared copy.
    """
    band = _as_band(pattern, operands)
    if band is None or operands.keys() - {*VECTORS, PACKED, "scale", "sinks"}:
        return False
    query, value = operands["query"], operands["value"]
    queries, keys = (math.prod(x.shape[1:-2]) for x in (query, value))
    if is_symbolic(len(query), queries, keys) or 1 < queries <= _TILE:
        return False
    if isinstance(machine.card, Card) and machine.card.is_hopper:
        starts_sooner = keys <= _TILE and query.shape[-1] > 64
        return band.is_full and (queries == 1 or starts_sooner)
    # Nothing has been measured to beat it on the other cards.
    is_causal = (band.right, queries) == (0, keys)
    return band.is_full or (is_causal and (band.left is None or band.left >= _TILE))


def _as_band(pattern: Pattern, operands: Operands) -> Band | None:
    if isinstance(pattern, Window) and pattern.is_whole:
        return as_band(operands, pattern.axes)
    return pattern if isinstance(pattern, Band) else None
