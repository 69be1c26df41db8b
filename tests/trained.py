"""Inputs with what trained models have, and how close their results must be."""

import jax.numpy as jnp
import numpy as np

from jax_na._tools.samples import as_in_a_trained_model

VECTORS = "query", "key", "value"


def like_a_model(drawn):
    """Additional keys and values get the same common parts as the others."""
    found = drawn | dict(zip(VECTORS, as_in_a_trained_model(*map(drawn.get, VECTORS)), strict=True))
    if "additional_keys" in drawn:
        names = "additional_keys", "additional_values"
        _, *additional = as_in_a_trained_model(drawn["query"], *map(drawn.get, names))
        found |= dict(zip(names, additional, strict=True))
    return found


def errors(found, expected):
    """In norm, relative to the result itself and not to the much larger terms that cancel in it."""
    return {
        name: np.linalg.norm(np.asarray(x).astype(float) - expected[name])
        / np.linalg.norm(expected[name])
        for name, x in found.items()
        if name != "lse"
    }


def assert_accurate(found, expected, dtype, in_parts=False):
    """Two roundings are 1.6% in bfloat16. Shards of the keys each round a share of the gradient.

    The card's tanh is good to 11 bits, which sets the limit in float16.
    """
    limit = max((3.5 if in_parts else 2) * float(jnp.finfo(dtype).eps), 5e-3)
    off = {name: f"{x:.2%}" for name, x in errors(found, expected).items() if not x <= limit}
    assert not off, off
