"""Times each kind of call on a CPU, beside its plain form and, if it is installed, PyTorch."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_na
import jax_na.nnx
from bench import cpu, irregular, report, timer
from bench.jobs import Job, job

Shape = tuple[int, ...]
Row = dict[str, float]
Function = Callable[..., Any]

TITLE, FIGURES = "Other calls on a CPU", cpu.FIGURES

# For each call: its shape and its kind.
BESIDE_PYTORCH: list[tuple[Shape, str]] = [
    ((1, 2048, 8, 64), "dense"),
    ((1, 2048, 8, 64), "causal"),
    ((8, 512, 12, 64), "key mask"),
    ((8, 512, 12, 64), "bias"),
    ((192, 192, 4, 32), "triangle"),
]
_SECONDS = 0.08  # for each figure of the second table


def normal(*shapes: Shape, dtype: Any = "float32") -> list[jax.Array]:
    draw = np.random.default_rng(0).standard_normal
    return [jnp.array(draw(shape, np.float32).astype(dtype)) for shape in shapes]


def beside_pytorch(shape: Shape, kind: str) -> Row:
    import torch

    biases = [(1, shape[2], shape[1], shape[1])] * (kind in ("bias", "triangle"))
    d_out, *arrays = normal(*[shape] * 4, *biases)
    mask = np.random.default_rng(0).random(shape[:2]) > 0.1

    def own(*x: Any) -> Any:
        if kind == "triangle":
            return jax_na.triangle_attention(*(a[None] for a in (*x, mask)))[0]
        key_mask = mask if kind == "key mask" else None
        return jax_na.dot_product_attention(*x, is_causal=kind == "causal", key_mask=key_mask)

    heads_first = [*(np.swapaxes(x, 1, 2) for x in (d_out, *arrays[:3])), *arrays[3:]]
    cotangent, *tensors = (
        torch.tensor(np.ascontiguousarray(x), requires_grad=True) for x in heads_first
    )
    visible = torch.tensor(mask)[:, None, None]

    def peer() -> Any:
        term = visible if kind == "key mask" else tensors[3] if biases else None
        term = tensors[3].masked_fill(~visible, -1e9) if kind == "triangle" else term
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*tensors[:3], term, is_causal=kind == "causal")

    row = {
        "forward": timer.wall_time(jax.jit(own), *arrays),
        "training": timer.wall_time(jax.jit(timer.training_step(own)), d_out, arrays),
        "peer_training": timer.wall_time(lambda: torch.autograd.grad(peer(), tensors, cotangent)),
    }
    tensors = [x.detach() for x in tensors]  # which lets a bias take PyTorch's fused kernel
    return row | {"peer_forward": timer.wall_time(peer)}


def on_xla(function: Function) -> Function:
    def run(*arrays: Any) -> Any:
        with jax_na.use_implementation("xla"):
            return function(*arrays)

    return run


def dense_calls(n: int) -> Iterator[tuple[str, Function, Function, list[Any]]]:
    """`n` scales the sizes. Each call comes with its peer and its arrays."""
    calls: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
        "dense": ((2, 50 * n, 3, 48), (2, 50 * n, 3, 48), {}),
        "dense, 7 tokens": ((9 * n * n, 7, 4, 32), (9 * n * n, 7, 4, 32), {}),
        "causal, shared heads": ((1, 45 * n, 8, 96), (1, 45 * n, 2, 96), {"is_causal": True}),
        f"{150 * n} keys": ((3, 1, 6, 128), (3, 150 * n, 6, 128), {}),
        "dense, 2 tokens": ((30 * n, 2, 2, 4), (30 * n, 2, 2, 4), {}),
        "three keys": ((2, 200 * n, 4, 40), (2, 3, 4, 40), {}),
    }
    for name, (query, key, options) in calls.items():
        both = (functools.partial(x.dot_product_attention, **options) for x in (jax_na, jax.nn))
        yield name, next(both), next(both), normal(query, key, key)


def other_calls(n: int) -> Iterator[tuple[str, Function, list[Any]]]:
    """Each has the route "xla" as its peer."""
    rng, image, line = np.random.default_rng(0), (2, 5 * n, 7 * n, 3, 24), (1, 96 * n, 4, 48)
    images, lines, pool = normal(*[image] * 3), normal(*[line] * 3), (18 * n, 16, 2, 64)
    sizes = jnp.array([image[1:3], [3 * n, 4 * n]])
    blocks = jnp.array(rng.integers(0, 3 * n, (1, 4, 3 * n, 2)))
    table = jnp.array(rng.permutation(pool[0]).reshape(3, -1)), jnp.array([96 * n, 7, 50 * n])
    window = functools.partial(jax_na.na2d, kernel_size=5)

    def with_text(*x: Any) -> Any:
        return window(*x, additional_keys=x[1][:, 0, :4], additional_values=x[2][:, 0, :4])

    def unfused(query: Any, key: Any, value: Any) -> Any:
        return jax_na.neighborhood_apply(jax_na.neighborhood_logits(query, key, 5), value, 5)

    paged = functools.partial(jax_na.paged_attention, page_table=table[0], lengths=table[1])
    sparse = functools.partial(jax_na.block_sparse_attention, block_indices=blocks, block_size=32)

    yield "`na2d`, additional keys", with_text, images
    yield "`na2d`, `grid_lengths`", functools.partial(window, grid_lengths=sizes), images
    yield "logits and apply", unfused, images
    yield "block-sparse", sparse, lines
    yield f"paged, {pool[0]} pages", paged, normal((3, 1, 8, 64), pool, pool)
    pairs = (1, 6 * n, 6 * n, 2, 16)
    yield "triangle", jax_na.triangle_attention, normal(*[pairs] * 3, (1, 1, 2, 6 * n, 6 * n))
    layer = jax_na.nnx.NeighborhoodAttention(3, 72, (5, 5), rngs=nnx.Rngs(0))
    yield "`NeighborhoodAttention`", layer.__call__, normal((*image[:3], 72))
    of_pairs = jax_na.nnx.TriangleAttention(2, 32, rngs=nnx.Rngs(0))
    yield "`TriangleAttention`", of_pairs.__call__, normal((*pairs[:3], 32))


def beside_a_peer(own: Function, peer: Function, arrays: list[Any], trains: bool) -> Row:
    row, time = {}, functools.partial(timer.wall_time, seconds=_SECONDS)
    for prefix, function in ("", own), ("peer_", peer):
        row[f"{prefix}eager"] = time(function, *arrays)
        row[f"{prefix}forward"] = time(compiled := jax.jit(function), *arrays)
        if trains:
            step = jax.jit(timer.training_step(function))
            row[f"{prefix}training"] = time(step, compiled(*arrays), arrays)
    return row


def survey() -> dict[str, Row]:
    rows = {}
    for n in 1, 16:
        calls = [*dense_calls(n), *((name, f, on_xla(f), x) for name, f, x in other_calls(n))]
        lists = [jnp.array(np.random.default_rng(0).integers(0, 200 * n, (2, 200 * n, 12)))]
        both = (
            functools.partial(f, neighbors=lists[0])
            for f in (jax_na.indexed_attention, irregular.gathered)
        )
        calls.append(("indexed", next(both), next(both), normal(*[(2, 200 * n, 3, 40)] * 3)))
        for name, own, peer, arrays in calls:
            shape = ",".join(map(str, arrays[0].shape))
            rows[f"{name}, [{shape}]"] = beside_a_peer(own, peer, arrays, "paged" not in name)
    return rows


def tables(rows: dict[str, dict[str, Row]]) -> str:
    def table(title: str, own: dict[str, Row], *parts: str) -> str:
        def cells(row: Row, part: str) -> str:
            if part not in row:
                return "|"
            return f"{row[part]:.3g} | {row[f'peer_{part}'] / row[part]:.2f}x"

        header = " | ".join(["Call", *(f"{part.capitalize()} | Speed-up" for part in parts)])
        return report.table(
            title, header, [[n, *(cells(x, p) for p in parts)] for n, x in own.items()]
        )

    found = [
        table(title, own, *["eager"] * (title.startswith("Beside the")), *timer.PASSES)
        for title, own in rows.items()
    ]
    note = (
        "The plain form of a dense call is `jax.nn.dot_product_attention`, that of an indexed call "
        'is a gather, and that of any other is the route `"xla"`. Eager is forward, without `jit`.'
    )
    return "\n\n".join([note, *found])


def jobs() -> Iterator[Job]:
    if importlib.util.find_spec("torch"):
        title = f"Beside PyTorch {importlib.metadata.version('torch')}"
        for shape, kind in BESIDE_PYTORCH:
            yield job((title, f"{kind}, {list(shape)}"), beside_pytorch, shape, kind, process="cpu")
    yield job("Beside the plain form", survey, process="cpu")
