"""An axis of size 1 broadcasts over the batch or the heads, in every function and argument."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_na
import jax_na.linen

B, H = 2, 3  # which no other axis has as its size
rng = np.random.default_rng(0)


def floats(*shape):
    return np.float32(rng.standard_normal(shape) / 2)


def integers(end, *shape):
    return np.int32(rng.integers(end // 2, end, shape))


def vectors(*tokens):
    return {name: floats(B, *tokens, H, 8) for name in ("query", "key", "value")}


def gates(*tokens):
    return {"g": -abs(floats(B, *tokens, H)), "beta": abs(floats(B, *tokens, H)) / 2}


def merged(first, second, first_lse, second_lse):
    return jax_na.merge_attentions([first, second], [first_lse, second_lse])


DENSE = vectors(6) | {
    "bias": floats(B, H, 6, 6),
    "key_mask": floats(B, 6) > -0.5,
    "query_offset": integers(4, B),
    "segment_ids": integers(4, B, 6),
    "key_segment_ids": integers(4, B, 6),
    "sinks": floats(H),
}
LENGTHS = {name: integers(7, B) for name in ("query_seq_lengths", "key_value_seq_lengths")}
CALLS = {
    "dense": (functools.partial(jax_na.dot_product_attention, is_causal=True), DENSE | LENGTHS),
    "attention_fn": (functools.partial(jax_na.linen.attention_fn, is_causal=True), DENSE),
    "neighborhood": (
        functools.partial(jax_na.na1d, kernel_size=4, is_causal=True),
        vectors(6)
        | {"additional_keys": floats(B, 4, H, 8), "additional_values": floats(B, 4, H, 8)}
        | {"rpb": floats(H, 7), "sinks": floats(H), "query_offset": np.zeros(B, "int32")},
    ),
    "logits": (
        functools.partial(jax_na.neighborhood_logits, kernel_size=4),
        {"query": floats(B, 6, H, 8), "key": floats(B, 6, H, 8), "rpb": floats(H, 7)},
    ),
    "apply": (
        functools.partial(jax_na.neighborhood_apply, kernel_size=4),
        {"weights": floats(B, 6, H, 4), "value": floats(B, 6, H, 8)},
    ),
    "triangle": (
        jax_na.triangle_attention,
        vectors(4, 5) | {"bias": floats(B, 1, H, 5, 5), "mask": floats(B, 4, 5) > -0.5},
    ),
    "merge": (
        merged,
        {"first": floats(B, 5, H, 4), "second": floats(B, 5, H, 4)}
        | {"first_lse": floats(B, 5, H), "second_lse": floats(B, 5, H)},
    ),
    "delta rule": (
        jax_na.gated_delta_rule,
        vectors(6)
        | gates(6)
        | {"initial_state": floats(B, H, 8, 8), "segment_ids": integers(4, B, 6)},
    ),
    "delta step": (
        functools.partial(
            jax_na.gated_delta_rule_step, pool=floats(5, H, 8, 8), slots=np.array([4, 1])
        ),
        vectors()
        | gates()
        | {"initial_slots": integers(5, B), "has_initial_state": np.ones(B, bool)},
    ),
    "convolution": (
        functools.partial(jax_na.causal_conv1d, x=floats(B, 6, 4), weight=floats(4, 5)),
        {"initial_state": floats(B, 4, 4), "segment_ids": integers(4, B, 6)},
    ),
}


def shared(x, sizes):
    return x[tuple(slice(1 if n in sizes else None) for n in x.shape)]


@pytest.mark.parametrize("name", CALLS)
def test_each_argument_acts_as_its_repeats(name):
    function, arrays = CALLS[name]

    def run(given, argument, shape=None):
        repeated = given if shape is None else jnp.broadcast_to(given, shape)
        return function(**(arrays | {argument: repeated}))

    for argument, x in arrays.items():
        one = shared(x, (B, H))
        assert one.shape != x.shape
        found, expected = run(one, argument), run(one, argument, x.shape)
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), found, expected
        )


def test_a_shared_arrays_gradient_is_summed_in_float32():
    query, key = floats(600, 1, 1, 8).astype(jnp.bfloat16), floats(1, 1, 1, 8).astype(jnp.bfloat16)
    total = jax.grad(lambda x: jax_na.dot_product_attention(query, key, x).sum(dtype="float32"))
    np.testing.assert_array_equal(np.float32(total(key)), np.full(key.shape, 600))


def test_an_unbatched_query_beside_a_batch_of_keys_gives_a_batch():
    query, key, value = vectors(6).values()
    found = jax_na.dot_product_attention(query[0], key, value)
    np.testing.assert_array_equal(found, jax_na.dot_product_attention(query[[0, 0]], key, value))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "own"),
    [("dense", "query"), ("dense", "value"), ("neighborhood", "query"), ("delta rule", "value")],
)
def test_beside_a_batch_on_an_explicit_mesh(name, own):
    function, arrays = CALLS[name]
    given = {argument: shared(x, [B]) for argument, x in arrays.items()} | {own: arrays[own]}
    expected = function(**given)
    with jax.set_mesh(jax.make_mesh((B,), ("data",), devices=jax.devices("cpu")[:B])):
        found = jax.jit(function)(**given | {own: jax.device_put(arrays[own], P("data"))})
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    assert jax.tree.leaves(found)[0].sharding.spec[0] == "data"
