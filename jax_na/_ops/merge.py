"""Merges attention over separate sets of keys into attention over all of them."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_na._arrays.broadcasting import broadcast_if_shared, broadcast_together
from jax_na._arrays.checks import float_array
from jax_na._attention.parts import merged


def merge_attentions(
    outputs: Sequence[ArrayLike], lses: Sequence[ArrayLike]
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp of one softmax over the keys of all parts.

    Gradients are exact. A query with no visible key in any part gets 0 and `-inf`.

    Args:
      outputs: Each part's output `[..., heads, value_dim]`, for the same queries.
      lses: Each part's log-sum-exp `[..., heads]`, from `return_lse=True`.
    """
    if not (isinstance(outputs, Sequence) and isinstance(lses, Sequence)):
        raise TypeError("outputs and lses must be lists or tuples, with one array for each part.")
    if not outputs or len(outputs) != len(lses):
        raise ValueError(
            f"there are {len(outputs)} outputs and {len(lses)} lses; pass one of each for each "
            "part, and at least one part."
        )
    named = {f"outputs[{i}]": float_array(f"outputs[{i}]", x) for i, x in enumerate(outputs)}
    parts = [*broadcast_together(broadcast_together(named, 0), -2).values()]
    shape = parts[0].shape
    logits = [
        broadcast_if_shared(float_array(f"lses[{i}]", x), shape[:-1], (0, len(shape) - 2))
        for i, x in enumerate(lses)
    ]
    for name, arrays, expected in (("outputs", parts, shape), ("lses", logits, shape[:-1])):
        for i, x in enumerate(arrays):
            if x.shape != expected:
                raise ValueError(
                    f"{name}[{i}] has shape {x.shape}; beside outputs[0] it must be {expected}."
                )
    return merged(parts, logits)
