"""axial_rope against complex multiplication."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na


def rotated(x, pairs, base, offset):
    found = np.float64(x)
    for place in np.ndindex(x.shape[1:-2]):
        for axis, i in np.ndindex(len(place), pairs):
            token, first = found[:, *place], 2 * (axis * pairs + i)
            angle = (place[axis] + offset[axis]) * base ** (-i / pairs)
            z = (token[..., first] + 1j * token[..., first + 1]) * np.exp(1j * angle)
            token[..., first], token[..., first + 1] = z.real, z.imag
    return found


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("grid", "dim", "fraction", "pairs", "offset"),
    [((9,), 8, 1.0, 4, (300,)), ((4, 5), 16, 0.5, 2, (0, 0)), ((2, 3, 4), 17, 1.0, 2, (5, -1, 0))],
)
def test_pairs_turn_as_documented(grid, dim, fraction, pairs, offset, dtype):
    x = normal(2, *grid, 3, dim).astype(jnp.dtype(dtype))
    rope = jax.jit(
        lambda x, offset: jax_na.axial_rope(x, base=50, fraction=fraction, offset=offset)
    )
    found, kept = rope(x, offset), slice(2 * pairs * len(grid), None)
    assert found.dtype == dtype
    expected = rotated(x, pairs, 50, offset)
    np.testing.assert_allclose(np.float64(found), expected, float(jnp.finfo(dtype).eps), 1e-4)
    np.testing.assert_array_equal(found[..., kept], x[..., kept])


def test_an_offset_for_each_batch_item():
    x = normal(2, 3, 4, 2, 8)
    found = jax_na.axial_rope(x, offset=(np.array([1, 7]), 2))
    expected = [rotated(x, 2, 10000, (first, 2))[item] for item, first in enumerate((1, 7))]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_attention_does_not_depend_on_the_offset():
    query, key, value = normal(3, 1, 5, 6, 2, 8)

    def attend(offset):
        turned = (jax_na.axial_rope(x, offset=offset) for x in (query, key))
        return jax_na.na2d(*turned, value, 3, precision="highest")

    np.testing.assert_allclose(attend(7), attend(0), 0, 1e-5)
    assert np.abs(attend(0) - jax_na.na2d(query, key, value, 3)).max() > 0.1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": normal(5, 2, 8)}, ValueError, r"x has shape \(5, 2, 8\); it must be"),
        ({"fraction": 0.3}, ValueError, "two channels for each of the 2 grid axes"),
        ({"fraction": 2}, ValueError, "must be at most 1"),
        ({"base": 0}, ValueError, "base is 0; it must be positive"),
        ({"base": None}, TypeError, "base is None"),
        ({"offset": (1, 2, 3)}, ValueError, "the grid has 2 axes"),
        ({"offset": 0.5}, TypeError, "offset has dtype float32; pass integers"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jax_na.axial_rope(**{"x": normal(1, 4, 5, 2, 8)} | options)
