"""Kernel times of PyTorch's calls, by the method of bench.timer."""

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bench import turns
from bench.timer import PASSES, Times


def normal(shape: Sequence[int], dtype: str = "bfloat16") -> Any:
    return torch.randn(*shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=True)


def kernel_time(call: Callable[[], Any], repeats: int = 3) -> float:
    """Returns the median milliseconds of all of a call's kernels, after a warm-up call."""
    call()
    torch.cuda.synchronize()
    times, tiny = [], torch.zeros(1, device="cuda")
    with turns.alone():
        turns.drain(lambda: tiny.neg_().item())
        for _ in range(repeats):
            with profile(activities=[ProfilerActivity.CUDA]) as recorded:
                call()
                torch.cuda.synchronize()
            times.append(sum(x.self_device_time_total for x in recorded.key_averages()) / 1e3)
    return round(statistics.median(times), 4)


def both_passes(
    forward: Callable[[], Any], varied: Sequence[Any], d_out: Any, parts: Sequence[str] = PASSES
) -> Times:
    """A pass that the peer refuses is left out."""
    calls = {"forward": forward, "training": lambda: torch.autograd.grad(forward(), varied, d_out)}
    row = {}
    for part in parts:
        try:
            row[part] = kernel_time(calls[part])
        except (RuntimeError, ValueError) as error:
            print(f"A peer refuses a {part} pass: {error!r:.300}", file=sys.stderr)
            break
    return row
