"""Launches the scans over a sequence's chunks, on either generation of cards."""

from jax_na._delta import records
from jax_na._delta.packing import CHUNK
from jax_na._runtime.cuda.launch import Call
from jax_na._runtime.cuda.records import Address, TensorMap, cpp_name, size_of
from jax_na._runtime.cuda.source import Prelude
from jax_na._runtime.cuda.vectors import PANEL_CHANNELS, UNIT, Vectors

Arrays = records.Outputs | records.Backward | records.Maps


def kernel_dim(key_dim: int) -> int:
    return 64 if key_dim <= 64 else 128


def launch(
    call: Call, prelude: Prelude, problem: records.Problem, terms: Address | None, arrays: Arrays
) -> None:
    """The launch's second axis runs over the scans that `take_route` in scanner.cuh tells apart."""
    columns, routes, d_out = problem.value_dim, 1, Vectors()
    if isinstance(arrays, records.Backward):
        routes, d_out = 2, arrays.gradients.d_out
    elif isinstance(arrays, records.Maps):
        columns, routes, d_out = max(columns, problem.key_dim), 2 + bool(arrays.c), arrays.d_out
    runs = -(-columns // records.SCAN_CHANNELS)
    states = problem.batch * problem.sequences * problem.heads
    prelude = prelude.plus(Arrays=cpp_name(type(arrays)))
    if not call.card.is_hopper:
        kernel = prelude.kernel("delta/sm80/scan")
        return call.launch(kernel, (states * runs, routes), problem, terms, runs, d_out, arrays)
    # Two warpgroups share their copies, and one alone is quicker through a chunk.
    groups = 2 if runs > 1 and states * runs * routes > call.card.processors else 1
    schedule = records.Schedule(
        -(-runs // groups),
        _maps_of_vectors(problem),
        *(
            _map_of_tokens(problem, x, problem.heads) if x.data else None
            for x in (problem.value, d_out)
        ),
    )
    kernel = prelude.plus(kGroups=groups).kernel("delta/sm90/scan")
    call.launch(kernel, (states * schedule.runs, routes), problem, terms, schedule, arrays)


def _maps_of_vectors(problem: records.Problem) -> list[TensorMap]:
    """Decayed vectors lie in records, which take the place of heads."""
    if not problem.channel_terms:
        return [_map_of_tokens(problem, x, problem.key_heads) for x in (problem.query, problem.key)]
    dim, count = kernel_dim(problem.key_dim), problem.batch * problem.chunks * problem.heads
    strides = size_of(records.channel_terms(dim)), 2 * dim
    return [
        _in_panels(problem.channel_terms + n * CHUNK * 2 * dim, (dim, count, CHUNK), strides)
        for n in range(3)
    ]


def _map_of_tokens(problem: records.Problem, array: Vectors, heads: int) -> TensorMap:
    assert array.data
    sizes = 8 * array.head_units, heads, problem.batch * problem.length
    return _in_panels(array.data, sizes, (UNIT * array.head_units, UNIT * array.token_units))


def _in_panels(address: Address, sizes: tuple[int, ...], strides: tuple[int, int]) -> TensorMap:
    """The axes are the channels, the heads and the tokens."""
    box = PANEL_CHANNELS, 1, CHUNK, 1, 1
    return TensorMap(address, (*sizes, 1, 1), (strides[0], *[strides[1]] * 3), box, 128)
