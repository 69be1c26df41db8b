"""Writes pytorch_layers.npz: random weights, inputs and outputs of two PyTorch layers.

Needs torch 2.5.1, natten 0.17.5 and transformers 4.46.3. The tests need only the file.
"""

import pathlib
from unittest import mock

import numpy as np
import torch
from transformers import DinatConfig


def main():
    # NATTEN asks for the GPU's capability on import, even where there is none.
    with mock.patch("torch.cuda.get_device_capability", return_value=(0, 0)):
        import natten
    # transformers calls two of its functions by their former names.
    parts = natten.functional
    parts.natten2dav = parts.na2d_av
    parts.natten2dqkrpb = lambda q, k, rpb, *window: parts.na2d_qk(q, k, *window, rpb=rpb)
    from transformers.models.dinat import modeling_dinat

    torch.manual_seed(0)
    config = DinatConfig(kernel_size=3)
    dinat = modeling_dinat.DinatLayer(config, 12, num_heads=2, dilation=2)
    layers = {
        "natten": natten.NeighborhoodAttention2D(12, 3, (3, 5), (2, 1), rel_pos_bias=True),
        "natten_1d": natten.NeighborhoodAttention1D(12, 2, 5, qkv_bias=False),
        "dinat": dinat.attention,
    }
    arrays = {}
    for name, layer in layers.items():
        for key, weight in layer.eval().requires_grad_(False).named_parameters():
            arrays[f"{name}.{key}"] = weight.normal_(0, 0.4)
    x = arrays["input"] = torch.randn(2, 7, 8, 12)
    arrays["natten_output"] = layers["natten"](x)
    arrays["natten_1d_output"] = layers["natten_1d"](x[:, 0])
    arrays["dinat_output"] = layers["dinat"](x)[0]
    padded, _ = dinat.maybe_pad(x[:, :4], 4, 8)
    arrays["dinat_short_output"] = layers["dinat"](padded)[0][:, :4]
    np.savez(pathlib.Path(__file__).with_name("pytorch_layers.npz"), **arrays)


if __name__ == "__main__":
    main()
