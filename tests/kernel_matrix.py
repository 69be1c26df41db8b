"""Compiles every kind of CUDA kernel for five generations of cards, with no GPU.

    python -m tests.kernel_matrix [--fewer]

It fails if the compiler refuses a kernel or warns, if a launch's arguments are not its kernel's, or
if it needs more shared memory or threads than it may have. It prints the registers that spill.
With --fewer, only Hopper gets every sample.
"""

import functools
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from jax_na._attention.machine import force_kernel
from jax_na._layers import query_key_norm
from jax_na._runtime import device
from jax_na._runtime.cards import A100, B200, H100, RTX_3090, RTX_5090
from jax_na._runtime.cuda import compiler, nvrtc
from jax_na._runtime.router import try_route
from jax_na._tools import samples, timing
from tests.programs import launches


def combined(query, key, value):
    """A window with several terms at once, and its tangent."""
    terms = {"key_mask": jnp.ones(query.shape[:3], bool), "logits_soft_cap": 30.0}
    with force_kernel("flash"):
        attend = functools.partial(jax_na.na2d, kernel_size=15, **terms)
        out, tangent = jax.jvp(attend, *[(query, key, value)] * 2)
    return out + jax.lax.stop_gradient(tangent)


def forked_step(query, key, value, g, pool):
    slots = jnp.arange(len(query))
    return jax_na.gated_delta_rule_step(query, key, value, g, g, pool, slots, initial_slots=slots)


def paged_step(query, dtype, value_dim=None):
    """Its factor gives the sample a gradient."""
    pool, table = jnp.zeros((64, 16, 1, query.shape[3]), dtype), jnp.zeros((len(query), 64), int)
    given = jax.lax.stop_gradient(query), pool, None if value_dim else pool, table, table[:, 0]
    return jax_na.paged_attention(*given, value_dim=value_dim) * query[..., :1]


def paged(dtype, shape, **options):
    return samples.Sample(lambda query, *_: paged_step(query, dtype, **options), shape)


def normed(query, key, value, scales):
    qkv, angles = jnp.concatenate([query, key, value], -2), jnp.arange(8.0).reshape(1, 1, 1, 8)
    norms = [query_key_norm.Norm(scale, 1e-6, True) for scale in scales]
    return query_key_norm.on_projection(qkv, key.shape[-2], norms, angles, False)


OWN = {
    "paged decoding": paged(jnp.float8_e4m3fn, (3, 1, 4, 128)),
    "paged prefill": paged(jnp.bfloat16, (3, 99, 4, 256)),
    "paged latent": paged(jnp.bfloat16, (3, 1, 16, 576), value_dim=512),
    "dense, heads of 512": samples.Sample(jax_na.dot_product_attention, (1, 512, 2, 512)),
    "combined": samples.Sample(combined, (2, 32, 32, 2, 64), dtype=jnp.float16),
    "forked step": samples.Sample(forked_step, (3, 2, 64), ((3, 2), (3, 2, 64, 64))),
    "norms and angles": samples.Sample(normed, (2, 9, 2, 32), ((2, 32),)),
    "many images": samples.TIMED["neighborhood 7 x 7"],
}
EVERY_SAMPLE = samples.QUICK | samples.THOROUGH | OWN
# The other cards run the same headers, so they get a sample of each, and the widest.
WIDEST = ["triangle, float32", "dense, heads of 256", "delta rule, long with one head"]
WIDEST += ["paged decoding", "paged latent", "dense, heads of 512"]
FEWER_SAMPLES = [*samples.QUICK, *WIDEST]
CARDS = {H100: EVERY_SAMPLE, RTX_3090: EVERY_SAMPLE} | dict.fromkeys(
    (A100, B200, RTX_5090), FEWER_SAMPLES
)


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
    cards = CARDS | ({RTX_3090: FEWER_SAMPLES} if "--fewer" in sys.argv else {})
    work = [(card, x) for card, names in cards.items() for x in launches_on(card, names).values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [text for each in pool.map(complaints, *zip(*work, strict=True)) for text in each]
    headers = "".join(path.read_text() for path in compiler.HEADERS.rglob("*.cuh"))
    defined = set(re.findall(r"\b(jax_na_\w+)\(", headers))
    missed = defined - {launch.kernel.name for _, launch in work}
    found += [f"no sample reaches {name}" for name in sorted(missed)]
    print(f"NVRTC {nvrtc.build()} compiled {len(work)} kernels.")
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main())
