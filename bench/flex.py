"""Times PyTorch's FlexAttention, with its Triton backend, on the calls of bench.functions."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.profiler import ProfilerActivity, profile

from bench.function_workloads import Workload

VERSION = torch.__version__


def kernel_time(call: Callable[[], Any], repeats: int = 5) -> float:
    """The median milliseconds of all of a call's kernels. It must have run before."""
    times = []
    for _ in range(repeats):
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            call()
            torch.cuda.synchronize()
        times.append(sum(x.self_device_time_total for x in recorded.key_averages()) / 1e3)
    return round(statistics.median(times), 4)


def _draw(shape: Any, dtype: str = "bfloat16") -> Any:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=True)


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


def measure(workload: Workload) -> dict[str, float]:
    """Leaves out a pass that FlexAttention cannot compile. It has no grids."""
    if len(workload.shape) > 4 or workload.makes_mask:
        return {}
    torch.compiler.reset()
    batch, tokens, heads, dim = workload.shape
    vectors = [_draw((batch, heads, tokens, dim)) for _ in range(3)]
    learned = {name: _draw(*kind) for name, kind in workload.learned.items()}
    arrays = learned | {name: torch.tensor(x, device="cuda") for name, x in workload.fixed.items()}

    def score(s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return workload.score(torch, arrays, s, b, h, q, k) if workload.score else s

    small = {f"BLOCK_{n}": 64 for n in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_warps": 4}
    forward = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        *vectors,
        score,
        _blocks(workload, arrays),
        kernel_options=small if workload.block_size == (64,) else None,
    )
    varied, row = [*vectors, *learned.values()], {}
    calls: dict[str, Callable[[], Any]] = {
        "forward": forward,
        "training": lambda: torch.autograd.grad(forward(), varied, vectors[0]),
    }
    for name, call in calls.items():
        try:
            call()
        except RuntimeError as error:
            print(f"FlexAttention's {name} pass fails: {str(error)[:200]}")
            break
        row[name] = kernel_time(call)
    return row
