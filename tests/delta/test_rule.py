"""The gated delta rule against its definition."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from tests.delta.cases import CASES, Case, assert_close, assert_right
from tests.neighborhood.test_sharding import MODES, mesh_for
from tests.programs import collectives


def check(case, dtype="float32", **options):
    given = case.inputs(dtype), case.cotangents(dtype)
    found = jax.jit(lambda *x: case.results(*x, implementation="xla", **options))(*given)
    assert (found["out"].dtype, found["final"].dtype) == (dtype, jnp.float32)
    assert all(found[f"d_{name}"].dtype == x.dtype for name, x in given[0].items())
    assert_right(found, case, given, dtype)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(CASES[name])


@pytest.mark.parametrize("name", ["grouped_heads", "packed"])
@pytest.mark.parametrize(("dtype", "batch_invariant"), [("bfloat16", False), ("float32", True)])
def test_other_modes(name, dtype, batch_invariant):
    check(CASES[name], dtype, batch_invariant=batch_invariant)


def test_equal_keys_keep_the_inverse_stable():
    case = Case(128, gates=(0,))
    inputs, cotangents = case.inputs(), case.cotangents()
    inputs["key"][:], inputs["beta"][:] = inputs["key"][:, :1], 1
    assert_close(jax.jit(case.results)(inputs, cotangents), case.expected(inputs, cotangents))


def test_norm_and_traced_scale():
    case = Case(20)
    inputs = case.inputs()
    normalized = {
        n: x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if n in ("query", "key") else x
        for n, x in inputs.items()
    }
    np.testing.assert_allclose(jax_na.l2norm(inputs["query"]), normalized["query"], 1e-6)
    out, final = jax.jit(lambda scale: case.run(inputs, qk_l2norm=True, scale=scale))(0.5)
    assert_close({"out": out / 2, "final": final}, case.expected(normalized, case.cotangents()))


_with_traced_offsets = jax.jit(
    lambda case, inputs, cotangents, offsets: case.results(inputs, cotangents, cu_seqlens=offsets),
    static_argnums=0,
)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.lists(st.integers(-20, 170), min_size=4, max_size=4))
def test_traced_offsets_are_put_in_order_and_what_they_leave_out_has_no_effect(offsets):
    case = Case(150, offsets=tuple(np.maximum.accumulate(np.clip(offsets, 0, 150))))
    inputs, cotangents = case.inputs(), case.cotangents()
    expected = case.expected(inputs, cotangents)
    for name in inputs.keys() - {"initial_state"}:
        inputs[name][:, : case.offsets[0]] = inputs[name][:, case.offsets[-1] :] = np.nan
    assert_close(_with_traced_offsets(Case(150), inputs, cotangents, np.array(offsets)), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_training_memory_is_linear_in_the_length(batch_invariant):
    def workspace(length):
        shapes = [(1, length, 16, 128)] * 2 + [(1, length, 32, 128)] + [(1, length, 32)] * 2
        inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
        step = jax.grad(
            lambda x: jax_na.gated_delta_rule(*x, batch_invariant=batch_invariant)[0].sum()
        )
        return jax.jit(step).lower(inputs).compile().memory_analysis().temp_size_in_bytes

    assert workspace(81920) < 10.5 * workspace(8192) < 10.5 * 30 * (8192 * 32 * 128 * 2)


@pytest.mark.cpu
@pytest.mark.parametrize("mode", MODES)
def test_split_batch_and_heads_exchange_nothing(mode):
    case, mesh = Case(70, batch=2, key_heads=4, heads=8, has_state=False), mesh_for(mode, (2, 4))
    tokens, states = P("a", None, "b"), P("a", "b")
    run = case.run
    if mode == "shard_map":
        run = jax.shard_map(case.run, mesh=mesh, in_specs=(tokens,), out_specs=(tokens, states))

    def step(inputs, cotangents):
        (out, final), pull_back = jax.vjp(run, inputs)
        return {"out": out, "final": final} | {
            f"d_{n}": x for n, x in pull_back(cotangents)[0].items()
        }

    given = case.inputs(), case.cotangents()
    by_token, by_state = NamedSharding(mesh, tokens), NamedSharding(mesh, states)
    placed = jax.device_put(given, (by_token, (by_token, by_state)))
    compiled = jax.jit(step).lower(*placed).compile()
    assert collectives(compiled) == []
    assert_close(compiled(*placed), case.expected(*given))


def test_vmap_and_forward_mode():
    case = Case(9, batch=3)
    inputs, (d_out, d_final) = case.inputs(), case.cotangents()
    expected = case.expected(inputs, (d_out, 0 * d_final))
    mapped = jax.vmap(
        lambda x: case.run(jax.tree.map(lambda a: a[None], x), batch_invariant=True)[0][0]
    )
    out, tangent = jax.jit(lambda x: jax.jvp(mapped, (x,), (x,)))(inputs)
    assert_close({"out": out}, expected)
    along = sum(np.vdot(expected[f"d_{name}"], x) for name, x in inputs.items())
    np.testing.assert_allclose(np.vdot(tangent, d_out), along, 1e-4)


def test_explain_and_compare():
    case = Case(9)
    inputs = jax.tree.map(jnp.asarray, case.inputs("bfloat16"))
    (call,) = jax_na.explain(case.run, inputs)
    assert (call.operation, call.arguments) == (
        "gated_delta_rule",
        "bfloat16[1,9,1,16] 2 value heads",
    )
    assert jax_na.compare(case.run, inputs).ok


def test_no_tokens_pass_the_state_through():
    inputs = Case(0).inputs()
    out, final = Case(0).run(inputs)
    assert out.shape == (1, 0, 2, 24)
    np.testing.assert_array_equal(final, inputs["initial_state"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones((9, 1, 16))}, ValueError, r"query has shape \(9, 1, 16\)"),
        ({"key": np.ones((1, 9, 1, 8))}, ValueError, r"key has shape.*here \(1, 9, 1, 16\)"),
        ({"value": np.ones((1, 8, 2, 24))}, ValueError, r"value has shape \(1, 8, 2, 24\)"),
        ({"g": np.ones((1, 9, 3))}, ValueError, r"g has shape.*here \(1, 9, 2\)"),
        ({"beta": np.ones((1, 9, 2), int)}, TypeError, "beta has dtype int"),
        ({"initial_state": np.ones((1, 2, 24, 16))}, ValueError, "heads, key_dim, value_dim"),
        ({"initial_state": jnp.ones((1, 2, 16, 24), "bfloat16")}, TypeError, "states are float32"),
        (
            {"cu_seqlens": [0, 4, 9], "initial_state": np.ones((3, 2, 16, 24), "float32")},
            ValueError,
            r"initial_state has shape.*here \(2, 2, 16, 24\)",
        ),
        ({"cu_seqlens": [1, 9]}, ValueError, "must start at 0"),
        ({"cu_seqlens": [0, 10]}, ValueError, "before the length, 9"),
        ({"cu_seqlens": [0.0, 9.0]}, TypeError, "cu_seqlens has dtype float"),
        ({"implementation": "cudnn"}, NotImplementedError, "has no 'cudnn' route"),
    ],
)
def test_wrong_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jax_na.gated_delta_rule(**Case(9).inputs() | change)
