"""Where cuDNN is faster than this library's kernels. bench/dense.py shows where they cross."""

import math

import jax.numpy as jnp

from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.backends.cudnn.band import bias_shape
from jax_na._attention.backends.cudnn.window import as_band
from jax_na._attention.machine import Machine
from jax_na._attention.patterns.band import PER_PAIR, Band, has_lengths
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.window import Window
from jax_na._runtime.device import Card
from jax_na._transform.operation import Operands

# cuDNN works in tiles of 128, which narrower windows and shorter sequences waste.
_NARROWEST_WINDOW, _FEWEST_TOKENS = 97, 192


def beats_fused(pattern: Pattern, operands: Operands, machine: Machine, backward: bool) -> bool:
    """In one direction. Whether either takes the call is another question."""
    query, key = operands["query"], operands["key"]
    queries, keys = (math.prod(x.shape[1:-2]) for x in (query, key))
    if isinstance(pattern, Window):
        # cuDNN would need an rpb spread over all pairs.
        band = as_band(operands, pattern.axes) if pattern.is_whole else None
        if band is None or "rpb" in operands or queries < _FEWEST_TOKENS:
            return False
    elif not isinstance(pattern, Band):
        return False
    elif operands.keys() & PER_PAIR or is_symbolic(queries, keys):
        return True
    elif bias_shape(operands, band := pattern):
        return False
    if band.left is not None and band.left + 1 < min(_NARROWEST_WINDOW, keys // 2 + 1):
        return False
    if not _has_box_kernels(operands, machine):
        return True
    # Clearing the padding costs cuDNN a copy of its inputs.
    if has_lengths(operands) or (band.right is not None and queries < keys):
        return False
    return backward


def _has_box_kernels(operands: Operands, machine: Machine) -> bool:
    """Without a copy. Nothing else has been measured to beat cuDNN on a wide band."""
    query, value = operands["query"], operands["value"]
    return (
        isinstance(machine.card, Card)
        and machine.card.capability == (9, 0)
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and query.shape[-1] == value.shape[-1] in (32, 64, 128)
    )
