"""Times mask functions, score functions and block-sparse attention beside FlexAttention."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_na
from bench import peers, report, timer
from bench.function_workloads import WORKLOADS, Workload
from bench.jobs import Job, job
from bench.timer import OURS, Call, Race
from jax_na._runtime import device

TITLE = "Functions and lists of blocks"


def call(workload: Workload) -> Call:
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

    learned = [timer.normal(x, dtype=dtype, seed=3)[0] for x, dtype in workload.learned.values()]
    return Call(attend, timer.normal(*[workload.shape] * 3) + learned, [fixed])


def measure(workload: Workload) -> Race:
    own = call(workload)
    row = {OURS: timer.both_passes(*own)}
    with device.as_if_sm80(), jax_na.use_implementation("fused"):
        return row | {report.SM80: timer.both_passes(*own)}


def measure_flex(workload: Workload) -> Any:
    return importlib.import_module("bench.peers.flex").measure(workload)


def jobs() -> Iterator[Job]:
    for name, w in WORKLOADS.items():
        yield job(name, measure, w)
        if peers.is_installed("FlexAttention") and len(w.shape) == 4 and not w.makes_mask:
            yield job((name, "FlexAttention"), measure_flex, w, process="torch")


def races(rows: dict[str, Race]) -> dict[str, Race]:
    return rows


def tables(rows: dict[str, Race]) -> str:
    named = {f"{name}, `{list(WORKLOADS[name].shape)}`": race for name, race in rows.items()}
    return "\n\n".join(
        [
            "Each call shows its query's shape, and `bench/function_workloads.py` has the "
            "functions. Block masks are made beforehand unless a row says otherwise. Our time "
            "includes turning lists into one, which FlexAttention's does not. FlexAttention is "
            "PyTorch's Triton backend, and a pass that it cannot take is left out.",
            report.race_table("Calls", named),
        ]
    )
