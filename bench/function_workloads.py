"""Calls with mask functions, score functions and lists of blocks.

Each function takes `jnp` or `torch` and its arrays first, so that both libraries get the same one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

LLM, ENCODER, LONG = (2, 8192, 16, 128), (4, 4096, 12, 64), (1, 32768, 12, 128)


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]  # of the query
    mask: Callable[..., Any] | None = None
    score: Callable[..., Any] | None = None
    fixed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    learned: dict[str, tuple[tuple[int, ...], str]] = dataclasses.field(default_factory=dict)
    is_causal: bool = False
    mask_batch: int | None = None
    makes_mask: bool = False  # in the call, and not beforehand
    block_size: tuple[int, ...] = ()
    density: float = 1 / 8  # of the lists

    def lists(self) -> np.ndarray:
        """Returns random blocks for each head, in ascending order."""
        count = math.prod(-(-n // b) for n, b in zip(self.shape[1:], self.block_size, strict=False))
        draws = np.random.default_rng(0).random((self.shape[0], self.shape[-2], count, count))
        return np.sort(draws.argsort(-1)[..., : int(count * self.density)]).astype(np.int32)


def prefix(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return (k <= q) | (k < x["prefix"][b])


def window_and_images(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return ((k <= q) & (q - k < 1024)) | (x["image"][q] == x["image"][k])


def block_diffusion(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    half = LLM[1] // 2
    q_block, k_block, q_clean, k_clean = q % half // 32, k % half // 32, q >= half, k >= half
    return ((q_block == k_block) & (q_clean == k_clean)) | (k_clean & (q_block > k_block))


def window_and_sinks(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((q - k < 700) | (k < 4))


def strided(xp: Any, x: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((q - k < 128) | ((q - k) % 8 == 0))


def alibi(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["slopes"][h] * (k - q)


def t5(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["table"][h, x["bucket"][k - q + 4095]]


def sam(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["rows"][b, h, q, k // 64] + x["columns"][b, h, q, k % 64]


def capped_alibi(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return alibi(xp, x, 30 * xp.tanh(s / 30), b, h, q, k)


def forgetting(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["of_queries"][b, h, q] - x["of_keys"][b, h, k]


def between_types(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["table"][h, x["type"][q], x["type"][k]]


def by_time(xp: Any, x: Any, s: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return s + x["table"][h, xp.clip(abs(x["time"][q] - x["time"][k]), 0, 31)]


_AT, _DISTANCE = np.arange(LLM[1], dtype=np.int32), np.arange(-4095, 4096)
_IMAGES = {"image": np.where(_AT % 1500 < 256, _AT // 1500, -1 - _AT)}
_SLOPES = {"slopes": np.float32(2.0 ** -(np.arange(1, 17) / 2))}
_BUCKETS = np.int32(np.minimum(2 * np.log2(abs(_DISTANCE) + 1), 15)) + np.int32(
    16 * (_DISTANCE > 0)
)
_OF_TOKENS, _OF_AXES = ((2, 16, 8192), "float32"), ((4, 12, 4096, 64), "bfloat16")

WORKLOADS = {
    "Plain, causal": Workload(LLM, is_causal=True),
    "Prefix": Workload(LLM, prefix, fixed={"prefix": np.int32([1000, 2500])}, mask_batch=2),
    "Window and images": Workload(LLM, window_and_images, fixed=_IMAGES),
    "The same, with its block mask made in the call": Workload(
        LLM, window_and_images, fixed=_IMAGES, makes_mask=True
    ),
    "Block diffusion": Workload(LLM, block_diffusion),
    "Window and sinks": Workload((1, 65536, 8, 128), window_and_sinks),
    "Strided": Workload((8, 2048, 16, 64), strided),
    "ALiBi": Workload(LLM, None, alibi, _SLOPES, is_causal=True),
    "A cap, then ALiBi": Workload(LLM, None, capped_alibi, _SLOPES, is_causal=True),
    "Learned forgetting": Workload(
        LLM,
        None,
        forgetting,
        learned={"of_queries": _OF_TOKENS, "of_keys": _OF_TOKENS},
        is_causal=True,
    ),
    "Plain, heads of 64": Workload(ENCODER),
    "T5's learned buckets": Workload(
        ENCODER, None, t5, {"bucket": _BUCKETS}, {"table": ((12, 32), "float32")}
    ),
    "SAM's learned rows and columns": Workload(
        ENCODER, None, sam, learned={"rows": _OF_AXES, "columns": _OF_AXES}
    ),
    "Learned bias between types": Workload(
        ENCODER,
        None,
        between_types,
        {"type": _AT[:4096] * 7 % 11},
        {"table": ((12, 11, 11), "float32")},
    ),
    "Learned bias by elapsed time": Workload(
        ENCODER,
        None,
        by_time,
        {"time": _AT[:4096] ** 2 // 300_000},
        {"table": ((12, 32), "float32")},
    ),
    "An eighth of the blocks of 128": Workload(LONG, block_size=(128,)),
    "An eighth of the blocks of 64": Workload(LONG, block_size=(64,)),
    "An eighth of a video's cubes of 64": Workload((1, 21, 30, 52, 12, 128), block_size=(4, 4, 4)),
    "A quarter of the blocks of 64, short": Workload(
        (4, 2000, 8, 64), block_size=(64,), density=1 / 4
    ),
}
