"""Limits that all families of CUDA kernels share. Each check gives a reason, or None."""

import math

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import is_symbolic, why_symbolic


def why_not_dtype(x: jax.Array) -> str | None:
    if x.dtype in (jnp.float16, jnp.bfloat16, jnp.float32):
        return None
    return f"the kernels take float16, bfloat16 or float32, and the inputs are {x.dtype}"


def why_not_vectors(name: str, x: jax.Array) -> str | None:
    """The limits of a kernel that reads one array of vectors."""
    size = why_symbolic({name: x}) or why_too_large(name, x.shape, x.shape[-1], x.dtype.itemsize)
    return why_not_dtype(x) or size


def why_too_large(name: str, shape: tuple[int, ...], widest: int, itemsize: int) -> str | None:
    """Counts each vector as `widest` channels, and up to 7 more of padding.

    Symbolic sizes pass, since the kernels then take the items one at a time.
    """
    vectors = math.prod(shape[:-1])
    if is_symbolic(vectors):
        return None
    if vectors >= 2**31 or vectors * (widest + 7) * itemsize >= 2**36:
        return f"{name} has shape {shape}; the kernels index 2^31 vectors or 64 GiB at most"
    return None
