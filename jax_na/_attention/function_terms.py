"""Turns the traced functions of a call into its operands and its `Functions`.

A term that is added to the score becomes an rpb or a bias wherever it can, since those have the
fastest kernels.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_na._arrays.dtypes import broadcast
from jax_na._arrays.symbolic import is_symbolic
from jax_na._attention.functions import blocks, nodes
from jax_na._attention.functions.names import OWNERS, Role
from jax_na._attention.functions.nodes import BATCH, HEAD, SCORE, TAKE, Node
from jax_na._attention.functions.remains import Functions
from jax_na._attention.functions.simplify import call, simplified, total
from jax_na._attention.functions.split import Coordinates, Split, addends, is_cheap, split
from jax_na._attention.functions.tracing import array_input
from jax_na._attention.functions.values import Domain
from jax_na._attention.patterns import slots
from jax_na._attention.patterns.axes import Axis, wraps
from jax_na._transform import automatic
from jax_na._transform.operation import Operands, among

Array = jax.Array

_MOST_SLOTS = 200  # of a window that gets an array with an entry for each


class Traced(NamedTuple):
    """A function of the indices "b", "h", "q0" to "q2" and "k0" to "k2", and of these arrays."""

    result: Node
    arrays: Operands


def domain_of(
    batch: int,
    heads: int,
    grids: Sequence[Sequence[int]],
    mesh_axes: Sequence[tuple[Any, ...]] = (),
) -> Domain:
    """`grids` has the queries' and the keys', as one device holds them."""
    shards = [*map(jax.lax.axis_size, mesh_axes)] or [1] * len(grids[0])
    queries, keys = (
        tuple(_index(f"{side}{a}", n * shards[a]) for a, n in enumerate(grid))
        for side, grid in zip("qk", grids, strict=True)
    )
    own = tuple(grids[0]), tuple(grids[1]), Coordinates(queries, keys)
    return Domain(batch, heads, *own, tuple(mesh_axes))


def _index(name: str, size: int) -> Node:
    return nodes.index(name, None if is_symbolic(size) else size)


def placed(
    traced: Traced, domain: Domain, offsets: Sequence[int | Array] = (), items: Array | None = None
) -> Traced:
    """Returns the same function of the domain's indices. Its queries start at these offsets.

    In a packed row, `items` has the batch item that the function is told for each query.
    """
    arrays, moves = traced.arrays | ({} if items is None else {"items": items}), []
    for a, offset in enumerate(offsets):
        if not isinstance(offset, int):
            arrays[f"offset{a}"] = offset
        moves.append(offset if isinstance(offset, int) else array_input(f"offset{a}", offset))
    of_queries = None if items is None else array_input("items", items)
    return Traced(_placed(traced.result, domain, tuple(moves), of_queries), arrays)


@functools.lru_cache(maxsize=256)
def _placed(
    result: Node, domain: Domain, offsets: tuple[int | Node, ...], items: Node | None
) -> Node:
    item, (queries, keys) = _index(BATCH, domain.batch), domain.coordinates
    own = (item, _index(HEAD, domain.heads), *queries, *keys)
    new = {nodes.index(x.params["name"]): x for x in own}
    if items:
        item = new[nodes.index(BATCH)] = call(operator.getitem, items, queries[0])
    for a, offset in enumerate(offsets):
        if isinstance(offset, int):
            offset = nodes.literal(offset, "int32")
        elif offset.shape:
            offset = call(operator.getitem, offset, item)
        new[nodes.index(f"q{a}")] = call(operator.add, queries[a], offset)
    return simplified(result, new)


def values_of(
    traced: Traced | None, role: Role, domain: Domain, operands: Operands
) -> tuple[Node | None, Operands]:
    """Returns what is left for each pair, and the operands that it reads."""
    if traced is None:
        return None, {}
    parts = split(traced.result, role, domain.coordinates)
    return parts.function, _run(Domain.values, operands, traced.arrays, domain, parts)


def for_band(
    operands: Operands,
    domain: Domain,
    mask: Traced | None,
    score: Traced | None,
    may_add_bias: bool = False,
) -> tuple[Functions, Operands]:
    """Takes functions that are `placed` on a sequence."""
    if is_symbolic(*operands["query"].shape, *domain.keys):
        return for_pairs(operands, domain, mask, score)
    most = max(*domain.queries, *domain.keys)
    relative, score = _peeled(score, lambda x: _is_rpb(x) and x.is_pairwise)
    # A table of the distances would cost the mask more for each pair than an rpb does.
    hides = mask and not score and _is_rpb(mask.result) and not is_cheap(mask.result)
    found = _as_rpb(domain, (range(1 - most, most),), mask if hides else None, relative)
    room = 2 * operands["query"].nbytes
    small, score = _peeled(score, lambda x: may_add_bias and _suits_a_bias(x, domain, room))
    found |= _run(_bias, {}, small.arrays, domain, small.result) if small else {}
    functions, values = for_pairs(operands, domain, None if hides else mask, score)
    roles: dict[Role, Any] = {"mask": hides, "score": relative}
    return functions._replace(in_rpb=tuple(filter(roles.get, roles))), found | values


def for_pairs(
    operands: Operands, domain: Domain, mask: Traced | None, score: Traced | None
) -> tuple[Functions, Operands]:
    """Takes functions that are `placed`, and makes no rpb and no bias of them."""
    of_mask, for_mask = values_of(mask, "mask", domain, operands)
    of_score, for_score = values_of(score, "score", domain, operands)
    return Functions(of_mask, of_score), for_mask | for_score


def classified(mask: Traced, domain: Domain) -> Operands:
    """Returns the operand "blocks" of a mask function that is `placed` on a sequence."""
    return _run(_blocks, {}, mask.arrays, domain, split(mask.result, "mask", domain.coordinates))


def as_window_terms(
    operands: Operands,
    domain: Domain,
    axes: Sequence[Axis],
    mask: Traced | None,
    score: Traced | None,
) -> tuple[Operands, Traced | None, Traced | None]:
    """Returns an "rpb" to add, and a "mask" and a "bias" for the slots. Then what is left of both.

    The queries and the keys must have one grid.
    """
    if score and addends(score.result) is None:
        return {}, mask, score

    def suits_rpb(node: Node) -> bool:
        along = (
            x for x, k in zip(axes, domain.coordinates.keys, strict=True) if k.needs <= node.needs
        )
        is_short = all(x.kernel_size <= 2 * x.length for x in axes)
        return _is_rpb(node) and is_short and not any(map(wraps, along))

    steps = tuple(
        range(x.dilation * (1 - x.kernel_size), x.dilation * x.kernel_size, x.dilation)
        for x in axes
    )
    relative, score = _peeled(score, suits_rpb)
    if mask and not score and suits_rpb(mask.result):
        return _as_rpb(domain, steps, mask, relative), None, None
    found = _as_rpb(domain, steps, None, relative)
    has_slots = operands.keys() & {"slot_mask", "slot_bias"}
    if any(domain.mesh_axes) or not (
        has_slots or math.prod(x.kernel_size for x in axes) <= _MOST_SLOTS
    ):
        return found, mask, score
    added = _peeled(score, lambda _: True)[0]
    lengths = among(operands, ["grid_lengths"])
    for name, own in {"mask": mask, "bias": added}.items():
        found |= (
            _run(_in_slots, operands, own.arrays | lengths, domain, own.result, tuple(axes), name)
            if own
            else {}
        )
    return found, None, None


def _as_rpb(
    domain: Domain, steps: Sequence[range], mask: Traced | None, added: Traced | None
) -> Operands:
    """Takes functions of the distance. The rpb is `-inf` where the mask hides a pair."""
    found = _run(_rpb, {}, added.arrays, domain, added.result, steps) if added else {}
    if not mask:
        return found
    visible = _run(_rpb, {}, mask.arrays, domain, mask.result, steps)["rpb"] > 0
    return {"rpb": jnp.where(visible, found.get("rpb", jnp.float32(0)), -jnp.inf)}


def _peeled(
    score: Traced | None, picks: Callable[[Node], bool]
) -> tuple[Traced | None, Traced | None]:
    """Returns the sum of the picked addends, and the function without them."""
    if not score or (terms := addends(score.result)) is None:
        return None, score
    picked = tuple(x for x in terms if picks(x))
    others = tuple(x for x in terms if x not in picked)
    rest = _sum((nodes.inputs_of(score.result)[SCORE], *others)) if others else None
    return (
        Traced(_sum(picked), score.arrays) if picked else None,
        Traced(rest, score.arrays) if rest else None,
    )


_sum = functools.lru_cache(maxsize=256)(total)


def _is_rpb(node: Node) -> bool:
    return node.is_relative and BATCH not in node.needs


def _suits_a_bias(node: Node, domain: Domain, room: int) -> bool:
    """Whether it reads a table for each pair, and is no larger than that table or than `room`."""
    reads = [x for x in nodes.in_order([node]) if x.op == TAKE and x.is_pairwise]
    if not any(nodes.FLOATS in x.needs for x in reads):
        return False
    sizes = {BATCH: domain.batch, HEAD: domain.heads, "q0": domain.queries[0], "k0": domain.keys[0]}
    entries = math.prod(n for name, n in sizes.items() if name in node.needs)
    tables = (math.prod(x.shape) for x in nodes.inputs_of(node).values() if x.is_float)
    return entries <= max(room // 4, *tables)


def _rpb(domain: Domain, node: Node, differences: Sequence[range], arrays: Operands) -> Operands:
    table = domain.at_differences(node, arrays, differences)[0].astype(jnp.float32)
    return {"rpb": broadcast(table, (domain.heads, *table.shape[1:]))}


def _bias(domain: Domain, node: Node, arrays: Operands) -> Operands:
    is_widened = node.name == "convert_element_type" and node.inputs[0].is_float
    axes: Any = BATCH, HEAD, *domain.coordinates.queries, *domain.coordinates.keys
    return {"bias": domain.on_axes(node.inputs[0] if is_widened else node, arrays, axes)}


def _blocks(domain: Domain, mask: Split, arrays: Operands) -> Operands:
    values = domain.values(mask, arrays)
    return {"blocks": blocks.classify(mask.function, values, *domain.queries, *domain.keys)}


def _in_slots(
    domain: Domain, node: Node, axes: Sequence[Axis], name: str, arrays: Operands
) -> Operands:
    def of_item(lengths: Any) -> list[Array]:
        every = (jnp.arange(x.kernel_size)[:, None] for x in axes)
        return slots.spread([keys for keys, _ in map(slots.key_in_slot, axes, every, lengths)])

    keys = slots.for_each_item(of_item, axes, arrays.get("grid_lengths"))
    at = {
        k: jnp.expand_dims(x.astype(jnp.int32), 1 + len(axes))
        for k, x in zip(domain.coordinates.keys, keys, strict=True)
    }
    order: Any = BATCH, *domain.coordinates.queries, HEAD, *[None] * len(axes)
    return {name: domain.on_axes(node, arrays, order, at)}


def _run(
    function: Callable[..., Operands], operands: Operands, arrays: Operands, *static: Any
) -> Operands:
    """Calls function(*static, arrays). On an explicit mesh, results lie like these operands."""
    own = functools.partial(_jitted, function, static)
    if (mesh := automatic.explicit_mesh(arrays)) is None:
        return own(arrays)  # type: ignore[no-any-return]

    def sharding(name: str, x: Any) -> Any:
        like = operands.get("key" if OWNERS.get(name) == "key" else "query")
        pairs = (
            zip(automatic.axes_of(like), like.shape[:-1], x.shape, strict=False)
            if like is not None
            else ()
        )
        axes = [axis if size == its else None for axis, size, its in pairs]
        return jax.NamedSharding(mesh, jax.P(*axes[: 1 if OWNERS.get(name) == "head" else None]))

    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    shardings = {name: sharding(name, x) for name, x in jax.eval_shape(own, types).items()}
    return dict(automatic.call_on(mesh, own, shardings, arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(function: Callable[..., Operands], static: tuple[Any, ...], arrays: Operands) -> Any:
    return function(*static, arrays)
