"""Sets each operation beside its fastest peer, from the saved results of the other benchmarks."""

import importlib
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from bench import peers, report
from bench.timer import OURS, PASSES, Race

# For each benchmark with peers: its operation, and the calls that are shown even if we win them.
TYPICAL = {
    "neighborhood": ("Neighborhood", ["nat_stage1", "map128_1d", "flux", "hunyuan_strided"]),
    "dense": (
        "Dense",
        [
            "[2,8192,32,128], 8 key heads, causal",
            "[1,16384,16,128], causal, soft cap 30",
            "[32,1,32,128], 8 key heads, 4096 keys",
        ],
    ),
    "biased": ("Learned bias", ["2,048 tokens", "T5", "Swin"]),
    "functions": (
        "Functions",
        ["Window and images", "ALiBi", "Learned forgetting", "An eighth of the blocks of 128"],
    ),
    "language": ("Paged", ["32 sequences of 2,048", "The last 2,048 of two prompts of 8,192"]),
    "triangle": ("Triangle", ["384 tokens", "768 tokens"]),
    "delta": ("Delta rule", ["1 x 8192", "4 x 4096", "KDA, 1 x 8192, slow decay"]),
}


class Result(NamedTuple):
    ours: float
    peer: str
    theirs: float

    @property
    def speed_up(self) -> float:
        return round(self.theirs / self.ours, 2)


class Standing(NamedTuple):
    benchmark: str
    call: str
    results: dict[str, Result]  # for each pass in which a peer has a time

    @property
    def label(self) -> str:
        return f"{TYPICAL[self.benchmark][0]}: {self.call}"

    @property
    def is_shown(self) -> bool:
        is_lost = any(result.speed_up < 1 for result in self.results.values())
        return is_lost or self.call in TYPICAL[self.benchmark][1]


def _beside_the_fastest(race: Race) -> Iterator[tuple[str, Result]]:
    for part in PASSES:
        if timed := [
            (x[part], name) for name, x in race.items() if peers.is_peer(name) and part in x
        ]:
            theirs, peer = min(timed)
            yield part, Result(race[OURS][part], peer, theirs)


def _races(benchmark: str) -> dict[str, Race]:
    rows = report.saved(benchmark)["rows"]
    return dict(importlib.import_module(f"bench.{benchmark}").races(rows))


def standings() -> list[Standing]:
    """Returns every call that has a peer."""
    return [
        Standing(name, call, results)
        for name in TYPICAL
        for call, race in _races(name).items()
        if (results := dict(_beside_the_fastest(race)))
    ]


def _summary(found: list[Standing]) -> str:
    def cell(benchmark: str, part: str) -> str:
        own = [
            x.results[part].speed_up
            for x in found
            if x.benchmark == benchmark and part in x.results
        ]
        if not own:
            return "|"
        return f"{statistics.geometric_mean(own):.2f}x | {sum(x < 1 for x in own)} of {len(own)}"

    lines = [
        [f"[{operation}]({name}.md)", *(cell(name, part) for part in PASSES)]
        for name, (operation, _) in TYPICAL.items()
    ]
    return report.table("Geometric means", "Operation | Forward | Lost | Training | Lost", lines)


def _calls(found: list[Standing]) -> str:
    def cell(r: Result | None) -> str:
        if r is None:
            return "| |"
        mark = "**" * (r.speed_up < 1)
        return f"{r.ours:.3g} | {r.peer} {r.theirs:.3g} | {mark}{r.speed_up:.2f}x{mark}"

    lines = [
        [x.label, *(cell(x.results.get(part)) for part in PASSES)] for x in found if x.is_shown
    ]
    header = "Call | Forward | Peer | Speed-up | Training | Peer | Speed-up"
    return report.table("Typical calls, and every call that we lose", header, lines)


def _peers() -> str:
    timed, recorded = {}, set()
    for name in TYPICAL:
        record = report.saved(name)
        for peer in {peer for race in _races(name).values() for peer in race}:
            if peers.is_recorded(peer):
                recorded.add(peer)
            elif peers.is_peer(peer):
                timed[peer] = [peer, record["peers"].get(peer, ""), record["card"], "The same run"]
    lines = [timed[peer] for peer in sorted(timed)]
    for entry in peers.RECORDED:
        if (peer := entry["peer"] + peers.STAR) in recorded:
            lines.append([peer, entry["version"], entry["card"], entry["note"]])
    return report.table("The peers", "Peer | Version | Card | Times", lines)


def page() -> str:
    found = standings()
    return "\n\n".join(
        [
            "# Beside the fastest peers",
            "`python -m bench.pages` gathers these rows from the benchmarks that the first table "
            "links to, which give their shapes and every peer's time. A speed-up is the fastest "
            f"peer's time over ours, and bold marks a loss. {report.KERNEL_TIME}",
            _summary(found),
            _calls(found),
            _peers(),
            "`make bench` times each peer that is installed. For the others, the times in "
            "`bench/peers/recorded.json` stand in, and carry a star. A pass that a peer refuses, "
            "or for which it runs out of memory, does not count.\n",
        ]
    )
