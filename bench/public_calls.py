"""Each public function and layer, at a small and a large size that nothing was tuned to."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jax_na
import jax_na.linen
import jax_na.nnx
from bench import floors
from bench.floors import Work
from bench.timer import Call, normal
from bench.workloads import Workload

SIZES = ("small", "large")
Shape = tuple[int, ...]


class Case(NamedTuple):
    shape: Shape  # of the first array
    call: Call
    work: list[Work]


def _copy(*arrays: Any) -> list[Work]:
    """Returns the work of a call that only reads or writes each of these once."""
    return [Work(sum(x.nbytes for x in arrays))]


def _window(rank: int, is_large: bool) -> Workload:
    small, large = {
        1: ((2, (1500,), 3, 48, (17,)), (6, (21000,), 10, 64, (95,))),
        2: ((1, (37, 45), 4, 32, (5, 5)), (20, (72, 88), 5, 64, (9, 9))),
        3: ((1, (6, 18, 22), 2, 64, (3, 5, 5)), (2, (12, 44, 60), 6, 64, (5, 9, 9))),
    }[rank]
    return Workload("", "", *(large if is_large else small))


def neighborhood(rank: int, is_large: bool) -> Case:
    w = _window(rank, is_large)
    return Case(w.shape, Call(w.attend, w.random_arrays()), [floors.neighborhood(w)])


def packed(is_large: bool) -> Case:
    w = _window(2, is_large)
    *vectors, rpb = w.random_arrays()

    def attend(qkv: Any, rpb: Any) -> Any:
        return jax_na.packed_neighborhood_attention(qkv, w.kernel_size, rpb=rpb)

    qkv = jnp.concatenate(vectors, -2)
    return Case(qkv.shape, Call(attend, [qkv, rpb]), [floors.neighborhood(w)])


def unfused(function: Callable[..., Any], is_large: bool) -> Case:
    w = _window(2, is_large)
    first, second, slots = normal(w.shape, w.shape, (*w.shape[:-1], *w.kernel_size))
    given = [first if function is jax_na.neighborhood_logits else slots, second]
    call = Call(functools.partial(function, kernel_size=w.kernel_size), given)
    return Case(given[0].shape, call, _copy(first, second, slots))


def _tokens(is_large: bool) -> Shape:
    return (3, 5000, 20, 128) if is_large else (2, 333, 6, 80)


def merge(is_large: bool) -> Case:
    shape = _tokens(is_large)
    outputs, lses = normal(shape, shape), normal(shape[:-1], shape[:-1], dtype=jnp.float32)
    call = Call(lambda *x: jax_na.merge_attentions(*x)[0], [outputs, lses])
    return Case(shape, call, _copy(*outputs, outputs[0], *lses))


def rope(is_large: bool) -> Case:
    shape = _tokens(is_large)
    (x,), angles = normal(shape), jax_na.axial_angles(shape[1:2], shape[-1] // 2)
    halves = functools.partial(jax_na.rope, interleaved=False)
    return Case(shape, Call(halves, [x], [angles]), _copy(x, x))


def on_an_image(function: Callable[..., Any], is_large: bool) -> Case:
    (x,) = normal(_window(2, is_large).shape)
    return Case(x.shape, Call(function, [x]), _copy(x, x))


def causal(is_large: bool) -> Case:
    shape = _tokens(is_large)
    attend = functools.partial(jax_na.dot_product_attention, is_causal=True)
    return Case(shape, Call(attend, normal(*[shape] * 3)), [floors.attention(shape, shape[1] / 2)])


def masked(is_large: bool) -> Case:
    """Each query sees the earlier keys of its own chunk and of the chunk before."""
    shape = _tokens(is_large)
    chunk = shape[1] // 5

    def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & (q // chunk - k // chunk < 2)

    attend = functools.partial(jax_na.dot_product_attention, mask_mod=mask_mod)
    keys = mask_mod(0, 0, *np.ogrid[: shape[1], : shape[1]]).sum(1).mean()
    return Case(shape, Call(attend, normal(*[shape] * 3)), [floors.attention(shape, keys)])


def block_sparse(is_large: bool) -> Case:
    shape, listed = ((1, 19200, 10, 128), 24) if is_large else ((2, 1280, 4, 64), 3)
    draws = np.random.default_rng(0).random((shape[0], shape[2], *[shape[1] // 128] * 2))
    lists = jnp.asarray(draws.argsort()[..., :listed], jnp.int32)
    attend = functools.partial(jax_na.block_sparse_attention, block_size=128)
    call = Call(attend, normal(*[shape] * 3), [lists])
    return Case(shape, call, [floors.attention(shape, 128 * listed)])


def indexed(is_large: bool) -> Case:
    shape, count = ((4, 30000, 6, 48), 24) if is_large else ((1, 2000, 3, 32), 12)
    steps = np.random.default_rng(0).integers(-50, 50, (*shape[:2], count))
    lists = jnp.asarray((np.arange(shape[1])[:, None] + steps) % shape[1], jnp.int32)
    call = Call(jax_na.indexed_attention, normal(*[shape] * 3), [lists])
    return Case(shape, call, [floors.attention(shape, count)])


def _pages(is_large: bool) -> tuple[list[Any], list[Any], np.ndarray]:
    """Returns a query and two pools; the page table and the lengths; and those on the host."""
    sequences, longest, heads, kv_heads = (80, 4000, 24, 6) if is_large else (3, 700, 12, 2)
    lengths = np.random.default_rng(0).integers(longest // 4, longest, sequences, np.int32)
    table = np.random.default_rng(0).permutation(sequences * (longest // 32 + 1)).astype(np.int32)
    arrays = normal((sequences, 1, heads, 128), *[(len(table), 32, kv_heads, 128)] * 2)
    return arrays, [jnp.asarray(table.reshape(sequences, -1)), jnp.asarray(lengths)], lengths


def paged(is_large: bool) -> Case:
    arrays, where, lengths = _pages(is_large)
    cached = 2 * int(lengths.sum()) * arrays[1][0, 0].nbytes
    return Case(arrays[0].shape, Call(jax_na.paged_attention, (), arrays + where), [Work(cached)])


def write_pages(is_large: bool) -> Case:
    (_, pool, _), where, lengths = _pages(is_large)
    (tokens,) = normal((len(lengths), 160, *pool.shape[2:]))
    call = Call(jax_na.write_pages, (), [pool, tokens, *where])
    return Case(tokens.shape, call, _copy(tokens, tokens))


def _pairs(is_large: bool) -> Shape:
    return (1, 560, 560, 4, 32) if is_large else (1, 90, 90, 4, 32)


def triangle(is_large: bool) -> Case:
    shape = _pairs(is_large)
    arrays = normal(*[shape] * 3, (1, 1, 4, *shape[1:3]))
    call = Call(jax_na.triangle_attention, arrays, [jnp.ones(shape[:3], bool)])
    return Case(shape, call, [floors.attention(shape, shape[1])])


def _sequences(is_large: bool, is_step: bool) -> Shape:
    leading = ((160,), (5,)) if is_step else ((3, 7000), (2, 450))
    return (*leading[not is_large], 24 if is_large else 6, 128)


def _delta_work(shape: Shape, is_step: bool) -> Work:
    """A step reads and writes its float32 states. A token has three products with the state."""
    states = 2 * 4 * math.prod(shape) * shape[-1] * is_step
    return Work(4 * 2 * math.prod(shape) + states, 6 * math.prod(shape) * shape[-1], 3)


def delta_rule(is_step: bool, is_large: bool) -> Case:
    shape = _sequences(is_large, is_step)
    g, beta = normal(shape[:-1], shape[:-1], dtype=jnp.float32)
    arrays = [*normal(*[shape] * 3), -jnp.abs(g) / 16, jax.nn.sigmoid(beta)]
    call = Call(lambda *x: jax_na.gated_delta_rule(*x, qk_l2norm=True)[0], arrays)
    if is_step:
        pool = jnp.zeros((*shape, shape[-1]))
        step = functools.partial(jax_na.gated_delta_rule_step, qk_l2norm=True)
        call = Call(step, (), [*arrays, pool, jnp.arange(len(pool))])
    return Case(shape, call, [_delta_work(shape, is_step)])


def convolution(is_step: bool, is_large: bool) -> Case:
    *leading, heads, dim = _sequences(is_large, is_step)
    channels = 3 * heads * dim
    x, weight, pool = normal((*leading, channels), (channels, 4), (leading[0], 3, channels))
    if is_step:
        step = functools.partial(jax_na.causal_conv1d_step, activation="silu")
        call = Call(step, (), [x, weight, pool, jnp.arange(len(x))])
        return Case(x.shape, call, _copy(x, x, pool, pool))
    call = Call(lambda *x: jax_na.causal_conv1d(*x, activation="silu")[0], [x, weight])
    return Case(x.shape, call, _copy(x, x))


def _layer(layer: Any, shape: Shape, *others: Any, method: str = "__call__", **named: Any) -> Call:
    """Returns the call of an nnx or linen layer. Only `__call__` trains."""
    (x,) = normal(shape)
    if isinstance(layer, nnx.Module):
        graph, state = nnx.split(layer)
    else:
        graph, state = None, jax.jit(layer.init)(jax.random.key(0), x)

    def apply(state: Any, *arrays: Any) -> Any:
        if graph is None:
            return layer.apply(state, *arrays, method=method, **named)
        return getattr(nnx.merge(graph, state), method)(*arrays, **named)

    if method == "__call__":
        return Call(apply, [state, x], others)
    return Call(apply, (), [state, x[:, 0] if method == "decode" else x, *others])


def _made(name: str, kind: str, features: int, **options: Any) -> Any:
    options |= {"dtype": jnp.bfloat16}
    if kind == "linen":
        return getattr(jax_na.linen, name)(**options)
    return getattr(jax_na.nnx, name)(in_features=features, rngs=nnx.Rngs(0), **options)


def _projections(shape: Shape, count: int) -> list[Work]:
    """Returns the work of a projection to so many arrays as wide as the input, and of one back."""
    tokens, features = math.prod(shape[:-1]), shape[-1]
    return [floors.projection(tokens, features, n * features) for n in (count, 1)]


def _features(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-2] * shape[-1])


def neighborhood_layer(kind: str, is_large: bool) -> Case:
    w = _window(2, is_large)
    shape, options = _features(w.shape), {"num_heads": w.heads, "kernel_size": w.kernel_size}
    call = _layer(_made("NeighborhoodAttention", kind, shape[-1], **options), shape)
    return Case(shape, call, [floors.neighborhood(w), *_projections(shape, 3)])


def dense_layer(kind: str, is_large: bool) -> Case:
    shape = _features(vectors := _tokens(is_large))
    options: Any = {"num_heads": vectors[2], "dtype": jnp.bfloat16, "decode": False}
    if kind == "nnx":
        options |= {"attention_fn": jax_na.nnx.attention_fn, "rngs": nnx.Rngs(0)}
        call = _layer(
            nnx.MultiHeadAttention(in_features=shape[-1], **options), shape, is_causal=True
        )
    else:
        attend = functools.partial(jax_na.linen.attention_fn, is_causal=True)
        call = _layer(linen.MultiHeadDotProductAttention(attention_fn=attend, **options), shape)
    return Case(shape, call, [floors.attention(vectors, shape[1] / 2), *_projections(shape, 3)])


def triangle_layer(kind: str, is_large: bool) -> Case:
    shape = _features(vectors := _pairs(is_large))
    layer = _made("TriangleAttention", kind, shape[-1], num_heads=4, node="ending")
    work = [floors.attention(vectors, shape[1]), *_projections(shape, 4)]
    return Case(shape, _layer(layer, shape, jnp.ones(shape[:3], bool)), work)


def delta_layer(method: str, kind: str, is_large: bool) -> Case:
    vectors = _sequences(is_large, method == "decode")
    batch, heads, features = vectors[0], vectors[-2], _features(vectors)[-1]
    shape = batch, math.prod(vectors[1:-2]), features
    layer = _made("GatedDeltaNet", kind, features, num_key_heads=heads, num_value_heads=heads)
    others: list[Any] = []
    if method != "__call__":
        states = (
            jnp.zeros((batch, 3, 3 * features), jnp.bfloat16),
            jnp.zeros((batch, heads, 128, 128)),
        )
        others = [jax_na.GatedDeltaCache(*states), jnp.arange(batch)]
    convolved = Work(2 * 2 * 3 * math.prod(shape))
    work = [_delta_work(vectors, method == "decode"), convolved, *_projections(shape, 4)]
    return Case(shape, _layer(layer, shape, *others, method=method), work)


def _layers() -> Iterator[tuple[str, Callable[[bool], Case]]]:
    makers: dict[str, Callable[..., Case]] = {
        "NeighborhoodAttention": neighborhood_layer,
        "attention_fn": dense_layer,
        "TriangleAttention": triangle_layer,
        "GatedDeltaNet": functools.partial(delta_layer, "__call__"),
        "GatedDeltaNet.prefill": functools.partial(delta_layer, "prefill"),
        "GatedDeltaNet.decode": functools.partial(delta_layer, "decode"),
    }
    for name, make in makers.items():
        yield from (
            (f"`{kind}.{name}`", functools.partial(make, kind)) for kind in ("nnx", "linen")
        )


# Each takes whether the size is the large one.
FUNCTIONS: dict[str, Callable[[bool], Case]] = {
    **{f"`na{rank}d`": functools.partial(neighborhood, rank) for rank in (1, 2, 3)},
    "`packed_neighborhood_attention`": packed,
    "`neighborhood_logits`": functools.partial(unfused, jax_na.neighborhood_logits),
    "`neighborhood_apply`": functools.partial(unfused, jax_na.neighborhood_apply),
    "`merge_attentions`": merge,
    "`rope`": rope,
    "`axial_rope`": functools.partial(on_an_image, jax_na.axial_rope),
    "`indexed_attention`": indexed,
    "`dot_product_attention`, causal": causal,
    "`dot_product_attention`, a `mask_mod`": masked,
    "`block_sparse_attention`": block_sparse,
    "`paged_attention`": paged,
    "`write_pages`": write_pages,
    "`triangle_attention`": triangle,
    "`gated_delta_rule`": functools.partial(delta_rule, False),
    "`gated_delta_rule_step`": functools.partial(delta_rule, True),
    "`causal_conv1d`": functools.partial(convolution, False),
    "`causal_conv1d_step`": functools.partial(convolution, True),
    "`l2norm`": functools.partial(on_an_image, jax_na.l2norm),
}
LAYERS = dict(_layers())
