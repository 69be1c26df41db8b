"""Writes qwen_layers.npz: random weights, an input and the outputs of two Hugging Face layers.

Needs torch 2.7.1 and transformers 5.27.1. The tests need only the file.
"""

import pathlib

import numpy as np
import torch
from transformers import Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

SIZES = {
    "hidden_size": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}


def main():
    torch.manual_seed(0)
    layers = {
        "next": Qwen3NextGatedDeltaNet(Qwen3NextConfig(**SIZES), 0),
        "3_5": Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**SIZES), 0),
    }
    arrays = {"input": torch.randn(2, 70, 12)}
    for name, layer in layers.items():
        for key, weight in layer.eval().requires_grad_(False).named_parameters():
            arrays[f"{name}.{key}"] = weight.normal_(-2 * (key == "A_log"), 0.5)
        arrays[f"{name}_output"] = layer(arrays["input"])
    np.savez(pathlib.Path(__file__).with_name("qwen_layers.npz"), **arrays)


if __name__ == "__main__":
    main()
