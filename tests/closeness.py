"""How close to the oracle a result must be. One rule serves every route and case."""

import jax
import jax.numpy as jnp
import numpy as np

# Logits and sums are float32 on every route, and exp magnifies the logits' rounding.
FLOAT32_SHARE = 64 * float(jnp.finfo("float32").eps)
# The error of a few elements is a matter of luck, so the plain run gets several tries.
PLAIN_RUNS = 8


def assert_close(found, expected, dtype):
    assert_within_roundings(found, expected.values, expected.sizes, dtype)
    assert_like_a_plain_run(found, expected, dtype)


def assert_like_a_plain_run(found, expected, dtype):
    """An array may be twice as far off as a plain run in `dtype`, plus a rounding of its own size.

    That holds in norm, and for the worst element against the largest.
    """
    info, plain = jnp.finfo(dtype), []
    for name in found.keys() - {"lse"}:
        want = expected.values[name]
        hidden = np.isneginf(want)

        def measures(x, hidden=hidden):
            x = np.where(hidden, 0, x)
            return np.array([np.linalg.norm(x.ravel()), np.abs(x).max(initial=0)])

        want = np.where(hidden, 0, want)
        error = measures(np.asarray(found[name]).astype(np.float64) - want)
        floor = measures(
            float(info.eps) * np.abs(want) + max(float(info.smallest_subnormal), 1e-37)
        )
        allowed = floor = floor + FLOAT32_SHARE * measures(expected.sizes[name])
        for run in range(PLAIN_RUNS):
            if (error <= allowed).all():
                break
            with np.errstate(all="ignore"):  # a plain run may overflow, and then allows nothing
                if run == len(plain):
                    plain.append(expected.plain(rounding(dtype, run)))
                usual = measures(np.nan_to_num(plain[run][name] - want, posinf=0, neginf=0))
            allowed = np.maximum(allowed, 2 * usual + floor)
        assert (error <= allowed).all(), f"{name}: norm and worst errors {error} exceed {allowed}"


def rounding(dtype, run):
    """Each run rounds at other places, as it would for inputs of another scale."""
    factor = 2 ** (run / PLAIN_RUNS)
    return lambda x: (x * factor).astype(jnp.dtype(dtype)).astype(np.float64) / factor


def assert_within_roundings(found, values, sizes, dtype):
    """Each element is within a few roundings, in `dtype`, of the terms that it sums."""
    info = jnp.finfo(dtype)
    for name, array in found.items():
        got, want = np.asarray(array).astype(np.float64), values[name]
        assert got.shape == want.shape, name
        np.testing.assert_array_equal(np.isneginf(got), np.isneginf(want), name)
        share = FLOAT32_SHARE + (0 if name == "lse" else 1.5 * float(info.eps))
        allowed = share * sizes[name] + 16 * max(float(info.smallest_subnormal), 1e-37)
        got, want = (np.where(np.isneginf(want), 0, x) for x in (got, want))
        excess = np.abs(got - want) / allowed
        worst = np.unravel_index(np.argmax(excess), excess.shape)
        assert excess.max() <= 1, f"{name}{list(worst)} is {got[worst]}, not {want[worst]}"


def assert_close_overall(found, expected, dtype):
    """Independent roundings mostly cancel, so on random inputs the whole array is closer still."""
    eps = max(float(jnp.finfo(dtype).eps), 16 * float(jnp.finfo("float32").eps))
    values, sizes, _ = expected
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
    assert_close(found, expected, dtype)
    if not replaced:
        assert_close_overall(found, expected, dtype)
    return found


def poison_free_memory():
    """Memory that held NaN before shows up any element that a kernel leaves unwritten."""
    jax.block_until_ready(_nans())


@jax.jit
def _nans():
    return [jnp.full(1 << size, jnp.nan, "bfloat16") for size in range(8, 23)]
