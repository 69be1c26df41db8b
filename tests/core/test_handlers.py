"""A handler checks each buffer itself, whatever Python has let through."""

import jax
import jax.numpy as jnp
import pytest

import jax_na
from tests.delta.cases import Case

pytestmark = pytest.mark.gpu


def triangle():
    x = jnp.ones((1, 2, 20, 2, 16), "bfloat16")
    return (
        (lambda x, bias: jax_na.triangle_attention(x, x, x, bias)),
        x,
        jnp.ones((1, 1, 2, 20, 20)),
    )


def dense():
    def attend(x, bias):
        options = {"is_causal": True, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
        return jax_na.dot_product_attention(x, x, x, bias, bias > 0, **options)

    return attend, jnp.ones((2, 20, 2, 16), "bfloat16"), jnp.ones((1, 2, 20, 20))


def rule():
    case = Case(70, offsets=(0, 5, 70))
    return (lambda x: case.run(x)[0]), case.inputs("bfloat16")


def split_rule():
    case = Case(8192, heads=1, channels=True)
    return (lambda x: case.run(x)[0]), case.inputs("bfloat16")


def step():
    inputs = Case(1, batch=3).inputs("bfloat16")
    pool, slots = inputs.pop("initial_state"), jnp.arange(3)
    token = {name: x[:, 0] for name, x in inputs.items()}
    return (lambda x: jax_na.gated_delta_rule_step(**x, pool=pool, slots=slots)[0]), token


def convolution():
    def convolve(x, weight):
        return jax_na.causal_conv1d(x, weight, cu_seqlens=[0, 4, 9])[0]

    return convolve, jnp.ones((1, 9, 8)), jnp.ones((8, 4))


def in_segments():
    def convolve(x, weight):
        return jax_na.causal_conv1d(x, weight, segment_ids=jnp.arange(9)[None] // 4)[0]

    return convolve, jnp.ones((1, 9, 8)), jnp.ones((8, 4))


@pytest.mark.parametrize(
    "make",
    [
        triangle,
        dense,
        pytest.param(dense, marks=pytest.mark.sm80),
        rule,
        split_rule,
        step,
        convolution,
        in_segments,
    ],
)
def test_each_buffer_of_the_wrong_type_or_size_is_refused(make, monkeypatch):
    function, *inputs = make()
    calls, ffi_call = [], jax.ffi.ffi_call

    def recording(target, results, **options):
        def call(*operands, **attributes):
            calls.append(
                (target, options, attributes, list(map(jax.typeof, operands)), list(results))
            )
            return ffi_call(target, results, **options)(*operands, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", recording)
    jax.jit(jax.value_and_grad(lambda x: jnp.sin(function(*x)).sum())).lower(inputs)
    assert calls
    for target, options, attributes, operands, results in calls:
        aliased = {(0, 5), (1, 1)} if options else set()  # JAX itself checks these
        for side, arrays in enumerate((operands, results)):
            for n, x in enumerate(arrays):
                if not x.size or (side, n) in aliased:
                    continue
                changed = [list(operands), list(results)]
                shorter = (x.size - 1,), x.dtype
                changed[side][n] = jax.ShapeDtypeStruct(*(shorter if n % 3 else (x.shape, "int8")))
                given = [jnp.zeros(a.shape, a.dtype) for a in changed[0]]
                with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jax_na: "):
                    jax.block_until_ready(
                        ffi_call(target, changed[1], **options)(*given, **attributes)
                    )
