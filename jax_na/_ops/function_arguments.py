"""Checks `mask_mod` and `score_mod`, and traces them."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_na._attention.function_terms import Traced
from jax_na._attention.functions import nodes
from jax_na._attention.functions.nodes import BATCH, HEAD, SCORE
from jax_na._attention.functions.tracing import trace

MaskMod = Callable[[Any, Any, Any, Any], Any]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]

_SIGNATURES = {"mask": "mask_mod(b, h, q, k)", "score": "score_mod(s, b, h, q, k)"}


def checked_mask(function: Any, rank: int | None = None) -> Traced | None:
    """On a grid of `rank` axes, the positions are tuples."""
    if function is None:
        return None

    def mask(*indices: Any) -> jax.Array:
        found = _scalar("mask", function(*indices))
        if found.dtype != bool:
            raise TypeError(
                f"mask_mod returns {found.dtype}; return a bool, such as k <= q, which is True "
                "where the key is visible. Terms to add to the logits go in score_mod."
            )
        return found

    result, arrays = _traced("mask", function, mask, _indices(rank))
    return Traced(result, jax.lax.stop_gradient(arrays))


def checked_score_function(function: Any, dtype: Any, rank: int | None = None) -> Traced | None:
    """`dtype` is that of the logits."""
    if function is None:
        return None

    def score(*arguments: Any) -> jax.Array:
        found = _scalar("score", function(*arguments))
        if not jnp.issubdtype(found.dtype, jnp.floating):
            raise TypeError(
                f"score_mod returns {found.dtype}; return the new logit as a float, such as "
                "s + bias. A function that hides pairs goes in mask_mod."
            )
        return found.astype(dtype)

    logit = nodes.given(SCORE, jax.ShapeDtypeStruct((), dtype), SCORE)
    return _traced("score", function, score, (logit, *_indices(rank)))


def _indices(rank: int | None) -> tuple[Any, ...]:
    along = (tuple(nodes.index(f"{side}{a}") for a in range(rank or 1)) for side in "qk")
    return nodes.index(BATCH), nodes.index(HEAD), *(x if rank else x[0] for x in along)


def _scalar(role: Literal["mask", "score"], found: Any) -> jax.Array:
    if not isinstance(found, bool | int | float) and not hasattr(found, "dtype"):
        raise TypeError(f"{role}_mod returns a {type(found).__name__}; return one scalar.")
    if jnp.shape(found):
        raise ValueError(
            f"{role}_mod returns shape {jnp.shape(found)}; return a scalar. The function is called "
            "for one pair, so index its arrays down to one entry, as in table[h, q, k]."
        )
    return jnp.asarray(found)


def _traced(
    role: Literal["mask", "score"], given: Any, checked: Callable[..., Any], inputs: tuple[Any, ...]
) -> Traced:
    if not callable(given):
        raise TypeError(
            f"{role}_mod is a {type(given).__name__}; pass a function {_SIGNATURES[role]}. Arrays "
            "go in mask and bias, and the result of create_block_mask in block_mask."
        )
    try:
        return Traced(*trace(checked, inputs))
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{role}_mod needs the value of a traced argument in Python. Write jnp.where(c, x, y) "
            "for `if`; &, | and ~ for `and`, `or` and `not`; (a < x) & (x < b) for a < x < b; and "
            "jnp.minimum, jnp.maximum and astype for min, max, int and float." + _of_grids(inputs)
        ) from error
    except (
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            f"{role}_mod passes a traced argument to NumPy, or indexes a list with it. Use jnp's "
            "functions, and wrap the array or the list in jnp.asarray."
        ) from error
    except TypeError as error:
        error.add_note(f"The function is called as {_SIGNATURES[role]}.{_of_grids(inputs)}")
        raise


def _of_grids(inputs: tuple[Any, ...]) -> str:
    return " Here q and k are tuples with a coordinate for each axis." * isinstance(
        inputs[-1], tuple
    )
