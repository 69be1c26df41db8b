"""Brings weights from PyTorch's neighborhood attention layers into ours. Imports neither Flax nor
PyTorch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_na._arrays.checks import float_array
from jax_na._arrays.dtypes import promoted_dtype
from jax_na._layers.pytorch import StateReader, in_place_of
from jax_na._ops.grid_arguments import positive_integers
from jax_na._ops.neighborhood_arguments import IntPerAxis

Path = tuple[str, ...]

# For each of our parameters, the arrays that are stacked to make it.
_NATTEN: dict[Path, list[str]] = {
    ("qkv", "kernel"): ["qkv.weight"],
    ("qkv", "bias"): ["qkv.bias"],
    ("rpb",): ["rpb"],
    ("out", "kernel"): ["proj.weight"],
    ("out", "bias"): ["proj.bias"],
}
_DINAT: dict[Path, list[str]] = {
    ("qkv", "kernel"): ["self.query.weight", "self.key.weight", "self.value.weight"],
    ("qkv", "bias"): ["self.query.bias", "self.key.bias", "self.value.bias"],
    ("rpb",): ["self.rpb"],
    ("out", "kernel"): ["output.dense.weight"],
    ("out", "bias"): ["output.dense.bias"],
}
_ONLY_OURS = ("sinks", "query_ln", "key_ln", "context_kv")


def convert(
    params: Mapping[str, Any], state: Mapping[str, Any], prefix: str, qkv_bias: bool
) -> dict[str, Any]:
    """Returns arrays like `params`, sharded like them, from the names that start with `prefix`."""
    reader = StateReader(state, prefix)
    sources = _DINAT if reader.has("self.", "output.") else _NATTEN

    def load(keys: Any, like: jax.Array) -> jax.Array:
        path = tuple(key.key for key in keys)
        if path[0] in _ONLY_OURS:
            return like
        if path not in sources:
            raise ValueError(f"params has {'/'.join(path)}; pass one attention layer's parameters.")
        if path == ("qkv", "bias") and not qkv_bias:
            return in_place_of(like, np.zeros(like.shape))
        # PyTorch keeps a projection as [outputs, inputs].
        is_kernel = path[-1] == "kernel"
        rows, *rest = like.shape[::-1] if is_kernel else like.shape
        sizes = [rows]
        if len(sources[path]) == 3:
            queries = len(params["out"]["kernel"])
            sizes = [queries, (rows - queries) // 2, (rows - queries) // 2]
        hint = " (jax_na.resize_rpb fits a table to another window)" * (path == ("rpb",))
        parts = zip(sources[path], sizes, strict=True)
        stacked = np.concatenate([reader.read(name, (size, *rest), hint) for name, size in parts])
        return in_place_of(like, stacked.T if is_kernel else stacked)

    loaded: dict[str, Any] = jax.tree.map_with_path(load, params)
    reader.finish()
    return loaded


def resize_rpb(rpb: ArrayLike, kernel_size: IntPerAxis, method: str = "cubic") -> jax.Array:
    """Stretches a position table to another window, as a start for fine-tuning.

    Args:
      rpb: `[heads, *(2 * old_kernel_size - 1)]`.
      kernel_size: The new size; one value, or one for each axis.
      method: As in `jax.image.resize`.

    Returns:
      `[heads, *(2 * kernel_size - 1)]`, with the same entry for the offset zero.
    """
    table = float_array("rpb", rpb)
    if not 2 <= table.ndim <= 4 or any(size % 2 == 0 for size in table.shape[1:]):
        raise ValueError(
            f"rpb has shape {table.shape}; it must be [heads, *(2 * kernel_size - 1)], with 1 to 3 "
            "odd sizes."
        )
    sizes = positive_integers("kernel_size", kernel_size, table.ndim - 1)
    shape = (len(table), *(2 * k - 1 for k in sizes))
    wide = table.astype(promoted_dtype(table, jnp.float32))
    return jax.image.resize(wide, shape, method, antialias=False).astype(table.dtype)
