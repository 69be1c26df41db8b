"""Paged attention on a CPU, as one band whose columns are all the sequences' pages in turn.

The query heads that share a key head become rows of one head, so that each key is read once.
"""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_na._attention.backends.cpu.launcher import CpuLauncher
from jax_na._attention.machine import Machine
from jax_na._attention.native.launcher import Inputs
from jax_na._attention.native.ranges import tidied
from jax_na._attention.patterns.axes import Axis, RangeAxis
from jax_na._attention.patterns.pages import SCALES, Pages, Runs
from jax_na._attention.results import Results
from jax_na._attention.score import Score
from jax_na._attention.sinks import with_sink_part
from jax_na._runtime import extension
from jax_na._runtime.custom_call import round_up
from jax_na._transform.operation import WITH_EXACT_AUX, Operands, among

Array = jax.Array

_CHUNK = 64  # `kChunk`


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PageLauncher(CpuLauncher):
    table: Array
    value_dim: int

    def forward(self, results: Collection[str]) -> Results:
        out, *lse, _ = self.forward_results(results)
        shapes = [out.update(shape=(*out.shape[:2], self.value_dim)), *lse, out.update(shape=(0,))]
        return Results(*self._call("forward", shapes)[:3])

    def _schedule(self) -> list[Array | None]:
        return [None, None, self.table]


def why_not(score: Score, operands: Operands) -> str | None:
    if names := score.functions.arguments:
        return f"the CPU kernels take no {names[0]}"
    *sequences, pages = operands["page_table"].shape
    if math.prod(sequences) * round_up(pages * operands["key"].shape[2], _CHUNK) >= 2**30:
        return "the tables have room for 2^30 tokens, and the CPU kernels take fewer"
    return extension.why_not_loaded() if pages else "the tables are empty"


def attend(pages: Pages, score: Score, machine: Machine, operands: Operands) -> Results:
    """The pools and the parameters have a leading axis of size 1."""
    query, key = operands["query"], operands["key"]
    (heads, dim), (size, kv_heads) = query.shape[2:], key.shape[2:4]
    tokens, members = math.prod(query.shape[:2]), heads // kv_heads
    table = jax.lax.collapse(operands["page_table"], 0, 2)
    spare = -table.shape[1] % (_CHUNK // math.gcd(size, _CHUNK))
    table = jnp.pad(table, [(0, 0), (0, spare)])
    ranges = _ranges(pages, operands, table.shape[1] * size, table.size * size)

    def scaled(x: Array, factors: Collection[Array]) -> Array:
        """Multiplies [tokens, kv heads, members, dim] by scalars, or by factors for each head."""
        each = (f.reshape(1, min(f.size, kv_heads), -1, 1) for f in factors)
        return functools.reduce(jnp.multiply, (f.astype(jnp.float32) for f in each), x)

    rows = query.astype(jnp.float32).reshape(tokens, kv_heads, members, dim)
    rows = scaled(rows, among(operands, ("scale", *SCALES[0])).values())
    vectors = {"query": rows.swapaxes(1, 2), "key": key, "value": operands.get("value", key)}
    inputs = Inputs(
        **{name: jax.lax.collapse(x, 0, -2) for name, x in vectors.items()},
        scale=jnp.full((1, 1), 1 if score.scale is None else score.scale, jnp.float32),
        ranges=ranges.repeat(members, 0),
    )
    axes = Axis(), Axis(), RangeAxis(tokens * members, table.size * size)
    launcher = _PageLauncher(
        axes, score, machine, inputs, table=table, value_dim=pages.out_size(operands)
    )
    found = jax.tree.map(
        lambda x: x.reshape(tokens, members, *x.shape[1:]).swapaxes(1, 2),
        launcher.forward(WITH_EXACT_AUX),
    )
    found = found._replace(out=scaled(found.out, among(operands, SCALES[1]).values()))
    found = jax.tree.map(lambda x: x.reshape(*query.shape[:3], *x.shape[3:]), found)
    if "sinks" in operands:
        found = with_sink_part(found, operands["sinks"])
    return found.rounded(query.dtype)


def _ranges(pages: Pages, operands: Operands, pitch: int, columns: int) -> Array:
    """Returns each token's `RowRange`. A sequence's columns start at a multiple of `pitch`."""
    batch, queries = operands["query"].shape[:2]
    sequence, position = Runs.of(operands, queries).of_tokens(batch * queries)
    left, right = pages.sides(operands, sequence)
    capacity = operands["page_table"].shape[-1] * operands["key"].shape[2]
    end = jnp.where(position >= 0, jnp.minimum(position + right + 1, capacity), 0)
    start, end = (sequence * pitch + x.clip(0, capacity) for x in (position - left, end))
    return jnp.stack([*tidied(start, end, columns), *[jnp.zeros_like(start)] * 2], -1)
