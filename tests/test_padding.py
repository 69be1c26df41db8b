"""What lengths, masks, offsets or slots mark as padding may hold anything, and changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na
import jax_na.nnx
from jax_na._attention.machine import force_kernel

LENGTHS = np.int32([70, 33])
USED = np.arange(80)[None] < LENGTHS[:, None]  # [batch, tokens]
OFFSETS, IN_A_DOCUMENT = [0, 5, 70], USED[:1]
SLOTS = np.int32([2, -1, 0, 9])
IS_LIVE = (SLOTS >= 0) & (SLOTS < 3)
TOKENS = (2, 80, 2, 32)

# Each gives a function, and for each of its inputs a shape and which leading entries are in use.


def dense_lengths(route):
    def attend(*x):
        lengths = {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}
        return jax_na.dot_product_attention(*x, **lengths, implementation=route)

    pairs = USED[:, None, :, None] & USED[:, None, None]
    return attend, [(TOKENS, USED)] * 3 + [((2, 2, 80, 80), pairs)]


def dense_key_lengths(route):
    def attend(*x):
        return jax_na.dot_product_attention(*x, key_value_seq_lengths=LENGTHS, implementation=route)

    return attend, [(TOKENS, True), (TOKENS, USED), (TOKENS, USED)]


def dense_mask(route):
    pairs = USED[:, None, :, None] & USED[:, None, None]

    def attend(q, k, v, bias, scale):
        return jax_na.dot_product_attention(
            q, k, v, bias, pairs, scale=scale / 8, implementation=route
        )

    return attend, [(TOKENS, USED)] * 3 + [((2, 2, 80, 80), pairs), ((), True)]


def dense_local(route):
    def attend(*x):
        options = {"local_window_size": 4, "mask": USED[:, None, None], "implementation": route}
        return jax_na.dot_product_attention(*x, **options)

    return attend, [(TOKENS, True), (TOKENS, USED), (TOKENS, USED)]


def dense_key_mask(route):
    """One item has no key at all, and the bias is shared."""
    keys = USED & np.array([[True], [False]])

    def attend(q, k, v, bias, sinks):
        options = {"sinks": sinks, "implementation": route}
        return jax_na.dot_product_attention(q, k, v, bias, keys[:, None, None], **options)

    bias = (1, 2, 80, 80), keys[0].reshape(1, 1, 1, 80)
    return attend, [(TOKENS, keys.any(1)), (TOKENS, keys), (TOKENS, keys), bias, ((2,), True)]


def neighborhood(route, kernel="patch", size=7):
    def attend(q, k, v, rpb, scale):
        with force_kernel(kernel):
            options = {"key_mask": USED, "rpb": rpb, "implementation": route}
            return jax_na.na1d(q, k, v, size, scale=scale / 8, **options)

    shared = [((2, 2 * size - 1), True), ((), True)]
    return attend, [(TOKENS, True), (TOKENS, USED), (TOKENS, USED), *shared]


def flash(route):
    return neighborhood(route, "flash", 41)


def additional(route, kernel="patch"):
    def attend(q, k, v, keys, values):
        with force_kernel(kernel):
            text = {"additional_keys": keys, "additional_values": values}
            return jax_na.na1d(q, k, v, 7, **text, additional_key_mask=USED, implementation=route)

    return attend, [(TOKENS, True)] * 3 + [(TOKENS, USED)] * 2


def flash_additional(route):
    return additional(route, "flash")


def slot_mask(route):
    mask = np.broadcast_to(np.arange(5) != 1, (2, 80, 2, 5))

    def attend(q, k, v, bias):
        return jax_na.na1d(q, k, v, 5, mask=mask, bias=bias, implementation=route)

    return attend, [(TOKENS, True)] * 3 + [(mask.shape, mask)]


def triangle(route):
    mask, shape = USED[None], (1, *TOKENS)

    def attend(*x):
        return jax_na.triangle_attention(*x, mask, implementation=route)

    bias = (1, 1, 2, 80, 80), USED[0].reshape(1, 1, 1, 1, 80)
    return attend, [(shape, True), (shape, mask), (shape, mask), bias]


def gates(g, beta):
    return g / 64 - 0.1, beta / 16 + 0.5


def rule(route, batch_invariant=False):
    def run(q, k, v, g, beta, scale):
        options = {"qk_l2norm": True, "batch_invariant": batch_invariant, "implementation": route}
        return jax_na.gated_delta_rule(
            q, k, v, *gates(g, beta), scale=scale, cu_seqlens=OFFSETS, **options
        )

    vector, gate = ((1, 80, 2, 32), IN_A_DOCUMENT), ((1, 80, 2), IN_A_DOCUMENT)
    return run, [vector, vector, vector, gate, gate, ((), True)]


def rule_in_order(route):
    return rule(route, True)


def rule_step(route):
    def run(q, k, v, g, beta, pool):
        options = {"has_initial_state": SLOTS != 2, "qk_l2norm": True, "implementation": route}
        given = q, k, v, *gates(g, beta), pool.astype("float32"), SLOTS
        return jax_na.gated_delta_rule_step(*given, **options)

    vector, gate = ((4, 2, 32), IS_LIVE), ((4, 2), IS_LIVE)
    return run, [vector, vector, vector, gate, gate, ((3, 2, 32, 32), np.arange(3) != 2)]


def convolution(route):
    def run(x, weight, bias):
        with jax_na.use_implementation(route):
            return jax_na.causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=OFFSETS)

    return run, [((1, 80, 16), IN_A_DOCUMENT), ((16, 4), True), ((16,), True)]


def convolution_step(route):
    def run(x, weight, pool):
        with jax_na.use_implementation(route):
            options = {"activation": "silu", "has_initial_state": SLOTS != 2}
            return jax_na.causal_conv1d_step(x, weight, pool, SLOTS, **options)

    return run, [((4, 16), IS_LIVE), ((16, 4), True), ((3, 3, 16), np.arange(3) != 2)]


def of_layer(make, call, shape, used):
    """The parameters are multiplied by an input, whose gradient sums all of theirs."""

    def build(route):
        def run(x, factor):
            graph, params = nnx.split(make(dtype=x.dtype, implementation=route, rngs=nnx.Rngs(0)))
            params = jax.tree.map(lambda p: p * (1 + factor.astype(p.dtype) / 8), params)
            return call(nnx.merge(graph, params), x)

        return run, [(shape, used), ((), True)]

    return build


def delta_net(**options):
    return jax_na.nnx.GatedDeltaNet(16, 1, 2, 16, 16, **options)


LAYERS = {
    "packed_layer": of_layer(
        delta_net, lambda layer, x: layer(x, cu_seqlens=OFFSETS), (1, 80, 16), IN_A_DOCUMENT
    ),
    "prefill": of_layer(
        delta_net,
        lambda layer, x: layer.prefill(x, layer.init_cache(3), SLOTS),
        (4, 9, 16),
        IS_LIVE,
    ),
    "decode": of_layer(
        delta_net, lambda layer, x: layer.decode(x, layer.init_cache(3), SLOTS), (4, 16), IS_LIVE
    ),
    "neighborhood_layer": of_layer(
        lambda **options: jax_na.nnx.NeighborhoodAttention(2, 16, (5,), **options),
        lambda layer, x: layer(x, key_mask=USED),
        (2, 80, 16),
        USED,
    ),
    "context": of_layer(
        lambda **options: jax_na.nnx.NeighborhoodAttention(
            2, 16, (5,), normalize_qk=True, **options
        ),
        lambda layer, x: layer(x[:, :9], context=x, context_mask=USED),
        (2, 80, 16),
        USED,
    ),
    "triangle_layer": of_layer(
        lambda **options: jax_na.nnx.TriangleAttention(2, 16, **options),
        lambda layer, x: layer(x, np.outer(*[np.arange(9) < 7] * 2)),
        (9, 9, 16),
        np.outer(*[np.arange(9) < 7] * 2),
    ),
}
FUNCTIONS = {f.__name__: f for f in (dense_lengths, dense_key_lengths, dense_mask, dense_local)}
FUNCTIONS |= {
    f.__name__: f for f in (neighborhood, flash, slot_mask, triangle, rule, rule_in_order)
}
FUNCTIONS |= {f.__name__: f for f in (additional, flash_additional, dense_key_mask)}
FUNCTIONS |= {f.__name__: f for f in (rule_step, convolution, convolution_step)} | LAYERS

ON_CUDNN = ["dense_lengths", "dense_key_lengths", "dense_mask", "dense_local", "triangle"]
ON_THE_CPU = ["neighborhood", "additional", "slot_mask", "neighborhood_layer", "context"]
ON_THE_CPU += ["dense_lengths", "dense_mask", "dense_key_mask", "triangle", "triangle_layer"]
ON_SM80 = ["dense_lengths", "dense_mask", "dense_local", "dense_key_mask", "triangle"]


@pytest.mark.parametrize(
    ("name", "route", "dtype"),
    [
        *((name, "xla", "float32") for name in FUNCTIONS if "flash" not in name),
        *(pytest.param(name, "fused", "float32", marks=pytest.mark.cpu) for name in ON_THE_CPU),
        *(
            pytest.param(name, route, dtype, marks=pytest.mark.gpu)
            for route, names in (("cudnn", ON_CUDNN), ("fused", FUNCTIONS))
            for name in names
            for dtype in ("bfloat16", "float16")
        ),
        *(
            pytest.param(
                name,
                "fused",
                "bfloat16",
                marks=[pytest.mark.gpu, pytest.mark.sm80],
                id=f"{name}-sm80",
            )
            for name in ON_SM80
        ),
    ],
)
def test_padding_changes_no_output_or_gradient(name, route, dtype):
    function, inputs = FUNCTIONS[name](route)

    @jax.jit
    def run(*x):
        out, pull_back = jax.vjp(function, *x)
        return out, pull_back(jax.tree.map(jnp.cos, out))

    def filled_with(fill):
        rng, arrays = np.random.default_rng(0), []
        for shape, used in inputs:
            used = np.reshape(used, np.shape(used) + (1,) * (len(shape) - np.ndim(used)))
            arrays.append(np.where(used, rng.standard_normal(shape), fill).astype(jnp.dtype(dtype)))
        return [np.float32(x) for x in jax.tree.leaves(run(*arrays))]

    share = {"cudnn": 0.01, "xla": 2e-6}.get(route, 0)  # on a GPU these add in no fixed order
    expected = filled_with(0)
    assert expected[0].any() and expected[-1].any()
    for fill in (np.nan, np.inf, -np.inf):
        for n, (got, want) in enumerate(zip(filled_with(fill), expected, strict=True)):
            allowed = share * np.abs(want).max()
            if name == "triangle_layer" and n == 1:  # a masked pair that is finite is still a query
                got, want = got[:7, :7], want[:7, :7]
            np.testing.assert_allclose(got, want, 0, allowed, False, f"array {n} with {fill}")
