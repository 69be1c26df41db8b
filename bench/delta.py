"""Times the gated delta rule, its convolution and its norm on the GPU.

    python -m bench.delta

Rewrites bench/results/delta.json.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer

Row = dict[str, float]

KEY_HEADS, HEADS, DIM, CHANNELS = 16, 32, 128, 8192
SHAPES = ((1, 8192), (4, 4096), (1, 81920))
DECODED = 256


class Variant(NamedTuple):
    batch: int
    length: int
    share: int = 1  # of the heads that one device holds
    channel_decay: float = 0.0  # the typical -g, if each channel has a gate
    document: int = 0  # the length of a segment


VARIANTS = {
    "1 x 32768": Variant(1, 32768),
    "1 x 32768, an eighth of the heads": Variant(1, 32768, share=8),
    "4 x 4096, documents of 1,000": Variant(4, 4096, document=1000),
    "KDA, 1 x 8192, fast decay": Variant(1, 8192, channel_decay=0.8),
    "KDA, 1 x 8192, slow decay": Variant(1, 8192, channel_decay=0.0008),
    "KDA, 4 x 4096, fast decay": Variant(4, 4096, channel_decay=0.8),
}
ROUTES: dict[str, dict[str, Any]] = {
    "fused": {"implementation": "fused"},
    "batch_invariant": {"implementation": "fused", "batch_invariant": True},
    "xla": {"implementation": "xla"},
}


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16)


def tokens(*leading: int) -> list[jax.Array]:
    heads = (KEY_HEADS, KEY_HEADS, HEADS)
    vectors = [normal(*leading, count, DIM, seed=seed) for seed, count in enumerate(heads)]
    g, beta = normal(2, *leading, HEADS).astype(jnp.float32)
    return [*vectors, -jnp.abs(g) / 16, jax.nn.sigmoid(beta)]


def measure_rule(batch: int, length: int, options: dict[str, Any]) -> Row:
    def rule(*x: Any) -> Any:
        return jax_na.gated_delta_rule(*x, qk_l2norm=True, **options)[0]

    return timer.both_passes(rule, tokens(batch, length), repeats=5)


def measure_variant(variant: Variant) -> Row:
    shape = variant.batch, variant.length
    query, key, value, g, beta = (x[:, :, :: variant.share] for x in tokens(*shape))
    if variant.channel_decay:  # Kimi Linear, like cuDNN's KDA, has a key head for each value head
        query, key, spread = (normal(*value.shape, seed=seed) for seed in (0, 1, 3))
        g = -variant.channel_decay * jnp.exp(spread.astype(jnp.float32) / 4)
    ids = jnp.indices(shape)[1] // variant.document if variant.document else None

    def rule(*x: Any) -> Any:
        options: Any = {"qk_l2norm": True, "implementation": "fused", "segment_ids": x[-1]}
        return jax_na.gated_delta_rule(*x[:-1], **options)[0]

    return timer.both_passes(rule, [query, key, value, g, beta], [ids], repeats=5)


def measure_decoding(route: Any) -> float:
    """The copy of the pool, which donating it would save, is no kernel and does not count."""
    pool = normal(DECODED, HEADS, DIM, DIM).astype(jnp.float32)
    slots = jax.random.permutation(jax.random.key(0), DECODED)
    step = functools.partial(jax_na.gated_delta_rule_step, qk_l2norm=True, implementation=route)
    return round(timer.total_time(jax.jit(step), *tokens(DECODED), pool, slots, repeats=7), 4)


def measure_small_steps() -> dict[str, Row]:
    """The floor is a copy of the input: training reads it twice, and its result's gradient once."""
    x, weight = normal(1, 8192, CHANNELS), normal(CHANNELS, 4)

    def conv(x: Any, weight: Any, offsets: Any = None) -> Any:
        return jax_na.causal_conv1d(x, weight, activation="silu", cu_seqlens=offsets)[0]

    offsets = jnp.array([0, 1000, 1003, 5000, 8192])
    calls: dict[str, tuple[Callable[..., Any], list[Any], list[Any]]] = {
        "causal_conv1d": (conv, [x, weight], []),
        "causal_conv1d, packed": (conv, [x, weight], [offsets]),
        "l2norm": (jax_na.l2norm, [x.reshape(1, 8192, -1, DIM)], []),
    }
    copy = timer.total_time(jax.jit(jnp.negative), x, repeats=7)
    floors = {"forward_floor": round(copy, 4), "training_floor": round(2.5 * copy, 4)}
    return {name: timer.both_passes(*call) | floors for name, call in calls.items()}


def tables(rows: dict[str, Row]) -> str:
    def cells(name: str, part: str) -> list[str]:
        keys = (f"{name}, {route}" for route in ROUTES)
        return [f"{rows[key][part]:.4g}" if key in rows else "" for key in keys]

    names = [f"{batch} x {length}" for batch, length in SHAPES]
    routes = " | ".join(ROUTES)
    forward = [[n, *cells(n, "forward")] for n in [*names, "decode"]]
    small = [
        [name, *(f"{row[p]:.3g} | {row[p] / row[f'{p}_floor']:.2f}" for p in timer.PASSES)]
        for name, row in rows.items()
        if "forward_floor" in row
    ]
    variants = [[name, *(f"{rows[name][p]:.4g}" for p in timer.PASSES)] for name in VARIANTS]
    of_variants = report.table(
        "Fewer heads, segments, and a gate for each channel (KDA, with 32 key heads)",
        "Call | Forward | Training",
        variants,
    )
    return "\n\n".join(
        [
            f"{KEY_HEADS} key heads and {HEADS} value heads of {DIM}, with `qk_l2norm`. Decoding "
            f"takes {DECODED} sequences. [The standings](standings.md) have the peers' times.",
            report.table("Forward", f"Batch x length | {routes}", forward),
            report.table(
                "Training",
                f"Batch x length | {routes}",
                [[n, *cells(n, "training")] for n in names],
            ),
            report.table(
                "MB in training: inputs, results and workspace",
                f"Batch x length | {routes}",
                [[n, *cells(n, "training_mb")] for n in names],
            ),
            of_variants,
            report.table(
                f"8192 tokens of {CHANNELS} channels",
                "Function | Forward | Over a copy's rate | Training | Over a copy's rate",
                small,
            ),
        ]
    )


def main() -> None:
    rows = {
        f"{batch} x {length}, {route}": measure_rule(batch, length, options)
        for batch, length in SHAPES
        for route, options in ROUTES.items()
        if route != "xla" or length < 10_000
    }
    rows |= {name: measure_variant(variant) for name, variant in VARIANTS.items()}
    rows |= {f"decode, {route}": {"forward": measure_decoding(route)} for route in ("fused", "xla")}
    rows |= measure_small_steps()
    report.publish("delta", rows, tables, save=True)


if __name__ == "__main__":
    main()
