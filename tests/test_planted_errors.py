"""The comparisons can fail: each must reject errors that are planted in a right result."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests import closeness
from tests.delta import cases as delta
from tests.dense import cases as dense
from tests.neighborhood import cases as neighborhood
from tests.triangle import cases as triangle

DTYPES = ["bfloat16", "float16", "float32"]


def attention(case, other, cotangents, border):
    def make(dtype):
        given = case.inputs(dtype), getattr(case, cotangents)(dtype)
        expected = case.expected(*given)
        right = {n: expected.values[n] for n in ("out", *(f"d_{name}" for name in given[0]))}
        wrong = other.expected(*given).values
        return right, wrong, border, lambda found: closeness.assert_close(found, expected, dtype)

    return make


def rule(dtype):
    """The other window lets the first document's state into the second."""
    case = delta.Case(128, offsets=(0, 70, 128))
    given = case.inputs(dtype), case.cotangents(dtype)
    wrong = dataclasses.replace(case, offsets=(0, 128, 128)).expected(*given)
    return (
        case.expected(*given),
        wrong,
        (0, 70),
        lambda x: delta.assert_right(x, case, given, dtype, 2),
    )


def but(case, **changes):
    return case, dataclasses.replace(case, **changes)


# Each gives the right results, those of another window, a border row, and the comparison.
ORACLES = {
    "neighborhood": attention(
        *but(neighborhood.CASES["2d"], boundary="truncate"), "cotangents", (0, 0, 2)
    ),
    "large_window": attention(
        *but(neighborhood.Case((400,), 301), boundary="truncate"), "cotangents", (0, 3)
    ),
    "dense": attention(*but(dense.CASES["bias_causal"], window=(180, 0)), "cotangents", (0, 199)),
    "triangle": attention(*but(triangle.CASES["uneven"], mask=None), "cotangent", (0, 0, 192)),
    "delta": rule,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operation", ORACLES)
def test_the_tests_reject(operation, dtype):
    right, of_another_window, border, compare = ORACLES[operation](dtype)
    right = {name: x.astype(jnp.dtype(dtype)) for name, x in right.items()}
    compare(right)
    planted = [(name, np.zeros_like(x)) for name, x in right.items()]
    for name in ("out", "d_query"):
        planted.append((name, right[name].copy()))
        planted[-1][1][border] = of_another_window[name][border]
    if dtype != "bfloat16":
        planted += [(name, 1.02 * np.float64(x)) for name, x in right.items()]
    for name, spoiled in planted:
        with pytest.raises(AssertionError, match=name):
            compare({name: spoiled})


def gates(x):
    return jnp.full(x.shape[:3], -0.1), jnp.full(x.shape[:3], 0.5)


def convolve(q, k, v, other):
    x = (q * v).reshape(1, 32, 16)
    return jax_na.causal_conv1d(x, k.reshape(16, 32)[:, other:4])[0]


# With `other`, the first tokens get another window.
FUNCTIONS = {
    "neighborhood": lambda *x, other: jax_na.na1d(*x, 5, boundary=["shift", "truncate"][other]),
    "dense": lambda *x, other: jax_na.dot_product_attention(
        *x, local_window_size=(2 - 2 * other, 2)
    ),
    "triangle": lambda *x, other: jax_na.triangle_attention(
        *(a[None] for a in x), jnp.zeros((1, 1, 1, 32, 32)), jnp.arange(32)[None, None] >= 8 * other
    )[0],
    "delta": lambda *x, other: jax_na.gated_delta_rule(
        *x, *gates(x[0]), qk_l2norm=True, cu_seqlens=[0, other, 32]
    )[0],
    "convolution": lambda *x, other: convolve(*x, 3 * other),
}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("operation", "dtype"),  # the delta rule has no kernel for float32
    [pair for pair in itertools.product(FUNCTIONS, DTYPES) if pair != ("delta", "float32")],
)
def test_compare_rejects(operation, dtype):
    function = FUNCTIONS[operation]
    rng = np.random.default_rng(0)
    inputs = list(rng.standard_normal((3, 1, 32, 1, 16)).astype(jnp.dtype(dtype)))
    with jax_na.use_implementation("xla"):
        of_another_window = jax.jit(lambda *x: function(*x, other=1))(*inputs)[0, 1]

    def spoiled_on_kernel_routes(q, k, v):
        found = jax_na.explain(lambda: function(q, k, v, other=0))
        spoils = (found.calls or found.helpers)[0].route != "xla"
        k = jax.lax.stop_gradient(k) if spoils else k
        v = v + 0.02 * spoils * (v - jax.lax.stop_gradient(v))
        out = function(q, k, v, other=0)
        known = jax.lax.stop_gradient(out)
        border = known.at[0, 1].set(of_another_window.astype(out.dtype)) if spoils else known
        return {"right": out, "border": border, "changed": known * (1 + 0.02 * spoils)}

    # Told of a card, the router picks kernel routes, for which the CPU then stands in.
    with device.assume_card(H100):
        comparison = jax_na.compare(spoiled_on_kernel_routes, *inputs)
    wrong = {error.array for error in comparison.errors if not error.ok}
    assert {"output.border", "gradient of args.1"} <= wrong
    assert dtype == "bfloat16" or {"output.changed", "gradient of args.2"} <= wrong
    assert not wrong & {"output.right", "gradient of args.0"}
    assert all(error.ok for error in comparison.errors if error.route == "xla")
