"""Times neighborhood attention as models call it, beside the bare call."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na
import jax_na.nnx
from bench import report, timer, workloads
from bench.jobs import Job, job
from bench.timer import Call, Times
from bench.workloads import Workload

# Each workload's additional keys: registers beside a small window, and text beside a large one.
ADDITIONAL = {"nat_stage1": 4, "hourglass": 4, "flux2k": 512}
FLUX_2K = Workload("flux2k", "large", 1, (128, 128), 24, 128, (48, 48), stride=16)
BARE = "Bare"
TITLE = "Neighborhood attention as models call it"
FIGURES = (
    f"{report.KERNEL_TIME} The two small windows learn a position bias. `flux2k` is "
    f"`{list(FLUX_2K.shape)}` with a window of 48 and a stride of 16."
)


def whole_layer(w: Workload, x: jax.Array) -> Call:
    layer = jax_na.nnx.NeighborhoodAttention(
        w.heads,
        w.heads * w.head_dim,
        **w.window,
        use_rpb=w.regime == "small",
        dtype=jnp.bfloat16,
        rngs=nnx.Rngs(0),
    )
    graph, parameters = nnx.split(layer)
    return Call(
        lambda state, x: nnx.merge(graph, state)(x), [parameters, x.reshape(*x.shape[:-2], -1)]
    )


def calls(w: Workload) -> dict[str, Call]:
    query, key, value, bias = w.random_arrays()
    rpb = bias if w.regime == "small" else None
    qkv = jnp.concatenate([query, key, value], -2)
    more = [x.reshape(w.batch, -1, *w.shape[-2:])[:, : ADDITIONAL[w.name]] for x in (value, key)]

    def sliced(qkv: jax.Array, rpb: Any) -> Any:
        query, key, value = jnp.split(qkv, 3, -2)
        return w.attend(query, key, value, rpb)

    def packed(qkv: jax.Array, rpb: Any) -> Any:
        return jax_na.packed_neighborhood_attention(qkv, **w.window, rpb=rpb)

    def with_more(keys: jax.Array, values: jax.Array, *bare: Any) -> Any:
        return w.attend(*bare, additional_keys=keys, additional_values=values)

    return {
        BARE: Call(w.attend, [query, key, value, rpb]),
        "Sliced from one projection": Call(sliced, [qkv, rpb]),
        "Packed": Call(packed, [qkv, rpb]),
        f"With {ADDITIONAL[w.name]} additional keys": Call(
            with_more, [*more, query, key, value, rpb]
        ),
        "The whole nnx layer": whole_layer(w, query),
    }


def measure(w: Workload) -> dict[str, Times]:
    each = calls(w)
    rows = {name: timer.both_passes(*call) for name, call in each.items()}
    attend, inputs, _ = each[BARE]
    tangent = functools.partial(jax.jvp, attend)
    rows["`jax.jvp`"] = {"forward": timer.kernel_time(tangent, inputs, inputs, repeats=3)}
    return rows


def tables(rows: dict[str, dict[str, Times]]) -> str:
    def cells(row: Times, bare: Times) -> list[str]:
        return [
            f"{row[part]:.3g} | {row[part] / bare[part]:.2f}x" if part in row else " | "
            for part in timer.PASSES
        ]

    return "\n\n".join(
        report.table(
            workload,
            "Call | Forward | Over bare | Training | Over bare",
            [[name, *cells(row, own[BARE])] for name, row in own.items()],
        )
        for workload, own in rows.items()
    )


def jobs() -> Iterator[Job]:
    for w in [*workloads.load(["nat_stage1", "hourglass"]), FLUX_2K]:
        yield job(w.name, measure, w)
