"""Trains a layer with an installed jax_na: `python -I tests/installed.py ROUTE`.

ROUTE is the one that the install should choose: "fused", or "xla" if it has no kernels.
"""

import importlib.metadata
import pathlib
import sys

import jax
import jax.numpy as jnp

import jax_na.linen
from jax_na._runtime import extension
from jax_na._runtime.cuda import compiler

folder = pathlib.Path(jax_na.__file__).parent
assert folder.parent != pathlib.Path(__file__).resolve().parents[1], "this is the checkout"
assert (folder / "py.typed").exists()
assert jax_na.__version__ == importlib.metadata.version("jax_na")

(route,) = sys.argv[1:]
assert (compiler.HEADERS / "common" / "std" / "cstdint").exists() == (route == "fused")
layer = jax_na.linen.NeighborhoodAttention(2, (3, 3))
x = jax.random.normal(jax.random.key(0), (2, 8, 9, 32))
weights = jax.jit(layer.init)(jax.random.key(1), x)


def error(weights):
    return ((layer.apply(weights, x) - jnp.roll(x, 1, 1)) ** 2).mean()


@jax.jit
def step(weights):
    loss, gradients = jax.value_and_grad(error)(weights)
    return jax.tree.map(jnp.subtract, weights, gradients), loss


assert [call.route for call in jax_na.explain(error, weights)] == [route]
assert ("custom_call @jax_na_" in step.lower(weights).as_text()) == (route == "fused")
losses = []
for _ in range(60):
    weights, loss = step(weights)
    losses.append(float(loss))
assert losses[-1] < 0.8 * losses[0], losses
print(f"jax {jax.__version__}, {extension.describe()}: loss {losses[0]:.2f} to {losses[-1]:.2f}")
