"""The order in which the box kernels take a launch's tiles."""

from typing import NamedTuple

from jax_na._attention.backends.cuda.box.records import TILE_ROWS
from jax_na._attention.backends.cuda.patch.problem import Problem
from jax_na._attention.patterns.axes import BandAxis, RangeAxis

_ROUNDS = 4  # of tiles in a set of heads: enough for the short ones to even out the long ones
_CACHED_BYTES = 32 << 20  # of the columns of a set of heads


class Order(NamedTuple):
    """Neighbouring tiles are those of `heads_together` heads in turn.

    With the last axis reversed if need be, the short tiles of a causal band come last.
    """

    heads_together: int
    is_reversed: bool
    single_rounds: int  # at least so many rounds at the end have blocks of one tile


def choose_order(problem: Problem) -> Order:
    """The tiles of a causal band differ widely, so each set of heads goes from long to short."""
    axis = problem.axes[2]
    is_causal = isinstance(axis, BandAxis) and axis.right < axis.length <= 2 * axis.left
    if not (is_causal or isinstance(axis, RangeAxis)):
        return Order(1, False, 0)
    members = problem.heads // problem.kv_heads
    heads, rows = problem.heads, axis.length
    column_bytes = 2 * problem.vector_bytes * axis.key_length / members  # for each head of rows
    if problem.rows_are_keys:
        heads, rows = problem.kv_heads, axis.key_length
        column_bytes = 2 * problem.vector_bytes * axis.length * members
    enough = _ROUNDS * problem.card.processors / -(-rows // TILE_ROWS)
    most = max(min(enough, _CACHED_BYTES / column_bytes), 1)
    together = max(n for n in range(1, min(int(most), heads) + 1) if heads % n == 0)
    return Order(together, not problem.rows_are_keys, _ROUNDS)
