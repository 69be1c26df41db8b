"""Loads a published model from Hugging Face. Needs `pip install -e ".[pretrained]"`."""

import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp

Weights = dict[str, jax.Array]


def load(model: str, prefixes: tuple[str, ...] = ("",)) -> tuple[dict[str, Any], Weights, Any]:
    """Returns the configuration, the weights with one of these prefixes, and the tokenizer.

    `model` is a name on Hugging Face or a folder. Exits with the reason if it cannot be loaded.
    """
    try:
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open
        from tokenizers import Tokenizer
    except ImportError as error:
        raise SystemExit(f'{error}; run pip install -e ".[pretrained]".') from None

    def file(name: str) -> str:
        local = pathlib.Path(model, name)
        return str(local) if local.parent.is_dir() else hf_hub_download(model, name)

    try:
        config = json.loads(pathlib.Path(file("config.json")).read_text())
        with safe_open(file("model.safetensors"), "numpy") as stored:
            names = [name for name in stored.keys() if name.startswith(prefixes)]  # noqa: SIM118
            weights = {name: jnp.asarray(stored.get_tensor(name)) for name in names}
        tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    except Exception as error:  # the hub, the file system and safetensors each have their own kinds
        raise SystemExit(f"Cannot load {model}: {error}") from None
    # From tokenizers 1.0, only a compiled tokenizer encodes.
    return config, weights, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
