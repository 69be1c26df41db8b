"""examples/sparse_video.py."""

import pathlib

import jax
import numpy as np


def test_it_learns_and_takes_the_kernels_on_a_gpu(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    # Flax and Optax promote ranks and dtypes.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        routes, losses = __import__("sparse_video").main(["--steps", "30", "--batch", "1"])
    assert {x.route for x in routes} == {"fused" if jax.default_backend() == "gpu" else "xla"}
    assert np.mean(losses[-5:]) < 0.6 * losses[0]
