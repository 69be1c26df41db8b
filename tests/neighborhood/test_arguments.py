"""Bad arguments fail at trace time with their name; unusual good ones work."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.neighborhood.cases import ROUTES, Case


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


GOOD = {name: shaped(2, 8, 9, 4, 16) for name in ("query", "key", "value")} | {"kernel_size": 3}
EXTRA = {"additional_keys": shaped(2, 5, 4, 16), "additional_values": shaped(2, 5, 4, 16)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": shaped(8, 4, 16)}, ValueError, r"query has shape \(8, 4, 16\).*1 to 3 grid"),
        ({"query": shaped(*[2] * 7)}, ValueError, "query has shape.*1 to 3 grid"),
        ({"query": [[1.0]]}, TypeError, "query is a list"),
        ({"value": None}, TypeError, "value is a NoneType"),
        ({"key": shaped(2, 8, 9, 4, 16, dtype="int32")}, TypeError, "key has dtype int32.*float"),
        ({"value": shaped(2, 8, 9, 4, 16, dtype="complex64")}, TypeError, "value has dtype"),
        ({"key": shaped(3, 8, 9, 4, 16)}, ValueError, r"key has shape \(3, 8.*batch and grid"),
        ({"key": shaped(2, 8, 9, 4, 8)}, ValueError, "head sizes must be equal"),
        ({"value": shaped(2, 8, 9, 2, 16)}, ValueError, "value has shape.*equally many heads"),
        ({"query": shaped(2, 8, 9, 6, 16)}, ValueError, "key has 4 heads and query has 6"),
        ({"kernel_size": 0}, ValueError, "kernel_size is 0.*at least 1"),
        ({"kernel_size": 3.0}, TypeError, "kernel_size is 3.0.*integer"),
        ({"kernel_size": True}, TypeError, "kernel_size is True"),
        ({"kernel_size": "3"}, TypeError, "kernel_size is '3'"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size is .* grid has 2 axes"),
        ({"kernel_size": (3, 10)}, ValueError, "grid axis 1 has length 9.*at least 10"),
        ({"kernel_size": shaped(dtype="int32")}, TypeError, "kernel_size is traced"),
        ({"stride": (1, 4)}, ValueError, "stride is 4 on grid axis 1.*kernel_size is 3"),
        ({"dilation": -1}, ValueError, "dilation is -1"),
        ({"dilation": 3}, ValueError, "grid axis 0 has length 8.*at least 9"),
        ({"is_causal": 0.5}, TypeError, "is_causal is 0.5"),
        ({"is_causal": [True]}, ValueError, "is_causal is .* grid has 2 axes"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": shaped(5)}, ValueError, r"scale has shape \(5,\)"),
        ({"rpb": shaped(4, 3, 3)}, ValueError, r"rpb has shape \(4, 3, 3\).*\(4, 5, 5\)"),
        ({"rpb": shaped(4, 5, 5, dtype="int32")}, TypeError, "rpb has dtype int32"),
        ({"additional_keys": shaped(2, 5, 4, 16)}, ValueError, "both or neither"),
        (
            EXTRA | {"additional_values": shaped(2, 6, 4, 16)},
            ValueError,
            r"_values.*\(2, 5, 4, 16\)",
        ),
        (EXTRA | {"additional_keys": shaped(2, 5, 16)}, ValueError, r"_keys.*\(2, 5, 4, 16\)"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'.*'fused'"),
        ({"implementation": "cudnn"}, NotImplementedError, "cannot use implementation='cudnn'"),
    ],
)
def test_bad_argument(change, error, message):
    given = GOOD | change
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda arrays: jax_na.neighborhood_attention(**(given | arrays)), arrays)


@pytest.mark.parametrize(
    ("function", "rank"), [(jax_na.na1d, 1), (jax_na.na2d, 2), (jax_na.na3d, 3)]
)
def test_each_rank_has_its_function(function, rank):
    for given in (1, 2, 3):
        x = jnp.ones((1, *[3] * given, 1, 4))
        if given == rank:
            assert function(x, x, x, 3).shape == x.shape
        else:
            with pytest.raises(ValueError, match=f"na{rank}d takes {rank + 3} axes"):
                function(x, x, x, 3)


def test_positional_order_is_nattens():
    parameters = inspect.signature(jax_na.na2d).parameters.values()
    assert " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD) == (
        "query key value kernel_size stride dilation is_causal scale "
        "additional_keys additional_values"
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {"kernel_size": [3, 3], "is_causal": [False, False]},
        {"kernel_size": np.int64(3), "is_causal": np.False_},
        {"kernel_size": np.array([3, 3]), "dilation": (np.int32(1), 1)},
        {"kernel_size": 3, "scale": np.float32(0.25), "precision": jax.lax.Precision.HIGHEST},
        {"kernel_size": 3, "scale": jnp.asarray(0.25)},
        {
            "kernel_size": 3,
            "additional_keys": np.ones((1, 0, 2, 16), np.float32),
            "additional_values": np.ones((1, 0, 2, 16), np.float32),
        },
    ],
)
def test_other_spellings(spelling):
    inputs = Case((5, 6), 3, dim=16, table=False).inputs("float32")
    expected = jax_na.na2d(**inputs, kernel_size=(3, 3), precision="highest")
    found = jax_na.na2d(**inputs, **({"precision": "highest"} | spelling))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
def test_empty_batch(implementation, dtype):
    case = Case((5, 6), 3, batch=0, value_dim=8, additional=2)
    found = case.results(case.inputs(dtype), case.cotangents(dtype), implementation)
    assert (found["out"].shape, found["out"].dtype) == ((0, 5, 6, 2, 8), dtype)
    assert (found["lse"].shape, found["lse"].dtype) == ((0, 5, 6, 2), jnp.float32)
    np.testing.assert_array_equal(found["d_rpb"], np.zeros((2, 5, 5)))
