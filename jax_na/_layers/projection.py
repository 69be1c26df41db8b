"""The product in a layer's projections, in the form into which XLA fuses the bias that follows.

On a GPU, XLA adds the bias of a `dot_general` in a pass of its own. For a narrow layer that takes
longer than the product. A pointwise convolution is the same product, and takes its bias along.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_na._arrays.symbolic import is_symbolic
from jax_na._runtime import device

Array = jax.Array


def product_for(use_bias: bool) -> Callable[..., Array]:
    """Returns the `dot_general` argument of Flax's `Linear` and `Dense`."""
    return _before_a_bias if use_bias else jax.lax.dot_general


def _before_a_bias(
    x: Array, kernel: Array, dimensions: Any, precision: Any = None, **options: Any
) -> Array:
    suits_cudnn = (
        x.ndim >= 3
        and not is_symbolic(x.size)
        and 0 < x.size // len(kernel) * max(kernel.shape) < 2**31
        and x.dtype == kernel.dtype in (jnp.bfloat16, jnp.float16)
        and all(size % 8 == 0 for size in kernel.shape)
        and not device.expects_cpu(x)
    )
    is_plain = precision is None and all(option is None for option in options.values())
    if suits_cudnn and is_plain and not jax.typeof(x).sharding.mesh.explicit_axes:
        return _pointwise(x, kernel)
    return jax.lax.dot_general(x, kernel, dimensions, precision, **options)


@jax.custom_jvp
def _pointwise(x: Array, kernel: Array) -> Array:
    """Multiplies by a convolution on two grid axes, since XLA would transpose one on three."""
    plane = x.reshape(*x.shape[:2], -1, x.shape[-1])
    found = jax.lax.conv_general_dilated(
        plane, kernel[None, None], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return found.reshape(*x.shape[:-1], -1)


@functools.partial(_pointwise.defjvp, symbolic_zeros=True)
def _pointwise_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    """Derivatives have no bias, so they stay plain products."""
    (x, kernel), (t_x, t_kernel) = primals, tangents
    pairs = (t_x, kernel), (x, t_kernel)
    terms = [jnp.tensordot(a, b, 1) for a, b in pairs if SymbolicZero not in (type(a), type(b))]
    return _pointwise(x, kernel), functools.reduce(jnp.add, terms)
