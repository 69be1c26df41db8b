"""The ways around what cuDNN gets wrong or refuses."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jax_na
from jax_na._attention.backends.cudnn import pieces, versions
from jax_na._runtime import device
from jax_na._runtime.cards import B200, H100, RTX_5090
from tests.closeness import check, worst_row
from tests.dense.cases import Case
from tests.programs import custom_calls

# The batch, the key heads and the query heads of one key head are each split.
IN_PIECES = [
    Case(3, bias="1HTS", key_lengths=(7, 64, 30), with_lse=True),
    Case(2, kv_heads=2, bias="B1TS", mask="1HTS"),
    Case(1, heads=3, kv_heads=1, bias="1HTS", is_causal=True),
]


@pytest.fixture(autouse=True)
def _traced_anew():
    jax.clear_caches()
    yield
    jax.clear_caches()


def backward_calls(case):
    given = case.inputs("bfloat16"), case.cotangents("bfloat16")
    with device.assume_card(H100):
        calls = custom_calls(lambda *x: case.results(*x, "cudnn"), *given)
    return sum("Backward" in name for name in calls)


@pytest.mark.parametrize("case", IN_PIECES)
def test_a_call_past_the_limit_is_cut_into_pieces(case, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_ELEMENTS", 2 * 128 * 128)
    assert backward_calls(case) == (1 + case.with_lse) * case.batch * -(-case.heads // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("case", IN_PIECES)
def test_pieces_are_right(case, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_ELEMENTS", 2 * 128 * 128)
    check(case, "cudnn", "float16")


def test_a_head_past_the_limit_takes_another_route():
    x, keys = (jax.ShapeDtypeStruct((1, n, 1, 128), "bfloat16") for n in (2**24, 2))
    with device.assume_card(H100):
        (call,) = jax_na.explain(jax_na.dot_product_attention, x, keys, keys)
    assert call.route == "fused"
    assert "2^31" in call.refusals["cudnn"]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads", "dim", "has_bias"),
    [
        pytest.param(4095, 128, 2, 32, 1, 128, False, id="just_below"),
        pytest.param(4200, 128, 2, 32, 1, 128, False, id="queries"),
        pytest.param(4200, 2, 128, 32, 1, 128, False, id="keys_of_each_query_head"),
        pytest.param(4200, 256, 256, 8, 1, 8, True, id="pairs"),
    ],
)
def test_the_last_item_is_right_past_2_to_the_31(
    batch, queries, keys, heads, kv_heads, dim, has_bias
):
    case = Case(1, queries, keys, heads, kv_heads, dim, bias="1HTS" * has_bias)
    inputs = case.inputs("bfloat16")

    def last_of(batch, inputs):
        padding = [(batch - 1, 0)] + [(0, 0)] * 3
        x = {name: a if name == "bias" else jnp.pad(a, padding) for name, a in inputs.items()}
        _, pull_back = jax.vjp(lambda x: case.attend(x, "cudnn"), x)
        return {name: g[-1] for name, g in pull_back(x["query"])[0].items()}

    found, expected = (jax.jit(last_of, static_argnums=0)(n, inputs) for n in (batch, 1))
    for name in found:
        assert worst_row(found[name], expected[name]) < 0.02, name


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(queries=49, bias="1HTS"),
        Case(queries=40, keys=63, bias="BHTS", with_lse=True),
        Case(queries=33, keys=50, mask="B11S", is_causal=True, key_lengths=(9, 50)),
    ],
)
def test_odd_lengths_are_padded_where_cudnn_has_not_been_tried(case, monkeypatch):
    monkeypatch.setattr(versions, "loaded", lambda: (9, 99, 0))
    check(case, "cudnn", "float16")


def lowered_for_training(case, card):
    types = {
        name: jax.ShapeDtypeStruct((case.batch, *x.shape[1:]), x.dtype)
        for name, x in dataclasses.replace(case, batch=1).inputs("bfloat16").items()
    }
    train = jax.jit(jax.grad(lambda x: case.attend(x, "cudnn").astype("float32").sum()))
    with device.assume_card(card):
        return train.trace(types).lower(lowering_platforms=("cuda",)).as_text()


def ask_for_determinism(monkeypatch):
    jax.devices()  # XLA has now read its flags
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")


@pytest.mark.parametrize(
    ("card", "version", "is_deterministic", "case", "reason"),
    [
        (B200, (9, 17, 0), True, Case(), "need cuDNN 9.18"),
        (B200, (9, 18, 0), True, Case(1, bias="1HTS"), "no bias"),
        (B200, (9, 18, 0), True, Case(), None),
        (RTX_5090, (9, 18, 0), False, Case(), "sm120 before"),
        (RTX_5090, (9, 18, 1), False, Case(), None),
        (RTX_5090, (9, 19, 0), True, Case(), "none on sm120"),
        (H100, (9, 15, 0), False, Case(queries=200), "multiple of 128"),
        (H100, (9, 15, 0), False, Case(queries=256), None),
        (H100, (9, 15, 1), False, Case(queries=200), None),
    ],
)
def test_faulty_versions_are_refused(card, version, is_deterministic, case, reason, monkeypatch):
    if is_deterministic:
        ask_for_determinism(monkeypatch)
    monkeypatch.setattr(versions, "loaded", lambda: version)
    jax.clear_caches()
    with pytest.raises(NotImplementedError, match=reason) if reason else contextlib.nullcontext():
        assert "SoftmaxBackward" in lowered_for_training(case, card)


def test_deterministic_training_keeps_its_workspace_under_2_to_the_31(monkeypatch):
    ask_for_determinism(monkeypatch)
    case = Case(8, 4096, heads=32, dim=8, is_causal=True)  # 2^32 pairs
    assert lowered_for_training(case, H100).count("SoftmaxBackward") == 4
