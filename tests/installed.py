"""Trains a layer on the kernels of an installed jax_na: `python -I tests/installed.py`."""

import pathlib

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na.nnx
from jax_na._core import extension

folder = pathlib.Path(jax_na.__file__).parent
assert folder.parent != pathlib.Path(__file__).resolve().parents[1], "this is the checkout"
assert (folder / "py.typed").exists()

layer = jax_na.nnx.NeighborhoodAttention(2, 32, (3, 3), implementation="fused", rngs=nnx.Rngs(0))
x = jax.random.normal(jax.random.key(0), (2, 8, 9, 32))


@jax.jit
def step(layer):
    loss, gradients = jax.value_and_grad(lambda f: ((f(x) - jnp.roll(x, 1, 1)) ** 2).mean())(layer)
    return jax.tree.map(lambda weight, slope: weight - slope, layer, gradients), loss


assert "custom_call @jax_na_" in step.lower(layer).as_text()
losses = []
for _ in range(60):
    layer, loss = step(layer)
    losses.append(float(loss))
assert losses[-1] < 0.8 * losses[0], losses
print(f"jax {jax.__version__}, {extension.describe()}: loss {losses[0]:.2f} to {losses[-1]:.2f}")
