"""Writes kimi_layer.npz: random weights, an input and the output of a Hugging Face layer.

Needs torch 2.13 and transformers 5.27.1. The tests need only the file.
"""

import pathlib

import numpy as np
import torch
from transformers import KimiLinearConfig
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention


def main():
    torch.manual_seed(0)
    config = KimiLinearConfig(
        hidden_size=12,
        linear_num_heads=3,
        linear_head_dim=8,
        num_attention_heads=2,
    )
    layer = KimiLinearDeltaAttention(config, 0).eval().requires_grad_(False)
    arrays = {"input": torch.randn(2, 70, 12)}
    for key, weight in layer.named_parameters():
        arrays[f"kimi.{key}"] = weight.normal_(-2 * key.endswith("A_log"), 0.5)
    arrays["output"] = layer(arrays["input"])
    np.savez(pathlib.Path(__file__).with_name("kimi_layer.npz"), **arrays)


if __name__ == "__main__":
    main()
