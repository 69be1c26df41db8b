"""Times dense attention beside cuDNN, FlashAttention-3 and Tokamax."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import peers, report, timer
from bench.jobs import Job, job
from bench.peers import in_jax
from bench.timer import OURS, Call, Race, Times

TITLE = "Dense attention"


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, int, int, int]  # of the query
    kv_heads: int | None = None
    keys: int | None = None  # of a cache, against which nothing is trained
    is_causal: bool = False
    window: int | None = None  # causal, the query's own key included
    documents: int | None = None  # the length of each
    filled: int | None = None  # keys of the cache, by a traced offset
    unmasked: int | None = None  # keys that a key mask leaves
    sinks: bool = False
    cap: float | None = None

    @property
    def name(self) -> str:
        phrases = {
            f"{self.kv_heads} key heads": self.kv_heads,
            f"{self.keys} keys": self.keys,
            "causal": self.is_causal,
            f"causal window of {self.window}": self.window,
            f"documents of {self.documents}": self.documents,
            f"{self.filled} filled": self.filled,
            f"a key mask of {self.unmasked}": self.unmasked,
            "sinks": self.sinks,
            f"soft cap {self.cap}": self.cap,
        }
        shape = f"[{','.join(map(str, self.shape))}]"
        return ", ".join([shape, *(phrase for phrase, given in phrases.items() if given)])

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"is_causal": bool(self.is_causal or self.window or self.filled)}
        options |= {"local_window_size": (self.window - 1, 0)} if self.window else {}
        return options | ({"logits_soft_cap": self.cap} if self.cap else {})

    def call(self) -> Call:
        """The call takes a list of query, key and value, and two sets of keywords."""
        batch, length, heads, dim = self.shape
        of_keys = batch, self.keys or length, self.kv_heads or heads, dim
        vectors = timer.normal(self.shape, of_keys, of_keys)
        learned = {"sinks": timer.normal([heads])[0]} if self.sinks else {}
        fixed = {"query_offset": jnp.full(batch, self.filled - length)} if self.filled else {}
        if self.documents:
            fixed["segment_ids"] = jnp.tile(jnp.arange(length) // self.documents, (batch, 1))
        if self.unmasked:
            fixed["key_mask"] = jnp.arange(of_keys[1])[None].repeat(batch, 0) < self.unmasked

        def attend(vectors: Any, learned: Any, fixed: Any) -> jax.Array:
            return jax_na.dot_product_attention(*vectors, **learned | fixed | self.options)

        if self.keys:
            return Call(attend, (), (vectors, learned, fixed))
        return Call(attend, (vectors, learned), (fixed,))


LLM = Workload((2, 8192, 32, 128), kv_heads=8, is_causal=True)
CACHES = [Workload((batch, 1, 32, 128), 8, keys) for batch, keys in ((1, 32768), (32, 4096))]
RACES = {
    "Long calls": [
        Workload((1, 16384, 16, 128)),
        Workload((2, 8192, 16, 128), is_causal=True),
        LLM,
        Workload((8, 4096, 16, 128), kv_heads=2, is_causal=True),
        Workload((1, 32768, 16, 128), window=4096),
        Workload((2, 8192, 32, 64), kv_heads=8, is_causal=True),
        Workload((1, 8192, 16, 256), kv_heads=8, is_causal=True),
        Workload((1, 16384, 16, 128), is_causal=True, cap=30),
    ],
    "Short sequences and windows": [
        *(Workload((4, 8192, 8, 64), window=w) for w in (32, 128, 256, 512)),
        *(Workload((32768 // n, n, 8, 32)) for n in (64, 256, 512, 4096)),
        *(Workload((16384 // n, n, 16, 64), is_causal=True) for n in (64, 128, 2048, 4096)),
        *(Workload((16384 // n, n, 16, 128), is_causal=True) for n in (64, 128, 1024, 2048)),
    ],
    "A few queries and a full cache": [*CACHES, Workload((4, 8, 32, 128), 8, 8192)],
}
OF_LANGUAGE_MODELS = [
    *(dataclasses.replace(w, filled=w.keys // n) for w in CACHES for n in (1, 8) if w.keys),
    dataclasses.replace(CACHES[1], unmasked=512),
    dataclasses.replace(LLM, documents=1000),
    dataclasses.replace(LLM, documents=1000, unmasked=8000, cap=30),
    dataclasses.replace(LLM, sinks=True),
]
_ALONE = "Offsets, masks, documents and sinks"


def measure_alone(workload: Workload) -> Times:
    return timer.both_passes(*workload.call())


def measure(workload: Workload) -> Race:
    call, options = workload.call(), workload.options
    vectors = (call.varied or call.fixed)[0]
    if workload.cap:
        others = [*in_jax.tokamax(vectors, **options)]
    elif workload.keys:
        lengths = jnp.full(workload.shape[0], workload.keys, jnp.int32)
        steps = in_jax.flash_attention_step(vectors, False, cache_seqlens=lengths)
        others = [*in_jax.cudnn((), vectors), *steps]
    else:
        others = [*in_jax.cudnn(vectors, **options)]
        if workload.shape[3] <= 128:  # the wheel has no wider kernels
            others += in_jax.flash_attention(vectors, **options)
    return timer.race([(OURS, call), *others])


def jobs() -> Iterator[Job]:
    for title, group in RACES.items():
        yield from (job((title, w.name), measure, w) for w in group)
    yield from (job((_ALONE, w.name, OURS), measure_alone, w) for w in OF_LANGUAGE_MODELS)


def races(rows: dict[str, Any]) -> dict[str, Race]:
    found = {name: race for title in RACES for name, race in rows[title].items()}
    return peers.with_recorded("dense", found)


def tables(rows: dict[str, Any]) -> str:
    found = races(rows)
    return "\n\n".join(
        [
            "Each call is named by its query's shape. cuDNN is `jax.nn.dot_product_attention`, "
            "whose gradients [lack a correction](../accuracy.md) that ours make. On a cache, "
            "FlashAttention-3 gets the fastest of 1, 4 and 16 splits.",
            *(report.race_table(x, {name: found[name] for name in rows[x]}) for x in RACES),
            report.race_table(_ALONE, rows[_ALONE]),
        ]
    )
