"""Brings the weights of a Hugging Face Qwen3-Next or Qwen3.5 layer into ours."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._delta.layer import Sizes
from jax_na._layers.pytorch import StateReader


def convert(
    params: Mapping[str, Any], sizes: Sizes, state: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    """Arrays with the shapes and dtypes of `params`, from the names that start with `prefix`."""
    reader, features = StateReader(state, prefix), len(params["qkv"]["kernel"])
    if reader.has("in_proj_qkvz", "in_proj_ba"):
        weights = _from_interleaved(reader, sizes, features)
    else:
        weights = {
            name: reader.read(f"in_proj_{name}.weight", shape[::-1])
            for name, shape in sizes.projections(features).items()
            if name != "out"
        }
    weights["out"] = reader.read("out_proj.weight", (features, sizes.values))
    loaded: dict[str, Any] = {name: {"kernel": weight.T} for name, weight in weights.items()}
    loaded["conv"] = reader.read("conv1d.weight", (sizes.channels, 1, sizes.conv_width))[:, 0]
    loaded["norm"] = reader.read("norm.weight", (sizes.value_dim,))
    loaded |= {name: reader.read(name, (sizes.num_value_heads,)) for name in ("A_log", "dt_bias")}
    reader.finish()
    return dict(jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), loaded, dict(params)))


def _from_interleaved(reader: StateReader, sizes: Sizes, features: int) -> dict[str, Any]:
    """Qwen3-Next fuses its projections, and orders their outputs by key head."""

    def split(name: str, *outputs: int) -> list[Any]:
        fused = reader.read(f"{name}.weight", (sum(outputs), features))
        cuts = np.cumsum(outputs[:-1]) // sizes.num_key_heads
        by_head = np.split(fused.reshape(sizes.num_key_heads, -1, features), cuts, 1)
        return [part.reshape(-1, features) for part in by_head]

    *qkv, z = split("in_proj_qkvz", sizes.keys, sizes.keys, sizes.values, sizes.values)
    b, a = split("in_proj_ba", sizes.num_value_heads, sizes.num_value_heads)
    return {"qkv": np.concatenate(qkv), "z": z, "b": b, "a": a}
