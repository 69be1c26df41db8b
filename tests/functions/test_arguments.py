"""Errors, block masks, routes, and what makes a call with functions compile again."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.functions.cases import CASES, DENSE
from tests.functions.reference import Case, check, standard
from tests.programs import custom_calls, launches, lowered_text

X = np.random.default_rng(0).standard_normal((2, 200, 2, 16)).astype(jnp.bfloat16)
attend = functools.partial(jax_na.dot_product_attention, X, X, X)


def causal(b, h, q, k):
    return k <= q


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "returns int32; return a bool"),
        (
            {"mask_mod": lambda b, h, q, k: k <= q[None]},
            ValueError,
            r"shape \(1,\); return a scalar",
        ),
        ({"mask_mod": lambda b, h, q, k: None}, TypeError, "returns a NoneType"),
        ({"mask_mod": lambda b, h, q, k: k <= q and k > 3}, TypeError, "Write jnp.where"),
        ({"mask_mod": lambda b, h, q, k: np.ones(9, bool)[k]}, TypeError, "jnp.asarray"),
        ({"mask_mod": lambda b, h, q, k: k < [3, 4][b]}, TypeError, "jnp.asarray"),
        ({"mask_mod": np.ones((200, 200), bool)}, TypeError, "Arrays go in mask"),
        ({"mask_mod": lambda q, k: k <= q}, TypeError, r"called as mask_mod\(b, h, q, k\)"),
        ({"score_mod": lambda s, b, h, q, k: k <= q}, TypeError, "goes in mask_mod"),
        ({"score_mod": lambda s, b, h, q, k: s if q > k else -s}, TypeError, "Write jnp.where"),
        ({"score_mod": lambda s, b, h, q, k: (s, s)}, TypeError, "returns a tuple"),
        ({"block_mask": causal}, TypeError, "result of create_block_mask"),
        ({"mask_mod": causal, "implementation": "cudnn"}, NotImplementedError, "cudnn"),
    ],
)
def test_a_wrong_function_is_named(options, error, words):
    with pytest.raises(error, match=words):
        attend(**options)


def test_a_grid_says_that_its_positions_are_tuples():
    with pytest.raises(TypeError, match="q and k are tuples"):
        jax_na.na1d(X, X, X, 5, mask_mod=lambda b, h, q, k: q - k < 2)


@pytest.mark.parametrize(
    ("lists", "size", "options", "words"),
    [
        (np.zeros((2, 2, 3, 1), int), 64, {}, r"here \(2, 2 or 2, 4, n\)"),
        (np.zeros((4, 1), int), 64, {}, "block_indices has shape"),
        (np.zeros((2, 2, 4, 1)), 64, {}, "pass integers"),
        (np.zeros((2, 2, 4, 1), int), 0, {}, "block_size"),
        (np.zeros((2, 2, 4, 1), int), (64, 64), {}, "block_size"),
    ],
)
def test_wrong_lists_are_named(lists, size, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jax_na.block_sparse_attention(X, X, X, lists, size, **options)


def test_a_grid_of_blocks_is_not_causal():
    x = X.reshape(2, 10, 20, 2, 16)
    with pytest.raises(ValueError, match="pass a mask_mod"):
        jax_na.block_sparse_attention(x, x, x, np.zeros((1, 1, 2, 1), int), 10, is_causal=True)


def test_a_block_mask_sorts_and_shows_its_blocks():
    lengths = jnp.array([130, 64])
    mask = jax_na.create_block_mask(
        lambda b, h, q, k: (k <= q) & (k < lengths[b]), 2, None, 200, 150
    )
    first, second = [[1, 0, 0], [2, 1, 0], [2, 2, 1], [2, 2, 1]], [[1, 0, 0], *[[2, 0, 0]] * 3]
    np.testing.assert_array_equal(mask.blocks, [[first], [second]])
    assert mask.density == pytest.approx(13 / 24)
    title, _, *picture = str(mask).split("\n")
    assert "54.2% of its blocks visited" in title
    assert picture == ["░░· · ", "██░░· ", "████░░", "████░░"]


def test_one_program_serves_every_block_mask_of_a_function():
    def of_prefix(lengths):
        return lambda b, h, q, k: (k <= q) | (k < lengths[b])

    create = lambda lengths: jax_na.create_block_mask(of_prefix(lengths), 2, None, 200, 200)  # noqa: E731
    traces = []

    @jax.jit
    def layer(mask):
        traces.append(str(mask))
        return attend(block_mask=mask)

    for make, lengths in (create, jnp.array([70, 3])), (jax.jit(create), jnp.array([0, 190])):
        np.testing.assert_array_equal(layer(make(lengths)), attend(mask_mod=of_prefix(lengths)))
    assert len(traces) == 1


def test_a_block_mask_follows_an_offset_and_broadcasts():
    mask = jax_na.create_block_mask(lambda b, h, q, k: k <= q + 9 * (b + h), 1, 1, 200, 200)
    step = functools.partial(jax_na.dot_product_attention, X[:, 150:160], X, X, query_offset=150)
    np.testing.assert_allclose(
        np.float32(step(block_mask=mask)), np.float32(step(is_causal=True)), atol=0.02
    )


def test_a_block_mask_must_fit_its_call():
    with pytest.raises(ValueError, match="heads is None, but mask_mod uses h"):
        jax_na.create_block_mask(lambda b, h, q, k: k <= q + h, None, None, 200, 200)
    with pytest.raises(ValueError, match="keys is 0"):
        jax_na.create_block_mask(causal, None, None, 200, 0)
    mask = jax_na.create_block_mask(causal, 3, None, 200, 200)
    with pytest.raises(ValueError, match="create it for these sizes"):
        attend(block_mask=mask)
    with pytest.raises(ValueError, match="both given"):
        attend(block_mask=mask, mask_mod=causal)


def test_eager_calls_with_new_values_compile_nothing(caplog):
    def call(number):
        table = jnp.full((2, 9), float(number))
        functions = {"mask_mod": lambda b, h, q, k: k <= q, "query_offset": number}
        return attend(**functions, score_mod=lambda s, b, h, q, k: s * table[h, (q - k) % 9])

    call(1)
    with jax.log_compiles():
        call(2)
    assert not [x for x in caplog.messages if x.startswith("Compiling")]


@device.assume_card(H100)
def sources(case, dtype="bfloat16"):
    found = launches(lambda x: case.attend(x, "fused"), case.inputs(dtype))
    return [x.kernel.source for x in found]


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("dense-t5", "Rpb<1>, KeyMask"),
        ("dense-bias_from_a_table", "PairBias<Bfloat16, 1, false>"),
        ("dense-prefix", "MaskFunction<UsersMask, mask_key0, mask_query0, mask_key1>"),
        (
            "dense-sam",
            "ScoreFunction<UsersScore, true, score_query0, score_key0, score_query1, score_key1>",
        ),
    ],
)
def test_what_is_left_for_the_kernel(name, terms):
    (source,) = sources(CASES[name])
    assert f"TermList<{terms}>" in source
    assert not re.search("op::(log|div|rem)", source)


@pytest.mark.parametrize("name", ["window_of_each_head", "radius_of_each_token"])
@device.assume_card(H100)
def test_small_windows_stay_on_the_patch_kernels(name):
    case = CASES[f"window-{name}"]
    calls = custom_calls(lambda x: case.attend(x, "fused"), case.inputs("bfloat16"))
    assert calls == ["jax_na_patch_forward"]


def test_no_name_of_the_users_reaches_the_source():
    def named(s):
        return s * 2

    named.__name__ = '"); asm("trap;'
    with_rule = jax.custom_jvp(named)
    with_rule.defjvps(lambda t, out, s: t)
    (source,) = sources(Case(None, lambda x, s, b, h, q, k: with_rule(jax.jit(named)(s))))
    assert "op::mul" in source
    assert "trap" not in source


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (
            lambda x, s, b, h, q, k: jnp.sort(jnp.stack([s, -s, x["of_keys"][k]]))[1],
            "applies (stack|concatenate|broadcast_in_dim|sort)",
        ),
        (lambda x, s, b, h, q, k: s + jax.lax.lgamma(2 + s * s), "applies lgamma"),
        (lambda x, s, b, h, q, k: jax.lax.cond(q > k, jnp.sin, jnp.cos, s), "applies cond"),
        (
            lambda x, s, b, h, q, k: (
                s
                + jax.random.normal(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), q), k))
            ),
            "applies random_wrap|computes in key",
        ),
    ],
)
def test_other_operations_run_on_xla_and_are_named(score, words):
    case = Case(None, score, {"of_keys": (70,)}, grid=(70,))
    (call,) = jax_na.explain(case.attend, case.inputs("bfloat16"), card="H100")
    assert call.route == "xla"
    assert re.search(f"score_mod ({words})", call.refusals["fused"])
    check(case, "xla", "float32")


def test_any_operation_on_one_position_stays_fused():
    starts, key = jnp.array([0, 50, 120]), jax.random.key(0)

    @standard
    def mask_mod(b, h, q, k):
        same = jnp.searchsorted(starts, q, side="right") == jnp.searchsorted(
            starts, k, side="right"
        )
        return same & jax.random.bernoulli(jax.random.fold_in(key, k)) | (
            jax.lax.lgamma(1.0 * abs(q - k)) < 3
        )

    assert jax_na.explain(lambda: attend(mask_mod=mask_mod), card="H100").calls[0].route == "fused"
    check(Case(lambda x, *at: mask_mod(*at), grid=(200,)), "xla", "float32", False)


@pytest.mark.parametrize("name", ["prefix", "t5", "gated"])
@pytest.mark.parametrize("route", ["fused", "xla"])
def test_nothing_has_an_entry_for_each_pair(name, route):
    tokens, own = 1 << 16, DENSE[name]
    arrays = own.arrays | {"gates": (2, tokens, 2), "importance": (2, tokens)}
    case = Case(own.mask, own.score, arrays, grid=(tokens,), dim=16)
    step = jax.grad(lambda x: case.attend(x, route)[0].astype("float32").sum())
    with device.assume_card(H100):
        text = lowered_text(step, case.inputs("bfloat16"))
    # XLA reduces a mask's booleans and flags as it computes them.
    floats = re.findall(r"tensor<([\dx]+)xb?f\d\d>", text)
    assert max(np.prod([*map(int, x.split("x"))]) for x in floats) < tokens**2 // 64
