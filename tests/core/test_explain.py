import jax
import jax.numpy as jnp
import pytest

import jax_na


@pytest.mark.cpu
def test_lists_every_call_even_in_a_function_that_is_already_compiled():
    @jax.jit
    def model(x):
        x = jax_na.na1d(x, x, x, 3)
        return jax_na.na1d(x, x, x, 5, implementation="xla")

    x = jnp.ones((1, 8, 1, 4))
    model(x)
    for _ in range(2):
        first, second = explanation = jax_na.explain(model, x)
        assert (first.route, list(first.refusals)) == ("fused", [])
        assert (second.route, second.named) == ("xla", True)
    assert "float32[1,8,1,4] window 5" in str(explanation)


def test_takes_static_arguments_and_shapes_in_place_of_arrays():
    x = jax.ShapeDtypeStruct((1, 8, 8, 1, 4), jnp.float32)
    (call,) = jax_na.explain(jax_na.na2d, x, x, x, (3, 5), is_causal=True, implementation="xla")
    assert (call.operation, call.arguments) == ("na2d", "float32[1,8,8,1,4] window 3x5")


def test_says_when_there_is_no_call():
    assert str(jax_na.explain(jnp.sin, jnp.ones(3))) == "No jax_na attention calls."
