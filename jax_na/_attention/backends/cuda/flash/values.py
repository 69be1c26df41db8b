"""Decides where a pass keeps the functions' values, and how it sums their gradients."""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jax_na._attention.backends.cuda.problem import Pass, Problem
from jax_na._attention.functions import nodes
from jax_na._attention.functions.names import OWNERS
from jax_na._runtime.custom_call import round_up

_STAGED_BYTES = 576  # for a token, if the card has room; otherwise only single entries are staged
_ROOMY_CARD = 160 << 10
_MOST_BY_PRODUCTS, _MOST_BINS = 192, 32  # entries, over all arrays


class Summing(enum.Enum):
    """csrc/attention/terms/value_sums.cuh explains these."""

    NONE = "kNone"
    IN_REGISTER = "kInRegister"
    IN_BINS = "kInBins"
    BY_PRODUCTS = "kByProducts"
    BY_ATOMICS = "kByAtomics"


class Placement(NamedTuple):
    name: str
    dtype: Any  # as the kernel reads it
    length: int  # of one token's entries, with padding
    is_staged: bool
    summing: Summing

    @property
    def bytes(self) -> int:
        """The shared memory for one token."""
        if not self.is_staged or self.length == 1:
            return 4
        return int(self.length * self.dtype.itemsize // 16 | 1) * 16


def side_of(problem: Problem, name: str) -> str:
    """Returns "rows", "columns" or "heads"."""
    rows, columns = ("query", "key")[:: -1 if problem.rows_are_keys else 1]
    return {rows: "rows", columns: "columns", "head": "heads"}[OWNERS[name]]


@functools.lru_cache(maxsize=1024)
def placements(problem: Problem) -> dict[str, Placement]:
    is_roomy = problem.card.shared_bytes >= _ROOMY_CARD and problem.vector_bytes <= 256
    room = dict.fromkeys(("query", "key"), _STAGED_BYTES * is_roomy)
    most = {Summing.BY_PRODUCTS: _MOST_BY_PRODUCTS, Summing.IN_BINS: _MOST_BINS * is_roomy}
    found = {}
    for name, node in sorted(problem.functions.values.items(), key=lambda item: item[1].shape):
        length, dtype, owner = math.prod(node.shape), np.dtype(node.dtype), OWNERS[name]
        if length == 1 and dtype.itemsize < 4:
            dtype = np.dtype("float32" if node.is_float else "int32")
        padded = round_up(length, max(16 // dtype.itemsize, 8)) if length > 1 else 1
        summing = _summing(problem, node, padded, most)
        staged = Placement(name, dtype, padded, True, summing)
        if owner != "head" and (
            dtype.itemsize == 4 if length == 1 else staged.bytes <= room[owner]
        ):
            room[owner] -= staged.bytes * (length > 1)
            found[name] = staged
        else:
            length = padded if summing in most else length
            found[name] = Placement(name, dtype, length, False, summing)
    return found


def _summing(problem: Problem, node: nodes.Node, length: int, most: dict[Summing, int]) -> Summing:
    """Takes the array's share out of `most`."""
    name = node.params["name"]
    own_pass = Pass.KEY_GRADIENT if OWNERS[name] == "key" else Pass.QUERY_GRADIENT
    if name not in problem.varied or problem.kind is not own_pass:
        return Summing.NONE
    if length == 1:
        return Summing.IN_REGISTER
    assert problem.functions.score
    reads = [x for x in nodes.in_order([problem.functions.score]) if node in x.inputs]
    by_columns = len(reads) == 1 and reads[0].inputs[1].sides <= {
        "q" if problem.rows_are_keys else "k"
    }
    for summing in (Summing.BY_PRODUCTS,) * by_columns + (Summing.IN_BINS,):
        if length <= most[summing]:
            most[summing] -= length
            return summing
    return Summing.BY_ATOMICS


def bytes_of_a_token(problem: Problem, side: str) -> int:
    """Returns the shared memory for one of the "rows" or the "columns"."""
    own = [x for x in placements(problem).values() if side_of(problem, x.name) == side]
    tangents = 4 * sum(x.name in problem.varied for x in own) * (problem.kind is Pass.TANGENT)
    return (
        sum(x.bytes for x in own)
        + tangents
        + 16 * entries(problem, Summing.IN_BINS) * (side == "rows")
    )


def entries(problem: Problem, summing: Summing) -> int:
    """Returns how many entries each row sums in this way."""
    return sum(x.length for x in placements(problem).values() if x.summing is summing)
