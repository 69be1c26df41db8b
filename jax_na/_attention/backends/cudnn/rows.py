"""The cuDNN backend for rows: dense attention with a shared bias, one batch item at a time.

Merging the key mask into the bias would give every row a bias of its own, so the mask rides in a
few more channels of the query and the key. The bias's gradient takes a workspace for every pair, so
the backward goes through chunks of rows.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.cudnn import band as dense
from jax_na._attention.patterns import rows
from jax_na._attention.patterns.band import Band
from jax_na._attention.results import Results
from jax_na._attention.scale import positive_part
from jax_na._attention.score import VECTORS
from jax_na._attention.softmax import at_least
from jax_na._transform.operation import Operands, shapes_of

Array = jax.Array

_FACTOR = 65280.0  # about the largest that float16 holds, and bfloat16 holds it too
# A masked key's logit must lie far below that of any visible key, so lower biases are raised.
_LOWEST_BIAS, _MASKED_LOGIT = -(2.0**30), -(2.0**31)


class Cudnn(Backend[rows.Rows]):
    terms = frozenset({"bias", "key_mask"})
    refusal = dense.REFUSAL

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        def one_row(operands: Operands) -> Operands:
            own = {name: x[0, :1] for name, x in operands.items() if name != "scale"}
            return _dense_operands(own, own["bias"], self._scale(operands))

        if operands["query"].size == 0:
            return "the query is empty"
        return why_symbolic(operands) or self._dense.why_not(
            jax.eval_shape(one_row, shapes_of(operands)), wanted
        )

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        return _forward(self._dense, self._scale(operands), operands, results)

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        return _backward(self._dense, self._scale(operands), operands, *given)

    @property
    def _dense(self) -> dense.Cudnn:
        return dense.Cudnn(Band(), self.score, self.machine)

    def _scale(self, operands: Operands) -> float:
        return positive_part(self.score.scale, operands["query"].shape[-1])


def _with_plain_bias(operands: Operands) -> Operands:
    bias, mask = operands["bias"], operands.get("key_mask")
    bias = bias if bias.dtype == operands["query"].dtype else bias.astype(jnp.float32)
    if mask is not None and bias.dtype != jnp.float16:
        bias = at_least(bias, _LOWEST_BIAS)
    return operands | {"bias": rows.bias_without_padding(bias, mask)}


def _dense_operands(own: Operands, bias: Array, scale: float) -> Operands:
    found = {name: own[name] for name in VECTORS}
    if "key_mask" in own:
        # An empty row hides nothing, because its result is replaced.
        mask, is_live = (
            own["key_mask"][..., None, None],
            own["key_mask"].any(-1)[..., None, None, None],
        )
        found = {n: jnp.where(is_live if n == "query" else mask, x, 0) for n, x in found.items()}
        count = math.ceil(-_MASKED_LOGIT / (scale * _FACTOR**2))
        for name, fill in (("query", _FACTOR), ("key", jnp.where(~mask & is_live, -_FACTOR, 0))):
            x = found[name]
            extra = jnp.broadcast_to(jnp.asarray(fill, x.dtype), (*x.shape[:-1], count))
            found[name] = jnp.concatenate([x, extra], -1)
    return found | {"bias": bias}


def _forward(
    cudnn: dense.Cudnn, scale: float, operands: Operands, results: Collection[str]
) -> Results:
    def of_item(own: Operands) -> Any:
        bias, chunks = own.pop("bias"), rows.chunk_count(own["query"], 0)
        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        found = jax.lax.map(
            lambda x: cudnn.forward(_dense_operands(x, bias, scale), results), split
        )
        return jax.tree.map(lambda x: rows.from_chunks(x, len(own["query"])), found)

    out, lse, *_ = jax.lax.map(of_item, _with_plain_bias(operands))
    return Results(rows.mean_in_empty_rows(operands.get("key_mask"), operands["value"], out), lse)


def _backward(
    cudnn: dense.Cudnn,
    scale: float,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    _d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    def of_item(own: Operands) -> Operands:
        bias, chunks = own.pop("bias"), rows.chunk_count(own["query"], 2 * ("bias" in wanted))

        def add_chunk(d_bias: Array, x: Operands) -> tuple[Array, Operands]:
            given = x["out"], x["lse"], x["d_out"], None
            found = cudnn.backward(
                _dense_operands(x, bias.astype(jnp.float32), scale), *given, wanted
            )
            vectors = {name: found[name][..., : x[name].shape[-1]] for name in VECTORS}
            return d_bias + found.get("bias", 0), vectors

        split = {name: rows.to_chunks(x, chunks) for name, x in own.items()}
        d_bias, found = jax.lax.scan(add_chunk, jnp.zeros_like(bias, jnp.float32), split)
        found = {name: rows.from_chunks(x, len(own["query"])) for name, x in found.items()}
        return found | {"bias": d_bias.astype(operands["bias"].dtype)}

    mask = operands.get("key_mask")
    live = d_out if mask is None else jnp.where(mask.any(-1)[..., None, None, None], d_out, 0)
    found = jax.lax.map(
        of_item, _with_plain_bias(operands) | {"out": out, "lse": lse, "d_out": live}
    )
    return dict(found, value=rows.mean_in_empty_rows(mask, d_out, found["value"]))
