"""Checks the arguments that make up a score, which all the attention functions share."""

from typing import Any

import jax
import numpy as np

from jax_na._arrays.checks import checked_precision, scale_or_default
from jax_na._attention.score import Score
from jax_na._transform.operation import Operands


def checked_score(
    operands: Operands, scale: Any, precision: Any, dropout_rate: float = 0.0
) -> tuple[Score, Operands]:
    """The score's static terms, and the operands with its arrays added."""
    factor = scale_or_default(scale, operands["query"].shape[-1])
    constant = factor if isinstance(factor, float) else None
    arrays = {} if isinstance(factor, float) else {"scale": factor}
    return Score(constant, checked_precision(precision), dropout_rate), operands | arrays


def checked_rate(name: str, rate: Any) -> float:
    if isinstance(rate, jax.core.Tracer) or np.ndim(rate) or isinstance(rate, str | None):
        raise TypeError(f"{name} is {rate!r}; pass a number that is not traced.")
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} is {rate}; it must be between 0 and 1.")
    return float(rate)
