"""Loads a published model from Hugging Face, and checks its logits.

Needs `pip install -e ".[pretrained]"`.
"""

import json
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


def check(model: str, texts: Sequence[Sequence[int]], ours: Sequence[Any], dtype: str) -> None:
    """Exits unless `ours`, the logits of each text's last positions, are those of transformers."""
    try:
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError as error:
        raise SystemExit(f"--check needs torch and transformers: {error}.") from None
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model).float().eval()
        theirs = [reference(torch.tensor([tokens])).logits[0].numpy() for tokens in texts]
    expected = np.concatenate([b[-len(a) :] for a, b in zip(ours, theirs, strict=True)])
    difference, size = np.abs(np.concatenate(ours) - expected).max(), np.abs(expected).max()
    print(f"Largest difference from transformers: {difference:.1e}, in logits up to {size:.0f}.")
    if not difference < size * (1e-4 if dtype == "float32" else 3e-2):
        raise SystemExit("That is more than rounding explains.")
