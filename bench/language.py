"""Times wide heads, steps on a paged cache, and the shards of a causal ring."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from bench import report, timer
from bench.function_workloads import WORKLOADS, window_and_images
from bench.jobs import Job, job
from bench.peers import in_jax
from bench.timer import OURS, Call, Race, Times
from jax_na._attention import zigzag

TITLE = "Wide heads, paged steps and rings"
_WIDE, _LATENT = (1, 8192, 16, 256), (1, 8192, 32, 192)
_DOCUMENTS = np.arange(8192)[None] // 1000
_CAUSAL: dict[str, Any] = {"is_causal": True}
_CAP = {"logits_soft_cap": 50.0}

# The query's shape, the key heads, the values' head size, and the options.
WIDE: dict[str, tuple[tuple[int, ...], int, int, dict[str, Any]]] = {
    "Causal, with a soft cap": (_WIDE, 8, 256, _CAUSAL | _CAP),
    "Causal, with documents of 1,000": (_WIDE, 8, 256, _CAUSAL | {"segment_ids": _DOCUMENTS}),
    "Gemma's window, images and cap": (_WIDE, 8, 256, _CAP | {"block_mask": None}),
    "Values of 128, causal": (_LATENT, 32, 128, _CAUSAL),
    "The same with documents": (_LATENT, 32, 128, _CAUSAL | {"segment_ids": _DOCUMENTS}),
    "One head": ((1, 16384, 1, 512), 1, 512, {}),
    "Short, causal": ((6, 700, 4, 320), 2, 320, _CAUSAL),
}


@dataclasses.dataclass(frozen=True)
class Step:
    lengths: tuple[int, ...] = (2048,) * 32
    new: int | tuple[int, ...] = 1  # a tuple has each sequence's tokens, and packs them
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    dtype: str = "bfloat16"  # of the cache
    value_dim: int | None = None  # of a latent cache

    @property
    def has_peer(self) -> bool:
        is_plain = self.dtype == "bfloat16" and isinstance(self.new, int)
        return is_plain and self.dim == 128

    def inputs(self) -> tuple[jax.Array, list[jax.Array], dict[str, Any]]:
        """The pages are scattered, and each sequence has room for 8,192 tokens or more."""
        used = -(-np.array(self.lengths) // self.page)
        is_used = np.arange(max(used.max(), 8192 // self.page)) < used[:, None]
        table, pages = np.zeros(is_used.shape, np.int32), 2 * int(used.sum())
        table[is_used] = np.random.default_rng(0).permutation(pages)[: used.sum()]
        where = {"page_table": table, "lengths": np.array(self.lengths, np.int32)}
        rows = (len(used), self.new) if isinstance(self.new, int) else (1, sum(self.new))
        if not isinstance(self.new, int):
            where["cu_seqlens"] = np.cumsum([0, *self.new], dtype=np.int32)
        query, *pools = timer.normal(
            (*rows, self.heads, self.dim), *[(pages, self.page, self.kv_heads, self.dim)] * 2
        )
        return query, [x.astype(self.dtype) for x in pools], jax.device_put(where)


_VARIED = tuple(np.random.default_rng(0).integers(50, 6000, 53).tolist())
STEPS = {
    "32 sequences of 2,048": Step(),
    "The same bytes, with 16 heads on 4 of 256": Step(heads=16, kv_heads=4, dim=256),
    "The same bytes, as 34,536 keys and 31 times 1,000": Step(
        (1000,) * 15 + (34536,) + (1000,) * 16
    ),
    "A float8 cache": Step(dtype="float8_e4m3fn"),
    "16 heads on a latent of 576": Step(heads=16, kv_heads=1, dim=576, value_dim=512),
    "One sequence of 32,768": Step((32768,)),
    "4 sequences of 300": Step((300,) * 4),
    "53 sequences of 50 to 6,000, pages of 64": Step(_VARIED, page=64),
    "4 drafts for each of 32 sequences": Step(new=4),
    "The last 2,048 of two prompts of 8,192": Step((8192,) * 2, 2048),
    "31 that decode, and the last 512 of 4,096": Step((2048,) * 31 + (4096,), (1,) * 31 + (512,)),
}
SHARDS, RING = 8, (1, 65536, 16, 128)


def measure_wide(name: str) -> Times:
    shape, kv_heads, value_dim, options = WIDE[name]
    fixed = jax.device_put({n: x for n, x in options.items() if isinstance(x, np.ndarray)})
    if "block_mask" in options:
        arrays = jax.device_put(WORKLOADS["Window and images"].fixed)
        mask = functools.partial(window_and_images, jnp, arrays)
        fixed["block_mask"] = jax_na.create_block_mask(mask, None, None, shape[1], shape[1])

    def attend(query: Any, key: Any, value: Any, fixed: Any) -> Any:
        return jax_na.dot_product_attention(query, key, value, **options | fixed)

    inputs = timer.normal(shape, *((*shape[:2], kv_heads, dim) for dim in (shape[3], value_dim)))
    return timer.both_passes(attend, inputs, [fixed])


def measure_step(step: Step) -> Race:
    def ours(query: Any, pools: Any, where: Any) -> Any:
        values = None if step.value_dim else pools[1]
        return jax_na.paged_attention(query, pools[0], values, value_dim=step.value_dim, **where)

    query, pools, where = step.inputs()
    contenders = [(OURS, Call(ours, (), (query, pools, where)))]
    if step.has_peer:
        tables = {"cache_seqlens": where["lengths"], "page_table": where["page_table"]}
        contenders += in_jax.flash_attention_step([query, *pools], step.new != 1, **tables)
    return timer.race(contenders, rounds=2)


def measure_shards() -> dict[str, list[float]]:
    """Returns each device's milliseconds in forward kernels, which one card runs in turn."""

    @jax.jit
    def attend(offset: Any, *vectors: Any) -> Any:
        return jax_na.dot_product_attention(
            *vectors, is_causal=True, query_offset=offset, return_lse=True
        )

    def time(meetings: list[tuple[Any, Any]], pieces: int) -> float:
        length = RING[1] // pieces
        vectors = timer.normal(*[(RING[0], length, *RING[2:])] * 3)

        def in_turn(offsets: Any, *vectors: Any) -> Any:
            return [attend(offset, *vectors) for offset in offsets]

        offsets = [jnp.int32((queries - keys) * length) for queries, keys in meetings]
        return timer.Program.of(in_turn, offsets, *vectors).time(3, named="jax_na")

    def balanced(own: int) -> list[tuple[Any, Any]]:
        met = (x for owner in range(SHARDS) for x in zigzag.meetings(SHARDS, own, owner))
        return [zigzag.at_home(SHARDS, own), *met]

    devices = range(SHARDS)
    return {
        "In two pieces, as it runs": [time(balanced(own), 2 * SHARDS) for own in devices],
        "In one piece": [time([(own, owner) for owner in devices], SHARDS) for own in devices],
    }


def jobs() -> Iterator[Job]:
    yield job("shards", measure_shards)
    yield from (job(("wide", name), measure_wide, name) for name in WIDE)
    yield from (job(("steps", name), measure_step, step) for name, step in STEPS.items())


def races(rows: dict[str, Any]) -> dict[str, Race]:
    return dict(rows["steps"])


def tables(rows: dict[str, Any]) -> str:
    wide = [[name, f"`{list(WIDE[name][0])}`", report.cell(x)] for name, x in rows["wide"].items()]
    shards = [
        [name, *(f"{x:.3g}" for x in (max(times), statistics.mean(times)))]
        for name, times in rows["shards"].items()
    ]
    return "\n\n".join(
        [
            report.table("Wide heads", "Call | Query | Time", wide),
            report.race_table("Steps on a paged cache", rows["steps"]),
            "Unless a row says otherwise, each sequence has one new token, 32 heads share 8 of 128 "
            "channels, and pages hold 16 tokens. FlashAttention-3 gets the fastest of 1, 4 and 16 "
            "splits, on the calls that its wheel takes.",
            report.table("The shards of a causal ring", "Each shard | Busiest | Mean", shards),
            f"These are the forward kernels of {SHARDS} shards of `{list(RING)}`, run in turn on "
            "one card. They leave out the exchanges and the sums between the steps.",
        ]
    )
