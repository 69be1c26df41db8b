"""examples/mean_flow.py."""

import pathlib

import jax
import numpy as np


def test_it_learns_and_stays_on_the_kernels(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    # Flax and Optax promote ranks and dtypes.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        routes, losses = __import__("mean_flow").main(["--steps", "40", "--batch", "4"])
    tangent = "fused" if jax.default_backend() == "gpu" else "xla"
    assert [x.route for x in (*routes, *routes.tangents)] == ["fused", tangent]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:3])
