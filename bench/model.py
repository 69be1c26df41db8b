"""Times NAT-Tiny and DiNAT-Tiny of examples/nat.py, and compares the routes' loss curves."""

import importlib
import itertools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na
from bench import report, timer, turns
from bench.jobs import Job, job

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
nat: Any = importlib.import_module("nat")

SIDE, BATCH, STEPS = 224, 128, 40
MODELS = {"NAT": False, "DiNAT": True}
ROUTES: tuple[Any, ...] = ("fused", "xla")
TITLE = "A whole model"
FIGURES = f"The models have the Tiny size, and run in bfloat16 on {BATCH} crops of {SIDE} x {SIDE}."
_SPEED_COLUMNS = "Step | Wall ms | Images a second | Kernel ms | MB | Attention"


def compiled_step(dilated: bool, part: str, route: Any) -> timer.Program:
    images, labels = jax.device_put(next(nat.batches(BATCH, SIDE)))
    model = nat.NAT(nat.SIZES["tiny"], SIDE, 1000, dilated, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    if part == "training":
        return timer.Program.of(*nat.trainer(model, route), images, labels)
    with jax_na.use_implementation(route):
        return timer.Program.of(lambda model, x: model(x), model, images)


def measure_kernels(dilated: bool, part: str, route: Any) -> dict[str, float]:
    program = compiled_step(dilated, part, route)
    return {"all": program.time(3), "own": program.time(3, named="jax_na")}


def measure_steps(dilated: bool, part: str, route: Any) -> dict[str, Any]:
    program = compiled_step(dilated, part, route)
    with turns.alone():  # the model needs much of the card's memory
        row: dict[str, Any] = {
            "wall": timer.wall_time(program.compiled, *program.arguments, seconds=0.3),
            "mb": program.megabytes(),
        }
        if part == "training":
            losses = nat.losses(program.compiled, program.arguments[0], STEPS, BATCH, SIDE)
            row["losses"] = [round(x, 4) for x in losses]
    return row


def jobs() -> Iterator[Job]:
    for name, part, route in itertools.product(MODELS, ("training", "inference"), ROUTES):
        label, step = f"{name}, {part}, {route}", (MODELS[name], part, route)
        yield job(label, measure_steps, *step, process="wall")
        yield job((label, "kernels"), measure_kernels, *step)


def tables(rows: dict[str, dict[str, Any]]) -> str:
    speed = []
    for name, part, route in itertools.product(MODELS, ("inference", "training"), ROUTES):
        row, fused = rows[f"{name}, {part}, {route}"], rows[f"{name}, {part}, fused"]["kernels"]
        share = 1 - (fused["all"] - fused["own"]) / row["kernels"]["all"]
        times = f"{row['wall']:.1f} | {1e3 * BATCH / row['wall']:.0f} | {row['kernels']['all']:.1f}"
        speed.append([f"{name}, {part}, {route}", times, f"{row['mb']} | {share:.0%}"])
    names = list(itertools.product(MODELS, ROUTES))
    curves = [rows[f"{name}, training, {route}"]["losses"] for name, route in names]
    losses = [[str(n), *(f"{c[n]:.3f}" for c in curves)] for n in [*range(0, STEPS, 5), STEPS - 1]]
    gap = max(abs(a - b) for n in (0, 2) for a, b in zip(*curves[n : n + 2], strict=True))
    return "\n\n".join(
        [
            "Wall time also counts the host, which launches each kernel, and allocates and frees "
            "each result. Attention's share is of kernel time: all but the fused step's other "
            "kernels, so it leaves out the projections. MB counts inputs, results and workspace.",
            report.table("Speed and memory", _SPEED_COLUMNS, speed),
            report.table("Loss", " | ".join(["Step", *map(", ".join, names)]), losses),
            f"Over all {STEPS} steps, the routes' losses differ by at most {gap:.3f}.",
        ]
    )
