"""Turns a circular axis whose window goes all the way round into one that does not wrap.

Every query then sees its whole dilation group either way, and only the table's index differs. A
wrapped halo would hold each key nearly twice along that axis.
"""

import dataclasses

import numpy as np

from jax_na._core.operation import Operands
from jax_na._neighborhood.window import Axis, wraps


def unwrap_whole_circles(
    operands: Operands, axes: tuple[Axis, ...]
) -> tuple[Operands, tuple[Axis, ...]]:
    if "mask" in operands or "bias" in operands:
        return operands, axes  # their slots are in the wrapped order
    operands, unwrapped = dict(operands), list(axes)
    for a, axis in enumerate(axes):
        size = axis.kernel_size
        if not wraps(axis) or axis.stride > 1 or axis.length != size * axis.dilation:
            continue
        unwrapped[a] = dataclasses.replace(axis, boundary="shift")
        if "rpb" in operands and size > 1:
            offsets = (np.arange(1 - size, size) + size // 2) % size - size // 2
            operands["rpb"] = operands["rpb"].take(offsets + axis.table_origin, a - len(axes))
    return operands, tuple(unwrapped)
