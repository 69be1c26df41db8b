"""The cuDNN backend for windows that amount to dense attention.

Those are windows that cover the whole grid, and causal windows in one dimension.
"""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.cudnn import band as dense
from jax_na._attention.patterns.axes import Axis
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.window import Window
from jax_na._attention.results import Results
from jax_na._transform.operation import Operands, shapes_of

Array = jax.Array


def as_band(operands: Operands, axes: Sequence[Axis]) -> Band | None:
    """Returns the band that this call amounts to, if there is one."""
    axes = [x for x in axes if x.length > 1]
    if operands.keys() & {"key_mask", "slot_mask", "slot_bias", "query_seeds"}:
        return None
    if any(x.boundary != "shift" or x.is_causal == "block" for x in axes):
        return None
    if all(x.kernel_size == x.length and not x.is_causal for x in axes):
        return Band()
    (x, *others) = axes
    slides = x.dilation == 1 and (x.stride == 1 or x.kernel_size == x.length)
    if others or not (x.is_causal and slides) or "additional_keys" in operands:
        return None
    return Band.of(x.kernel_size - 1, 0, x.length, x.length)


def _dense_operands(operands: Operands, axes: Sequence[Axis]) -> Operands:
    batch, tokens = len(operands["query"]), math.prod(x.length for x in axes)
    found = {
        name: operands[name].reshape(batch, tokens, *operands[name].shape[-2:])
        for name in ("query", "key", "value")
    }
    if "additional_keys" in operands:
        for name in ("key", "value"):
            found[name] = jnp.concatenate([found[name], operands[f"additional_{name}s"]], 1)
    if "rpb" in operands:
        rpb = operands["rpb"].reshape(
            -1, operands["query"].shape[-2], math.prod(x.rpb_size for x in axes)
        )
        coordinates = np.indices([x.length for x in axes]).reshape(3, -1)
        place = np.array([axes[1].rpb_size * axes[2].rpb_size, axes[2].rpb_size, 1]) @ coordinates
        entry = jnp.subtract(np.expand_dims(place, 0), np.expand_dims(place, 1)) + rpb.shape[2] // 2
        bias = jnp.take(rpb.astype(jnp.float32), entry, axis=2, mode="clip")
        bias = jnp.pad(bias, [(0, 0)] * 3 + [(0, found["key"].shape[1] - tokens)])
        found["bias"] = bias if len(bias) == 1 else jnp.repeat(bias, batch // len(bias), 0)
    return found


class Cudnn(Backend[Window]):
    terms = frozenset({"rpb", "additional_keys", "additional_values"})
    refusal = dense.REFUSAL

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        if not self.pattern.is_whole:
            return "cuDNN needs the whole grid, with one query for each key"
        if isinstance(self.machine.capabilities, str):
            return self.machine.capabilities
        if as_band(operands, self.pattern.axes) is None:
            return (
                "cuDNN takes only a window that covers the grid, or a plain causal one in 1D, with "
                "no other boundary, mask, bias or dropout"
            )
        return why_symbolic(operands) or self._dense(operands).why_not(
            jax.eval_shape(self._to_dense, shapes_of(operands)), wanted and _of_dense(wanted)
        )

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        out, lse, *_ = self._dense(operands).forward(self._to_dense(operands), results)
        rows = operands["query"].shape[:-1]
        return Results(out.reshape(*rows, -1), None if lse is None else lse.reshape(rows))

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        arrays, pull_back = jax.vjp(self._to_dense, operands)
        rows = arrays["query"].shape[:-1]
        out, d_out = (x.reshape(*rows, -1) for x in (out, d_out))
        given = out, lse.reshape(rows), d_out, None if d_lse is None else d_lse.reshape(rows)
        found = self._dense(operands).backward(arrays, *given, _of_dense(wanted))
        return dict(pull_back({n: found.get(n, jnp.zeros_like(x)) for n, x in arrays.items()})[0])

    def _to_dense(self, operands: Operands) -> Operands:
        return _dense_operands(operands, self.pattern.axes)

    def _dense(self, operands: Operands) -> dense.Cudnn:
        band = as_band(operands, self.pattern.axes)
        assert band is not None
        return dense.Cudnn(band, self.score, self.machine)


def _of_dense(wanted: Sequence[str]) -> list[str]:
    """Returns the gradients of the dense call from which those in `wanted` follow."""
    return ["query", "key", "value"] + ["bias"] * ("rpb" in wanted)
