"""The interface: a drop-in for jax.nn's, with errors that name the argument."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.dense.cases import Case

INPUTS = Case(2, 6, 9, kv_heads=2, dim=8).inputs("float32")
IDS = np.zeros((2, 9), "int32")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.5},
        {"local_window_size": 2},
        {"local_window_size": (-1, 3), "is_causal": None},
        {"local_window_size": (jnp.int32(1), jnp.int32(3))},
        {"is_causal": 1, "mask": True},
        {"local_window_size": (1, 3), "bias": np.arange(9, dtype="float32")},
        {"mask": np.arange(9) % 3 > 0, "bias": np.arange(24).reshape(4, 6, 1)},
        {"query_seq_lengths": np.int32([6, 2]), "key_value_seq_lengths": np.int32([3, 9])},
    ],
)
def test_means_the_same_as_jax_nn(options):
    with jax.default_matmul_precision("highest"):
        found = jax_na.dot_product_attention(**INPUTS, **options)
        with jax.numpy_dtype_promotion("standard"):
            expected = jax.nn.dot_product_attention(**INPUTS, **options)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("offset", "words"), [(3, "causal with an offset of 3"), ([3, 0], "a band set at run time")]
)
def test_explain_names_the_band(offset, words):
    attend = functools.partial(jax_na.dot_product_attention, is_causal=True, query_offset=offset)
    assert f"9 keys, {words}" in str(jax_na.explain(attend, **INPUTS))


def test_none_is_a_side_with_no_bound():
    attend = functools.partial(jax_na.dot_product_attention, **INPUTS)
    for window, same in (((None, 0), (99, 0)), ((2, None), (2, 99))):
        np.testing.assert_array_equal(*(attend(local_window_size=x) for x in (window, same)))
    for flash_attentions in ((-1, 0), (-1, -1)):
        with pytest.raises(ValueError, match="no bound, pass None"):
            attend(local_window_size=flash_attentions)


def test_offsets_in_a_list_with_a_traced_entry():
    def attend(first):
        return jax_na.dot_product_attention(**INPUTS, is_causal=True, query_offset=[first, 1])

    np.testing.assert_array_equal(jax.jit(attend)(3), attend(3))


def test_keys_and_values_in_float8_take_the_querys_dtype():
    cache = {name: INPUTS[name].astype(jnp.float8_e4m3fn) for name in ("key", "value")}
    found = jax_na.dot_product_attention(**INPUTS | cache)
    expected = jax_na.dot_product_attention(**INPUTS | jax.tree.map(np.float32, cache))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_inputs_of_rank_two_are_heads_of_one_token():
    x = INPUTS["key"][0, 0]
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax_na.dot_product_attention(x, x, x), x, atol=1e-5)


def test_no_batch_axis_and_jax_nns_name_for_the_log_sum_exp():
    single = {name: x[0] for name, x in INPUTS.items()}
    with jax.default_matmul_precision("highest"):
        found = jax_na.dot_product_attention(**single, return_residual=True)
        expected = jax.nn.dot_product_attention(**single, return_residual=True)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_axes(batch, queries, keys):
    key = jnp.ones((batch, keys, 1, 8))
    out, lse = jax_na.dot_product_attention(
        jnp.ones((batch, queries, 2, 8)), key, key, return_lse=True
    )
    np.testing.assert_array_equal(out, np.zeros((batch, queries, 2, 8)))
    np.testing.assert_array_equal(lse, np.full((batch, queries, 2), -np.inf))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones((1, 2, 6, 4, 8))}, ValueError, r"query has shape \(1, 2, 6, 4, 8\)"),
        ({"key": np.ones((3, 9, 2, 8))}, ValueError, "batches differ"),
        ({"value": np.ones((2, 8, 2, 8))}, ValueError, r"value has shape \(2, 8, 2, 8\)"),
        ({"query": np.ones((2, 6, 3, 8))}, ValueError, "key has 2 heads and query has 3"),
        ({"bias": np.ones((2, 4, 9, 6))}, ValueError, r"bias has shape.*\(2, 4, 6, 9\)"),
        ({"bias": np.ones((6, 9), bool)}, TypeError, "bias has dtype bool"),
        ({"mask": np.ones((2, 9), bool)}, ValueError, r"mask has shape \(2, 9\)"),
        ({"mask": np.ones((6, 9), "float32")}, TypeError, "mask has dtype float32.*as bias"),
        ({"query_seq_lengths": np.int32([1, 2, 3])}, ValueError, r"query_seq_lengths.*\(2,\)"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "key_value_seq_lengths has dtype"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size"),
        ({"value": np.ones((2, 9, 2, 0))}, ValueError, "head size must be at least 1"),
        ({"local_window_size": jnp.float32(2)}, TypeError, "local_window_size"),
        ({"local_window_size": (jnp.int32([1, 2]), 0)}, TypeError, "traced scalars"),
        ({"query_offset": 1.5}, TypeError, "query_offset is 1.5"),
        ({"query_offset": True}, TypeError, "query_offset is True"),
        ({"query_offset": np.ones(2)}, TypeError, "query_offset is"),
        ({"query_offset": [1, 2, 3]}, ValueError, r"query_offset has shape \(3,\).*\(2,\)"),
        ({"segment_ids": IDS[:, :6]}, ValueError, "6 queries and 9 keys.*key_segment_ids"),
        ({"key_segment_ids": IDS}, ValueError, "without segment_ids"),
        ({"segment_ids": IDS, "key_segment_ids": IDS}, ValueError, r"^segment_ids.*\(2, 6\)"),
        ({"segment_ids": IDS[:, :6], "key_segment_ids": IDS[0]}, ValueError, r"^key_.*\(2, 9\)"),
        ({"segment_ids": IDS[:, :6] > 0, "key_segment_ids": IDS}, TypeError, "dtype bool"),
        ({"is_causal": "yes"}, TypeError, "is_causal is 'yes'"),
        ({"implementation": "cudnn"}, NotImplementedError, "cannot use implementation='cudnn'"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        jax_na.dot_product_attention(**(INPUTS | change))
