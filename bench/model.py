"""Times NAT-Tiny and DiNAT-Tiny of examples/nat.py, and compares the routes' loss curves.

    python -m bench.model

Needs the `examples` extra. Rewrites bench/results/model.json.
"""

import importlib
import itertools
import pathlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na
from bench import report, timer

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
nat: Any = importlib.import_module("nat")

SIDE, BATCH, STEPS = 224, 128, 40
MODELS = {"NAT": False, "DiNAT": True}
ROUTES: tuple[Any, ...] = ("fused", "xla")


def programs() -> dict[tuple[str, str, str], tuple[Any, Any]]:
    """Each model's passes on each route, compiled, with their arguments."""
    images, labels = jax.device_put(next(nat.batches(BATCH, SIDE)))
    found: dict[Any, Any] = {}
    with ThreadPoolExecutor() as pool:
        for name, dilated in MODELS.items():
            model = nat.NAT(
                nat.SIZES["tiny"], SIDE, 1000, dilated, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
            )
            for route in ROUTES:
                step, state = nat.trainer(model, route)
                with jax_na.use_implementation(route):
                    infer = jax.jit(lambda model, x: model(x)).lower(model, images)
                train = jax.jit(step).lower(state, images, labels)
                found[name, "inference", route] = pool.submit(infer.compile), (model, images)
                found[name, "training", route] = pool.submit(train.compile), (state, images, labels)
    return {key: (compiled.result(), given) for key, (compiled, given) in found.items()}


def measure() -> dict[str, dict[str, Any]]:
    rows = {}
    for key, (compiled, given) in programs().items():
        attention, total = timer.own_and_total_time(compiled, *given, repeats=3)
        row: dict[str, Any] = {"kernels": total, "own_kernels": attention}
        row |= {
            "wall": timer.wall_time(compiled, *given, seconds=0.3),
            "mb": timer.peak_megabytes(compiled),
        }
        if key[1] == "training":
            row["losses"] = [
                round(x, 4) for x in nat.losses(compiled, given[0], STEPS, BATCH, SIDE)
            ]
        rows[", ".join(key)] = row
    return rows


def tables(rows: dict[str, dict[str, Any]]) -> str:
    speed = []
    for name, part, route in itertools.product(MODELS, ("inference", "training"), ROUTES):
        row, fused = rows[f"{name}, {part}, {route}"], rows[f"{name}, {part}, fused"]
        share = 1 - (fused["kernels"] - fused["own_kernels"]) / row["kernels"]
        cells = f"{row['wall']:.1f} | {1e3 * BATCH / row['wall']:.0f} | {row['mb']} | {share:.0%}"
        speed.append([f"{name}, {part}, {route}", cells])
    names = list(itertools.product(MODELS, ROUTES))
    curves = [rows[f"{name}, training, {route}"]["losses"] for name, route in names]
    losses = [[str(n), *(f"{c[n]:.3f}" for c in curves)] for n in [*range(0, STEPS, 5), STEPS - 1]]
    gap = max(abs(a - b) for n in (0, 2) for a, b in zip(*curves[n : n + 2], strict=True))
    return "\n\n".join(
        [
            "Attention's share is of kernel time: all but the fused step's other kernels, so it "
            "leaves out the projections. MB counts inputs, results and workspace.",
            report.table("Speed and memory", "Step | ms | Images a second | MB | Attention", speed),
            report.table("Loss", " | ".join(["Step", *map(", ".join, names)]), losses),
            f"Over all {STEPS} steps, the routes' losses differ by at most {gap:.3f}.",
        ]
    )


def main() -> None:
    figures = f"Wall time of the Tiny size in bfloat16, on {BATCH} crops of {SIDE} x {SIDE}."
    report.publish("model", measure(), tables, True, figures)


if __name__ == "__main__":
    main()
