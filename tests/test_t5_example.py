"""examples/t5_encoder.py, on a tiny model with random weights."""

import pathlib

import jax
import numpy as np
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100

CONFIG = {"layer_norm_epsilon": 1e-6, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.1}
TOKENS = np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 0, 0, 0]])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    t5 = __import__("t5_encoder")
    sizes = {f"0.SelfAttention.{name}": (16, 16) for name in "qkvo"}
    sizes |= {"1.DenseReluDense.wi": (32, 16), "1.DenseReluDense.wo": (16, 32)}
    sizes |= {"0.layer_norm": (16,), "1.layer_norm": (16,)}
    sizes = {f"encoder.block.{n}.layer.{name}": x for n in (0, 1) for name, x in sizes.items()}
    sizes |= {"shared": (10, 16), "encoder.final_layer_norm": (16,)}
    sizes = {f"{name}.weight": x for name, x in sizes.items()} | {t5.POSITION_TABLE: (8, 2)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(size, "float32") / 2 for name, size in sizes.items()}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield t5, jax.device_put(weights)


def test_fine_tuning_lowers_the_loss(example, monkeypatch):
    t5, weights = example
    monkeypatch.setattr(t5, "LEARNING_RATE", 1e-2)
    losses = t5.fine_tune(CONFIG, weights, TOKENS, TOKENS > 0, 12)
    assert losses[-1] < 0.8 * losses[0]


def test_dropout_takes_only_fused_routes_on_a_gpu(example):
    t5, weights = example
    given = CONFIG, "bfloat16", weights, TOKENS, TOKENS > 0, jax.random.key(0)
    with device.assume_card(H100):
        calls = jax_na.explain(t5.encode, *given)
    assert [(x.route, x.arguments.endswith("dropout, score_mod")) for x in calls] == [
        ("fused", True)
    ] * 2
