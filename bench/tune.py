"""Times many tilings of each patch kernel, and fits the cost model's weights to those times.

    python -m bench.tune measure times.pkl [workload ...]    # on a GPU
    python -m bench.tune fit times.pkl [more.pkl ...]        # anywhere

Each workload is timed without a table and, unless it is a large one, with one. Without names, the
shapes that bench/shapes.py sweeps are timed too.
Copy the weights that `fit` prints into jax_na/_neighborhood/patch/cost.py.
"""

import argparse
import dataclasses
import math
import pathlib
import pickle
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from bench import shapes, timer, workloads
from jax_na._attention.backends.cuda.launcher import CudaLauncher
from jax_na._attention.backends.cuda.patch import cost
from jax_na._attention.backends.cuda.patch.counts import count
from jax_na._attention.backends.cuda.patch.plan import Plan, make_plan
from jax_na._attention.backends.cuda.patch.problem import Pass, Problem, Tiling
from jax_na._attention.backends.cuda.patch.tiling import as_planned, candidates, choose_tiling
from jax_na._attention.machine import Machine
from jax_na._attention.native.launcher import Given, Inputs
from jax_na._attention.patterns.axes import three_axes
from jax_na._attention.score import Score
from jax_na._ops.neighborhood_arguments import window_axes
from jax_na._runtime import device

Times = dict[tuple[str, Problem], dict[Tiling, float]]

_BEST_RATED, _SAMPLED = 44, 20
_SOFTNESS = 0.02
# By regime or name; any other shape has 1. Few shapes resemble the two that are named.
_IMPORTANCE = {"small": 4, "other": 2, "strided": 16, "window_11": 16}
_LARGE_HEADS = 2  # enough to fill the card


@dataclasses.dataclass(frozen=True)
class _Tiled(CudaLauncher):
    tiling: Tiling

    def plan(self, kind: Pass) -> Plan:
        return make_plan(self.problem(kind), self.tiling)


def _tilings(problem: Problem) -> list[Tiling]:
    """The rule's choice, the best-rated, and a sample of the rest."""
    found = list(candidates(problem))
    ranked = [found[n] for n in np.argsort(cost.estimate([count(problem, t) for t in found]))]
    rest = ranked[_BEST_RATED : 4 * _BEST_RATED]
    sample = random.Random(0).sample(rest, min(len(rest), _SAMPLED))
    return list(dict.fromkeys([choose_tiling(problem), *ranked[:_BEST_RATED], *sample]))


def _label(name: str, problem: Problem) -> str:
    return f"{name:18} {problem.kind.value:8} {'table' if problem.has_rpb else 'none':6}"


def _measure(workload: workloads.Workload, card: device.Card, has_rpb: bool) -> Times:
    axes = three_axes(window_axes(workload.grid, **workload.window, boundary="shift"))
    settings = axes, Score(None), Machine(card, card.capability, "patch")
    *arrays, rpb = workload.random_arrays()
    query, key, value, d_out = (x.reshape(-1, *x.shape[-2:]) for x in arrays)
    scale = jnp.full(1, workload.head_dim**-0.5, jnp.float32)
    inputs = Inputs(query, key, value, scale, rpb[None] if has_rpb else None)
    kernels = CudaLauncher(*settings, inputs)
    given = Given(*kernels.forward(True), d_out, None)
    saved = given, kernels.query_pass(given, [])[1]

    def one_after_another(kind: Pass, tilings: Sequence[Tiling]) -> Any:
        def run(inputs: Any, saved: Any) -> jax.Array:
            (given, statistics), scale = saved, inputs.scale
            for tiling in [tilings[0], *tilings]:  # the first launch finds the caches cold
                tiled = _Tiled(*settings, inputs._replace(scale=scale), tiling)
                if kind is Pass.FORWARD:
                    result = tiled.forward(False)[0]
                elif kind is Pass.KEY_GRADIENT:
                    result = tiled.key_pass(given.d_out, statistics, [])["key"]
                else:
                    wanted = ["rpb"] if tiling.summed_steps else []
                    result = tiled.query_pass(given, wanted)[0]["query"]
                scale += 0 * result[0, 0, 0]  # fixes the order of the launches
            return jnp.asarray(scale)

        return jax.jit(run).lower(inputs, saved)

    left_out = {Pass.TANGENT} if has_rpb else {Pass.TANGENT, Pass.RPB_GRADIENT}
    passes = [kind for kind in Pass if kind not in left_out]
    tilings = {kind: _tilings(kernels.problem(kind)) for kind in passes}
    with ThreadPoolExecutor() as pool:
        compiled = [pool.submit(one_after_another(*pair).compile) for pair in tilings.items()]
    times: Times = {}
    for kind, function in zip(passes, compiled, strict=True):
        each, so_far = [], 0.0
        launches = timer.kernel_times(function.result(), inputs, saved, repeats=3)[1]
        for name, milliseconds in launches:
            so_far += milliseconds * ("jax_na" in name)
            if f"{kind.value}_kernel" in name:
                each.append(so_far)
                so_far = 0.0
        del each[0]  # the warm-up
        problem = kernels.problem(kind)
        times[workload.name, problem] = dict(zip(tilings[kind], each, strict=True))
        print(f"{_label(workload.name, problem)} rule {each[0]:.4f} ms, best {min(each):.4f} ms")
    return times


def _fit(times: Times) -> None:
    """Arrays here hold every problem's tilings, one problem after another."""
    rows = [as_planned(p, t, count(p, t)) for (_, p), measured in times.items() for t in measured]
    counts, sizes = np.asfortranarray(rows, float), np.array([len(m) for m in times.values()])
    firsts = np.cumsum(sizes) - sizes
    listed = {w.name: value for key, value in _IMPORTANCE.items() for w in workloads.load([key])}
    importance = np.array([listed.get(name, 1) for name, _ in times])

    def over_least(values: Any) -> Any:
        return np.log(values / np.repeat(np.minimum.reduceat(values, firsts), sizes))

    def mean(values: Any) -> Any:
        return np.add.reduceat(values, firsts) / sizes

    lost = over_least(np.concatenate([list(measured.values()) for measured in times.values()]))

    def rate(logarithms: Any) -> Any:
        return over_least(cost.estimate(counts, cost.Weights(*np.exp(logarithms))))

    def loss(logarithms: Any, softness: float = _SOFTNESS) -> float:
        """How slow the tilings are that would be chosen, softened so that it has a gradient."""
        rated = rate(logarithms)
        chosen = np.exp(-rated / softness)
        regret = mean(chosen * (lost + 8 * lost**2)) / mean(chosen)
        # The spread of its errors keeps the model honest about tilings that it does not choose.
        spread = mean((rated - lost) ** 2) - mean(rated - lost) ** 2
        drift = np.sum((logarithms - start) ** 2)
        return float(np.mean(regret * importance + spread) + 2e-4 * drift)

    start = np.log(cost.Weights())
    fitted = optimize.minimize(loss, start, method="BFGS", options={"maxiter": 100})
    # Near ties decide the real choice, so random steps follow, on sharper terms.
    rng, best, least = np.random.default_rng(0), fitted.x, loss(fitted.x, _SOFTNESS / 8)
    for _ in range(20000):
        tried = best + rng.normal(0, 0.25, len(best)) * (rng.random(len(best)) < 0.1)
        if (found := loss(tried, _SOFTNESS / 8)) < least:
            best, least = tried, found
    chosen = rate(best) == 0
    losses = mean(lost * chosen) / mean(chosen * 1.0)
    for key, excess in zip(times, losses, strict=True):
        print(f"{_label(*key)} {np.exp(excess):.2f} times the best measured")
    print(f"geometric mean {np.exp(losses.mean()):.3f}")
    for name, weight in zip(cost.Weights._fields, np.exp(best), strict=True):
        print(f"    {name}: float = {weight:.3g}")


def random_workload(seed: int) -> workloads.Workload:
    """A window for the patch kernels, on 1 to 50 million channels."""
    rng = random.Random(seed)
    rank, dim = rng.choice([1, 2, 2, 2, 3, 3]), rng.choice([32, 32, 32, 64, 64, 128])
    widest, longest = {1: (129, 20000), 2: (15, 260), 3: (7, 70)}[rank]
    window = [rng.randint(3, widest) | (rng.random() < 0.8)] * rank
    dilation, stride = rng.choice([(1, 1)] * 5 + [(2, 1), (4, 1), (1, 2)])
    least = 2 * window[0] if rank < 3 else window[0]
    grid = [round(least * (longest / least) ** rng.random()) for _ in window]
    grid = [max(length // dilation, window[0]) * dilation for length in grid]
    heads = rng.choice([1, 2, 3, 4, 6, 8, 12, 16])
    channels = 50e6 / 50 ** rng.random() ** 3
    batch = max(round(channels / (math.prod(grid) * heads * dim)), 1)
    return workloads.Workload(
        f"random {seed}", "random", batch, grid, heads, dim, window, stride, dilation
    )


def _cases(names: Sequence[str]) -> Iterator[tuple[workloads.Workload, bool]]:
    """Each workload, and whether it has a table."""
    for workload in workloads.load(names):
        if workload.regime == "large":
            yield dataclasses.replace(workload, heads=_LARGE_HEADS), False
        else:
            yield from ((workload, False), (workload, True))
    if not names:
        whole_units = (w for w in shapes.swept() if w.head_dim % 8 == 0)
        yield from ((workload, True) for workload in whole_units)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("more", nargs="*", help="workloads to measure, or more files to fit")
    args = parser.parse_args()
    times: Times = {}
    if args.action == "fit":
        for path in [args.file, *map(pathlib.Path, args.more)]:
            for key, measured in pickle.loads(path.read_bytes()).items():
                times.setdefault(key, {}).update(measured)
        return _fit(times)
    card = device.kernel_card()
    if isinstance(card, str):
        raise SystemExit(f"Cannot measure: {card}.")
    for workload, has_rpb in _cases(args.more):
        times |= _measure(workload, card, has_rpb)
        args.file.write_bytes(pickle.dumps(times))


if __name__ == "__main__":
    main()
