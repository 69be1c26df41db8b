"""Times the gated delta rule beside its peers, and its convolution and norm beside a copy."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_na
from bench import peers, report, timer
from bench.jobs import Job, job
from bench.timer import OURS, PASSES, Call, Race, Times

TITLE = "The gated delta rule"
KEY_HEADS, HEADS, DIM, CHANNELS = 16, 32, 128, 8192
DECODED = 256


class Variant(NamedTuple):
    batch: int
    length: int
    share: int = 1  # of the heads that one device holds
    channel_decay: float = 0.0  # the typical -g, if each channel has a gate
    document: int = 0  # the length of a segment

    @property
    def heads(self) -> tuple[int, int]:
        """Kimi Linear, like cuDNN's KDA, has a key head for each value head."""
        return (HEADS if self.channel_decay else KEY_HEADS) // self.share, HEADS // self.share

    def arrays(self) -> list[jax.Array]:
        *leading, key_heads, heads = self.batch, self.length, *self.heads
        vectors = timer.normal(*((*leading, count, DIM) for count in (key_heads, key_heads, heads)))
        g, beta = timer.normal(*[(*leading, heads)] * 2, dtype=jnp.float32, seed=3)
        g = -jnp.abs(g) / 16
        if self.channel_decay:
            (spread,) = timer.normal(vectors[2].shape, dtype=jnp.float32, seed=3)
            g = -self.channel_decay * jnp.exp(spread / 4)
        return [*vectors, g, jax.nn.sigmoid(beta)]


ON_EACH_ROUTE = {f"{b} x {n}": Variant(b, n) for b, n in ((1, 8192), (4, 4096), (1, 81920))}
VARIANTS = ON_EACH_ROUTE | {
    "1 x 32768": Variant(1, 32768),
    "1 x 32768, an eighth of the heads": Variant(1, 32768, share=8),
    "4 x 4096, documents of 1,000": Variant(4, 4096, document=1000),
    "KDA, 1 x 8192, fast decay": Variant(1, 8192, channel_decay=0.8),
    "KDA, 1 x 8192, slow decay": Variant(1, 8192, channel_decay=0.0008),
    "KDA, 4 x 4096, fast decay": Variant(4, 4096, channel_decay=0.8),
}
ROUTES: dict[str, dict[str, Any]] = {
    "`batch_invariant`": {"batch_invariant": True},
    '`"xla"`': {"implementation": "xla"},
}


def measure(variant: Variant, options: dict[str, Any]) -> Times:
    def rule(*x: Any) -> Any:
        named: Any = {"qk_l2norm": True, "implementation": "fused", "segment_ids": x[-1]} | options
        return jax_na.gated_delta_rule(*x[:-1], **named)[0]

    ids = jnp.indices(variant[:2])[1] // variant.document if variant.document else None
    return timer.both_passes(rule, variant.arrays(), [ids], repeats=5)


def measure_peer(peer: str, variant: Variant) -> Any:
    return importlib.import_module("bench.peers.delta").measure(peer, variant)


def measure_decoding(route: Any) -> Times:
    """The copy of the pool, which donating it would save, is no kernel and does not count."""
    (pool,) = timer.normal((DECODED, HEADS, DIM, DIM), dtype=jnp.float32)
    slots = jax.random.permutation(jax.random.key(0), DECODED)
    step = functools.partial(jax_na.gated_delta_rule_step, qk_l2norm=True, implementation=route)
    token = [x[:, 0] for x in Variant(DECODED, 1).arrays()]
    return timer.both_passes(step, (), (*token, pool, slots))


def measure_small_steps() -> Race:
    x, weight = timer.normal((1, 8192, CHANNELS), (CHANNELS, 4))

    def conv(x: Any, weight: Any, offsets: Any = None) -> Any:
        return jax_na.causal_conv1d(x, weight, activation="silu", cu_seqlens=offsets)[0]

    calls = {
        "`causal_conv1d`": Call(conv, [x, weight]),
        "`causal_conv1d`, packed": Call(
            conv, [x, weight], [jnp.array([0, 1000, 1003, 5000, 8192])]
        ),
        "`l2norm`": Call(jax_na.l2norm, [x.reshape(1, 8192, -1, DIM)]),
    }
    # Training reads the input twice and the result's gradient once, and writes two arrays.
    copy = timer.kernel_time(jnp.negative, x)
    floors = {"forward_floor": copy, "training_floor": round(2.5 * copy, 4)}
    return {name: timer.both_passes(*call) | floors for name, call in calls.items()}


def jobs() -> Iterator[Job]:
    for name, variant in VARIANTS.items():
        yield job(("races", name, OURS), measure, variant, {})
        able = ["flash-linear-attention", *["FlashQLA"] * (not variant.channel_decay)]
        for peer in filter(peers.is_installed, able * (not variant.document)):
            yield job(("races", name, peer), measure_peer, peer, variant, process="torch")
    for name, variant in ON_EACH_ROUTE.items():
        for route, options in ROUTES.items():
            if "xla" not in route or variant.length < 10_000:
                yield job(("routes", name, route), measure, variant, options)
    for route in "fused", "xla":
        yield job(("decoding", route), measure_decoding, route)
    yield job("small steps", measure_small_steps)


def races(rows: dict[str, Any]) -> dict[str, Race]:
    return peers.with_recorded("delta", rows["races"])


def tables(rows: dict[str, Any]) -> str:
    memory = [
        [name, *(str(x["training_mb"]) for x in (rows["races"][name][OURS], *others.values()))]
        + [""] * (len(ROUTES) - len(others))
        for name, others in rows["routes"].items()
    ]
    decoding = [[f'`"{route}"`', report.cell(row)] for route, row in rows["decoding"].items()]
    small = [
        [name, report.cell(row), report.cell({p: row[p] / row[f"{p}_floor"] for p in PASSES})]
        for name, row in rows["small steps"].items()
    ]
    return "\n\n".join(
        [
            f"Each call is named by its batch and length. It has {KEY_HEADS} key heads and {HEADS} "
            f"value heads of {DIM}, and `qk_l2norm`. KDA has a gate for each channel, and {HEADS} "
            "key heads.",
            report.race_table("Beside the peers", races(rows)),
            report.race_table("Other ways to run it", rows["routes"]),
            report.table(
                "Megabytes of inputs, results and workspace in training",
                " | ".join(["Call", "Default", *ROUTES]),
                memory,
            ),
            report.table(f"A step of {DECODED} sequences", "Route | Time", decoding),
            report.table(
                f"The convolution and the norm, on 8192 tokens of {CHANNELS} channels",
                "Function | Time | Over a copy of as many bytes",
                small,
            ),
        ]
    )
