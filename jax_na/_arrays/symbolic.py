"""Sizes that `jax.export` leaves open. Plans need numbers, so an open batch goes item by item."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def check_known(name: str, shape: Sequence[Any], open_axes: int = 1) -> None:
    """Only the first `open_axes` axes may have symbolic sizes."""
    if is_symbolic(*shape[open_axes:]):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; only its batch may be symbolic. Export a program "
            "for each size of the other axes."
        )


def why_symbolic(operands: Mapping[str, Any]) -> str | None:
    for name, x in operands.items():
        if is_symbolic(*x.shape):
            return f"{name} has the symbolic shape {x.shape}, and the kernels are planned for sizes"
    return None


def with_known_batch(function: Callable[[Any], Any], operands: dict[str, jax.Array]) -> Any:
    """Calls `function`. A symbolic batch becomes a mapped axis around a batch of 1."""
    batched = {name: x for name, x in operands.items() if is_symbolic(*x.shape[:1])}
    if not batched:
        return function(operands)
    found = jax.vmap(lambda item: function(operands | {n: x[None] for n, x in item.items()}))(
        batched
    )
    return jax.tree.map(lambda x: x[:, 0], found)
