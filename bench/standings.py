"""Sets each operation beside its fastest peer, from the saved results of the other benchmarks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from bench import biased, neighborhood, report, triangle, workloads
from bench.timer import PASSES

Times = dict[str, float]  # by pass

# Forward, and perhaps in training, on an H100 80GB HBM3. Those of the delta rule are by its rows.
SOFT_CAP = {"Tokamax": (1.81, 9.09)}
FLASH_PAIRFORMER = {768: (0.95,), 2048: (15.2,)}  # as it publishes them, without a mask
DELTA: dict[str, dict[str, tuple[float, ...]]] = {
    "1 x 8192, fused": {"FlashQLA": (0.300,), "FlashQLA on an H200": (math.inf, 1.07)},
    "4 x 4096, fused": {"FlashQLA": (0.338,), "fla": (1.04, 4.27)},
    "KDA, 1 x 8192, fast decay": {"cuDNN": (0.218, 1.59), "fla": (1.10,)},
    "KDA, 1 x 8192, slow decay": {"cuDNN": (1.65, 3.02), "fla": (1.10,)},
    "KDA, 4 x 4096, fast decay": {"cuDNN": (0.408, 3.32), "fla": (2.17,)},
}


class Result(NamedTuple):
    ours: float
    peer: str
    theirs: float

    @property
    def speed_up(self) -> float:
        return round(self.theirs / self.ours, 2)


Standing = tuple[str, dict[str, Result]]  # a call, and each pass for which a peer has a time


def _standing(call: str, ours: Times, peers: dict[str, Any]) -> Standing:
    results = {}
    for n, part in enumerate(PASSES):
        if timed := [(times[n], peer) for peer, times in peers.items() if len(times) > n]:
            theirs, peer = min(timed)
            results[part] = Result(ours[part], peer, theirs)
    return call, results


def _of_neighborhoods() -> Iterator[Standing]:
    rows, packed = report.saved("neighborhood")["rows"], report.saved("calls")["rows"]
    for regime, typical in zip(workloads.AGAINST_NATTEN, ("nat_stage1", "flux"), strict=True):
        races = neighborhood.races(rows, regime)
        closest = min(races, key=lambda name: min(r.natten / r.ours for r in races[name]))
        for name in dict.fromkeys([typical, closest]):
            ours = {part: race.ours for part, race in zip(PASSES, races[name], strict=True)}
            call = f"Neighborhood, {regime} window: {name}"
            if name in packed:
                call, ours = f"{call}, packed", packed[name]["Packed"]
            yield _standing(call, ours, {"NATTEN": [race.natten for race in races[name]]})


def _of_dense_calls() -> Iterator[Standing]:
    rows = report.saved("dense")["rows"]
    for call, name in [
        ("Dense, causal, 8,192 tokens", "[2,8192,32,128], 8 key heads, causal"),
        ("Dense, one query and a cache", "[32,1,32,128], 8 key heads, 4096 keys"),
    ]:
        row = rows["peer"][name]
        ours, theirs = (
            {part: row[f"{side}_{part}"] for part in PASSES if f"{side}_{part}" in row}
            for side in ("ours", "jax")
        )
        yield _standing(call, ours, {"cuDNN": [*theirs.values()]})
    capped = rows["alone"]["[1,16384,16,128], causal, soft cap 30"]
    yield _standing("Dense, 16,384 tokens with a soft cap", capped, SOFT_CAP)


def _of_biases() -> Iterator[Standing]:
    rows = report.saved("biased")["rows"]
    for name in ("2,048 tokens", "T5", "Swin"):
        peers: dict[str, Any] = {"cuDNN": [rows[name]["cudnn"][part] for part in PASSES]}
        peers["Tokamax"] = biased.MODELS[name].tokamax or ()
        yield _standing(f"Dense with a learned bias, {name}", rows[name]["automatic"], peers)


def _of_triangles() -> Iterator[Standing]:
    rows = report.saved("triangle")["rows"]
    recorded: dict[str, Any] = {
        "cuEquivariance": triangle.CUEQUIVARIANCE,
        "Tokamax": triangle.TOKAMAX,
        "FlashPairformer": FLASH_PAIRFORMER,
    }
    for tokens in triangle.SIZES:
        peers = {peer: times[tokens] for peer, times in recorded.items() if tokens in times}
        if cudnn := rows.get(f"{tokens}, cuDNN"):
            peers["cuDNN"] = [cudnn[part] for part in PASSES]
        yield _standing(f"Triangle, {tokens:,} tokens", rows[str(tokens)], peers)


def standings() -> list[Standing]:
    rows = report.saved("delta")["rows"]
    of_the_delta_rule = [
        _standing(f"Delta rule, {name.removesuffix(', fused')}", rows[name], peers)
        for name, peers in DELTA.items()
    ]
    of_attention = *_of_neighborhoods(), *_of_dense_calls(), *_of_biases(), *_of_triangles()
    return [*of_attention, *of_the_delta_rule]


def page() -> str:
    def cell(r: Result | None) -> str:
        if r is None:
            return "| |"
        mark = "**" * (r.speed_up < 1)
        return f"{r.ours:.3g} | {r.peer} {r.theirs:.3g} | {mark}{r.speed_up:.2f}x{mark}"

    lines = [[call, *(cell(found.get(part)) for part in PASSES)] for call, found in standings()]
    header = "Call | Forward | Peer | Speed-up | Training | Peer | Speed-up"
    return (
        "# Beside the fastest peers\n\n"
        "`python -m bench.pages` gathers these rows from the [neighborhood](neighborhood.md), "
        "[calls](calls.md), [dense](dense.md), [biased](biased.md), [triangle](triangle.md) and "
        "[delta](delta.md) benchmarks, which name their shapes and cards. "
        f"{report.KERNEL_TIME} For each size of "
        "window there is a typical workload, and the one on which NATTEN comes closest. Bold marks "
        f"a loss.\n\n{report.table('Milliseconds', header, lines)}\n\n"
        "The attention of cuDNN is timed in the same run as ours. With a learned bias it goes "
        "through our `cudnn` route, which first copies the bias; T5 and Swin have no other peer's "
        "time. NATTEN 0.21.7, Tokamax 0.0.17, "
        "cuEquivariance 0.13, FlashQLA 0.1.3, flash-linear-attention 0.6.0 (fla) and the KDA of "
        "cuDNN's frontend 1.32 were recorded on other H100 80GB HBM3 cards. FlashPairformer's "
        "times are those that it publishes, without a mask; the one for 768 tokens is "
        "interpolated. FlashQLA's only training time is the one that it publishes for an H200, "
        "which is a faster card.\n"
    )
