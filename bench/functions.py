"""Times mask functions, score functions and block-sparse attention on the GPU.

    python -m bench.functions [start of a name ...]

FlexAttention runs beside them if PyTorch is installed. Without names, it rewrites
bench/results/functions.json.
"""

import argparse
import functools
import importlib.util
import multiprocessing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import report, timer
from bench.function_workloads import WORKLOADS, Workload
from bench.timer import PASSES
from jax_na._runtime import device

Rows = dict[str, dict[str, dict[str, float]]]  # by workload, way and pass

WAYS = {"jax_na": "jax_na", "flex": "FlexAttention", "sm80": "Our sm80 kernels"}


def prepare(workload: Workload) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    """Returns the call, the types of the arrays that it differentiates, and its other arrays."""
    fixed: dict[str, Any] = jax.tree.map(jnp.asarray, workload.fixed)
    if workload.block_size:
        fixed["lists"] = jnp.asarray(workload.lists())
    elif workload.mask and not workload.makes_mask:
        sizes = workload.mask_batch, None, workload.shape[1], workload.shape[1]
        fixed["blocks"] = jax_na.create_block_mask(
            functools.partial(workload.mask, jnp, fixed), *sizes
        )

    def attend(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        x = dict(zip(workload.learned, rest, strict=False)) | rest[-1]
        if workload.block_size:
            return jax_na.block_sparse_attention(query, key, value, x["lists"], workload.block_size)
        mask, score = (f and functools.partial(f, jnp, x) for f in (workload.mask, workload.score))
        masks: Any = {"block_mask": x["blocks"]} if "blocks" in x else {"mask_mod": mask}
        return jax_na.dot_product_attention(
            query, key, value, is_causal=workload.is_causal, score_mod=score, **masks
        )

    kinds = [(workload.shape, "bfloat16")] * 3 + [*workload.learned.values()]
    return attend, [jax.ShapeDtypeStruct(*kind) for kind in kinds], fixed


def measure(workload: Workload) -> dict[str, dict[str, float]]:
    attend, types, fixed = prepare(workload)
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(types))
    inputs = [jax.random.normal(key, x.shape, x.dtype) for key, x in zip(keys, types, strict=True)]
    row = {"jax_na": timer.both_passes(attend, inputs, [fixed])}
    with device.as_if_sm80(), jax_na.use_implementation("fused"):
        return row | {"sm80": timer.both_passes(attend, inputs, [fixed])}


def measure_flex(workload: Workload) -> dict[str, Any]:
    """Runs in a process of its own, because PyTorch and JAX cannot share the profiler."""
    from bench import flex

    return {"flex": flex.measure(workload), "torch": str(flex.VERSION)}


def tables(rows: Rows) -> str:
    def cells(name: str, row: Any) -> list[str]:
        times = (
            " / ".join(f"{x[part]:.3g}" for part in PASSES if part in x)
            for x in (row.get(way, {}) for way in WAYS)
        )
        return [name, f"`{list(WORKLOADS[name].shape)}`", *times]

    version = next((row["torch"] for row in rows.values() if "torch" in row), "")
    return "\n\n".join(
        [
            "Each cell is forward / training, and bench/function_workloads.py has the functions. "
            "Block masks are made beforehand unless a row says otherwise. Our time includes "
            "turning lists into one, which FlexAttention's does not. "
            "The sm80 kernels are those that cards other than Hopper run."
            + f" FlexAttention is the Triton backend of PyTorch {version}, in the same run. A "
            "pass that it cannot take is left out." * bool(version),
            report.table(
                "Calls",
                " | ".join(["Call", "Query", *WAYS.values()]),
                [*map(cells, rows, rows.values())],
            ),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    starts = tuple(parser.parse_args().names)
    chosen = {name: x for name, x in WORKLOADS.items() if name.startswith(starts or "")}
    theirs: list[Any] = [{}] * len(chosen)
    if importlib.util.find_spec("torch"):  # before JAX takes the card's memory
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            theirs = pool.map(measure_flex, chosen.values())
    rows = {name: measure(x) | own for (name, x), own in zip(chosen.items(), theirs, strict=True)}
    report.publish("functions", rows, tables, save=not starts)


if __name__ == "__main__":
    main()
