"""The cuDNN backend for a band: brings any dense call into a form on which cuDNN is right.

XLA refuses what cuDNN cannot take only while compiling, and some inputs give wrong results without
a word. So the limits live here, and so do the ways around them.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import where_rows
from jax_na._arrays.symbolic import is_symbolic, why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.cudnn import pieces, versions
from jax_na._attention.backends.cudnn.fmha import Fmha
from jax_na._attention.float16 import with_amplified_cotangents
from jax_na._attention.patterns.band import (
    BAND_TERMS,
    LENGTHS,
    MASKS,
    Band,
    has_lengths,
    in_use,
    unless_padding,
    visible,
    without_padding,
)
from jax_na._attention.results import Results
from jax_na._attention.score import VECTORS
from jax_na._attention.softmax import LOWEST_BIAS, at_least
from jax_na._runtime.custom_call import pad_head_size
from jax_na._runtime.device import Capability
from jax_na._transform.operation import KernelPair, Operands, among

Array = jax.Array

REFUSAL = "cuDNN takes no {}"

_ONLY_IN_A_BIAS = BAND_TERMS - set(LENGTHS)
# cuDNN's backward cannot recover the weights of a query below this, so that gets no gradient.
_LOWEST_LSE = -(2.0**24)
_MOST_BLOCKS = 65535  # cuDNN gives batch and heads an axis of its launch grid each


class Cudnn(Backend[Band]):
    terms = BAND_TERMS | {"bias", *MASKS}
    refusal = REFUSAL

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if isinstance(self.machine.capabilities, str):
            return self.machine.capabilities
        return (
            _why_not_arrays(operands, self.machine.capabilities)
            or versions.why_no_forward(self.machine.capabilities)
            or _why_too_large(operands, self.pattern)
            or (_why_no_backward(operands, self.machine.capabilities, wanted) if wanted else None)
        )

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        return Results(*self._in_pieces().forward(operands, results))

    def backward(self, operands: Operands, *given: Any) -> Operands:  # type: ignore[override]
        return self._in_pieces().backward(operands, *given)

    def _in_pieces(self) -> KernelPair:
        assert self.score.scale is not None and not isinstance(self.machine.capabilities, str)
        forward = functools.partial(_forward, self.score.scale, self.pattern)
        takes_odd = versions.takes_odd_lengths_with_a_bias(self.machine.capabilities)
        backward = functools.partial(_backward, self.score.scale, self.pattern, takes_odd)
        return pieces.in_pieces(KernelPair(forward, with_amplified_cotangents(backward, ["bias"])))


def _why_not_arrays(operands: Operands, capabilities: Sequence[Capability]) -> str | None:
    query, key, value = operands["query"], operands["key"], operands["value"]
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN takes float16 or bfloat16, and the inputs are {query.dtype}"
    # Some versions take heads of 256 on other cards, in some passes. That has not been tested.
    limit, dim = 256 if set(capabilities) == {(9, 0)} else 128, max(query.shape[3], value.shape[3])
    if dim > limit:
        return f"the head size is {dim}, and this route takes at most {limit} on this card"
    if operands.keys() & {"keep", "query_seeds"}:
        return "cuDNN's dropout cannot take a random key"
    return "cuDNN has no backward for a single key" if key.shape[1] == 1 else None


def _why_no_backward(
    operands: Operands, capabilities: Sequence[Capability], wanted: Sequence[str]
) -> str | None:
    if pieces.elements_of_a_head(operands, pieces.stores_pairs(wanted)) > pieces.MOST_ELEMENTS:
        return "a single head needs an array of 2^31 elements, past which cuDNN is wrong"
    return versions.why_no_backward(capabilities, operands["key"].shape[1], "bias" in operands)


def _why_too_large(operands: Operands, band: Band) -> str | None:
    if reason := why_symbolic(operands):
        return reason
    query = operands["query"]
    if max(query.shape[0], query.shape[2]) > _MOST_BLOCKS:
        return (
            f"query has shape {query.shape}, and cuDNN takes a batch and heads up to {_MOST_BLOCKS}"
        )
    if (shape := bias_shape(operands, band)) and math.prod(shape) > pieces.MOST_ELEMENTS:
        return f"bias, mask and window would make one array of shape {shape}, 2^31 entries or more"
    if pieces.elements_of_a_head(operands, False) > pieces.MOST_ELEMENTS:
        return "a single head needs an array of 2^31 elements, past which cuDNN is wrong"
    return None


def has_native_band(operands: Operands, band: Band) -> bool:
    """Whether cuDNN skips the keys outside `band`, rather than reading it from a bias."""
    if band.left is None:
        return band.right in (None, 0)
    alone = not operands.keys() & {*Cudnn.terms, "keep"} and not band.may_be_empty
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    return alone and band.right == 0 and not is_symbolic(queries, keys) and queries <= keys


def bias_shape(operands: Operands, band: Band) -> tuple[int, ...] | None:
    """Returns the shape of the one array that cuDNN adds to the logits, if it needs one."""
    shapes = [x.shape for x in among(operands, ("bias", "mask")).values()]
    shapes += [(len(x), 1, 1, 1) for x in among(operands, {"key_mask", *_ONLY_IN_A_BIAS}).values()]
    if not shapes and has_native_band(operands, band):
        return None
    # cuDNN's gradients are wrong if the bias broadcasts over queries or keys.
    return jnp.broadcast_shapes(
        *shapes, (1, 1, operands["query"].shape[1], operands["key"].shape[1])
    )


def _merged_bias(operands: Operands, band: Band) -> Array | None:
    """Returns the bias, with -inf for each hidden pair that cuDNN does not hide by itself."""
    if not (shape := bias_shape(operands, band)):
        return None
    query = operands["query"]
    bias = operands.get("bias", jnp.zeros((), query.dtype))
    if bias.dtype != jnp.float16:
        bias = at_least(bias, LOWEST_BIAS)  # or it overflows in base 2, and counts as -inf
    masking = among(operands, {"key", *MASKS, *_ONLY_IN_A_BIAS})
    for name in among(operands, LENGTHS) if "bias" in operands else ():
        # Past the lengths of all the items that share it, a bias may hold anything.
        masking[name] = operands[name] if shape[0] > 1 else operands[name].max(keepdims=True)
    # A large finite value in place of -inf would give a hidden row a bogus gradient.
    own = Band() if has_native_band(operands, band) else band
    seen = visible(masking, own, jnp.arange(query.shape[1]))
    return jnp.broadcast_to(bias if seen is None else jnp.where(seen, bias, -jnp.inf), shape)


def _problem(operands: Operands, scale: float, band: Band, always_lengths: bool = False) -> Fmha:
    query, key, value = operands["query"], operands["key"], operands["value"]
    (batch, queries), keys = query.shape[:2], key.shape[1]
    lengths: tuple[Array, ...] = ()
    if always_lengths or has_lengths(operands):
        # At least 1, or cuDNN leaves results unwritten. `unless_padding` restores the meaning.
        lengths = tuple(
            jnp.broadcast_to(jnp.clip(operands.get(name, size), 1, size), batch).astype(jnp.int32)
            for name, size in (("query_lengths", queries), ("key_lengths", keys))
        )
    dim = max(query.shape[3], value.shape[3])
    query, key, value = (pad_head_size(x, dim) for x in (query, key, value))
    window = band.left + 1 if has_native_band(operands, band) and band.left is not None else 0
    bias = _merged_bias(operands, band)
    return Fmha(query, key, value, bias, lengths, scale, band.right == 0, window)


def _forward(scale: float, band: Band, operands: Operands, results: Collection[str]) -> Results:
    # cuDNN replaces the logits past the lengths, but adds a mask to them.
    masks = operands.keys() & {*MASKS, *_ONLY_IN_A_BIAS} or not has_native_band(operands, band)
    isolates = not (masks or band.is_full or "bias" in operands)
    own = without_padding(operands, band, VECTORS if masks else VECTORS[2 - isolates :])
    if isolates:
        own, is_spoiled = _quarantined(own, band)
    out, lse = _problem(own, scale, band).forward("aux" in results)
    found = Results(out[..., : operands["value"].shape[3]], lse if lse is None else lse.mT)
    if isolates:
        found = jax.tree.map(lambda x: where_rows(~is_spoiled, x, jnp.nan), found)
    found = found.with_vectors(lambda x: unless_padding(operands, band, "query", x))
    return found.with_scalars(lambda x: unless_padding(operands, band, "query", x, -jnp.inf))


def _quarantined(operands: Operands, band: Band) -> tuple[Operands, Array]:
    """Zeroes what is not finite in a causal call's keys and values, which cuDNN would spread.

    Also returns bool [batch, queries, heads]: whether a query sees such a key.
    """
    _, queries, heads, _ = operands["query"].shape
    finite = {name: jnp.isfinite(operands[name]) for name in ("key", "value")}
    is_bad = ~(finite["key"].all(-1) & finite["value"].all(-1))
    before = jnp.cumulative_sum(is_bad, axis=1, dtype=jnp.int32, include_initial=True)
    ends = np.arange(queries) + 1
    starts = 0 * ends if band.left is None else ends - 1 - band.left
    first, last = (before[:, x.clip(0, is_bad.shape[1])] for x in (starts, ends))
    cleared = {name: jnp.where(x, operands[name], 0) for name, x in finite.items()}
    return operands | cleared, (last > first).repeat(heads // is_bad.shape[2], 2)


def _backward(
    scale: float,
    band: Band,
    takes_odd_lengths: bool,
    operands: Operands,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None,
    wanted: Sequence[str],
) -> Operands:
    queries, keys = operands["query"].shape[1], operands["key"].shape[1]
    has_bias = bias_shape(operands, band) is not None
    pads = has_bias and not takes_odd_lengths
    # At these sizes cuDNN forgets to mask the end of its last tile, and very negative logits then
    # give NaN. With lengths it masks.
    forgets = (keys + keys % 2 * pads) % 128 == 64 or queries == 1
    problem = _problem(without_padding(operands, band), scale, band, always_lengths=forgets)
    if (used := in_use(operands, band).get("query")) is not None:
        d_out = jnp.where(used[..., None], d_out, 0)
        d_lse = None if d_lse is None else jnp.where(used, d_lse, 0)
    out, d_out = (pad_head_size(x, problem.value.shape[3]) for x in (out, d_out))
    lse = unless_padding(operands, band, "query", lse, -jnp.inf).swapaxes(1, 2)  # or else the sink
    if has_bias or has_lengths(operands):
        lse = jnp.where(lse < _LOWEST_LSE, -_LOWEST_LSE, lse)  # which zeroes the weights
    names = ["query", "key", "value"] + ["bias"] * ("bias" in wanted)
    run = Fmha.backward_on_even_lengths if pads else Fmha.backward
    gradients = dict(zip(names, run(problem, out, lse, d_out, "bias" in wanted), strict=True))

    if d_lse is not None:
        # cuDNN has no input for d_lse, whose effect on the logits is weights * d_lse. A second
        # pass gets that as weights * (d_out . value - d_out . out) from made-up arrays.
        high = d_lse.astype(out.dtype)
        terms = jnp.stack([high, (d_lse - high.astype(d_lse.dtype)).astype(out.dtype)], -1)
        ones = dataclasses.replace(problem, value=jnp.ones_like(problem.value))
        given = jnp.zeros_like(out), lse, pad_head_size(terms, out.shape[3])
        for name, more in zip(names, run(ones, *given, "bias" in wanted), strict=True):
            if name != "value":
                gradients[name] = gradients[name].astype(jnp.float32) + more.astype(jnp.float32)

    for name, gradient in gradients.items():
        like = operands[name]
        if name == "bias":
            repeated = [i for i in range(4) if like.shape[i] != gradient.shape[i]]
            gradient = gradient.sum(repeated, jnp.float32, keepdims=True)
        else:
            gradient = unless_padding(operands, band, name, gradient)
        gradients[name] = gradient[..., : like.shape[3]].astype(like.dtype)
    return gradients
