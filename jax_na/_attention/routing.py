"""The routing table: for each direction, the backends that may serve a call, fastest first."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax

from jax_na._arrays.symbolic import why_symbolic
from jax_na._attention.backend import Backend
from jax_na._attention.backends.cpu.backend import Cpu, CpuRows
from jax_na._attention.backends.cpu.lists import CpuFewQueries, CpuLists
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.backends.cuda.flash.one_pass import LEAST_KEYS
from jax_na._attention.backends.cuda.lists import CudaLists
from jax_na._attention.backends.cuda.patch.problem import WIDEST_MEAN_KEY
from jax_na._attention.backends.cuda.rows import CudaRows
from jax_na._attention.backends.cudnn import band as cudnn_band
from jax_na._attention.backends.cudnn import rows as cudnn_rows
from jax_na._attention.backends.cudnn import window as cudnn_window
from jax_na._attention.backends.cudnn.defaults import goes_first
from jax_na._attention.backends.decomposed import band, lists, rows, window
from jax_na._attention.machine import Machine
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.lists import Lists
from jax_na._attention.patterns.pattern import Pattern
from jax_na._attention.patterns.rows import Rows
from jax_na._attention.patterns.window import Window
from jax_na._attention.score import VECTORS, Score
from jax_na._runtime import device
from jax_na._runtime.router import Implementation
from jax_na._transform.operation import Operands
from jax_na._transform.packing import PACKED

Direction = Literal["forward", "backward", "tangent"]


class Rank(NamedTuple):
    route: Implementation
    backends: Mapping[type[Pattern], type[Backend]]
    only_if: Callable[[Any, Operands, Machine], bool] = lambda *_: True


_CUDA = Rank("fused", {Window: Cuda, Band: Cuda, Rows: CudaRows, Lists: CudaLists})
_CPU = Rank("fused", {Window: Cpu, Band: Cpu, Rows: CpuRows, Lists: CpuLists})
_FEW_ON_A_CPU = Rank("fused", {Band: CpuFewQueries}, CpuFewQueries.suits)
_CUDNN = Rank("cudnn", {Window: cudnn_window.Cudnn, Band: cudnn_band.Cudnn, Rows: cudnn_rows.Cudnn})

# cuDNN's query gradient is wrong for keys with a common part, so a call that is differentiated
# takes that route only by name. A tangent kernel can follow the forward of any route.
RANKING: Mapping[Direction, tuple[Rank, ...]] = {
    "forward": (_CUDNN._replace(only_if=goes_first), _CUDA, _FEW_ON_A_CPU, _CPU, _CUDNN),
    "backward": (_CUDA, _FEW_ON_A_CPU, _CPU, _CUDNN),
    "tangent": (_CUDA,),
}
# The route "xla", which takes every call: (operands, pattern, score) to the output and the lse.
DECOMPOSED: Mapping[type[Pattern], Callable[..., tuple[jax.Array, jax.Array]]] = {
    Window: window.attend,
    Band: band.attend,
    Rows: rows.attend,
    Lists: lists.attend,
}

_OF_ONE_PASS = {*VECTORS, PACKED, "scale", "sinks", "query_seeds", "key_seeds"}
_LARGE_WINDOW = 2**14  # keys times channels, from which the flash kernels may win the query pass


def ranked(
    direction: Direction, pattern: Pattern, operands: Operands, machine: Machine
) -> dict[type[Backend], Implementation]:
    """Returns the backends for a call, fastest first, each with its route."""
    return {
        rank.backends[type(pattern)]: rank.route
        for rank in RANKING[direction]
        if type(pattern) in rank.backends and rank.only_if(pattern, operands, machine)
    }


def kept_results(pattern: Pattern, operands: Operands, score: Score, machine: Machine) -> int:
    """Returns how many of `RESULTS` the fused backward is expected to read."""
    if not _needs_remainder(pattern, operands, machine):
        return 3
    return 5 if _may_take_one_pass(pattern, operands, score, machine) else 4


def _may_take_one_pass(pattern: Any, operands: Operands, score: Score, machine: Machine) -> bool:
    """A rough test, which spares most other calls the search for heavy keys."""
    query, key = operands["query"], operands["key"]
    if not (isinstance(machine.card, device.Card) and machine.card.is_hopper) or query.ndim != 4:
        return False
    if isinstance(pattern, Lists) or not 64 < _widest_head(operands) <= 128:
        return False
    if score.soft_cap or operands.keys() - _OF_ONE_PASS or score.functions.arguments:
        return False
    if machine.forces_one_pass or why_symbolic(operands):
        return machine.forces_one_pass
    if isinstance(pattern, Window):
        return bool(pattern.axes[2].whole.kernel_size >= LEAST_KEYS)
    keys = key.shape[1]
    sides = (min(keys if n is None else n, keys) for n in (pattern.left, pattern.right))
    return bool(sum(n * (1 - n / keys / 2) for n in sides) >= LEAST_KEYS)


def _widest_head(operands: Operands) -> int:
    return int(max(operands["query"].shape[-1], operands["value"].shape[-1]))


def _needs_remainder(pattern: Pattern, operands: Operands, machine: Machine) -> bool:
    """Whether the backward is expected on kernels that read the output's remainder."""
    query, dim = operands["query"], _widest_head(operands)
    if query.dtype.itemsize != 2 or (isinstance(pattern, Lists) and not pattern.known):
        return False
    if not isinstance(pattern, Window) or dim > WIDEST_MEAN_KEY or device.expects_cpu(query):
        return True
    if "additional_keys" in operands:
        return True
    is_large = math.prod(x.whole.kernel_size for x in pattern.axes) * max(dim, 32) >= _LARGE_WINDOW
    return machine.forced == "flash" or is_large


def for_route(
    pattern: Any, operands: Operands, route: str, named: bool
) -> tuple[Pattern, Operands]:
    """Returns the same call, in the form that suits the route."""
    if isinstance(pattern, Window) and route == "fused":
        return pattern.unwrapped(operands)
    if isinstance(pattern, Window) and route == "cudnn" and named:
        return dataclasses.replace(pattern, may_be_split=False), operands
    if isinstance(pattern, Band) and (pattern.mesh_axes or not (route == "cudnn" and named)):
        return pattern.to_be_split(operands), operands
    return pattern, operands
