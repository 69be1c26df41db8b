"""Brings queries on another grid than the keys into a window that the engine takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_na._attention.patterns import crops, folds
from jax_na._attention.patterns.axes import Axis, FineAxis, wraps
from jax_na._attention.patterns.window import OF_EACH_QUERY, ON_THE_KEYS_GRID, PER_SLOT, Window
from jax_na._transform import automatic
from jax_na._transform.operation import Operands
from jax_na._transform.packing import without_packed

Array = jax.Array
Results = tuple[Array, Array | None]


class Place(NamedTuple):
    """Along one axis, query `i` stands at position `(first + i) // ratio` of the keys."""

    first: int | Array = 0  # an array only where the axis is causal and the ratio is 1
    ratio: int = 1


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
    operands: Operands,
) -> Results:
    """The queries' seeds, if there are any, are those of the whole grid."""
    grid, ratios = operands["query"].shape[1:-2], [place.ratio for place in places]
    is_folded = max(ratios) > 1 and (
        bool(operands.keys() & {"rpb", *PER_SLOT})
        or any(
            r > 1 and (x.dilation > 1 or m) for r, x, m in zip(ratios, axes, mesh_axes, strict=True)
        )
    )
    runs = [
        _run(place, queries, keys, wraps(axis) and not is_folded)
        for place, queries, keys, axis in zip(
            places, grid, operands["key"].shape[1:], axes, strict=False
        )
    ]
    changed = [a for a, run in enumerate(runs) if run.is_cropped or ratios[a] > 1]
    if not changed:
        return attend(Window.of(tuple(axes), mesh_axes), operands)

    def prepare(operands: Operands, firsts: list[Array | None]) -> Operands:
        for a, (axis, run, traced) in enumerate(zip(axes, runs, firsts, strict=True)):
            if run.is_cropped:
                place = places[a] if traced is None else Place(traced)
                operands = _block(operands, a, axis, place, run)
        return folds.folded(operands, ratios) if is_folded else operands

    def finish(results: Operands) -> Operands:
        block = (
            slice(None),
            *(slice(r.before, r.before + n) for r, n in zip(runs, grid, strict=True)),
        )
        return {
            n: (folds.unfolded(x, ratios) if is_folded else x)[block] for n, x in results.items()
        }

    own: list[Any] = list(axes)
    for a, (first, ratio) in enumerate(places):
        if runs[a].is_cropped:
            own[a] = crops.block_axis(axes[a], first // ratio, runs[a].keys)
        if ratio > 1 and not is_folded:
            own[a] = FineAxis(own[a], ratio)
    traced = [None if isinstance(first, int) else first for first, _ in places]
    operands = _on_any_mesh(prepare, changed, without_packed(operands), traced)
    out, lse = attend(Window.of(tuple(own), mesh_axes), operands)
    found = _on_any_mesh(finish, changed, {"out": out} | ({} if lse is None else {"lse": lse}))
    return found["out"], found.get("lse")


def _run(place: Place, queries: int, keys: int, needs_halo: bool) -> _Run:
    """A `FineAxis` cannot wrap, so with `needs_halo` it gets a halo that has come around."""
    if not isinstance(place.first, int):
        return _Run(queries, 0, True)
    before, is_part = place.first % place.ratio, queries != keys * place.ratio
    is_cropped = is_part or (needs_halo and place.ratio > 1)
    return _Run(-(-(before + queries) // place.ratio), before, is_cropped)


def _block(operands: Operands, a: int, axis: Axis, place: Place, run: _Run) -> Operands:
    queries, widened = operands["query"].shape[1 + a], run.keys * place.ratio
    found = dict(operands)
    for name in operands.keys() & OF_EACH_QUERY:
        x = operands[name]
        if name == "query_seeds":
            found[name] = crops.take(
                x, 1 + a, crops.moved(np.arange(widened), place.first - run.before)
            )
        elif x.shape[1 + a] == queries != widened:
            ends = run.before, widened - run.before - queries
            found[name] = jnp.pad(x, [ends if n == 1 + a else (0, 0) for n in range(x.ndim)])
    return crops.cropped(found, a, axis, place.first // place.ratio, run.keys)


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
