"""The CUDA kernels of the gated delta rule."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_na
from jax_na._runtime import device
from tests.closeness import poison_free_memory, worst_row
from tests.delta.cases import CASES, Case, assert_close, assert_right, both_families

pytestmark = pytest.mark.gpu

# Besides the result, the kernels round the state, the inverse and the updates.
ROUNDINGS = 2

KERNEL_CASES = {name: case for name, case in CASES.items() if case.key_dim % 8 == 0} | {
    "qwen": Case(300, batch=2, key_heads=2, heads=4, key_dim=128, value_dim=128),
    "size_64": Case(200, key_heads=3, heads=3, key_dim=64, value_dim=64),
    "group_of_3": Case(131, key_heads=2, heads=6, key_dim=96, value_dim=192),
    "group_of_5": Case(65, heads=5, key_dim=8, value_dim=8),
    "many_chunks": Case(700, heads=1, key_dim=128, value_dim=40, offsets=(0, 1, 450, 450, 700)),
    "kimi": Case(200, key_heads=2, heads=2, key_dim=128, value_dim=128, channels=True),
    "channels_of_odd_sizes": Case(67, heads=3, key_dim=88, value_dim=136, channels=True),
}


def check(case, dtype, inputs=None, roundings=ROUNDINGS, **options):
    given = inputs or case.inputs(dtype), case.cotangents(dtype)
    poison_free_memory()
    found = jax.jit(lambda *x: case.results(*x, implementation="fused", **options))(*given)
    assert (found["out"].dtype, found["final"].dtype) == (dtype, jnp.float32)
    assert all(found[f"d_{name}"].dtype == x.dtype for name, x in given[0].items())
    if inputs is None:
        assert_right(found, case, given, dtype, roundings)
    else:
        assert_close(found, case.expected(*given), dtype, roundings)
    return found


@both_families
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_case(name, dtype, family):
    check(KERNEL_CASES[name], dtype)


@pytest.mark.sm90
@pytest.mark.parametrize("name", ["qwen", "group_of_3", "kimi", "channels_of_odd_sizes"])
def test_a_full_card_scans_with_two_warpgroups_and_changes_no_bit(name, hopper):
    usual = check(KERNEL_CASES[name], "bfloat16")
    with device.assume_card(dataclasses.replace(hopper, processors=1)):
        jax.tree.map(np.testing.assert_array_equal, check(KERNEL_CASES[name], "bfloat16"), usual)


@pytest.mark.parametrize(
    "name", ["qwen", "packed", "group_of_3", "resets", "size_64", "kimi", "channels_in_segments"]
)
def test_token_by_token(name):
    case = KERNEL_CASES[name]
    found = check(case, "bfloat16", batch_invariant=True)
    expected = case.expected(case.inputs("bfloat16"), case.cotangents("bfloat16"))
    assert_close({"final": found["final"]}, expected, "float32")


@pytest.mark.parametrize("name", ["qwen", "kimi"])
def test_a_larger_card_narrows_the_recurrence_and_changes_no_bit(name):
    case, found = KERNEL_CASES[name], []
    for processors in (1, 1000):
        with device.assume_card(dataclasses.replace(device.kernel_card(), processors=processors)):
            found.append(
                case.run(case.inputs("bfloat16"), batch_invariant=True, implementation="fused")
            )
    jax.tree.map(np.testing.assert_array_equal, *found)


@both_families
@pytest.mark.parametrize("kilobytes", [99, 163, 180])
def test_less_shared_memory_gives_the_same_bits(kilobytes, family):
    card = device.kernel_card()
    usual = check(KERNEL_CASES["qwen"], "bfloat16")
    room = min(kilobytes << 10, card.shared_bytes)
    with device.assume_card(dataclasses.replace(card, shared_bytes=room)):
        jax.tree.map(np.testing.assert_array_equal, check(KERNEL_CASES["qwen"], "bfloat16"), usual)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("beta", [1, 0.7])
def test_equal_keys_keep_the_inverse_stable(beta, dtype):
    case = Case(128, gates=(0,))
    inputs = case.inputs(dtype)
    inputs["key"][:], inputs["beta"][:] = inputs["key"][:, :1], beta
    # Each sum over a chunk is now a random walk of 64 roundings, which is 8 times as large.
    found = check(case, dtype, inputs, roundings=8)
    expected = case.expected(inputs, case.cotangents(dtype))
    assert_close({"out": found["out"], "final": found["final"]}, expected, dtype, ROUNDINGS)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("name", ["qwen", "packed", "channels"])
def test_norm_and_traced_scale(name, batch_invariant):
    case = KERNEL_CASES[name]
    inputs, (d_out, d_final) = case.inputs("float16"), case.cotangents("float16")
    inputs["key"] *= np.random.default_rng(2).uniform(0.1, 30, (case.length, 1, 1))
    inputs["scale"] = np.float32(0.3)
    options = {"qk_l2norm": True, "batch_invariant": batch_invariant}
    run = jax.jit(
        lambda route, *x: case.results(*x, implementation=route, **options), static_argnums=0
    )
    found = run("fused", inputs, (d_out, d_final))
    expected = run("xla", *jax.tree.map(np.float32, (inputs, (d_out, d_final))))
    # A sum of terms that cancel, so it is measured by their size.
    terms = np.linalg.norm(np.float32(expected["out"]) * np.float32(d_out)) / inputs["scale"]
    assert abs(found.pop("d_scale") - expected["d_scale"]) < 0.01 * terms
    assert_close(found, expected, "float16", ROUNDINGS)


_with_traced_offsets = jax.jit(
    lambda inputs, cotangents, offsets, batch_invariant: Case(150).results(
        inputs,
        cotangents,
        cu_seqlens=offsets,
        batch_invariant=batch_invariant,
        implementation="fused",
    ),
    static_argnums=3,
)


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.integers(-20, 170), min_size=4, max_size=4), st.booleans())
def test_malformed_offsets_are_put_in_order(offsets, batch_invariant):
    case = Case(150, offsets=tuple(np.maximum.accumulate(np.clip(offsets, 0, 150))))
    inputs, cotangents = case.inputs("float16"), case.cotangents("float16")
    expected = case.expected(inputs, cotangents)
    for name in inputs.keys() - {"initial_state"}:
        inputs[name][:, : case.offsets[0]] = inputs[name][:, case.offsets[-1] :] = np.nan
    poison_free_memory()
    found = _with_traced_offsets(inputs, cotangents, np.array(offsets), batch_invariant)
    assert_close(found, expected, "float16", ROUNDINGS)


@pytest.mark.parametrize("mapped", ["g", "initial_state", "cu_seqlens", "query"])
def test_vmap_over_one_argument(mapped):
    case = CASES["packed"]
    inputs = case.inputs("float16") | {"cu_seqlens": np.array(case.offsets)}
    stacked = np.stack([inputs[mapped], (inputs[mapped] / 2).astype(inputs[mapped].dtype)])

    def run(x):
        given = inputs | {mapped: x}
        offsets = given.pop("cu_seqlens")
        return case.results(
            given, case.cotangents("float16"), cu_seqlens=offsets, implementation="fused"
        )

    found = jax.jit(jax.vmap(run))(stacked)
    for n, x in enumerate(stacked):
        for name, alone in jax.jit(run)(x).items():
            np.testing.assert_array_equal(found[name][n], alone, name)


def test_forward_mode_and_second_derivatives():
    case = Case(70)
    inputs = case.inputs("float16")

    def derivatives(route):
        def loss(x):
            return sum((y.astype("float32") ** 2).mean() for y in case.run(x, implementation=route))

        return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])(inputs)

    assert_close(derivatives("fused"), jax.tree.map(np.float64, derivatives("xla")), "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_short_sequences_keep_a_gate_gradient_whose_terms_cancel(dtype):
    case = Case(106, key_dim=72, value_dim=72, offsets=(0, 2, 66, 106), gates=(-0.01,))
    inputs, (d_out, d_final) = case.inputs(dtype), case.cotangents(dtype)
    state, inputs["beta"] = inputs["initial_state"], 0 * inputs["beta"]
    along, squares = ((x * state).sum((2, 3), keepdims=True) for x in (d_final, state))
    given = inputs, (0 * d_out, d_final + (1 - along) / squares * state)
    found = jax.jit(lambda *x: case.results(*x, implementation="fused"))(*given)
    np.testing.assert_allclose(found["d_g"], case.expected(*given)["d_g"], 1e-3)


def test_compare():
    case = KERNEL_CASES["qwen"]
    comparison = jax_na.compare(case.run, jax.tree.map(jnp.asarray, case.inputs("bfloat16")))
    assert comparison.ok and "fused" in comparison.calls


@pytest.mark.large
def test_long_sequence_agrees_with_the_recurrence_and_with_its_last_piece():
    length, keys = 81920, jax.random.split(jax.random.key(0, impl="rbg"), 5)
    shapes = {"query": (16, 128), "key": (16, 128), "value": (32, 128), "g": (32,), "beta": (32,)}
    x = {
        name: jax.random.normal(key, (1, length, *shape), "bfloat16")
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    x |= {"g": -jnp.abs(x["g"]) / 64, "beta": jax.nn.sigmoid(x["beta"])}

    def run(x, **options):
        return jax_na.gated_delta_rule(**x, qk_l2norm=True, implementation="fused", **options)

    def last_gradients(x, state=None):
        def loss(x):
            return jnp.sin(run(x, initial_state=state)[0].astype("float32")).sum()

        return jax.tree.map(lambda a: a[:, -128:], jax.jit(jax.grad(loss))(x))

    for found, expected in zip(run(x), run(x, batch_invariant=True), strict=True):
        assert worst_row(found, expected) < 0.02
    _, state = run(jax.tree.map(lambda a: a[:, :-128], x))
    piece = last_gradients(jax.tree.map(lambda a: a[:, -128:], x), state)
    jax.tree.map(np.testing.assert_array_equal, last_gradients(x), piece)
