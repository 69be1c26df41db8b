"""Compiles every kind of CUDA kernel for five generations of cards, with no GPU.

    python -m tests.kernel_matrix [--fewer]

It fails if the compiler refuses a kernel or warns, if a launch's arguments are not its kernel's, or
if it needs more shared memory or threads than it may have. It prints the registers that spill.
With --fewer, it takes one card each of Ampere, Hopper and Blackwell, and only Hopper gets every
sample.
"""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jax_na._runtime import device
from jax_na._runtime.cards import A100, B200, H100, RTX_3090, RTX_5090
from jax_na._runtime.cuda import compiler, nvrtc
from jax_na._runtime.router import try_route
from jax_na._tools import samples, timing
from tests.programs import launches

EVERY_SAMPLE = samples.QUICK | samples.THOROUGH
# The other cards run the same headers, so they get a sample of each, and the widest.
WIDEST = ["triangle, float32", "dense, heads of 256", "delta rule, long with one head"]
WIDEST += ["paged, decoding from float8", "paged, latent", "dense, heads of 512"]
FEWER_SAMPLES = [*samples.QUICK, *WIDEST]
CARDS = {H100: EVERY_SAMPLE, RTX_3090: EVERY_SAMPLE} | dict.fromkeys(
    (A100, B200, RTX_5090), FEWER_SAMPLES
)
FEWER_CARDS = {H100: EVERY_SAMPLE, RTX_3090: FEWER_SAMPLES, RTX_5090: FEWER_SAMPLES}


def launches_on(card, names):
    """For each kernel, the launch with the most shared memory."""
    found = []
    with device.assume_card(card), try_route("fused"):
        for name in names:
            function, types = EVERY_SAMPLE[name].function, EVERY_SAMPLE[name].types()
            found += launches(
                timing.training_step(function), jax.eval_shape(function, *types), types
            )
            found += launches(function, *types)
    return {x.kernel: x for x in sorted(found, key=lambda x: x.shared_bytes)}


def complaints(card, launch):
    report = "--ptxas-options=-v"
    binary, (_, ptx, log) = compiler.compile_kernel(launch.kernel, card.capability, report)
    static, spilled = (
        sum(map(int, re.findall(rf"(\d+) bytes {what}", log))) for what in ("smem", "spill stores")
    )
    if spilled:
        print(f"{card.name}: {launch.kernel.name} spills {spilled} bytes", flush=True)
    found = re.findall(r".*(?:warning|Performance Loss).*", log)
    if "registers" not in log:
        found.append("the compiler gave no report")
    if (needed := static + binary.shared_bytes + launch.shared_bytes) > card.shared_bytes:
        found.append(f"it needs {needed} bytes of shared memory")
    if not 0 < (launch.threads or binary.threads) <= (binary.threads or 1024):
        found.append(f"it gets {launch.threads} threads, and its bound is {binary.threads}")
    declared = r"^\s*\.param .*?\.[bsuf](\d+) .*?\bjax_na\w+_param_\d+(?:\[(\d+)\])?"
    parameters = re.findall(declared, ptx, re.M)
    taken = [int(bits) // 8 * int(count or 1) for bits, count in parameters]
    given = np.diff([*launch.arguments.offsets, len(launch.arguments.bytes)]).tolist()
    if taken != given:
        found.append(f"its arguments have {taken} bytes, and it gets {given}")
    return [f"{card.name}: {launch.kernel.name}: {text}" for text in found]


def main():
    if reason := nvrtc.why_not([card.capability for card in CARDS]):
        return reason
    cards = FEWER_CARDS if "--fewer" in sys.argv else CARDS
    work = [(card, x) for card, names in cards.items() for x in launches_on(card, names).values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [text for each in pool.map(complaints, *zip(*work, strict=True)) for text in each]
    print(f"NVRTC {nvrtc.build()} compiled {len(work)} kernels.")
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main())
