import functools

import jax
import jax.numpy as jnp
import pytest

import jax_na
from jax_na._runtime.cuda import compiler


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


def passes(function, *shapes, card="H100"):
    arrays = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return jax_na.explain(function, *arrays, card=card).passes


def test_lists_the_kernels_of_each_direction():
    def attend(x, bias):
        return jax_na.dot_product_attention(x, x, x, bias)

    shapes = (2, 512, 4, 64), (1, 4, 512, 512)
    backward = "flash_query_gradient", "flash_bias_gradient", "flash_key_gradient"
    found = [(x.direction, x.kernels) for x in passes(attend, *shapes)]
    assert found == [("forward", ("flash_forward",)), ("backward", backward)]
    plain, _ = passes(lambda x: attend(x, None), shapes[0], card="A100")
    assert plain.kernels == ("cudnn$fmhaSoftmax",)
    _, only_the_bias = passes(jax.grad(lambda *x: attend(*x).sum(), 1), *shapes)
    assert only_the_bias.kernels == backward[:2]


def test_names_the_arrays_that_are_copied():
    for dim, copies in ((16, ()), (12, ()), (10, ("query", "key", "value"))):
        forward, _ = passes(lambda x: jax_na.na2d(x, x, x, 7), (8, 56, 56, 2, dim))
        assert (forward.kernels, forward.copies) == (("patch_forward",), copies)


def test_gives_the_visible_share_of_the_computed_pairs():
    def share(length, **options):
        attend = functools.partial(jax_na.dot_product_attention, **options)
        return passes(attend, *[(8, length, 8, 128)] * 3)[0].visible_share

    assert share(4096) == 1
    assert share(4096, is_causal=True) == pytest.approx(4097 / (4096 + 128))
    assert share(4096, key_mask=jnp.ones((8, 4096), bool)) is None
    # 16 queries share 22 keys, which take two steps of 16.
    forward, _ = passes(lambda x: jax_na.na1d(x, x, x, 7), (8, 4096, 2, 32))
    assert forward.visible_share == pytest.approx(7 / 32, rel=0.02)


def test_compiles_nothing(monkeypatch):
    monkeypatch.setattr(compiler, "start", lambda *_: pytest.fail("a kernel started to compile"))
    assert passes(lambda x: jax_na.na1d(x, x, x, 5), (3, 70, 2, 32))
