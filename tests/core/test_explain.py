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


def test_asks_about_a_card_that_is_not_present():
    x = jax.ShapeDtypeStruct((2, 4096, 4, 128), jnp.bfloat16)
    attend = jax.jit(lambda x: jax_na.dot_product_attention(x, x, x))
    before = jax_na.explain(attend, x)
    found = {card: jax_na.explain(attend, x, card=card) for card in ("H100", "a100", "T4")}
    assert [call.route for (call,) in found.values()] == ["fused", "cudnn", "xla"]
    assert "T4 has compute capability 7.5" in str(found["T4"])
    assert str(jax_na.explain(attend, x)) == str(before)
    with pytest.raises(ValueError, match=r"card is 'H900'; pass one of .*'H100'"):
        jax_na.explain(attend, x, card="H900")


def test_says_when_there_is_no_call():
    assert str(jax_na.explain(jnp.sin, jnp.ones(3))) == "No jax_na attention calls."
