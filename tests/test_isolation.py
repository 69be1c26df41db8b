"""A NaN or an infinity reaches the tokens that see it, and no others."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.machine import force_kernel
from tests.backends import BACKENDS

TOKENS = 70
QUERY, KEY = np.ogrid[:TOKENS, :TOKENS]
DOCUMENTS = np.arange(TOKENS) // 20
SAME_DOCUMENT = DOCUMENTS[QUERY] == DOCUMENTS[KEY]
IS_NEAR = abs(QUERY - KEY) <= 3
IS_EVEN = (QUERY - KEY) % 2 == 0
EVEN_SLOTS = np.arange(-3, 4) % 2 == 0
TRUNCATED = {"kernel_size": 7, "boundary": "truncate"}


def as_bias(visible):
    return np.float32(np.where(visible, 0, -np.inf))


def on_a_grid(*x):
    grids = (a.reshape(1, 7, 10, *a.shape[2:]) for a in x)
    return jax_na.na2d(*grids, 3, boundary="truncate").reshape(x[0].shape)


def with_additional_keys(q, k, v):
    additional = {"additional_keys": k[:, :3], "additional_values": v[:, :3]}
    return jax_na.na1d(q, k, v, **TRUNCATED, **additional, sinks=np.ones(2, "float32"))


def unfused(q, k, v):
    weights = jax.nn.softmax(jax_na.neighborhood_logits(q, k, 7, is_causal=True))
    return jax_na.neighborhood_apply(weights, v, 7, is_causal=True)


def dense(**options):
    return functools.partial(jax_na.dot_product_attention, **options)


def na1d(**options):
    return functools.partial(jax_na.na1d, **TRUNCATED, **options)


# Each is a function of query, key and value, and the pairs that it sees.
CALLS = {
    "documents": (
        dense(is_causal=True, segment_ids=DOCUMENTS[None], logits_soft_cap=5),
        SAME_DOCUMENT & (KEY <= QUERY),
    ),
    "local": (dense(local_window_size=3), IS_NEAR),
    "grid": (on_a_grid, (abs(QUERY // 10 - KEY // 10) <= 1) & (abs(QUERY % 10 - KEY % 10) <= 1)),
    "rpb": (na1d(rpb=as_bias([np.arange(-6, 7) % 2 == 0] * 2)), IS_NEAR & IS_EVEN),
    "slot_mask": (na1d(mask=EVEN_SLOTS), IS_NEAR & IS_EVEN),
    "slot_bias": (na1d(bias=as_bias(EVEN_SLOTS)), IS_NEAR & IS_EVEN),
    "additional": (with_additional_keys, IS_NEAR | (KEY < 3)),
    "unfused": (unfused, (KEY <= QUERY) & (KEY > QUERY - 7)),
    "causal": (dense(is_causal=True), KEY <= QUERY),
    "key_mask": (dense(key_mask=KEY != 45, local_window_size=3), IS_NEAR & (KEY != 45)),
    "mask": (dense(mask=IS_EVEN), IS_EVEN),
    "bias": (dense(bias=as_bias(IS_EVEN), key_mask=KEY != 45), IS_EVEN & (KEY != 45)),
}
_OF_WINDOWS = ["local", "grid", "rpb", "additional", "causal", "key_mask"]
ON_BACKEND = {
    "xla": [*CALLS],
    "cpu": [*_OF_WINDOWS, "slot_mask", "slot_bias", "documents", "mask", "bias", "unfused"],
    "patch": [*_OF_WINDOWS, "slot_mask", "slot_bias", *["unfused"] * 3],  # in each dtype
    "sm90": [*_OF_WINDOWS, "documents", "mask", "bias"],
    "sm80": [*_OF_WINDOWS, "documents", "mask", "bias"],
}


def draw(count, dtype):
    arrays = np.random.default_rng(0).standard_normal((count, 1, TOKENS, 2, 8))
    return list(arrays.astype(jnp.dtype(dtype)))


def assert_reaches(found, clean, reached, may_reach):
    """Tokens outside `may_reach` keep their bits, and those in `reached` are not finite."""
    found, clean = np.float32(found[0]), np.float32(clean[0])
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(found[~may_reach], clean[~may_reach])
    assert not np.isfinite(found[reached]).all(-1).any()


@pytest.mark.parametrize(
    ("name", "backend", "dtype"),
    [
        pytest.param(name, backend, dtypes[n % len(dtypes)], marks=marks)
        for backend, (_, _, dtypes, marks) in BACKENDS.items()
        for n, name in enumerate(ON_BACKEND.get(backend, ()))
    ],
)
def test_outputs_and_gradients(name, backend, dtype):
    (function, visible), (route, kernels, *_) = CALLS[name], BACKENDS[backend]

    @jax.jit
    def run(query, key, value, d_out):
        with jax_na.use_implementation(route), force_kernel(None if kernels == "cpu" else kernels):
            out, pull_back = jax.vjp(function, query, key, value)
        return out, *pull_back(d_out)

    clean, nothing = run(*draw(4, dtype)), np.zeros(TOKENS, bool)
    for token, spoiled in itertools.product((4, 45), range(4)):
        queries = visible[:, token] if spoiled in (1, 2) else np.arange(TOKENS) == token
        keys = visible[queries].any(0)
        # A cotangent changes no output, and the value's gradient does not depend on the value.
        outputs, values = nothing if spoiled == 3 else queries, nothing if spoiled == 2 else keys
        may_reach, must_reach = (outputs, queries, keys, keys), (outputs, queries, keys, values)
        if route == "xla" and spoiled < 3:  # which shows in the output and dQ alone
            must_reach = outputs, queries, nothing, nothing
        # An infinity need not arrive: a cap bounds it, and a logit of -inf hides its pair.
        for fill, reached in ((np.nan, must_reach), (np.inf, [nothing] * 4)):
            arrays = draw(4, dtype)
            arrays[spoiled][0, token, :, 1] = fill
            for results in zip(run(*arrays), clean, reached, may_reach, strict=True):
                assert_reaches(*results)


@pytest.mark.gpu
@pytest.mark.sm80
@pytest.mark.parametrize("window", [None, 140])
def test_a_causal_call_that_cudnn_takes_by_default(window):
    options = {"is_causal": True, "local_window_size": window and (window, 0)}
    attend = jax.jit(lambda q, k, v: dense(**options)(q, k[:, :, :2], v[:, :, :2]))
    arrays = np.random.default_rng(0).standard_normal((3, 1, 400, 4, 16)).astype(jnp.bfloat16)
    assert [call.route for call in jax_na.explain(attend, *arrays)] == ["cudnn"]
    clean, behind = attend(*arrays), np.arange(400) - 200
    sees = (behind >= 0) & (behind <= (window or 400))
    for spoiled in 1, 2:
        own = arrays.copy()
        own[spoiled, 0, 200, 1, 3] = np.nan
        found = attend(*own)
        assert_reaches(found[:, :, 2:], clean[:, :, 2:], sees, sees)
        np.testing.assert_array_equal(found[:, :, :2], clean[:, :, :2])


@pytest.mark.parametrize(
    "device", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("cpu", "gpu")]
)
def test_a_retry_adds_to_the_rpb_gradient_once(device):
    """The mask hides the key that is NaN, but the kernels still read it."""
    slots = np.arange(TOKENS)[:, None] + np.arange(-3, 4)
    attend = na1d(mask=(slots != 45)[None, :, None], implementation="fused")
    gradient = jax.jit(jax.grad(lambda rpb, *x: jnp.square(attend(*x, rpb=rpb)).sum()))
    rpb, (query, key, value) = np.zeros((2, 13), "float32"), draw(3, "float32")
    expected = np.asarray(gradient(rpb, query, key, value))
    assert np.isfinite(expected).all() and expected.any()
    spoiled = np.where((np.arange(TOKENS) == 45)[:, None, None], np.nan, key)
    np.testing.assert_array_equal(gradient(rpb, query, spoiled, value), expected)


@pytest.mark.cpu
def test_finer_queries_that_fill_part_of_a_key():
    """Keys 44 and 45 each get one of their two queries, whose bias hides all later keys."""
    query, key, value = draw(3, "float32")
    value[0, 46] = np.nan
    place = {"queries_per_key": 2, "query_offset": 89, "implementation": "fused"}
    attend = na1d(bias=as_bias(np.tile(np.arange(7) < 4, (1, 2, 1, 1))), **place)
    gradients = jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2))(query[:, :2], key, value)
    assert all(np.isfinite(x).all() and x.any() for x in gradients)
