"""The routing table: which backends serve a pattern, and which route is fastest for a call."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_na._attention.backend import Backend
from jax_na._attention.backends import cpu
from jax_na._attention.backends.biased.backend import Biased
from jax_na._attention.backends.cuda import backend as cuda
from jax_na._attention.backends.cuda.patch.problem import WIDEST_MEAN_KEY
from jax_na._attention.backends.cudnn import band as cudnn_band
from jax_na._attention.backends.cudnn import rows as cudnn_rows
from jax_na._attention.backends.cudnn import speed as cudnn_speed
from jax_na._attention.backends.cudnn import window as cudnn_window
from jax_na._attention.backends.decomposed import band, rows, window
from jax_na._attention.machine import Machine
from jax_na._attention.patterns.band import PAIR_TERMS, SEGMENTS, Band
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.patterns.window import Window
from jax_na._runtime import device
from jax_na._runtime.router import Implementation
from jax_na._transform.operation import Operands

_LARGE_WINDOW = 2**14  # keys times channels, from which the box kernels may win the query pass

BACKENDS: Mapping[type[Pattern], Mapping[str, list[type[Backend]]]] = {
    Window: {"fused": [cuda.Cuda, cpu.Cpu], "cudnn": [cudnn_window.Cudnn]},
    Band: {"fused": [cuda.Cuda, cpu.Cpu], "cudnn": [cudnn_band.Cudnn]},
    Rows: {"fused": [Biased], "cudnn": [cudnn_rows.Cudnn]},
}
# What gives a tangent after the forward of any of those.
TANGENTS: Mapping[type[Pattern], list[type[Backend]]] = {Window: [cuda.Cuda], Band: [cuda.Cuda]}
# The route "xla", which takes every call: (operands, pattern, score) to the output and the lse.
DECOMPOSED: Mapping[type[Pattern], Callable[..., tuple[jax.Array, jax.Array]]] = {
    Window: window.attend,
    Band: band.attend,
    Rows: rows.attend,
}


def backends(pattern: Pattern, route: str, operands: Operands) -> list[type[Backend]]:
    """Those of one route that may serve a call, fastest first."""
    usual = BACKENDS[type(pattern)][route]
    if not isinstance(pattern, Band) or route != "fused":
        return [*usual]
    if operands.keys() & PAIR_TERMS:
        return [Biased, cpu.Cpu]
    # With dropout the others have only the patch kernels, which suit a few keys.
    sees_far = pattern.left is None and SEGMENTS[0] not in operands
    return [Biased, *usual] if "query_seeds" in operands and sees_far else [*usual]


def fastest_first(
    pattern: Pattern, operands: Operands, machine: Machine
) -> tuple[Implementation, ...]:
    """Returns the routes, fastest forward first. A call that is differentiated leaves cuDNN."""
    leads = cudnn_speed.beats_fused(pattern, operands, machine)
    return ("cudnn", "fused", "xla") if leads else ("fused", "cudnn", "xla")


def needs_remainder(pattern: Pattern, operands: Operands, machine: Machine) -> bool:
    """Whether the backward is expected on kernels that read the output's remainder."""
    query, value = operands["query"], operands["value"]
    dim = max(query.shape[-1], value.shape[-1])
    if query.dtype.itemsize != 2:
        return False
    if not isinstance(pattern, Window) or dim > WIDEST_MEAN_KEY or device.expects_cpu(query):
        return True
    if "additional_keys" in operands:
        return True
    is_large = math.prod(x.whole.kernel_size for x in pattern.axes) * max(dim, 32) >= _LARGE_WINDOW
    return machine.forced == "box" or (is_large and getattr(machine.card, "is_hopper", False))


def quicker_on_a_shard(
    pattern: Pattern, operands: Operands, machine: Machine
) -> Sequence[type[Backend]]:
    """What goes before an automatic route's own backends once a sequence is split."""
    is_shard = isinstance(pattern, Band) and pattern.sharing.is_shard
    if is_shard and not cudnn_speed.beats_fused(pattern, operands, machine):
        return backends(pattern, "fused", operands)
    return []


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
    if isinstance(pattern, Band) and not (route == "cudnn" and named):
        return pattern.to_be_split(operands), operands
    return pattern, operands
