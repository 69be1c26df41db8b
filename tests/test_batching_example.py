"""examples/batching.py, on a tiny model with random weights."""

import pathlib

import jax
import numpy as np


def test_requests_share_pages_and_get_the_logits_that_they_get_alone(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    batching, rng = __import__("batching"), np.random.default_rng(0)
    sizes = {f"self_attn.{name}_proj": (32, 32) for name in "qo"}
    sizes |= {f"self_attn.{name}_proj": (16, 32) for name in "kv"}
    sizes |= {f"mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    sizes |= {"input_layernorm": 32, "post_attention_layernorm": 32}
    sizes = {f"layers.{n}.{name}": size for n in (0, 1) for name, size in sizes.items()}
    sizes |= {"embed_tokens": (20, 32), "norm": 32}
    weights = {f"{name}.weight": rng.standard_normal(n, "float32") / 2 for name, n in sizes.items()}
    prefix = rng.integers(20, size=37).tolist()
    prompts = [prefix + rng.integers(20, size=n).tolist() for n in (3, 40, 11, 1, 25)]
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        server = batching.Server(batching.Llama(2, 1, 16, 1e4, 1e-5), weights, end=-1)
        served = server.serve(prompts, 6)
        assert server.shared_tokens == 4 * 32 and not server.full_pages
        for prompt, request in zip(prompts, served, strict=True):
            np.testing.assert_array_equal(request.logits, server.serve([prompt], 6)[0].logits)
            (whole,) = server.serve([request.tokens[:-1]], 1)
            np.testing.assert_allclose(
                request.logits[-1], whole.logits[0], atol=1e-4, equal_nan=False
            )
