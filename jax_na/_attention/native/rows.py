"""Triangle attention on the flash and CPU kernels: a band whose batch is the rows of all items."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax

from jax_na._attention.backend import Backend
from jax_na._attention.native.backend import NativeBackend
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.results import Results
from jax_na._attention.score import PARAMETERS
from jax_na._transform.operation import Operands, shapes_of

Array = jax.Array


class RowsAsBand(Backend[Rows]):
    """A subclass or its band gives the mean in the rows that are masked whole."""

    takes_any_scale = True
    band_type: ClassVar[type[NativeBackend]]

    def why_not(self, operands: Operands, wanted: Sequence[str]) -> str | None:
        return self._band.why_not(_shapes_as_band(shapes_of(operands)), wanted)

    def why_no_tangent(self, operands: Operands, varied: Sequence[str]) -> str | None:
        return self._band.why_no_tangent(_shapes_as_band(shapes_of(operands)), varied)

    def forward(self, operands: Operands, results: Collection[str]) -> Results:
        return Results(*_in_rows(self._band.forward(_as_band(operands), results), operands))

    def backward(
        self,
        operands: Operands,
        out: Array,
        lse: Array,
        d_out: Array,
        d_lse: Array | None,
        wanted: Sequence[str],
    ) -> Operands:
        out, lse, d_out, d_lse = _flat((out, lse, d_out, d_lse))
        found = self._band.backward(_as_band(operands), out, lse, d_out, d_lse, wanted)
        return {name: x.reshape(operands[name].shape) for name, x in found.items()}

    def tangent(
        self, operands: Operands, out: Array, lse: Array, tangents: Operands
    ) -> tuple[Array, Array]:
        flat = self._band.tangent(_as_band(operands), _flat(out), _flat(lse), _as_band(tangents))
        t_out, t_lse = _in_rows(flat, operands)
        return t_out, t_lse

    @property
    def _band(self) -> NativeBackend:
        return self.band_type(Band(), self.score, self.machine)


def _flat(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), arrays)


def _as_band(operands: Operands) -> Operands:
    return {name: x if name in PARAMETERS else _flat(x) for name, x in operands.items()}


_shapes_as_band = jax.jit(_as_band).eval_shape  # whose cache spares an eager call the tracing


def _in_rows(arrays: Any, operands: Operands) -> Any:
    return jax.tree.map(lambda x: x.reshape(*operands["query"].shape[:2], *x.shape[1:]), arrays)
