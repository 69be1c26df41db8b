"""Brings the weights of a Hugging Face Qwen3-Next, Qwen3.5 or Kimi Linear layer into ours."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_na._delta.layer import Sizes
from jax_na._layers.pytorch import StateReader, in_place_of


def convert(
    params: Mapping[str, Any], sizes: Sizes, state: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    """Returns arrays like `params`, sharded like them, from the names that start with `prefix`."""
    reader, features = StateReader(state, prefix), len(params["qkv"]["kernel"])
    weights = (_of_kimi if sizes.variant == "kimi" else _of_qwen)(reader, sizes, features)
    reader.finish()
    loaded = weights | {name: {"kernel": weights[name].T} for name in sizes.projections(features)}
    return dict(jax.tree.map(lambda x, like: in_place_of(like, x), loaded, dict(params)))


def _of_qwen(reader: StateReader, sizes: Sizes, features: int) -> dict[str, Any]:
    if reader.has("in_proj_qkvz", "in_proj_ba"):
        weights = _from_interleaved(reader, sizes, features)
    else:
        weights = {
            name: reader.read(f"in_proj_{name}.weight", shape[::-1])
            for name, shape in sizes.projections(features).items()
            if name != "out"
        }
    weights["out"] = reader.read("out_proj.weight", (features, sizes.values))
    weights["conv"] = reader.read("conv1d.weight", (sizes.channels, 1, sizes.conv_width))[:, 0]
    weights["norm"] = reader.read("norm.weight", (sizes.value_dim,))
    return weights | {n: reader.read(n, (sizes.num_value_heads,)) for n in ("A_log", "dt_bias")}


def _of_kimi(reader: StateReader, sizes: Sizes, features: int) -> dict[str, Any]:
    """Transformers joins a checkpoint's three convolutions, and nests the decay's weights."""
    decay, shapes = "forget_gate." * reader.has("forget_gate."), sizes.projections(features)
    theirs = {"b": "b", "z_down": "g_a", "z": "g_b", "out": "o"}
    theirs |= {"a_down": f"{decay}f_a", "a": f"{decay}f_b"}
    weights = {
        n: reader.read(f"{their}_proj.weight", shapes[n][::-1]) for n, their in theirs.items()
    }
    parts = {"q_": sizes.keys, "k_": sizes.keys, "v_": sizes.values}
    projections = [reader.read(f"{part}proj.weight", (n, features)) for part, n in parts.items()]
    parts = {"": sizes.channels} if reader.has("conv1d.") else parts
    taps = [
        reader.read(f"{part}conv1d.weight", (n, 1, sizes.conv_width)) for part, n in parts.items()
    ]
    return weights | {
        "qkv": np.concatenate(projections),
        "conv": np.concatenate(taps)[:, 0],
        "norm": reader.read("o_norm.weight", (sizes.value_dim,)),
        "A_log": reader.read(f"{decay}A_log", (1, 1, sizes.num_value_heads, 1)).ravel(),
        "dt_bias": reader.read(f"{decay}dt_bias", (sizes.gates,)),
    }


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
