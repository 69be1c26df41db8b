"""Inputs that do not depend on any library's random numbers."""

import jax
import numpy as np

EXACT = {"precision": "highest"}
INIT = jax.nn.initializers.normal(0.3)


def wave(*shape, phase=0.0):
    return np.float32(np.sin(np.arange(np.prod(shape)) ** 1.3 + phase).reshape(shape))


def vectors(*shape):
    return [wave(*shape, phase=n) for n in range(3)]


GRID = wave(1, 5, 5, 8)
