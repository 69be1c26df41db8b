"""Times PyTorch's FlexAttention, with its Triton backend, on the calls of bench.functions."""

import functools
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bench.function_workloads import Workload
from bench.peers import pytorch
from bench.timer import Times


def _blocks(workload: Workload, arrays: dict[str, Any]) -> Any:
    tokens = workload.shape[1]
    if workload.block_size:
        lists = torch.tensor(workload.lists(), device="cuda")
        counts = torch.full(lists.shape[:3], lists.shape[3], device="cuda", dtype=torch.int32)
        lists = torch.nn.functional.pad(lists, (0, lists.shape[2] - lists.shape[3]))
        sizes: Any = {"BLOCK_SIZE": workload.block_size[0], "seq_lengths": (tokens, tokens)}
        return BlockMask.from_kv_blocks(0 * counts, lists, counts, lists, **sizes)
    if not (workload.mask or workload.is_causal):
        return None

    def mask(b: Any, h: Any, q: Any, k: Any) -> Any:
        return workload.mask(torch, arrays, b, h, q, k) if workload.mask else k <= q

    # Without compiling, it would store every pair.
    create: Any = torch.compile(create_block_mask) if tokens > 16384 else create_block_mask
    return create(mask, workload.mask_batch, None, tokens, tokens)


def measure(workload: Workload) -> Times:
    torch.compiler.reset()
    batch, tokens, heads, dim = workload.shape
    vectors = [pytorch.normal((batch, heads, tokens, dim)) for _ in range(3)]
    learned = {name: pytorch.normal(*kind) for name, kind in workload.learned.items()}
    arrays = learned | {name: torch.tensor(x, device="cuda") for name, x in workload.fixed.items()}

    def score(s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return workload.score(torch, arrays, s, b, h, q, k) if workload.score else s

    mode, options = None, None
    if workload.block_size == (64,):
        # Its default tiles are too large. Only when tuning does its backward pass consider others.
        mode = "max-autotune-no-cudagraphs"
        options = {f"BLOCK_{n}": 64 for n in ("M", "N", "M1", "N1", "M2", "N2")}
        options |= {"num_warps": 4, "num_stages": 3}
    forward = functools.partial(
        torch.compile(flex_attention, dynamic=False, mode=mode),
        *vectors,
        score,
        _blocks(workload, arrays),
        kernel_options=options,
    )
    return pytorch.both_passes(forward, [*vectors, *learned.values()], vectors[0])
