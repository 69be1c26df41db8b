"""Times neighborhoods that are no full grid, each beside the call that it should resemble."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import spatial

import jax_na
import jax_na.nnx
from bench import report, timer
from bench.jobs import Job, job
from bench.timer import Times, normal

Shape = tuple[int, ...]
Pair = tuple[Times, Times]

TITLE = "Mixed sizes, lists and shared biases"


def mixed_sizes(shape: Shape, window: Shape, has_rpb: bool) -> Pair:
    grid = np.array(shape[1:-2])
    lengths = np.random.default_rng(0).integers(grid // 2, grid + 1, (shape[0], len(grid)))
    arrays = normal(*[shape] * 3, *[(shape[-2], *(2 * n - 1 for n in window))] * has_rpb)

    def attend(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        options = {"rpb": rest[0] if has_rpb else None, "grid_lengths": rest[-1]}
        return jax_na.neighborhood_attention(query, key, value, window, **options)

    own = timer.both_passes(attend, arrays, [jnp.asarray(lengths, jnp.int32)])
    return own, timer.both_passes(attend, arrays, [None])


def gathered(query: Any, key: Any, value: Any, neighbors: Any) -> Any:
    key, value = (jax.vmap(lambda x, at: x[at])(x, neighbors) for x in (key, value))
    logits = jnp.einsum("bqhd,bqnhd->bqhn", query, key, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5)
    return jnp.einsum("bqhn,bqnhd->bqhd", weights.astype(value.dtype), value)


def points(shape: Shape, count: int) -> Pair:
    batch, tokens = shape[:2]
    steps = np.random.default_rng(0).normal(0, 2 * count, (batch, tokens, count)).astype(np.int32)
    given = normal(*[shape] * 3), [jnp.asarray((np.arange(tokens)[:, None] + steps) % tokens)]
    return timer.both_passes(jax_na.indexed_attention, *given), timer.both_passes(gathered, *given)


def mesh(shape: Shape, count: int) -> Pair:
    steps = np.arange(shape[1]) + 0.5
    height, turn = 1 - 2 * steps / shape[1], np.pi * (1 + 5**0.5) * steps
    radius = np.sqrt(1 - height**2)
    nodes = np.stack([radius * np.cos(turn), radius * np.sin(turn), height], 1)
    nodes = nodes[jax_na.locality_order(nodes)]
    nearest = spatial.KDTree(nodes).query(nodes, count, workers=-1)[1][None].astype(np.int32)
    own = functools.partial(jax_na.indexed_attention, neighbors=nearest)
    line = functools.partial(jax_na.na1d, kernel_size=count)
    arrays = normal(*[shape] * 3)
    return timer.both_passes(own, arrays), timer.both_passes(line, arrays)


def shared_bias(shape: Shape, window: Shape, stride: int) -> Pair:
    *vectors, bias = normal(*[shape] * 3, (1, *shape[1:-1], *window))

    def attend(query: Any, key: Any, value: Any, bias: Any = None) -> Any:
        return jax_na.neighborhood_attention(query, key, value, window, stride, bias=bias)

    return timer.both_passes(attend, [*vectors, bias]), timer.both_passes(attend, vectors)


def layer(shape: Shape, heads: int) -> Pair:
    def measure(angles: Any, **options: Any) -> Times:
        options |= {"use_rpb": False, "dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        graph, state = nnx.split(jax_na.nnx.NeighborhoodAttention(heads, shape[-1], 7, **options))

        def apply(state: Any, x: Any, angles: Any) -> Any:
            return nnx.merge(graph, state)(x, angles=angles)

        return timer.both_passes(apply, [state, *normal(shape)], [angles])

    angles = jax_na.axial_angles(shape[1:-1], shape[-1] // heads // 4)
    return measure(angles, normalize_qk=True), measure(None)


# For each table: its title, the function that times a pair of calls, and the arguments of its rows.
GROUPS: dict[str, tuple[Callable[..., Pair], dict[str, Any]]] = {
    "Traced `grid_lengths` from half of each side to all of it, beside the full call": (
        mixed_sizes,
        {
            "[64,96,96,2,32], window 7, an rpb": ((64, 96, 96, 2, 32), (7, 7), True),
            "[12,200,150,4,64], window 9": ((12, 200, 150, 4, 64), (9, 9), False),
            "[16,6000,8,64], window 33, an rpb": ((16, 6000, 8, 64), (33,), True),
            "[6,80,112,12,128], window 32": ((6, 80, 112, 12, 128), (32, 32), False),
        },
    ),
    "`indexed_attention` with traced lists of near tokens, beside a gather in `jnp`": (
        points,
        {
            "[2,65536,4,32], 32 neighbors": ((2, 65536, 4, 32), 32),
            "[8,5000,6,64], 20 neighbors": ((8, 5000, 6, 64), 20),
        },
    ),
    "`indexed_attention` with the nearest points on a sphere, beside a 1D window of as many keys": (
        mesh,
        {
            "[1,40962,4,128], 811 neighbors": ((1, 40962, 4, 128), 811),
            "[2,10242,8,64], 200 neighbors": ((2, 10242, 8, 64), 200),
        },
    ),
    "A learned `bias` that the batch shares, beside the call without": (
        shared_bias,
        {
            "[48,9216,4,32], window 128, stride 32": ((48, 9216, 4, 32), (128,), 32),
            "[40,48,60,3,64], window 7": ((40, 48, 60, 3, 64), (7, 7), 1),
        },
    ),
    "The layer with `normalize_qk` and `angles`, beside the plain layer": (
        layer,
        {
            "[32,64,64,384], 6 heads": ((32, 64, 64, 384), 6),
            "[5,90,70,256], 8 heads": ((5, 90, 70, 256), 8),
        },
    ),
}


def measure(function: Callable[..., Pair], arguments: Any) -> dict[str, Times]:
    return dict(zip(("own", "other"), function(*arguments), strict=True))


def jobs() -> Iterator[Job]:
    for title, (function, calls) in GROUPS.items():
        yield from (job((title, name), measure, function, x) for name, x in calls.items())


def tables(rows: dict[str, Any]) -> str:
    def cells(own: Times, other: Times) -> list[str]:
        ratio = {part: own[part] / other[part] for part in timer.PASSES}
        return [report.cell(x) for x in (own, other, ratio)]

    return "\n\n".join(
        report.table(
            title, "Call | Time | Beside it | Ratio", [[n, *cells(**x)] for n, x in pairs.items()]
        )
        for title, pairs in rows.items()
    )
