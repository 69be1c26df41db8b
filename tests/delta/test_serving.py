"""Decoding against a pool, and the promise of `batch_invariant`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from tests.delta.cases import Case, assert_close
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives

SLOTS, HAS_STATE = np.array([3, -1, 0, 5, 2]), np.array([True, True, True, True, False])


ROUTES = [("xla", "float32"), pytest.param("fused", "bfloat16", marks=pytest.mark.gpu)]


def token_and_pool(case, dtype="float32"):
    inputs = case.inputs(dtype)
    pool = inputs.pop("initial_state")
    return {name: x[:, 0] for name, x in inputs.items()}, pool


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_step_leaves_padding_alone_and_ignores_what_a_fresh_slot_held(route, dtype):
    case = Case(1, batch=5)
    token, pool = token_and_pool(case, dtype)
    before = np.where(HAS_STATE[:, None, None, None], pool[SLOTS % 5], 0)
    expected = case.expected(case.inputs(dtype) | {"initial_state": before}, case.cotangents())
    pool[2] = np.nan
    out, updated = jax_na.gated_delta_rule_step(
        **token, pool=pool, slots=SLOTS, has_initial_state=HAS_STATE, implementation=route
    )
    live = np.array([0, 2, 4])
    assert_close({"out": out[live]}, {"out": expected["out"][live, 0]}, dtype)
    assert_close({"final": updated[SLOTS[live]]}, {"final": expected["final"][live]})
    assert not np.asarray(out)[[1, 3]].any()
    np.testing.assert_array_equal(np.asarray(updated)[[1, 4]], pool[[1, 4]])


def test_conv_step_does_the_same():
    x, weight, pool = (
        np.random.default_rng(0).random(s, np.float32) for s in ((5, 6), (6, 3), (5, 2, 6))
    )
    before = np.where(HAS_STATE[:, None, None], pool[SLOTS % 5], 0)
    expected, final = jax.device_get(
        jax_na.causal_conv1d(x[:, None], weight, x[0], initial_state=before)
    )
    pool[2] = np.nan
    y, updated = jax_na.causal_conv1d_step(
        x, weight, pool, SLOTS, bias=x[0], has_initial_state=HAS_STATE
    )
    np.testing.assert_allclose(y, expected[:, 0] * [[1], [0], [1], [0], [1]], 1e-6)
    np.testing.assert_array_equal(updated, [final[2], pool[1], final[4], final[0], pool[4]])


# The second sequence has no first state, the third ends early, and the last keeps only one state.
DRAFT = {
    "slots": np.array([[0, 1, 2], [4, -1, 5], [6, 7, 99], [8, 8, 8]]),
    "initial_slots": np.array([1, -1, 3, 9]),
}


def check_draft(step, whole, tokens, pool):
    """`whole` takes the tokens that are no padding, and a state. Both must give the same bits."""
    out, updated = jax.device_get(jax.jit(step)(tokens, pool, **DRAFT))
    expected_out, expected_pool = np.zeros_like(out), pool.copy()
    for n, (slots, first) in enumerate(zip(*DRAFT.values(), strict=True)):
        state = pool[first] * (first >= 0)
        for t in np.flatnonzero((slots >= 0) & (slots < len(pool))):
            found, (state,) = whole(
                jax.tree.map(lambda x, n=n, t=t: x[None, None, n, t], tokens), state[None]
            )
            expected_out[n, t], expected_pool[slots[t]] = found[0, 0], state
    np.testing.assert_array_equal(np.float32(out), np.float32(expected_out))
    np.testing.assert_array_equal(updated, expected_pool)


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
@pytest.mark.parametrize("channels", [False, True])
def test_several_tokens_keep_a_state_each(channels, route, dtype):
    tokens = Case(3, batch=4, channels=channels, has_state=False).inputs(dtype)
    pool = Case(1, batch=11).inputs()["initial_state"]
    options = {"qk_l2norm": True, "implementation": route}
    check_draft(
        lambda x, pool, **slots: jax_na.gated_delta_rule_step(**x, pool=pool, **slots, **options),
        lambda x, state: jax_na.gated_delta_rule(
            **x, initial_state=state, batch_invariant=True, **options
        ),
        tokens,
        pool,
    )


def test_several_tokens_of_the_convolution():
    x, weight, pool = (
        np.random.default_rng(0).random(s, np.float32) for s in ((4, 3, 8), (8, 4), (11, 3, 8))
    )
    check_draft(
        lambda x, pool, **slots: jax_na.causal_conv1d_step(x, weight, pool, **slots),
        lambda x, state: jax_na.causal_conv1d(x, weight, initial_state=state),
        x,
        pool,
    )


MANY = 600  # sequences, which is more than a GPU runs at once
PARENTS = {
    "permuted": np.random.default_rng(0).permutation(MANY),
    "shared": np.full(MANY, 3),
    "forked": np.random.default_rng(0).integers(-1, MANY + 20, MANY),
}


def check_forks(step, tokens, pool):
    """Each sequence must get what it would from a copy of its parent's state."""
    run, own = jax.jit(step), np.arange(MANY, dtype="int32")
    several = jax.tree.leaves(tokens)[0].shape[1] == 3
    slots = np.stack([np.full(MANY, -1, "int32"), own, own], 1) if several else own
    for parents in map(np.int32, PARENTS.values()):
        copied = pool.copy()
        copied[:MANY] = pool[parents]
        copied[:MANY][parents < 0] = 0
        found = run(tokens, pool, slots, parents)
        for got, want in zip(found, run(tokens, copied, slots, own), strict=True):
            np.testing.assert_array_equal(np.float32(got), np.float32(want))


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
@pytest.mark.parametrize("several", [False, True])
def test_every_state_is_read_before_any_is_written(several, route, dtype):
    sizes = {"heads": 8, "key_dim": 64, "value_dim": 64} if route == "fused" else {}
    tokens = Case(3, MANY, has_state=False, **sizes).inputs(dtype)
    check_forks(
        lambda x, pool, slots, parents: jax_na.gated_delta_rule_step(
            **x, pool=pool, slots=slots, initial_slots=parents, implementation=route
        ),
        tokens if several else {name: x[:, 0] for name, x in tokens.items()},
        Case(1, MANY + 20, **sizes).inputs()["initial_state"],
    )


@pytest.mark.parametrize("several", [False, True])
def test_the_convolution_reads_every_state_first_too(several):
    shapes = (MANY, 3, 256), (256, 4), (MANY + 20, 3, 256)
    x, weight, pool = (np.random.default_rng(0).random(s, np.float32) for s in shapes)
    check_forks(
        lambda x, pool, slots, parents: jax_na.causal_conv1d_step(
            x, weight, pool, slots, initial_slots=parents
        ),
        x if several else x[:, 0],
        pool,
    )


def test_known_slots_may_not_be_written_by_two_sequences():
    token, pool = token_and_pool(Case(1, batch=3))
    jax_na.gated_delta_rule_step(**token, pool=pool, slots=[-1, 1, -1])
    with pytest.raises(ValueError, match="slot 1 to several sequences"):
        jax_na.gated_delta_rule_step(**token, pool=pool, slots=[1, 0, 1])
    x, weight, pool = np.ones((2, 2, 8)), np.ones((8, 4)), np.ones((4, 3, 8))
    with pytest.raises(ValueError, match="slot 2 to several sequences"):
        jax_na.causal_conv1d_step(x, weight, pool, [[0, 2], [2, 3]], initial_slots=[0, 1])


def test_slots_for_each_token_need_initial_slots():
    tokens = Case(3, batch=4, has_state=False).inputs()
    with pytest.raises(ValueError, match="pass initial_slots too"):
        jax_na.gated_delta_rule_step(**tokens, pool=np.ones((9, 2, 16, 24)), slots=DRAFT["slots"])


@pytest.mark.gpu
def test_fused_step_has_the_gradients_of_the_decomposed_one():
    def gradients(route):
        def loss(token, pool):
            found = jax_na.gated_delta_rule_step(
                **token, pool=pool, slots=SLOTS, implementation=route
            )
            return sum(jnp.sin(x.astype("float32")).sum() for x in found)

        d_token, d_pool = jax.jit(jax.grad(loss, (0, 1)))(
            *token_and_pool(Case(1, batch=5), "float16")
        )
        return d_token | {"pool": d_pool}

    assert_close(gradients("fused"), jax.tree.map(np.float64, gradients("xla")), "float16", 2)


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_a_donated_pool_is_updated_in_place(route, dtype):
    token, _ = token_and_pool(Case(1, batch=5), dtype)
    pool = jnp.ones((4000, 2, 16, 24))
    step = jax.jit(
        lambda pool: jax_na.gated_delta_rule_step(
            **token, pool=pool, slots=SLOTS, implementation=route
        ),
        donate_argnums=0,
    )
    memory = step.lower(pool).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes > 20 * memory.temp_size_in_bytes


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_pool_split_by_heads_exchanges_nothing(mode):
    given = token_and_pool(Case(1, batch=5, key_heads=4, heads=8))
    step = jax.jit(
        lambda token, pool: jax_na.gated_delta_rule_step(**token, pool=pool, slots=SLOTS)
    )
    placed = jax.device_put(given, NamedSharding(mesh_for(mode, (4,)), P(None, "a")))
    assert collectives(step.lower(*placed).compile()) == []
    np.testing.assert_allclose(step(*placed)[1], step(*given)[1], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pool": np.ones((5, 2, 24, 16))}, ValueError, r"pool has shape.*here \(5, 2, 16, 24\)"),
        ({"pool": np.ones((0, 2, 16, 24))}, ValueError, "at least one slot"),
        ({"slots": SLOTS[:3]}, ValueError, r"slots has shape \(3,\)"),
        ({"slots": SLOTS[:, None]}, ValueError, r"must be \[sequences, tokens, key_heads"),
        ({"initial_slots": SLOTS[:3]}, ValueError, r"initial_slots has shape \(3,\)"),
        ({"g": np.ones((5, 2, 24))}, ValueError, r"heads, key_dim\], here \(5, 2, 16\)"),
        ({"slots": SLOTS * 1.0}, TypeError, "slots has dtype float"),
        ({"has_initial_state": SLOTS}, TypeError, "has_initial_state has dtype int"),
    ],
)
def test_wrong_arguments(change, error, message):
    token, pool = token_and_pool(Case(1, batch=5))
    with pytest.raises(error, match=message):
        jax_na.gated_delta_rule_step(**token | {"pool": pool, "slots": SLOTS} | change)


class Mixer:
    """The convolution, the norm and the rule. The last four channels of its input are gates."""

    def __init__(self, dim, dtype, separate_norm):
        self.dim, self.separate_norm = dim, separate_norm
        self.weight = jnp.asarray(np.random.default_rng(0).standard_normal((4 * dim, 4)), dtype)

    def empty_states(self, count):
        conv = jnp.zeros((count, 3, 4 * self.dim), self.weight.dtype)
        return conv, jnp.zeros((count, 2, self.dim, self.dim))

    def rule_inputs(self, x, mixed):
        query, key, value = jnp.split(mixed.reshape(*x.shape[:-1], 4, self.dim), [1, 2], -2)
        if self.separate_norm:
            query, key = jax_na.l2norm(query), jax_na.l2norm(key)
        return query, key, value, -jnp.abs(x[..., -4:-2]) / 8, jnp.abs(x[..., -2:]).clip(max=1)

    def run(self, x, states, offsets=None):
        mixed, conv = jax_na.causal_conv1d(
            x[..., :-4], self.weight, activation="silu", initial_state=states[0], cu_seqlens=offsets
        )
        options = {"qk_l2norm": not self.separate_norm, "batch_invariant": True}
        out, state = jax_na.gated_delta_rule(
            *self.rule_inputs(x, mixed), initial_state=states[1], cu_seqlens=offsets, **options
        )
        return out, (conv, state)

    def step(self, x, pools, slots):
        mixed, conv = jax_na.causal_conv1d_step(
            x[..., :-4], self.weight, pools[0], slots, activation="silu"
        )
        out, state = jax_na.gated_delta_rule_step(
            *self.rule_inputs(x, mixed), pools[1], slots, qk_l2norm=not self.separate_norm
        )
        return out, (conv, state)


@pytest.mark.parametrize(
    ("dim", "dtype", "separate_norm"),
    [(128, "bfloat16", False), (64, "float16", True), (32, "float32", False), (5, "float32", True)],
)
def test_same_bits_in_any_batch_packing_or_split(dim, dtype, separate_norm):
    mixer = Mixer(dim, dtype, separate_norm)
    # The compiler's optimizations are what could break this, and the other tests turn them off.
    optimized = {
        "compiler_options": {
            "xla_backend_optimization_level": 3,
            "xla_llvm_disable_expensive_passes": False,
        }
    }
    run, step = jax.jit(mixer.run, **optimized), jax.jit(mixer.step, **optimized)
    x = jnp.asarray(np.random.default_rng(1).standard_normal((3, 37, 4 * dim + 4)), dtype)
    (alone,), (_, (final,)) = run(x[1:2], mixer.empty_states(1))

    def assert_same(out, state):
        np.testing.assert_array_equal(np.float32(out), np.float32(alone))
        np.testing.assert_array_equal(state, final)

    out, (_, states) = run(x, mixer.empty_states(3))
    assert_same(out[1], states[1])

    packed = x.reshape(1, -1, x.shape[-1])
    out, (_, states) = run(packed, mixer.empty_states(4), jnp.array([0, 2, 37, 74, 100]))
    assert_same(out[0, 37:74], states[2])

    pieces, pools = [], mixer.empty_states(3)
    for piece in (slice(0, 2), slice(2, 30)):
        out, pools = run(x[:, piece], pools)
        pieces.append(out[1])
    for t in range(30, 37):
        slots = jnp.array([1, 0, 2][: 1 + t % 2 * 2])
        out, pools = step(x[slots, t], pools, slots)
        pieces.append(out[:1])
    assert_same(jnp.concatenate(pieces), pools[1][1])

    # The forward pass of training.
    (out, (_, states)), _ = jax.jit(
        lambda x: jax.vjp(mixer.run, x, mixer.empty_states(3)), **optimized
    )(x)
    assert_same(out[1], states[1])
