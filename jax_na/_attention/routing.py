"""The routing table: which backends serve a pattern, and which route is fastest for a call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_na._attention.backend import Backend
from jax_na._attention.backends import cpu, triangle
from jax_na._attention.backends.cuda import backend as cuda
from jax_na._attention.backends.cudnn import band as cudnn_band
from jax_na._attention.backends.cudnn import rows as cudnn_rows
from jax_na._attention.backends.cudnn import window as cudnn_window
from jax_na._attention.backends.decomposed import band, rows, window
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.patterns.window import Window
from jax_na._runtime.router import Implementation
from jax_na._transform.operation import Operands

BACKENDS: Mapping[type[Pattern], Mapping[str, list[type[Backend]]]] = {
    Window: {"fused": [cuda.Cuda, cpu.Cpu], "cudnn": [cudnn_window.Cudnn]},
    Band: {"fused": [cuda.Cuda, cpu.Cpu], "cudnn": [cudnn_band.Cudnn]},
    Rows: {"fused": [triangle.Triangle], "cudnn": [cudnn_rows.Cudnn]},
}
# What gives a tangent after the forward of any of those.
TANGENTS: Mapping[type[Pattern], list[type[Backend]]] = {Window: [cuda.Cuda], Band: [cuda.Cuda]}
# The route "xla", which takes every call: (operands, pattern, score) to the output and the lse.
DECOMPOSED: Mapping[type[Pattern], Callable[..., tuple[jax.Array, jax.Array]]] = {
    Window: window.attend,
    Band: band.attend,
    Rows: rows.attend,
}


def fastest_first(pattern: Pattern, operands: Operands) -> tuple[Implementation, ...]:
    cudnn_leads = (isinstance(pattern, Window) and cudnn_window.beats_fused(operands, pattern)) or (
        isinstance(pattern, Band) and cudnn_band.beats_fused(operands, pattern)
    )
    return ("cudnn", "fused", "xla") if cudnn_leads else ("fused", "cudnn", "xla")


def stand_ins(pattern: Pattern, route: str) -> Sequence[type[Backend]]:
    """What may replace an automatic route once lowering shows the platform and the shards."""
    return BACKENDS[Window]["fused"] if isinstance(pattern, Window) and route == "cudnn" else []


def for_route(
    pattern: Any, operands: Operands, route: str, named: bool
) -> tuple[Pattern, Operands]:
    """The same call, in the form that suits the route."""
    if isinstance(pattern, Window) and route == "fused":
        return pattern.unwrapped(operands)
    if isinstance(pattern, Window) and route == "cudnn" and named:
        return dataclasses.replace(pattern, may_be_split=False), operands
    return pattern, operands
