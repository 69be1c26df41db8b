"""A key mask beside the other arguments of dense attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
import jax_na.linen
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100
from tests.closeness import assert_close, check
from tests.dense.cases import BANDS, CUDNN, SM80, SM90, XLA, Case
from tests.programs import lowered_text

CPU = pytest.param("fused", "float32", id="cpu", marks=pytest.mark.cpu)
on_every_route = pytest.mark.parametrize(("route", "dtype"), [XLA, CPU, CUDNN[0], SM80[0], SM90[0]])
NAMES = ["documents", "traced_window", "lengths", "cross", "decoding", "drafts", "everything"]


@on_every_route
@pytest.mark.parametrize("name", NAMES)
def test_beside_a_band(name, route, dtype):
    case = dataclasses.replace(BANDS[name], key_mask="1" if name == "cross" else "B")
    check(dataclasses.replace(case, cap=None) if route == "cudnn" else case, route, dtype)


@pytest.mark.cpu
def test_beside_a_static_window_and_dropout():
    check(Case(queries=150, window=(20, 7), key_mask="1", dropout=0.3), "fused", "bfloat16")


@on_every_route
def test_hidden_keys_and_the_queries_of_an_empty_item_may_hold_anything(route, dtype):
    case = Case(3, 50, 90, heads=2, key_mask="B", is_causal=True, sinks=True, with_lse=True)
    clean, dirty, cotangents = case.inputs(dtype), case.inputs(dtype), case.cotangents(dtype)
    hidden = ~case.masks["key_mask"]
    dirty["key"][hidden] = dirty["value"][hidden] = dirty["query"][2] = np.nan
    found = jax.jit(lambda *x: case.results(*x, route))(dirty, cotangents)
    assert_close(found, case.expected(clean, cotangents), dtype)


@pytest.mark.parametrize(("route", "dtype"), [XLA, CPU])
@pytest.mark.parametrize("batch_axis", ["1", "B"])
def test_vmap_over_the_mask_alone(batch_axis, route, dtype):
    case = Case(queries=24, heads=2, key_mask=batch_axis, window=(5, 2))
    inputs, masks = case.inputs(dtype), np.stack([case.masks["key_mask"], ~case.masks["key_mask"]])
    found = jax.vmap(lambda x: case.attend(inputs, route, key_mask=x))(masks)
    for own, mask in zip(found, masks, strict=True):
        np.testing.assert_allclose(own, case.attend(inputs, "xla", key_mask=mask), atol=1e-5)


@pytest.mark.parametrize("card", [H100, A100], ids=lambda card: card.name)
@pytest.mark.parametrize("attend", [jax_na.dot_product_attention, jax_na.linen.attention_fn])
def test_a_mask_that_all_queries_share_is_the_same_call(attend, card):
    x, seen = jnp.ones((2, 200, 2, 32), "bfloat16"), np.arange(400).reshape(2, 200) % 3 > 0

    def kernels_and_bias(**mask):
        with device.assume_card(card):
            text = lowered_text(lambda x: attend(x, x, x, **mask), x)
        return [line.split("custom_call")[1] for line in text.splitlines() if "custom_call" in line]

    expected = kernels_and_bias(key_mask=seen)
    assert len(expected) == len(found := kernels_and_bias(mask=seen[:, None, None])) > 0
    assert [x.split(")", 1)[1] for x in found] == [x.split(")", 1)[1] for x in expected]


@pytest.mark.cpu
@pytest.mark.parametrize("attend", [jax_na.dot_product_attention, jax_na.linen.attention_fn])
def test_a_cpu_skips_the_keys_outside_a_window(attend):
    x, seen = jax.ShapeDtypeStruct((1, 4096, 1, 8), "float32"), jnp.ones(4096, bool)
    (call,) = jax_na.explain(lambda x: attend(x, x, x, mask=seen, local_window_size=16), x)
    assert call.route == "fused"


@pytest.mark.parametrize(
    ("key_mask", "error", "message"),
    [
        (np.ones((2, 5), "float32"), TypeError, "key_mask has dtype float32; pass bool"),
        (np.ones((3, 5), bool), ValueError, r"key_mask has shape \(3, 5\).*here \(2, 5\)"),
        (np.ones((2, 1, 1, 5), bool), ValueError, r"it must be \[batch, keys\]"),
    ],
)
def test_a_wrong_key_mask_is_named(key_mask, error, message):
    x = jnp.ones((2, 5, 1, 8))
    with pytest.raises(error, match=message):
        jax_na.dot_product_attention(x, x, x, key_mask=key_mask)
