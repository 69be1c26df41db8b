"""Brings a window or a band into the form that a `Launcher` takes, and its results back.

Additional keys get a second launcher, as one window that every query shares. The two outputs merge
by their log-sum-exps, and both backwards take the merged results.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.native.launcher import Given, Heads, Inputs, Launcher
from jax_na._attention.patterns import slots
from jax_na._attention.patterns.axes import Axis, BandAxis, DenseAxis
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import KERNEL_TERMS, PARAMETERS, VECTORS
from jax_na._runtime.custom_call import pad_head_size
from jax_na._transform.folding import sum_to
from jax_na._transform.operation import Operands
from jax_na._transform.packing import PACKED

Array = jax.Array

_ADDITIONAL = {"key": "additional_keys", "value": "additional_values"}


class NativeBackend(Backend[Window | Band]):
    terms = KERNEL_TERMS
    refusal = "the neighborhood kernels take no {}"
    takes_any_scale = True

    launcher_type: ClassVar[type[Launcher]]
    pads_heads: ClassVar[bool]  # to a multiple of 8 channels

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if isinstance(self.pattern, Band):
            if operands["query"].shape[1] != operands["key"].shape[1]:
                return "the neighborhood kernels need as many keys as queries"
            if self.pattern.may_be_empty:
                return "the neighborhood kernels take no window with a negative side"
        return why_symbolic(operands) or _why_too_many_slots(operands)

    def forward(self, operands: Operands, with_lse: bool) -> tuple[Array, Array | None]:
        window = self.launcher(operands)
        out, lse = window.forward(with_lse or "additional_keys" in operands)
        if "additional_keys" in operands:
            parts = [(out, lse), self._additional(window, operands).forward(True)]
            lse = jnp.logaddexp(lse, parts[1][1])
            shift = jnp.where(lse == -jnp.inf, 0, lse)
            near, far = (x.astype(jnp.float32) * jnp.exp(y - shift)[..., None] for x, y in parts)
            out = (near + far).astype(out.dtype)
        rows = operands["query"].shape[:-1]
        out = restore(out, (*rows, operands["value"].shape[-1]))
        return out, lse.reshape(rows) if with_lse else None

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        own = dict(operands)
        if "slot_bias" in wanted:  # whose gradient the kernels write for each query
            sizes = operands["slot_bias"].shape[lse.ndim :]
            own["slot_bias"] = jnp.broadcast_to(operands["slot_bias"], (*lse.shape, *sizes))
        window = self.launcher(own)
        rows = len(window.inputs.query), window.heads.heads
        d_lse = None if d_lse is None else d_lse.reshape(rows)
        given = Given(self.flatten(out), lse.reshape(rows), self.flatten(d_out), d_lse)

        names = [name for name in wanted if name in Inputs._fields]
        flat = window.backward(given, names + ["slots"] * ("slot_bias" in wanted))
        if "additional_keys" in operands:
            names = [name for name, full in _ADDITIONAL.items() if full in wanted]
            more = self._additional(window, operands).backward(given, names)
            own_heads = slice(None), slice(window.heads.heads)
            flat["query"] = flat["query"].at[own_heads].add(more.pop("query")[own_heads])
            flat |= {_ADDITIONAL[name]: x for name, x in more.items()}

        if window.is_packed:
            flat[PACKED] = flat.pop("query")

        found = {}
        if "slot_bias" in wanted:
            each = flat.pop("slots").reshape(own["slot_bias"].shape)
            found["slot_bias"] = sum_to(operands["slot_bias"].shape, each)
        if "rpb" in wanted:
            found["rpb"] = flat.pop("rpb").reshape(operands["rpb"].shape)
        return found | {name: restore(x, operands[name].shape) for name, x in flat.items()}

    def launcher(self, operands: Operands) -> Launcher:
        """The launcher for the keys on the grid."""
        axes = self._axes(operands)
        given = {name: self.flatten(operands.get(PACKED, operands[name])) for name in VECTORS}
        heads, kv_heads = operands["query"].shape[-2], operands["key"].shape[-2]
        packed = Heads(heads, kv_heads, heads, heads + kv_heads) if PACKED in operands else None
        parameters = {name: operands[name] for name in PARAMETERS if name in operands}
        if self.score.scale is not None:
            copies = max(map(len, parameters.values()), default=1)
            parameters["scale"] = jnp.full(copies, self.score.scale, jnp.float32)
        codes = _key_codes(operands.get("key_seeds"), operands.get("key_mask"))
        inputs = Inputs(
            **given, **parameters, key_codes=codes, query_seeds=operands.get("query_seeds")
        )
        if (terms := slots.terms_of(operands)) is not None:
            origins = slots.slot_origins(terms, operands["query"].shape[:-1], axes)
            inputs = inputs._replace(slot_origins=origins, slots=terms)
        return self.launcher_type(axes, self.score, self.machine, inputs, some_heads=packed)

    def flatten(self, x: Array) -> Array:
        """Turns [batch, ..., heads, dim] into [tokens, heads, dim], as the kernels read it."""
        x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
        return pad_head_size(x, x.shape[-1]) if self.pads_heads else x

    def _axes(self, operands: Operands) -> tuple[Any, ...]:
        if isinstance(self.pattern, Window):
            return self.pattern.axes
        length = operands["query"].shape[1]
        left, right = (length if n is None else n for n in (self.pattern.left, self.pattern.right))
        return Axis(), Axis(), BandAxis(length, left, right)

    def _additional(self, window: Launcher, operands: Operands) -> Launcher:
        key, value = (self.flatten(operands[name]) for name in _ADDITIONAL.values())
        queries, keys = math.prod(x.length for x in window.axes), len(key) // len(operands["key"])
        codes = _key_codes(operands.get("additional_seeds"), operands.get("additional_key_mask"))
        inputs = Inputs(
            window.inputs.query,
            key,
            value,
            window.inputs.scale,
            key_codes=jax.tree.map(jnp.ravel, codes),
            query_seeds=window.inputs.query_seeds,
        )
        axes, heads = (Axis(), Axis(), DenseAxis(queries, keys)), Heads(*window.heads[:2])
        return dataclasses.replace(window, axes=axes, inputs=inputs, some_heads=heads)


def _key_codes(seeds: Array | None, visible: Array | None) -> Array | None:
    if visible is None:
        return seeds
    return jnp.where(visible, jnp.uint32(1) if seeds is None else seeds, 0)


def restore(x: Array, shape: Sequence[int]) -> Array:
    """Undoes `NativeBackend.flatten`."""
    return x[..., : shape[-1]].reshape(shape)


def _why_too_many_slots(operands: Operands) -> str | None:
    """A bias counts with an entry for each query and slot, which its gradient has at first."""
    if (terms := slots.terms_of(operands)) is None:
        return None
    rows = operands["query"].shape[:-1]
    count = math.prod((*rows, *terms.shape[len(rows) :])) if "slot_bias" in operands else terms.size
    return f"there are {count} slots, and the kernels index 2^32" if count >= 2**32 - 1 else None
