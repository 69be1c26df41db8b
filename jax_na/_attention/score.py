"""The score: how the product of a query and a key becomes a logit, and logits become weights.

This is its one definition in jnp. csrc/attention/score.cuh and cpu/score.h have the kernels' own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention import dropout
from jax_na._attention.functions.evaluation import apply_to_pairs
from jax_na._attention.functions.names import KEY_VALUES, ORIGINS, OWNERS
from jax_na._attention.functions.remains import Functions
from jax_na._attention.softmax import softmax_parts
from jax_na._transform.operation import Labels, Operands, among
from jax_na._transform.packing import PACKED

Array = jax.Array

VECTORS = ("query", "key", "value")
# The operands that have no batch axis. Kernels take them in float32.
PARAMETERS = ("scale", "rpb", "sinks")
SPOILED = float(np.finfo(np.float32).max)
# The terms that the patch, flash and CPU kernels compute.
KERNEL_TERMS = frozenset({*PARAMETERS, "key_mask", "slot_mask", "slot_bias", "logits_soft_cap"})
KERNEL_TERMS |= {
    "grid_lengths",
    "additional_keys",
    "additional_values",
    "additional_key_mask",
    "query_seeds",
    "key_seeds",
    "additional_seeds",
}


def labels(name: str, tokens: Labels, keys: Labels) -> Labels:
    """Returns the axes of each operand, given the token axes of the query and the key."""
    whole = (None,) * len(tokens)
    per_slot = ("batch", *tokens, "heads", *whole)
    per_pair = ("batch", *whole[1:], "heads", tokens[-1], None)
    by_name: dict[str, Labels] = {
        "query": ("batch", *tokens, "heads", None),
        "key": ("batch", *keys, "kv_heads", None),
        "value": ("batch", *keys, "kv_heads", None),
        "additional_keys": ("batch", None, "kv_heads", None),
        "additional_values": ("batch", None, "kv_heads", None),
        "additional_key_mask": ("batch", None),
        "neighbors": ("batch", *tokens, None),
        "grid_lengths": ("batch", None),
        "query_lengths": ("batch",),
        "key_lengths": ("batch",),
        "window_left": ("batch",),
        "window_right": ("batch",),
        "query_segments": ("batch", *tokens),
        "key_segments": ("batch", *keys),
        "scale": (),
        "rpb": ("heads", *whole),
        "sinks": ("heads",),
        "bias": per_pair,
        "mask": per_pair,
        "slot_bias": per_slot,
        "slot_mask": per_slot,
        "key_mask": ("batch", *keys),
        # Dropout by a hash of two seeds.
        "query_seeds": ("batch", *tokens, "heads"),
        "key_seeds": ("batch", *keys),
        "additional_seeds": ("batch", None),
        # Dropout by a mask that Flax has drawn.
        "keep": per_pair,
        "blocks": ("batch", "heads", None, None),
        **dict.fromkeys(ORIGINS, ("batch",)),
    }
    if owner := OWNERS.get(name):
        return "batch", *{"query": tokens, "key": keys, "head": ()}[owner], "heads", None
    return by_name[name]


class Pairs(NamedTuple):
    """Queries against one set of keys. The other arrays broadcast to `products`."""

    products: Array  # [..., heads, queries, keys], or with two axes for the heads
    biases: Sequence[Array] = ()
    visible: Array | None = None
    spoiled: Array | None = None  # see decomposed/isolation.py
    values: Operands | None = None  # of the functions, with one more axis; None skips those


@dataclasses.dataclass(frozen=True)
class Score:
    """The static terms of the score. Those that are arrays are among the operands."""

    scale: float | None  # None: it is the operand "scale"
    precision: Any = None
    dropout_rate: float = 0.0
    soft_cap: float | None = None
    scales_heads: bool = False  # the operand "scale" has an entry for each head
    functions: Functions = Functions()  # noqa: RUF009

    def constants(self) -> np.ndarray:
        """Returns the words of `struct ScoreConstants` in csrc/attention/cpu/score_inputs.h."""
        floats = np.array([dropout.kept_factor(self.dropout_rate), self.soft_cap or 0], np.float32)
        return np.append(
            dropout.least_kept(self.dropout_rate).view(np.int32), floats.view(np.int32)
        )

    def labels(self, name: str, tokens: Labels, keys: Labels) -> Labels:
        return ("heads",) if name == "scale" and self.scales_heads else labels(name, tokens, keys)

    def differs_by_head(self, operands: Operands) -> bool:
        """Whether the query heads of one key head may differ in their scale or a key's values."""
        of_keys = among(operands, KEY_VALUES).values()
        return self.scales_heads or any(x.shape[-2] > 1 for x in of_keys)

    def terms(self, operands: Operands) -> set[str]:
        """Returns what a backend must know besides the vectors and a scale, if it is to take the
        call.
        """
        static = {"logits_soft_cap"} if self.soft_cap else set()
        known = {*VECTORS, PACKED, "scale", "blocks", *ORIGINS}
        found = {name for name in operands if name not in known and name not in OWNERS}
        return found | static | set(self.functions.arguments)

    def logits(self, operands: Operands, pairs: Pairs) -> Array:
        dtype, scale = pairs.products.dtype, operands.get("scale", self.scale)
        scale = _of_heads(scale, pairs.products) if self.scales_heads else jnp.asarray(scale, dtype)
        logits = pairs.products * scale
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        for bias in pairs.biases:
            logits += bias.astype(dtype)
        visible = [] if pairs.visible is None else [pairs.visible]
        if (values := pairs.values) is not None:
            visible += [apply_to_pairs(x, values, logits.ndim) for x in self.functions.masks]
            if function := self.functions.score:
                found = apply_to_pairs(function, values, logits.ndim, logits)
                logits = jnp.broadcast_to(found, logits.shape)
        if pairs.spoiled is not None:
            is_hidden = logits == -jnp.inf
            visible += [~is_hidden] * bool(pairs.biases or self.functions.score)
            logits = jnp.where(pairs.spoiled & ~is_hidden, SPOILED, logits)
        if not visible:
            return logits
        return jnp.where(functools.reduce(jnp.logical_and, visible), logits, -jnp.inf)

    def softmax(self, operands: Operands, sets: Sequence[Pairs]) -> tuple[list[Array], Array]:
        """Returns each set's weights, and each query's log-sum-exp.

        Dividing the output instead would take the gradient of the divisor from another product than
        the weights' gradients. In TF32 the two differ, and the keys multiply that difference.
        """
        logits = [self.logits(operands, pairs) for pairs in sets]
        if "sinks" in operands:
            logits.append(_of_heads(operands["sinks"], logits[0]))
        weights, total, lse = softmax_parts(logits)
        return [x / total for x in weights[: len(sets)]], lse


def _of_heads(x: Any, pairs: Array) -> Array:
    """Lays an array [heads] out beside `Pairs.products`."""
    x = x.astype(pairs.dtype).reshape(-1, pairs.shape[-3], 1, 1)
    return jnp.expand_dims(x, range(pairs.ndim - 4))
