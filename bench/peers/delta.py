"""Times the chunked delta rule of flash-linear-attention and of FlashQLA."""

import importlib

import torch

from bench import turns
from bench.delta import DIM, Variant
from bench.peers import pytorch
from bench.timer import Times

_MODULES = {"flash-linear-attention": "fla.ops", "FlashQLA": "flash_qla"}


def measure(peer: str, variant: Variant) -> Times:
    *leading, key_heads, heads = variant.batch, variant.length, *variant.heads
    query, key, value, d_out = (
        pytorch.normal((*leading, count, DIM)) for count in (key_heads, key_heads, heads, heads)
    )
    g, beta = (pytorch.normal((*leading, heads), "float32") for _ in range(2))
    g, name = -g.abs() / 16, "chunk_gated_delta_rule"
    if variant.channel_decay:
        g, name = -variant.channel_decay * torch.exp(d_out.float() / 4), "chunk_kda"
    rule = getattr(importlib.import_module(_MODULES[peer]), name)
    varied = [x.detach().requires_grad_() for x in (query, key, value, g, beta.sigmoid())]
    # Their first calls try many kernels and keep the fastest, so they need the card too.
    with turns.alone():
        return pytorch.both_passes(
            lambda: rule(*varied, use_qk_l2norm_in_kernel=True)[0], varied, d_out
        )
