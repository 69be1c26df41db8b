"""Times NATTEN 0.21 at its best configuration, where it is installed with its CUDA kernels.

    python -m bench.peer [workload or regime ...]

Prints milliseconds as JSON. bench.neighborhood runs this in a process of its own, because PyTorch
and JAX cannot share the profiler.
"""

import functools
import importlib.util
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from bench import workloads

Options = dict[str, Any]

# Its Ampere kernel has thousands of tile shapes. The squarest are tried, on small windows.
_FORWARD_TILES, _BACKWARD_TILES = 16, 6


def measure_if_installed(names: Sequence[str]) -> dict[str, dict[str, float]]:
    if not importlib.util.find_spec("natten"):
        return {}
    command = [sys.executable, "-m", "bench.peer", *names]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(printed.splitlines()[-1]))


def _kernel_time(call: Callable[[], Any]) -> float:
    import torch

    call()
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        times.append(sum(event.self_device_time_total for event in profile.key_averages()) / 1e3)
    return round(statistics.median(times), 4)


def _squarest(pairs: Sequence[Any], count: int) -> list[Any]:
    return sorted(pairs, key=lambda pair: math.prod(max(t) / min(t) for t in pair))[:count]


def _configurations(
    natten: Any, inputs: Any, is_small: bool
) -> list[tuple[list[Options], list[Options]]]:
    """For each backend: the options of its forward pass, and those of its backward."""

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


def measure(workload: workloads.Workload) -> dict[str, float]:
    import natten
    import torch

    *inputs, d_out = (
        torch.randn(workload.shape, dtype=torch.bfloat16, device="cuda") for _ in range(4)
    )
    window = {n: tuple(x) if isinstance(x, list) else x for n, x in workload.window.items()}
    attend = functools.partial(getattr(natten, f"na{len(workload.grid)}d"), **window)
    varied = [x.detach().requires_grad_() for x in inputs]

    def time(options: Options, trains: bool) -> float:
        try:
            if trains:
                return _kernel_time(
                    lambda: torch.autograd.grad(attend(*varied, **options), varied, d_out)
                )
            return _kernel_time(lambda: attend(*inputs, **options))
        except (ValueError, RuntimeError, NotImplementedError) as error:
            print(f"{workload.name}: NATTEN refuses {options}: {error}", file=sys.stderr)
            return math.inf

    best = {"forward": math.inf, "training": math.inf}
    for forward, backward in _configurations(natten, varied, workload.regime == "small"):
        times = [time(options, False) for options in forward]
        fastest = forward[times.index(min(times))]
        best["forward"] = min(best["forward"], *times)
        best["training"] = min([best["training"], *(time(fastest | b, True) for b in backward)])
    return best


def main() -> None:
    import natten

    chosen = workloads.load(sys.argv[1:] or workloads.AGAINST_NATTEN)
    if not getattr(natten, "HAS_LIBNATTEN", False):
        print("This is not NATTEN 0.21 with its CUDA kernels, so it is not timed.", file=sys.stderr)
        chosen = []
    print(json.dumps({w.name: measure(w) for w in chosen if w.regime in workloads.AGAINST_NATTEN}))


if __name__ == "__main__":
    main()
