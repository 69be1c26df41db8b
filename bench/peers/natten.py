"""Times NATTEN 0.21 at its best configuration."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import natten

from bench.peers import pytorch
from bench.timer import Times
from bench.workloads import Workload

Options = dict[str, Any]

# Its Ampere kernel has thousands of tile shapes. The squarest are tried, on small windows.
_FORWARD_TILES, _BACKWARD_TILES = 16, 6


def _squarest(pairs: Sequence[Any], count: int) -> list[Any]:
    return sorted(pairs, key=lambda pair: math.prod(max(t) / min(t) for t in pair))[:count]


def _configurations(inputs: Any, is_small: bool) -> list[tuple[list[Options], list[Options]]]:
    """Returns each backend's options for the forward pass, and those for the backward."""

    def tiles(pair: Any, prefix: str = "") -> Options:
        return {f"{prefix}q_tile_shape": pair[0], f"{prefix}kv_tile_shape": pair[1]}

    hopper = [
        {"backend": "hopper-fna", "kernel_schedule": schedule, **tiles(pair)}
        for pair, schedule in natten.get_configs_for_cutlass_hopper_fna(*inputs)
    ]
    backward = natten.get_bwd_configs_for_cutlass_hopper_fna(*inputs)
    found: list[Any] = [([{}], [{}]), (hopper, [tiles(pair, "backward_") for pair in backward])]
    if is_small:
        forward = _squarest(natten.get_configs_for_cutlass_fna(*inputs), _FORWARD_TILES)
        backward = _squarest(natten.get_bwd_configs_for_cutlass_fna(*inputs), _BACKWARD_TILES)
        ampere = [{"backend": "cutlass-fna", **tiles(pair)} for pair in forward]
        found.append((ampere, [tiles(pair, "backward_") for pair in backward]))
    return [(forward, backward) for forward, backward in found if forward]


def measure(workload: Workload) -> Times:
    if not getattr(natten, "HAS_LIBNATTEN", False):
        raise RuntimeError("This NATTEN lacks the CUDA kernels of version 0.21. Remove it.")
    *varied, d_out = (pytorch.normal(workload.shape) for _ in range(4))
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    attend = functools.partial(getattr(natten, f"na{len(workload.grid)}d"), **window)

    def time(options: Options, part: str) -> float:
        inputs = varied if part == "training" else [x.detach() for x in varied]
        call = functools.partial(attend, *inputs, **options)
        return pytorch.both_passes(call, varied, d_out, [part]).get(part, math.inf)

    forwards, trainings = [], []
    for forward, backward in _configurations(varied, workload.regime == "small"):
        times = [time(options, "forward") for options in forward]
        fastest = forward[times.index(min(times))]
        forwards += times
        trainings += [time(fastest | options, "training") for options in backward]
    return {"forward": min(forwards), "training": min(trainings)}
