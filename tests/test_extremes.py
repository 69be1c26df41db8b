"""Values at the ends of a dtype's range, on every route of every operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention.machine import force_kernel

SHAPE = (1, 64, 2, 32)


def neighborhood(q, k, v, term, **options):
    return jax_na.na1d(q, k, v, 33, rpb=jnp.full((2, 65), term), **options)


def slots(q, k, v, term, **options):
    return jax_na.na1d(q, k, v, 33, bias=jnp.full(33, term), **options)


def whole_grid(q, k, v, term, **options):
    return jax_na.na1d(q, k, v, 64, rpb=jnp.full((2, 127), term), **options)


def dense(q, k, v, term, **options):
    return jax_na.dot_product_attention(q, k, v, jnp.full((64, 64), term), **options)


def plain(q, k, v, _, **options):
    return jax_na.dot_product_attention(q, k, v, is_causal=True, **options)


def triangle(q, k, v, term, **options):
    bias, mask = jnp.full((1, 1, 2, 64, 64), term), jnp.arange(64)[None, None] < 50
    return jax_na.triangle_attention(q[None], k[None], v[None], bias, mask, **options)[0]


def on(function, route, kernel="patch", mark="gpu", dtypes=("bfloat16", "float16")):
    return [
        pytest.param(
            (function, route, kernel),
            dtype,
            id=f"{function.__name__}-{route}-{kernel}-{dtype}",
            marks=[getattr(pytest.mark, mark)] + [pytest.mark.sm80] * (kernel == "sm80"),
        )
        for dtype in dtypes
    ]


every_route = pytest.mark.parametrize(
    ("subject", "dtype"),
    [
        *(
            p
            for f in (neighborhood, dense, triangle)
            for p in on(f, "xla", None, "cpu", ["float16"])
        ),
        *(p for f in (neighborhood, slots) for p in on(f, "fused", None, "cpu", ["float16"])),
        *(p for f in (neighborhood, slots, dense, triangle) for p in on(f, "fused")),
        *(p for f in (dense, triangle) for p in on(f, "fused", "sm80")),
        *on(neighborhood, "fused", "flash"),
        *(p for f in (whole_grid, dense, triangle) for p in on(f, "cudnn")),
    ],
)


def vectors(dtype, factor=1):
    return list(
        (factor * np.random.default_rng(0).standard_normal((3, *SHAPE))).astype(jnp.dtype(dtype))
    )


def runner(function, route, kernel):
    """Gives the output, and the gradients of query, key, value, the term and the scale."""

    @jax.jit
    def run(x, term, scale, weight):
        def attend(x, term, scale):
            with force_kernel("flash" if kernel == "sm80" else kernel):
                return function(*x, term, scale=scale, implementation=route, precision="highest")

        out, pull_back = jax.vjp(attend, x, term, scale)
        d_out = (weight * (x[0] + x[2]).astype("float32")).astype(out.dtype)
        return [a.astype("float32") for a in (out, *jax.tree.leaves(pull_back(d_out)))]

    return lambda x, *numbers: jax.device_get(run(x, *map(np.float32, numbers)))


@every_route
def test_rows_of_a_huge_negative_bias_give_the_mean(subject, dtype):
    run, (q, k, v) = runner(*subject), vectors(dtype, 4)
    mean, _, _, d_value, *_ = run([q, k, v], 0, 0, 1)
    lowest = [float(jnp.finfo(name).min) for name in ("bfloat16", "float32")]
    for term in (-1e9, -1e12, -1e30, *lowest):
        assert all(np.isfinite(x).all() for x in run([q, k, v], term, 1, 1)), term
        # Beside -1e9, float32 still tells large logits apart.
        found = run([q, k, v], term, 1e-3, 1)
        np.testing.assert_allclose(found[0], mean, 0, 0.1, False, str(term))
        # cuDNN's backward cannot recover such weights, and gives no gradient.
        expected = 0 * d_value if subject[1] == "cudnn" else d_value
        np.testing.assert_allclose(found[3], expected, 0, 0.1, False, str(term))


@pytest.mark.parametrize(
    ("subject", "dtype"),
    [
        *on(neighborhood, "fused", None, "cpu", ["bfloat16"]),
        *(
            p
            for kernel in ("patch", "flash", "sm80")
            for p in on(neighborhood, "fused", kernel, dtypes=["bfloat16"])
        ),
        *(
            p
            for f in (dense, plain)
            for kernel in ("flash", "sm80")
            for p in on(f, "fused", kernel, dtypes=["bfloat16"])
        ),
    ],
)
@pytest.mark.parametrize("size", [2.0**6, 2.0**12, 2.0**17, 2.0**40])
def test_huge_products_pick_one_value(subject, dtype, size):
    """Each softmax is one-hot, so the output is a value and dV is a sum of cotangents."""
    q, k, v = vectors(dtype)
    x = [(size * q).astype(q.dtype), (size * k).astype(q.dtype), v]
    out, _, _, d_value, *_ = runner(*subject)(x, 0, 0.25, 1 / size)
    wanted, _, _, wanted_d_value, *_ = runner(subject[0], "xla", None)(x, 0, 0.25, 1 / size)
    np.testing.assert_allclose(out, wanted, 0, 0.05)
    np.testing.assert_allclose(d_value, wanted_d_value, 0.02, 0.05)


@every_route
def test_a_large_bias_keeps_every_result_finite(subject, dtype):
    run, x = runner(*subject), vectors(dtype, 4)
    for term in (-1e4, -1e6, -1e7, -1.6e7, -1.7e7, -1e8, 1e4, 1e6):
        assert all(np.isfinite(a).all() for a in run(x, term, 1, 1)), term


@every_route
@pytest.mark.parametrize(("scale", "weight"), [(1e-3, 1e-5), (1e-6, 1e-3), (0.2, 1e-5)])
def test_a_small_scale_or_cotangent_keeps_the_scale_gradient(subject, dtype, scale, weight):
    q, k, _ = vectors(dtype)
    x = [q, k, k]  # which makes the gradient a variance, whose terms do not cancel
    found = runner(*subject)(x, 0, scale, weight)[-1]
    expected = runner(subject[0], "xla", None)(x, 0, scale, weight)[-1]
    assert expected != 0
    np.testing.assert_allclose(found, expected, rtol=0.1 if dtype == "bfloat16" else 0.03)


@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        ("xla", "float16"),
        *(
            pytest.param(route, dtype, marks=pytest.mark.gpu)
            for route in ("fused", "cudnn")
            for dtype in ("bfloat16", "float16")
        ),
    ],
)
def test_masked_triangle_keys_stay_out_beside_keys_that_the_bias_hides(route, dtype):
    q, k, v = (x[None] for x in vectors(dtype))
    keep = np.arange(64)[None, None] < 16
    bias = np.broadcast_to(np.where(keep, -np.inf, 0), (1, 1, 2, 64, 64)).astype(q.dtype)
    out, pull_back = jax.vjp(
        lambda *x: jax_na.triangle_attention(*x, keep, implementation=route), q, k, v, bias
    )
    assert not any(np.float32(x).any() for x in (out, *pull_back(q)))
