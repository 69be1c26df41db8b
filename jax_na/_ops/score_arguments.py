"""Checks the arguments that make up a score, which all the attention functions share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import broadcast_checked
from jax_na._arrays.checks import checked_precision, float_array, scale_or_default
from jax_na._attention.functions.remains import Functions
from jax_na._attention.score import Score
from jax_na._transform.operation import Operands


def checked_score(
    operands: Operands,
    scale: Any,
    precision: Any,
    dropout_rate: float = 0.0,
    *,
    soft_cap: Any = None,
    sinks: Any = None,
    functions: Functions = Functions(),  # noqa: B008
) -> tuple[Score, Operands]:
    """Returns the score's static terms, and the operands with its arrays added."""
    *_, heads, dim = operands["query"].shape
    scales_heads = np.ndim(scale) > 0
    if scales_heads:
        factor: Any = broadcast_checked(
            "scale", float_array("scale", scale), "a scalar or [heads]", (heads,)
        )
    else:
        factor = scale_or_default(scale, dim)
    constant = factor if isinstance(factor, float) else None
    arrays = {} if isinstance(factor, float) else {"scale": factor}
    if sinks is not None:
        arrays["sinks"] = broadcast_checked(
            "sinks", float_array("sinks", sinks), "[heads]", (heads,)
        )
    settings = checked_precision(precision), dropout_rate, checked_soft_cap(soft_cap)
    return Score(constant, *settings, scales_heads, functions), operands | arrays


def checked_soft_cap(cap: Any) -> float | None:
    if cap is None:
        return None
    is_static = not isinstance(cap, jax.core.Tracer)
    if (
        not is_static
        or np.ndim(cap)
        or not any(
            jnp.issubdtype(np.asarray(cap).dtype, kind) for kind in (jnp.floating, jnp.integer)
        )
    ):
        raise TypeError(f"logits_soft_cap is {cap!r}; pass a number that is not traced, or None.")
    if not 0 < float(cap) < math.inf:
        raise ValueError(f"logits_soft_cap is {cap}; it must be positive and finite, or None.")
    # A cap further out acts like these in float32, where its quotients would overflow.
    return min(max(float(cap), 2.0**-60), 2.0**60)


def checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, jax.core.Tracer) or np.ndim(rate) or isinstance(rate, str | None):
        raise TypeError(f"{name} is {rate!r}; pass a number that is not traced.")
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} is {rate}; it must be between 0 and 1.")
    return float(rate)
