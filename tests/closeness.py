"""How close to the oracle a result must be. One rule serves every route and case."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_close(found, values, sizes, dtype):
    """Each element is within a few roundings, in `dtype`, of the terms that it sums."""
    info = jnp.finfo(dtype)
    # Logits and sums are float32 on every route, and exp magnifies the logits' rounding.
    float32_share = 64 * float(jnp.finfo("float32").eps)
    for name, array in found.items():
        got, want = np.asarray(array).astype(np.float64), values[name]
        assert got.shape == want.shape, name
        np.testing.assert_array_equal(np.isneginf(got), np.isneginf(want), name)
        share = float32_share + (0 if name == "lse" else 1.5 * float(info.eps))
        allowed = share * sizes[name] + 16 * max(float(info.smallest_subnormal), 1e-37)
        got, want = (np.where(np.isneginf(want), 0, x) for x in (got, want))
        excess = np.abs(got - want) / allowed
        worst = np.unravel_index(np.argmax(excess), excess.shape)
        assert excess.max() <= 1, f"{name}{list(worst)} is {got[worst]}, not {want[worst]}"


def assert_close_overall(found, values, sizes, dtype):
    """Independent roundings mostly cancel, so on random inputs the whole array is closer still."""
    eps = max(float(jnp.finfo(dtype).eps), 16 * float(jnp.finfo("float32").eps))
    for name in found.keys() - {"lse"}:
        error = np.linalg.norm(np.asarray(found[name]).astype(np.float64) - values[name])
        allowed = eps * (np.linalg.norm(values[name]) + np.linalg.norm(sizes[name]) / 16)
        assert error <= allowed, f"{name} is off by {error:.2e} in norm; {allowed:.2e} is allowed"


@jax.jit
def worst_row(found, expected):
    """The largest error of a row, between two routes. Relative to its length plus the mean."""
    found, expected = found.astype("float32"), expected.astype("float32")
    length = jnp.linalg.norm(expected, axis=-1)
    return (jnp.linalg.norm(found - expected, axis=-1) / (length + length.mean())).max()


def check(case, implementation, dtype, **replaced):
    """Runs a case, with any inputs replaced, forward and backward against the oracle."""
    inputs, cotangents = case.inputs(dtype) | replaced, case.cotangents(dtype)
    poison_free_memory()
    found = jax.jit(lambda *x: case.results(*x, implementation))(inputs, cotangents)
    assert (found["out"].dtype, found["lse"].dtype) == (dtype, jnp.float32)
    assert all(found[f"d_{name}"].dtype == x.dtype for name, x in inputs.items())
    expected = case.expected(inputs, cotangents)
    assert_close(found, *expected, dtype)
    if not replaced:
        assert_close_overall(found, *expected, dtype)
    return found


def poison_free_memory():
    """Memory that held NaN before shows up any element that a kernel leaves unwritten."""
    jax.block_until_ready(_nans())


@jax.jit
def _nans():
    return [jnp.full(1 << size, jnp.nan, "bfloat16") for size in range(8, 23)]
