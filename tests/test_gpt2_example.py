"""examples/gpt2.py, on a tiny model with random weights."""

import pathlib

import jax
import numpy as np
import pytest

import jax_na

TEXTS = [[3, 1, 4, 1, 5], [9, 2], [6, 5, 3, 5, 8, 9, 7, 9, 3]]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    sizes = {"attn.c_attn": (16, 48), "attn.c_proj": (16, 16), "ln_1": (16,), "ln_2": (16,)}
    sizes |= {"mlp.c_fc": (16, 32), "mlp.c_proj": (32, 16)}
    sizes = {f"h.{layer}.{name}": size for layer in (0, 1) for name, size in sizes.items()}
    rng, weights = np.random.default_rng(0), {}
    for name, size in (sizes | {"wte": (10, 16), "wpe": (300, 16), "ln_f": (16,)}).items():
        weights[f"{name}.weight"] = rng.standard_normal(size, "float32") / 2
        weights[f"{name}.bias"] = rng.standard_normal(size[-1], "float32") / 8
    gpt2 = __import__("gpt2")
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield gpt2, gpt2.Gpt2(layers=2, heads=2), weights


def test_packed_documents_get_the_losses_of_separate_ones(example):
    gpt2, model, weights = example
    with jax_na.use_implementation("fused"):
        packed = gpt2.score(model, weights, TEXTS)[0]
    with jax_na.use_implementation("xla"):
        alone = [gpt2.score(model, weights, [tokens])[0][0] for tokens in TEXTS]
    np.testing.assert_allclose(packed, alone, rtol=1e-4)


def test_decoding_gives_the_logits_of_the_whole_text(example):
    gpt2, model, weights = example
    with jax_na.use_implementation("fused"):
        continued, decoded = gpt2.generate(model, weights, TEXTS, 4)
    texts = [[*a, *b] for a, b in zip(TEXTS, continued.tolist(), strict=True)]
    whole = [logits[-5:-1] for logits in gpt2.score(model, weights, texts)[1]]
    np.testing.assert_allclose(decoded, whole, atol=1e-4, equal_nan=False)
