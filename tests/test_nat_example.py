"""examples/nat.py."""

import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

import jax_na


@pytest.fixture
def nat(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    return __import__("nat")


def test_tiny_has_the_published_size_and_dilations(nat):
    model = nnx.eval_shape(lambda: nat.NAT(nat.SIZES["tiny"], 224, 1000, True, rngs=nnx.Rngs(0)))
    assert round(sum(x.size for x in jax.tree.leaves(nnx.state(model))) / 1e6, 1) == 27.9
    blocks = [layer for layer in model.body.layers if isinstance(layer, nat.Block)]
    dilations = [np.max(block.attention.dilation) for block in blocks]
    assert dilations == [1, 8, 1] + [1, 4] * 2 + [1, 2] * 9 + [1] * 5
    assert isinstance(blocks[0].attention, jax_na.nnx.NeighborhoodAttention)


def test_both_routes_give_the_same_loss_curve(nat):
    # Optax promotes dtypes.
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        curves = nat.main(["--dilated", "--steps", "6", "--batch", "2"])
    np.testing.assert_allclose(curves["fused"], curves["xla"], 1e-4)
