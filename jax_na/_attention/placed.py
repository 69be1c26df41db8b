"""Brings queries on another grid than the keys into a window that the engine takes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._arrays.broadcasting import where_rows
from jax_na._attention.dropout import Block
from jax_na._attention.functions.names import HEAD_VALUES, OWNERS
from jax_na._attention.patterns import crops, folds, long_windows
from jax_na._attention.patterns.axes import Axis, FineAxis, wraps
from jax_na._attention.patterns.window import OF_EACH_QUERY, ON_THE_KEYS_GRID, PER_SLOT, Window
from jax_na._runtime import device
from jax_na._runtime.cuda.vectors import WIDEST_SUMS
from jax_na._transform import automatic
from jax_na._transform.operation import Operands, among
from jax_na._transform.packing import without_packed

Array = jax.Array
Results = tuple[Array, Array | None]

_LARGEST_FINE_WINDOW = 2**15  # keys times channels
_HIGHEST_RATIO = 2**15


class Place(NamedTuple):
    """Along one axis, query `i` stands at position `(first + i) // ratio` of the keys."""

    first: int | Array = 0  # an array only where the axis is causal and the ratio is 1
    ratio: int = 1
    roll: crops.Roll | None = None  # of a cache's keys


class _Run(NamedTuple):
    """The queries of one axis, widened to those of whole keys."""

    keys: int
    before: int  # queries that are added in front
    is_cropped: bool


def attend_placed(
    attend: Callable[[Window, Operands], Results],
    axes: Sequence[Axis],
    mesh_axes: Sequence[tuple[Any, ...]],
    places: Sequence[Place],
    draw_seeds: Callable[..., Operands] | None,
    has_functions: bool,
    operands: Operands,
) -> Results:
    """With dropout, `draw_seeds` is `dropout.draw_seeds` with its random key."""
    axes, places, operands, rpbs = _with_short_windows(axes, places, operands)
    if rpbs is not None:
        attend = functools.partial(_with_an_rpb_for_each_item, attend, rpbs)
    grid, ratios = operands["query"].shape[1:-2], [place.ratio for place in places]
    is_folded = max(ratios) > 1 and (
        bool(operands.keys() & PER_SLOT)
        or (
            "rpb" in operands
            and (has_functions or not _suits_patches(axes, ratios, operands["query"]))
        )
        or any(
            r > 1 and (x.dilation > 1 or m) for r, x, m in zip(ratios, axes, mesh_axes, strict=True)
        )
    )
    runs = [
        _run(
            place,
            queries,
            keys,
            wraps(axis) and (axis.is_sized or (place.ratio > 1 and not is_folded)),
        )
        for place, queries, keys, axis in zip(
            places, grid, operands["key"].shape[1:], axes, strict=False
        )
    ]
    if draw_seeds:
        blocks = _blocks(axes, places, runs, operands)
        operands = operands | draw_seeds(operands, sum(mesh_axes, ()), blocks)
    changed = [a for a, run in enumerate(runs) if run.is_cropped or ratios[a] > 1]
    if not changed:
        return attend(Window.of(tuple(axes), mesh_axes), operands)

    def prepare(operands: Operands, firsts: list[Array | None]) -> Operands:
        seeds = among(operands, ("query_seeds", "key_seeds"))  # which were drawn for the blocks
        operands = {name: x for name, x in operands.items() if name not in seeds}
        for a, (axis, run, traced) in enumerate(zip(axes, runs, firsts, strict=True)):
            if run.is_cropped:
                place = places[a] if traced is None else places[a]._replace(first=traced)
                operands = _block(operands, a, axis, place, run)
        return folds.folded(operands | seeds, ratios) if is_folded else operands | seeds

    def finish(results: Operands) -> Operands:
        block = (
            slice(None),
            *(slice(r.before, r.before + n) for r, n in zip(runs, grid, strict=True)),
        )
        return {
            n: (folds.unfolded(x, ratios) if is_folded else x)[block] for n, x in results.items()
        }

    own: list[Any] = list(axes)
    for a, (first, ratio, _) in enumerate(places):
        if runs[a].is_cropped:
            own[a] = crops.block_axis(axes[a], first // ratio, runs[a].keys)
        if ratio > 1 and not is_folded:
            own[a] = FineAxis(own[a], ratio)
    traced = [None if isinstance(first, int) else first for first, *_ in places]
    operands = _on_any_mesh(prepare, changed, without_packed(operands), traced)
    out, lse = attend(Window.of(tuple(own), mesh_axes), operands)
    found = _on_any_mesh(finish, changed, {"out": out} | ({} if lse is None else {"lse": lse}))
    for axis, offset in zip(axes, traced, strict=True):
        if offset is not None and axis.stride > 1:
            found = {n: where_rows(axis.starts_block(offset), x, jnp.nan) for n, x in found.items()}
    return found["out"], found.get("lse")


def _suits_patches(axes: Sequence[Axis], ratios: Sequence[int], query: Array) -> bool:
    """Whether the patch kernels would take the call. No others read an rpb on a fine axis."""
    keys, dim = math.prod(x.kernel_size for x in axes), query.shape[-1]
    is_small = keys * max(dim, 32) <= _LARGEST_FINE_WINDOW and dim <= WIDEST_SUMS
    return is_small and max(ratios) <= _HIGHEST_RATIO and not device.expects_cpu(query)


def _with_short_windows(
    axes: Sequence[Axis], places: Sequence[Place], operands: Operands
) -> tuple[list[Axis], list[Place], Operands, Array | None]:
    """Also returns an rpb for each batch item, if their offsets need different parts of it."""
    axes, places, rpbs = list(axes), list(places), None
    for a, (long, (first, ratio, _)) in enumerate(zip(axes, places, strict=True)):
        moving = None if isinstance(first, int) else operands["query"].shape[1 + a]
        if (short := long_windows.shortened(long, operands, moving)) == long:
            continue
        axes[a], steps = short, jnp.int32(0)
        if not isinstance(first, int):
            steps = long_windows.moved_back(first, long, short)
            places[a] = Place(first - steps * long.dilation, ratio)
        operands = long_windows.with_slots_for(operands, a, short)
        if "rpb" in operands:
            rpbs = long_windows.rpbs_for(
                operands["rpb"][None] if rpbs is None else rpbs, a, long, short, steps
            )
    if rpbs is None:
        return axes, places, operands, None
    is_shared = rpbs.shape[0] == 1
    return axes, places, operands | {"rpb": rpbs[0]}, None if is_shared else rpbs


def _with_an_rpb_for_each_item(
    attend: Callable[[Window, Operands], Results], rpbs: Array, window: Window, operands: Operands
) -> Results:
    on_grids = {*ON_THE_KEYS_GRID, *OF_EACH_QUERY, *HEAD_VALUES, "grid_lengths"}
    items = {
        name: x[:, None]
        for name, x in operands.items()
        if (name in on_grids or name.startswith("additional")) and len(x) == len(rpbs)
    }
    found = jax.vmap(lambda own: attend(window, operands | own))(items | {"rpb": rpbs})
    out, lse = jax.tree.map(lambda x: x[:, 0], found)
    return out, lse


def _blocks(
    axes: Sequence[Axis], places: Sequence[Place], runs: Sequence[_Run], operands: Operands
) -> tuple[Block, Block]:
    """Returns the queries and the keys that `_block` leaves."""
    keys = operands["key"].shape[1:-2]
    whole = (
        Block.whole([n * place.ratio for n, place in zip(keys, places, strict=True)]),
        Block.whole(keys),
    )
    of_queries, of_keys = (list(block.positions) for block in whole)
    for a, (axis, (first, ratio, _), run) in enumerate(zip(axes, places, runs, strict=True)):
        if run.is_cropped:
            of_queries[a] = jnp.atleast_2d(
                crops.moved(np.arange(run.keys * ratio), first - run.before)
            )
            ends = operands["grid_lengths"][:, a] if axis.is_sized else None
            of_keys[a] = jnp.atleast_2d(crops.key_positions(axis, first // ratio, run.keys, ends))
    return Block(whole[0].grid, of_queries), Block(keys, of_keys)


def _run(place: Place, queries: int, keys: int, needs_halo: bool) -> _Run:
    """A fine or a sized axis cannot wrap, so with `needs_halo` its halo has come around."""
    if not isinstance(place.first, int):
        return _Run(queries, 0, True)
    before, is_part = place.first % place.ratio, queries != keys * place.ratio
    is_cropped = is_part or needs_halo
    return _Run(-(-(before + queries) // place.ratio), before, is_cropped)


def _block(operands: Operands, a: int, axis: Axis, place: Place, run: _Run) -> Operands:
    queries, widened = operands["query"].shape[1 + a], run.keys * place.ratio
    found = dict(operands)
    for name, x in among(operands, OF_EACH_QUERY).items():
        if x.shape[1 + a] == queries != widened:
            ends = run.before, widened - run.before - queries
            widths = [ends if n == 1 + a else (0, 0) for n in range(x.ndim)]
            # An added query must not see a key that its neighbours' bias hides.
            fill: Any = {"constant_values": -jnp.inf if name == "slot_bias" else 0}
            found[name] = jnp.pad(x, widths, **({"mode": "edge"} if name in OWNERS else fill))
    return crops.cropped(found, a, axis, place.first // place.ratio, run.keys, place.roll)


def _on_any_mesh(
    function: Callable[..., Operands], changed: Sequence[int], arrays: Operands, *more: Any
) -> Operands:
    """On an explicit mesh each array stays split as it was, except along the changed grid axes."""
    types = functools.partial(jax.tree.map, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype))
    if automatic.explicit_mesh(arrays, *more) is None:
        return function(arrays, *more)
    shapes = jax.eval_shape(function, types(arrays), *types(more))

    def axes_of(name: str) -> list[Any]:
        own = automatic.axes_of(arrays[name if name in arrays else "key"])
        on_a_grid = name in {*OF_EACH_QUERY, *ON_THE_KEYS_GRID, "out", "lse"}
        return [
            None if on_a_grid and n - 1 in changed else own[n] for n in range(shapes[name].ndim)
        ]

    def in_order(*given: Any) -> tuple[Array, ...]:
        return tuple(map(function(*given).__getitem__, shapes))

    found = automatic.call_partitioned(in_order, [*map(axes_of, shapes)], arrays, *more)
    return dict(zip(shapes, found, strict=True))
