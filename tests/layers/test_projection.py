"""The layers' projections, which take the form of a convolution on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na.linen
import jax_na.nnx
from jax_na._layers.projection import product_for
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.programs import collectives


def project(use_bias):
    def product(x, kernel):
        with device.assume_card(H100):
            return product_for(use_bias)(x, kernel, (((x.ndim - 1,), (0,)), ((), ())))

    return product


def small_integers(*shapes):
    """Their products and sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-1, 2, shape), "bfloat16") for shape in shapes]


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda *x: f(*x)[..., ::3].astype("float32").sum(), (0, 1)),
    "jvp": lambda f: lambda x, kernel: jax.jvp(lambda x: f(x, kernel), (x,), (x[::-1],)),
    "ensemble": lambda f: lambda x, kernel: jax.vmap(f, (None, 0))(x, jnp.stack([kernel, -kernel])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("grid", [(5,), (3, 4), (2, 3, 2)])
def test_it_equals_the_plain_product(grid, transform):
    given = small_integers((2, *grid, 8), (8, 16))
    found, expected = (jax.jit(TRANSFORMS[transform](project(x))) for x in (True, False))
    assert found.lower(*given).as_text().count("stablehlo.convolution") <= 1
    assert "conv_general_dilated" in str(found.trace(*given).jaxpr)
    jax.tree.map(np.testing.assert_array_equal, found(*given), expected(*given))


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_splits_it_without_traffic(axis_type):
    mesh = jax.make_mesh((2, 2, 2), tuple("abc"), (axis_type,) * 3, devices=jax.devices("cpu"))
    given, specs = small_integers((4, 6, 5, 8), (8, 16)), [P("a", "b"), P(None, "c")]
    placed = jax.device_put(given, [NamedSharding(mesh, spec) for spec in specs])
    compiled = jax.jit(project(True)).lower(*placed).compile()
    assert collectives(compiled) == []
    np.testing.assert_array_equal(compiled(*placed), project(False)(*given))


@pytest.mark.gpu
def test_both_kinds_of_layer_add_their_biases_inside_the_products():
    x, options = jnp.ones((2, 16, 16, 64), "bfloat16"), {"dtype": jnp.bfloat16}
    layer = jax_na.nnx.NeighborhoodAttention(2, 64, (7, 7), **options, rngs=nnx.Rngs(0))
    module = jax_na.linen.NeighborhoodAttention(2, (7, 7), **options)
    with jax.numpy_dtype_promotion("standard"):
        programs = (
            jax.jit(lambda layer, x: layer(x)).lower(layer, x),
            jax.jit(module.apply).lower(module.init(jax.random.key(0), x), x),
        )
    for program in programs:
        assert " add(" not in program.compile().as_text()
