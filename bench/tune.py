"""Times many tilings of each patch kernel, and fits the cost model's weights to those times.

    python -m bench.tune measure times.pkl [workload or seed ...]    # on a GPU
    python -m bench.tune fit times.pkl [more.pkl ...] [--sweeps]     # anywhere

A seed stands for a random shape; the default is the first 500. The weights are fitted to two thirds
of the random shapes, and the loss is reported for those, for the other third and for the workloads.
Copy the numbers that `fit` prints into jax_na/_attention/backends/cuda/patch/cost.py.
"""

import argparse
import dataclasses
import pathlib
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, cycle, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from bench import timer, workloads
from jax_na._attention.backends.cuda.launcher import CudaLauncher
from jax_na._attention.backends.cuda.patch import cost, sweep_counts
from jax_na._attention.backends.cuda.patch.call import PatchCall
from jax_na._attention.backends.cuda.patch.counts import count, stack
from jax_na._attention.backends.cuda.patch.plan import has_stencils, make_plan
from jax_na._attention.backends.cuda.patch.problem import Problem, Tiling
from jax_na._attention.backends.cuda.patch.tiling import (
    as_planned,
    choose_tiling,
    counted_candidates,
    sweep_candidates,
)
from jax_na._attention.backends.cuda.problem import Pass
from jax_na._attention.machine import Machine
from jax_na._attention.native.launcher import Given, Inputs
from jax_na._attention.patterns.axes import three_axes
from jax_na._attention.score import Score
from jax_na._ops.neighborhood_arguments import window_axes
from jax_na._runtime import device
from jax_na._transform.operation import WITHOUT_HINT

Times = dict[tuple[str, Problem], dict[Tiling, float]]

_SEEDS = 500


class _Model(NamedTuple):
    weights: Any
    estimate: Any


# By whether a tiling sweeps.
_MODELS = _Model(cost.Weights(), cost.estimate), _Model(cost.SweepWeights(), cost.estimate_sweep)
_TILINGS = 20, 20  # of each problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tiled(CudaLauncher):
    tiling: Tiling

    def _on_patches(
        self, kind: Pass, name: str | None = None, unfused_slot_bytes: int = 0
    ) -> PatchCall:
        problem = self.problem(kind)
        return PatchCall(name or kind.name.lower(), self, problem, make_plan(problem, self.tiling))


def _near_choices(counted: dict[Tiling, Any], model: _Model, most: int) -> list[Tiling]:
    """Those that a model would choose if its weights were more and more off."""
    tilings, rng, chosen = list(counted), np.random.default_rng(0), list[Tiling]()
    if not counted:
        return []
    counts = stack([*counted.values()])
    for spread in np.linspace(0, 1.2, min(most, len(tilings))):
        weights = type(model.weights)(*rng.lognormal(np.log(model.weights), spread))
        estimates = model.estimate(counts, weights._replace(overlap=2))
        chosen.append(next(tilings[n] for n in np.argsort(estimates) if tilings[n] not in chosen))
    return chosen


def _tilings(problem: Problem) -> list[Tiling]:
    """The chosen one comes first."""
    swept = {x: sweep_counts.count(problem, x) for x in sweep_candidates(problem)}
    others = _near_choices(counted_candidates(problem), _MODELS[False], _TILINGS[False])
    others += _near_choices(swept, _MODELS[True], _TILINGS[True])
    others = [x for x in others if not x.uses_tma or has_stencils(problem, x)]
    return [*dict.fromkeys([choose_tiling(problem), *others])]


def _label(name: str, problem: Problem) -> str:
    return f"{name:18} {problem.kind.value:8} {'rpb' if problem.has_rpb else 'none':6}"


def _measure(card: device.Card, workload: workloads.Workload, has_rpb: bool, dtype: str) -> Times:
    axes = three_axes(window_axes(workload.grid, **workload.window, boundary="shift"))
    settings = axes, Score(None), Machine(card, (card.capability,), "patch")
    *arrays, rpb = workload.random_arrays()
    arrays += timer.normal(workload.shape, seed=9)
    query, key, value, d_out = (x.reshape(-1, *x.shape[-2:]).astype(dtype) for x in arrays)
    scale = jnp.full((1, 1), workload.head_dim**-0.5, jnp.float32)
    inputs = Inputs(query, key, value, scale, rpb[None] if has_rpb else None)
    kernels = CudaLauncher(*settings, inputs)
    # A query pass that missed a remainder would repeat the forward, with its own tiling.
    given = Given.of(kernels.forward(WITHOUT_HINT), d_out)
    saved = given, kernels.query_pass(given, [])[1]

    def one_after_another(kind: Pass, tilings: Sequence[Tiling]) -> Any:
        def run(inputs: Any, saved: Any) -> jax.Array:
            (given, statistics), scale = saved, inputs.scale
            for tiling in [tilings[0], *tilings]:  # the first launch finds the caches cold
                tiled = _Tiled(*settings, inputs._replace(scale=scale), tiling=tiling)
                if kind is Pass.FORWARD:
                    result = tiled.forward([]).out
                elif kind is Pass.KEY_GRADIENT:
                    result = tiled.key_pass(given, statistics, [])["key"]
                else:
                    wanted = ["rpb"] if tiling.summed_steps else []
                    result = tiled.query_pass(given, wanted)[0]["query"]
                scale += 0 * result[0, 0, 0]  # fixes the order of the launches
            return jnp.asarray(scale)

        return jax.jit(run).lower(inputs, saved)

    passes = [Pass.FORWARD, Pass.QUERY_GRADIENT, Pass.KEY_GRADIENT] + [Pass.RPB_GRADIENT] * has_rpb
    tilings = {kind: _tilings(kernels.problem(kind)) for kind in passes}
    with ThreadPoolExecutor() as pool:
        compiled = [pool.submit(one_after_another(*pair).compile) for pair in tilings.items()]
    times: Times = {}
    for kind, function in zip(passes, compiled, strict=True):
        each, so_far = [], 0.0
        runs = timer.Program(function.result(), (inputs, saved)).kernel_times(repeats=3)
        for same in zip(*runs, strict=True):
            name, milliseconds = same[0][0], float(np.median([ms for _, ms in same]))
            so_far += milliseconds * ("jax_na" in name)
            if f"patch_{kind.name.lower()}" in name:
                each.append(so_far)
                so_far = 0.0
        del each[0]  # the warm-up
        problem = kernels.problem(kind)
        times[workload.name, problem] = dict(zip(tilings[kind], each, strict=True))
        print(f"{_label(workload.name, problem)} rule {each[0]:.4f} ms, best {min(each):.4f} ms")
    return times


def _fit(times: Times, of_sweeps: bool) -> None:
    """Fits one model's weights, and holds the other's. Arrays here are [problem, tiling].

    A problem with fewer tilings repeats them.
    """
    widest = max(map(len, times.values()))
    tried = [(p, t) for (_, p), each in times.items() for t in islice(cycle(each), widest)]
    measured = np.log([np.resize(list(each.values()), widest) for each in times.values()])
    measured -= np.log(cost.MICROSECONDS / 1e3)
    lost = measured - measured.min(1, keepdims=True)
    seeds = np.array([int(name) if name.isdigit() else -1 for name, _ in times])
    fitted = (seeds >= 0) & (seeds % 3 > 0)
    counted = [
        sweep_counts.count(p, t) if t.sweeps else as_planned(p, t, count(p, t)) for p, t in tried
    ]
    is_own = np.reshape([t.sweeps == of_sweeps for _, t in tried], lost.shape)
    model = _MODELS[of_sweeps]
    held = np.array(
        [_MODELS[t.sweeps].estimate(x) for (_, t), x in zip(tried, counted, strict=True)]
    )
    counts, start = stack([*compress(counted, is_own.flat)]), np.log(model.weights)

    if of_sweeps:  # whose estimates are compared with the other model's
        others = np.where(is_own, np.inf, np.log(held).reshape(lost.shape))
        bias = np.take_along_axis(others - measured, others.argmin(1, keepdims=True), 1)
        for kind in {problem.kind for _, problem in times}:
            rows = np.array([problem.kind is kind for _, problem in times])
            measured[rows] += bias[rows].mean()

    def rate(logarithms: Any) -> Any:
        own = model.estimate(counts, type(model.weights)(*jnp.exp(logarithms)), jnp)
        return jnp.log(jnp.asarray(held).reshape(lost.shape).at[is_own].set(own))

    @jax.jit
    @jax.value_and_grad
    def loss(logarithms: Any, softness: float) -> Any:
        """How slow the tilings are that would be chosen, softened so that it has a gradient."""
        rated = rate(logarithms)
        regret = jax.nn.softmax(-rated / softness) * (lost + 4 * lost**2)
        # The size of its errors keeps the model honest about tilings that it does not choose.
        spread = jnp.mean((rated - measured)[is_own & fitted[:, None]] ** 2)
        return regret[fitted].sum(1).mean() + spread / 2 + 2e-5 * jnp.sum((logarithms - start) ** 2)

    best = start
    for softness in (0.05, 0.025):
        best = optimize.minimize(loss, best, (softness,), "L-BFGS-B", jac=True).x
    losses = lost[np.arange(len(lost)), np.argmin(rate(best), 1)]
    groups = {"fitted": fitted, "unseen": (seeds >= 0) & ~fitted, "workloads": seeds < 0}
    for name, group in groups.items():
        if group.any():
            mean, tail = np.exp([losses[group].mean(), np.quantile(losses[group], 0.95)])
            print(f"{group.sum()} passes, {name}: {mean:.3f} times the best, 95% within {tail:.2f}")
    for name, weight in zip(model.weights._fields, np.exp(best), strict=True):
        print(f"    {name}: float = {weight:.3g}")


def _case(name: str) -> tuple[workloads.Workload, bool, str]:
    """The workload, whether it has an rpb, and its dtype."""
    if not name.isdigit():
        return workloads.load([name])[0], True, "bfloat16"
    seed = int(name)
    return workloads.at_random(seed), seed % 4 > 0, "bfloat16" if seed % 5 else "float16"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument(
        "more", nargs="*", help="workloads or seeds to measure, or more files to fit"
    )
    parser.add_argument("--sweeps", action="store_true", help="fit `SweepWeights`, not `Weights`")
    args = parser.parse_args()
    times: Times = {}
    if args.action == "fit":
        for path in [args.file, *map(pathlib.Path, args.more)]:
            for key, measured in pickle.loads(path.read_bytes()).items():
                times.setdefault(key, {}).update(measured)
        with jax.enable_x64():
            return _fit(times, args.sweeps)
    card = device.kernel_card()
    if isinstance(card, str):
        raise SystemExit(f"Cannot measure: {card}.")
    for name in args.more or map(str, range(_SEEDS)):
        times |= _measure(card, *_case(name))
        args.file.write_bytes(pickle.dumps(times))


if __name__ == "__main__":
    main()
