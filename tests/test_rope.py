"""Rotary positions against complex multiplication."""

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
        ({"pairs": (3, 2)}, ValueError, "only 8 channels for them all"),
        ({"pairs": 1, "fraction": 0.5}, ValueError, "pass one of them"),
        ({"base": 0}, ValueError, "base is 0; it must be positive"),
        ({"base": None}, TypeError, "base is None"),
        ({"offset": (1, 2, 3)}, ValueError, "the grid has 2 axes"),
        ({"offset": 0.5}, TypeError, "offset has dtype float32; pass integers"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jax_na.axial_rope(**{"x": normal(1, 4, 5, 2, 8)} | options)


def turned(x, angles, interleaved):
    """By complex multiplication."""
    pairs, found = angles.shape[-1], np.float64(x)
    real = np.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    z = (found[..., real] + 1j * found[..., imaginary]) * np.exp(1j * np.float64(angles))
    found[..., real], found[..., imaginary] = z.real, z.imag
    return found


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("shape", [(5,), (4, 1, 1, 8), (2, 4, 5, 3, 3), (0,)])
def test_rope_and_the_gradient_of_its_angles(shape, interleaved):
    x, angles, change = normal(2, 4, 5, 3, 17), 3 * normal(*shape), np.cos(normal(*shape))
    found, tangent = jax.jvp(
        lambda a: jax_na.rope(x, a, interleaved=interleaved), [angles], [change]
    )
    np.testing.assert_allclose(found, turned(x, angles, interleaved), atol=1e-5)
    ahead, behind = (
        turned(x, angles + 1e-6 * n * np.float64(change), interleaved) for n in (1, -1)
    )
    np.testing.assert_allclose(tangent, (ahead - behind) / 2e-6, atol=1e-4)


@pytest.mark.parametrize("channels", [(44, 42, 42), (16, 56, 56)], ids=["Wan", "FLUX"])
def test_each_axis_has_its_own_number_of_pairs(channels):
    """Both models give an axis with `n` channels the rates `10000 ** (-arange(0, n, 2) / n)`."""
    x, positions = normal(1, 3, 4, 5, 2, 128), np.indices((3, 4, 5))[..., None, None]
    along = (
        at * 1e4 ** (-np.arange(0, n, 2) / n) for at, n in zip(positions, channels, strict=True)
    )
    angles, pairs = np.concatenate([*along], -1), [n // 2 for n in channels]
    np.testing.assert_allclose(jax_na.axial_angles((3, 4, 5), pairs), angles[None], 1e-6)
    np.testing.assert_allclose(
        jax_na.axial_rope(x, pairs=pairs), turned(x, angles, True), atol=1e-5
    )


def test_halves_turn_as_in_qwen_vl():
    """It computes `x * cos + rotate_half(x) * sin`, with each angle on both halves."""
    x, angles = normal(2, 9, 2, 16), normal(2, 9, 1, 8)
    twice, rotated_half = np.tile(angles, 2), np.concatenate([-x[..., 8:], x[..., :8]], -1)
    expected = x * np.cos(twice) + rotated_half * np.sin(twice)
    np.testing.assert_allclose(jax_na.rope(x, angles, interleaved=False), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [(x, "at most 4 pairs") for x in [(), (5,)]]
    + [(x, r"must broadcast .* here \(1, 4, 5, 2, 4\)") for x in [(3, 1, 4), (1, 1, 4, 5, 2, 4)]],
)
def test_wrong_angles(shape, cause):
    with pytest.raises(ValueError, match=cause):
        jax_na.rope(normal(1, 4, 5, 2, 8), np.zeros(shape, np.float32))
