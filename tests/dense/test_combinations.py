"""Any set of dense attention's arguments runs on kernels, and gives the oracle's results."""

import contextlib
import dataclasses
import itertools

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

import jax_na
from jax_na._runtime import device
from tests import test_tangents
from tests.backends import BACKENDS, check, within_reach
from tests.dense.cases import SEGMENTS, Case

SPELLINGS = list(map("".join, itertools.product("B1", "H1", "T1", "S1")))


@st.composite
def cases(draw):
    batch, keys = draw(st.integers(1, 4)), draw(st.integers(2, 400))
    queries = draw(st.sampled_from([1, 3, 17, 130, 260, keys]))

    def perhaps(values):
        return draw(st.none() | values)

    def of_each_item(least, most):
        return st.tuples(*[st.integers(least, most)] * batch)

    heads, kv_heads = draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]))
    window = perhaps(st.tuples(*[st.integers(-20, 300)] * 2))
    return Case(
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        dim=draw(st.sampled_from([32, 64, 128]) | st.integers(8, 128)),
        value_dim=perhaps(st.integers(8, 128)),
        bias=perhaps(st.sampled_from(SPELLINGS)),
        bias_dtype=perhaps(st.just("float32")),
        mask=perhaps(st.sampled_from(SPELLINGS)),
        key_mask=perhaps(st.sampled_from("B1")),
        is_causal=draw(st.booleans()),
        window=window,
        traces_window=bool(window) and (draw(st.booleans()) or -1 in window),
        query_lengths=perhaps(of_each_item(0, queries)),
        key_lengths=perhaps(of_each_item(0, keys)),
        offset=perhaps(st.integers(-9, keys) | of_each_item(-9, keys)),
        segments=perhaps(st.sampled_from(list(SEGMENTS))),
        scale=perhaps(st.tuples(*[st.sampled_from([0.05, 0.15, -0.1])] * heads)),
        cap=perhaps(st.just(1.0)),
        dropout=draw(st.sampled_from([0, 0.25])),
        sinks=draw(st.booleans()),
        with_lse=True,
    )


def drawn(count, seed=0):
    """Decorates a function of a case."""
    settings = hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    return lambda f: hypothesis.seed(seed)(settings(hypothesis.given(cases())(f)))


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=BACKENDS[name].marks)
        for name, seeds in {"xla": 1, "cpu": 1, "sm90": 6, "sm80": 6}.items()
        for seed in range(seeds)
    ],
)
def test_results_gradients_and_tangents(name, seed):
    backend = BACKENDS[name]
    dtype = backend.dtypes[seed % len(backend.dtypes)]

    @drawn(6, seed)
    def holds(case):
        check(within_reach(case, name), name, dtype)
        if backend.kernels == "flash":
            case = dataclasses.replace(case, scale=None)
            test_tangents.check(case, "fused", dtype, "flash", list(case.inputs(dtype)))

    # On a card with few multiprocessors, a block takes many tiles.
    card = device.kernel_card() if backend.kernels == "flash" and seed >= 3 else None
    with (
        device.assume_card(dataclasses.replace(card, processors=2))
        if card
        else contextlib.nullcontext()
    ):
        holds()


@pytest.mark.parametrize(
    ("card", "dtype"), [("H100", "bfloat16"), ("A100", "float32"), ("L4", "float16")]
)
def test_every_direction_has_kernels_by_default(card, dtype):
    @drawn(10)
    def holds(case):
        def loss(inputs):
            return case.attend(inputs, None).astype("float32").sum()

        def step(inputs):
            return jax.grad(loss)(inputs), jax.jvp(loss, (inputs,), (inputs,))

        passes = jax_na.explain(step, case.inputs(dtype), card=card).passes
        assert {each.direction for each in passes} == {"forward", "backward", "tangent"}
        assert all(each.kernels and "cudnn" not in each.kernels[0] for each in passes)

    holds()
