"""Each operation that the kernels take, and random functions made of them, against `jnp`."""

import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_na
from jax_na._attention.functions import nodes
from jax_na._ops.function_arguments import checked_score_function
from tests.backends import BACKENDS
from tests.functions.reference import Case, check, standard

ON_ALL = [pytest.param(name, marks=BACKENDS[name].marks) for name in ("xla", "sm90", "sm80")]
TOKENS = 64

OF_INTEGERS = [
    *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min),
    *(operator.floordiv, operator.mod, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor),
    *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
    *(lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge),
    lambda x, y: ~(x ^ y) + jnp.abs(x + y) - jnp.sign(x - y) + jnp.negative(x * y),
    lambda x, y: lax.population_count(x + y) + lax.clz(x & y) + (x + y) ** 3,
    lambda x, y: lax.clamp(x, x + y, y) + (x - y) // 7 + (x - y) % 5,
    lambda x, y: lax.select_n(((x ^ y) & 1).astype("int32") + (x > y), x, y, x + y),
    lambda x, y: ~(x < y) ^ ((x + y).astype(bool) & (x != 3) | (y == x)),
    lambda x, y: (x.astype("float32") * y.astype("float32") / 4).astype(x.dtype),
    lambda x, y: (
        (x.astype("float32") / y.astype("float32") * 0).astype("int32") + (x + y).astype("int8")
    ),
]
# Each takes a number between -1 and 1.
OF_FLOATS = [
    *(jnp.exp, jnp.exp2, jnp.expm1, jnp.log1p, jax.nn.sigmoid, jnp.tanh, lax.erf, lax.erfc),
    *(jnp.sin, jnp.cos, jnp.tan, jnp.asin, jnp.acos, jnp.atan, jnp.sinh, jnp.cosh, jnp.asinh),
    *(jnp.atanh, jnp.square, jnp.negative, jax.nn.softplus, jax.nn.gelu),
    lambda x: jnp.log(x + 2) + jnp.log2(x + 2) + jnp.acosh(x + 3),
    lambda x: jnp.sqrt(x + 2) + lax.rsqrt(x + 2) + jnp.cbrt(x + 2),
    lambda x: (x + 2) ** -2 + (x + 2) ** x + jnp.atan2(x, x + 2) + x / (x + 2),
    lambda x: x * lax.stop_gradient(x) * jnp.isfinite(x) + lax.clamp(-2.0, x, 2.0),
]
# These have steps, so they take quarters, which are exact.
OF_QUARTERS = [
    *(jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.abs),
    lambda x: x % 1.5 + jnp.maximum(x, 0.1) + jnp.minimum(x, -0.1) + x // 2,
    lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, "int32") & -(2**22), "float32"),
    lambda x: (x * 129).astype("bfloat16").astype("float32") / 129 + (x.astype("float16") * 2),
]


def visible_pairs(mask_mod, backend):
    """Equal weights over one-hot values show them."""
    zeros, value = np.zeros((1, TOKENS, 1, 16), jnp.bfloat16), np.eye(TOKENS, dtype=jnp.bfloat16)
    options = {"mask_mod": mask_mod, "implementation": BACKENDS[backend].route}
    return jax_na.dot_product_attention(zeros, zeros, value[None, :, None], **options)[0, :, 0] > 0


@pytest.mark.parametrize("backend", ON_ALL[:2])
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16", "int64"])
def test_integers_at_their_limits(dtype, backend):
    """Every bit of every result goes into the mask."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    special = np.array([limits.min, limits.max, 0, 1, 2, 7, 8, 31, 32, 33, 64], dtype)
    small = np.int64(rng.integers(-40, 40, TOKENS - len(special) - 1)).astype(dtype)
    with jax.enable_x64(dtype == "int64"):
        numbers = jnp.concatenate([special, ~special[2:3], small])

        @standard
        def mask_mod(b, h, q, k):
            mixed = jnp.uint32(0)
            for operation in OF_INTEGERS:
                found = operation(numbers[q], numbers[k]).astype(numbers.dtype)
                mixed += (found ^ found >> 4 * found.dtype.itemsize).astype("uint32")
                mixed = (mixed ^ mixed >> 15) * np.uint32(0x735A2D97)
            return mixed >> 31 == 0

        at = np.arange(TOKENS, dtype=np.int32)
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.vmap(jax.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))(
                0, 0, at, at
            )
        assert 0.3 < wanted.mean() < 0.7
        np.testing.assert_array_equal(visible_pairs(mask_mod, backend), wanted)


def of_floats(x, s, b, h, q, k, operations=OF_FLOATS):
    inner = 0.9 * jnp.tanh(s + x["of_queries"][q] * x["of_keys"][k])
    return s + sum((-1) ** n * operation(inner) for n, operation in enumerate(operations)) / 3


def of_quarters(x, s, b, h, q, k):
    return s + sum(operation((q * k % 23 - 11) / 4) for operation in OF_QUARTERS) / 8


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("xla", "float32"),
        pytest.param("sm80", "float32", marks=BACKENDS["sm80"].marks),
        pytest.param("sm90", "float16", marks=BACKENDS["sm90"].marks),
    ],
)
@pytest.mark.parametrize("part", range(4))
def test_floats_and_their_derivatives(part, backend, dtype):
    def score(*arguments):
        return of_floats(*arguments, OF_FLOATS[part::3]) if part < 3 else of_quarters(*arguments)

    arrays = {"of_queries": (TOKENS,), "of_keys": (TOKENS,)}
    check(Case(None, score, arrays, grid=(TOKENS,), batch=1, dim=16), backend, dtype, False)


def test_the_lists_above_have_every_operation():
    arrays = dict.fromkeys(("of_queries", "of_keys"), jnp.zeros(TOKENS))

    @standard
    def every_operation(s, b, h, q, k):
        found = of_floats(arrays, s, b, h, q, k) + of_quarters(arrays, s, b, h, q, k)
        return found + sum(operation(q, k) for operation in OF_INTEGERS)

    def with_slope(*arguments):
        return sum(jax.value_and_grad(every_operation)(*arguments))

    used = {x.name for x in nodes.in_order([checked_score_function(with_slope, "float32").result])}
    assert nodes.ELEMENTWISE - used <= {
        "log2",
        "one_minus_square",
        "fma",
        "fmuladd",
        "polynomial",
    }  # which older JAX lacks


def draw_integer(rng, depth):
    """Returns a function of (arrays, b, h, q, k)."""
    if depth == 0:
        number = rng.randint(-9, 9) or 64
        return rng.choice(
            [
                *(lambda x, b, h, q, k: q, lambda x, b, h, q, k: k) * 2,
                lambda x, b, h, q, k: k - q + number,
                lambda x, b, h, q, k: number + h - b,
                lambda x, b, h, q, k: jnp.int32(number),
            ]
        )
    left, right = (draw_integer(rng, rng.randrange(depth)) for _ in range(2))
    mode = rng.choice(["clip", "fill"])
    operation = rng.choice(
        [
            *(operator.add, operator.sub, operator.mul, operator.xor, jnp.minimum, jnp.maximum),
            *(operator.floordiv, operator.mod) * 2,
            lambda x, y: jnp.where(x < y, abs(x), -y),
            None,
            None,
        ]
    )

    def apply(x, *indices):
        both = left(x, *indices), right(x, *indices)
        return (
            operation(*both) if operation else x["numbers"].at[both].get(mode=mode, fill_value=-3)
        )

    return apply


def draw_float(rng, depth):
    """Returns a function of (arrays, s, b, h, q, k)."""
    if depth == 0:
        first, second = draw_integer(rng, rng.randrange(3)), draw_integer(rng, rng.randrange(2))
        return rng.choice(
            [
                lambda x, s, *at: s,
                lambda x, s, *at: x["short"][at[1], first(x, *at)],
                lambda x, s, *at: x["wide"][first(x, *at), second(x, *at)],
                lambda x, s, b, h, q, k: x["of_tokens"][b, q, h, first(x, b, h, q, k)],
                lambda x, s, b, h, q, k: x["of_tokens"][b, k, 0, 1],
                lambda x, s, *at: jnp.clip(first(x, *at), -20, 20) / 10,
            ]
        )
    left, right = (draw_float(rng, rng.randrange(depth)) for _ in range(2))
    choice = draw_integer(rng, 1)
    operation = rng.choice(
        [
            lambda x, y, _: x + y,
            lambda x, y, _: x - y,
            lambda x, y, _: jnp.tanh(x) * y,
            lambda x, y, _: x / (1 + y * y),
            lambda x, y, _: jnp.logaddexp(x, y),
            lambda x, y, n: jnp.where(n % 3 == 0, x, y),
        ]
    )
    return lambda x, s, *at: operation(left(x, s, *at), right(x, s, *at), choice(x, *at))


def draw_case(seed):
    rng = random.Random(seed)
    left, right, term = draw_integer(rng, 3), draw_integer(rng, 2), draw_float(rng, 2)
    compare, queries = rng.choice([operator.le, operator.ne, operator.gt]), rng.choice([9, 70, 200])
    numbers = np.random.default_rng(seed).integers(-30, 30, (40, 150), np.int32)
    return Case(
        lambda *given: compare(left(*given), right(*given)),
        lambda x, s, *at: s + term(x, s, *at),
        {"numbers": numbers, "short": (2, 20), "wide": (30, 70), "of_tokens": (2, 200, 2, 5)},
        {
            "is_causal": rng.random() < 0.3,
            "query_offset": rng.choice([0, 0, 11, np.int32([3, -5])]),
        },
        (queries,),
        (rng.choice([queries, 150]),),
        kv_heads=rng.choice([1, 2]),
        dim=rng.choice([16, 64, 128]),
    )


@pytest.mark.parametrize("backend", ON_ALL)
@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed, backend):
    dtypes = BACKENDS[backend].dtypes
    check(draw_case(seed), backend, dtypes[seed % len(dtypes)], with_tangents=seed % 3 == 0)
