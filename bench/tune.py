"""Times many tilings of each patch kernel, and fits the cost model's weights to those times.

    python -m bench.tune measure times.pkl [workload ...]    # on a GPU
    python -m bench.tune fit times.pkl [more.pkl ...]        # anywhere

Each workload is timed without a table and, unless it is a large one, with one.
Copy the weights that `fit` prints into jax_na/_neighborhood/patch/cost.py.
"""

import argparse
import dataclasses
import math
import pathlib
import pickle
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from bench import timer, workloads
from jax_na._core import device
from jax_na._neighborhood.arguments import window_axes
from jax_na._neighborhood.cuda import CudaKernels
from jax_na._neighborhood.kernels import Machine
from jax_na._neighborhood.patch import cost
from jax_na._neighborhood.patch.plan import Plan, make_plan
from jax_na._neighborhood.patch.problem import Pass, Problem, Tiling
from jax_na._neighborhood.patch.tiling import as_planned, candidates, choose_tiling
from jax_na._neighborhood.window import three_axes

Times = dict[tuple[str, Problem], dict[Tiling, float]]

_BEST_RATED, _SAMPLED = 36, 16
_SOFTNESS = 0.02
_HEADLINE = 4  # how many other shapes a small workload counts for


@dataclasses.dataclass(frozen=True)
class _Tiled(CudaKernels):
    tiling: Tiling

    def plan(self, kind: Pass) -> Plan:
        return make_plan(self.problem(kind), self.tiling)


def _tilings(problem: Problem) -> list[Tiling]:
    """The rule's choice, the best-rated of a wider search, and a sample of the plausible rest."""
    rating = {t: cost.estimate(problem, t, cost.count(problem, t)) for t in candidates(problem, 3)}
    ranked = sorted(rating, key=rating.__getitem__)
    rest = [t for t in ranked[_BEST_RATED:] if rating[t] < 1.6 * rating[ranked[0]]]
    sample = random.Random(0).sample(rest, min(len(rest), _SAMPLED))
    return list(dict.fromkeys([choose_tiling(problem), *ranked[:_BEST_RATED], *sample]))


def _label(name: str, problem: Problem) -> str:
    return f"{name:18} {problem.kind.value:8} {'table' if problem.has_table else 'none':6}"


def _measure(workload: workloads.Workload, card: device.Card, has_table: bool) -> Times:
    axes = three_axes(window_axes(workload.grid, **workload.window, boundary="shift"))
    machine = Machine(card, "patch")
    *arrays, table = workload.random_arrays()
    query, key, value, d_out = (x.reshape(-1, *x.shape[-2:]) for x in arrays)
    scale = jnp.full(1, workload.head_dim**-0.5, jnp.float32)
    inputs = query, key, value, table[None] if has_table else None, scale
    kernels = CudaKernels(axes, machine, *inputs)
    out, lse = kernels.forward(True)
    saved = out, lse, d_out, kernels.query_gradient(out, lse, d_out, None, False)[1]

    def one_after_another(kind: Pass, tilings: Sequence[Tiling]) -> Any:
        def run(inputs: Any, saved: Any) -> jax.Array:
            query, key, value, table, scale = inputs
            out, lse, d_out, statistics = saved
            for tiling in tilings:
                tiled = _Tiled(axes, machine, query, key, value, table, scale, tiling)
                if kind is Pass.FORWARD:
                    result = tiled.forward(False)[0]
                elif kind is Pass.KEY_GRADIENT:
                    result = tiled.key_gradient(d_out, statistics, False)[0]
                else:
                    with_table = bool(tiling.summed_steps)
                    result = tiled.query_gradient(out, lse, d_out, None, with_table)[0]
                scale += 0 * result[0, 0, 0]  # fixes the order of the launches
            return jnp.asarray(scale)

        return jax.jit(run).lower(inputs, saved)

    passes = [kind for kind in Pass if has_table or kind is not Pass.TABLE_GRADIENT]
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
        problem = kernels.problem(kind)
        times[workload.name, problem] = dict(zip(tilings[kind], each, strict=True))
        print(f"{_label(workload.name, problem)} rule {each[0]:.4f} ms, best {min(each):.4f} ms")
    return times


def _fit(times: Times) -> None:
    counts = {
        key: [as_planned(key[1], t, cost.count(key[1], t)) for t in measured]
        for key, measured in times.items()
    }

    small = {workload.name for workload in workloads.load(["small"])}

    def estimates(key: tuple[str, Problem], weights: cost.Weights) -> Any:
        pairs = zip(times[key], counts[key], strict=True)
        return np.array([cost.estimate(key[1], t, c, weights) for t, c in pairs])

    def loss(logarithms: Any, softness: float = _SOFTNESS) -> float:
        """How slow the tilings are that would be chosen, softened so that it has a gradient."""
        weights, total = cost.Weights(*np.exp(logarithms).tolist()), 0.0
        for key, measured in times.items():
            actual, rated = np.log(list(measured.values())), np.log(estimates(key, weights))
            chosen = special.softmax(-rated / softness)
            # The variance keeps the model honest about tilings that it does not choose.
            lost = actual - actual.min()
            regret = chosen @ (lost + 8 * lost**2) * (_HEADLINE if key[0] in small else 1)
            total += regret + np.var(rated - actual)
        return float(total / len(times) + 1e-3 * np.sum((logarithms - start) ** 2))

    start = np.log(cost.Weights())
    fitted = optimize.minimize(loss, start, method="BFGS", options={"maxiter": 20})
    # Near ties decide the real choice, so random steps follow, on sharper terms.
    rng, best, least = np.random.default_rng(0), fitted.x, loss(fitted.x, _SOFTNESS / 8)
    for _ in range(3000):
        tried = best + rng.normal(0, 0.4, len(best)) * (rng.random(len(best)) < 0.15)
        if (found := loss(tried, _SOFTNESS / 8)) < least:
            best, least = tried, found
    weights = cost.Weights(*np.exp(best).tolist())
    losses = []
    for key, measured in times.items():
        actual = list(measured.values())
        losses.append(actual[int(np.argmin(estimates(key, weights)))] / min(actual))
        print(f"{_label(*key)} {losses[-1]:.2f} times the best measured")
    print(f"geometric mean {math.exp(np.mean(np.log(losses))):.3f}")
    for name, weight in weights._asdict().items():
        print(f"    {name}: float = {weight:.3g}")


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
    for workload in workloads.load(args.more or ["small", "other", "flux"]):
        for has_table in (False,) if workload.regime == "large" else (False, True):
            times |= _measure(workload, card, has_table)
        args.file.write_bytes(pickle.dumps(times))


if __name__ == "__main__":
    main()
