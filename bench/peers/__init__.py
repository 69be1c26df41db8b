"""The other libraries. One that is installed is timed, and for the rest recorded.json stands in."""

import importlib.metadata
import json
import pathlib
from typing import Any

from bench.timer import PASSES, Race

# The distributions that may provide each peer.
DISTRIBUTIONS = {
    "cuDNN": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
    "FlashAttention-3": ("flash-attn3-jax",),
    "FlexAttention": ("torch",),
    "NATTEN": ("natten",),
    "Tokamax": ("tokamax",),
    "cuEquivariance": ("cuequivariance-ops-jax-cu13", "cuequivariance-ops-jax-cu12"),
    "flash-linear-attention": ("fla-core",),
    "FlashQLA": ("flash-qla",),
}
STAR = r"\*"  # follows the name of a peer whose time is recorded, as Markdown
RECORDED: list[dict[str, Any]] = json.loads(
    pathlib.Path(__file__).with_name("recorded.json").read_text()
)


def versions() -> dict[str, str]:
    """Returns the version of each peer that is installed."""
    return {
        peer: found.version
        for peer, names in DISTRIBUTIONS.items()
        for name in names
        for found in importlib.metadata.distributions(name=name)
    }


def is_installed(peer: str) -> bool:
    return peer in versions()


def is_recorded(contender: str) -> bool:
    return contender.endswith(STAR)


def is_peer(contender: str) -> bool:
    return contender in DISTRIBUTIONS or is_recorded(contender)


def with_recorded(benchmark: str, races: dict[str, Race]) -> dict[str, Race]:
    """Adds the recorded times of the peers that did not run, under names that end in a star."""
    found = {call: dict(race) for call, race in races.items()}
    for entry in RECORDED:
        for call, times in entry["milliseconds"].get(benchmark, {}).items():
            if not races[call].get(entry["peer"]):
                own = {part: x for part, x in zip(PASSES, times, strict=False) if x}
                found[call].setdefault(entry["peer"] + STAR, {}).update(own)
    return found
