"""Runs the encoder of T5-small, with its position bias and a padded batch, through jax_na.
Then fine-tunes it for a few steps, with dropout on the attention weights.

Downloads google-t5/t5-small (242 MB) from Hugging Face. Needs `pip install -e ".[pretrained]"`.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
from pretrained import Weights

import jax_na

Array = jax.Array

MODEL = "google-t5/t5-small"
SENTENCES = [
    "translate English to German: The house is wonderful.",
    "summarize: Attention lets every token of a sentence look at every other one, and a learned "
    "bias tells it how far away each of them is, so the model needs no absolute positions.",
    "Hello!",
]
POSITION_TABLE = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
LEARNING_RATE = 1e-4


def with_position_bias(table: Array, farthest: int) -> Callable[..., Array]:
    """Returns the score function. Near distances have a bucket each; far ones share wider ones."""
    each_way = len(table) // 2
    near = each_way // 2

    def score_mod(s: Array, b: Array, h: Array, q: Array, k: Array) -> Array:
        distance = jnp.abs(k - q)
        octaves = jnp.log(jnp.maximum(distance, 1) / near) / math.log(farthest / near)
        far = jnp.minimum(near + (octaves * (each_way - near) + 1e-5).astype(int), each_way - 1)
        return s + table[jnp.where(distance < near, distance, far) + each_way * (k > q), h]

    return score_mod


def encode(
    config: dict[str, Any],
    dtype: Any,
    weights: Weights,
    tokens: Array,
    valid: Array,
    rng: Array | None = None,
) -> Array:
    """Returns the last hidden states. Attention runs in `dtype`, and the rest in float32.

    With `rng`, attention drops weights at the model's own rate.
    """

    def normalize(x: Array, name: str) -> Array:
        size = jnp.mean(x**2, -1, keepdims=True) + config["layer_norm_epsilon"]
        return x * jax.lax.rsqrt(size) * weights[f"{name}.weight"]

    def linear(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"].T

    farthest = config.get("relative_attention_max_distance", 128)
    score_mod = with_position_bias(weights[POSITION_TABLE], farthest)
    x = weights["shared.weight"][tokens]
    for block in range(config["num_layers"]):
        first, second = (f"encoder.block.{block}.layer.{n}" for n in (0, 1))
        y = normalize(x, f"{first}.layer_norm")
        query, key, value = (
            linear(y, f"{first}.SelfAttention.{n}")
            .reshape(*tokens.shape, config["num_heads"], -1)
            .astype(dtype)
            for n in "qkv"
        )
        y = jax_na.dot_product_attention(
            query,
            key,
            value,
            score_mod=score_mod,
            key_mask=valid,
            scale=1.0,
            dropout_rate=0.0 if rng is None else config["dropout_rate"],
            dropout_rng=None if rng is None else jax.random.fold_in(rng, block),
        )
        x += linear(y.reshape(*tokens.shape, -1), f"{first}.SelfAttention.o")
        y = linear(normalize(x, f"{second}.layer_norm"), f"{second}.DenseReluDense.wi")
        x += linear(jax.nn.relu(y), f"{second}.DenseReluDense.wo")
    return normalize(x, "encoder.final_layer_norm")


def fine_tune(
    config: dict[str, Any], weights: Weights, tokens: Any, valid: Any, steps: int
) -> list[float]:
    """Teaches each token's state to name the next token. Gives the loss before each step."""

    def loss(weights: Weights, rng: Array) -> Array:
        states = encode(config, jnp.bfloat16, weights, tokens, valid, rng)[:, :-1]
        logits = states @ weights["shared.weight"].T * states.shape[-1] ** -0.5
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return jnp.mean(losses, where=valid[:, 1:])

    optimizer = optax.adam(LEARNING_RATE)

    def step(weights: Weights, state: Any, rng: Array) -> tuple[Weights, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, rng)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    state, losses, compiled = optimizer.init(weights), [], jax.jit(step)
    print(jax_na.explain(step, weights, state, jax.random.key(0)), end="\n\n")
    for number in range(steps):
        weights, state, value = compiled(weights, state, jax.random.key(number))
        losses.append(float(value))
    return losses


def hugging_face_states(model: str, tokens: Any, valid: Any) -> Any:
    try:
        import torch
        from transformers import T5EncoderModel
    except ImportError as error:
        raise SystemExit(f"--check needs torch and transformers: {error}.") from None
    with torch.no_grad():
        encoder = T5EncoderModel.from_pretrained(model).eval()
        return encoder(torch.tensor(tokens), torch.tensor(valid)).last_hidden_state.numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--check", action="store_true", help="compare with transformers' own model")
    parser.add_argument("--steps", type=int, default=5, help="of fine-tuning")
    args = parser.parse_args()
    config, weights, tokenizer = pretrained.load(args.model, ("encoder.", "shared."))
    if config.get("model_type") != "t5" or config.get("feed_forward_proj", "relu") != "relu":
        raise SystemExit(f"{args.model} is not a T5 with ReLU feed-forward layers, as {MODEL} is.")
    sentences = [list(tokenizer.encode(sentence).ids) for sentence in args.sentences]
    lengths = np.array([len(ids) for ids in sentences])
    valid = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(valid.shape, config["pad_token_id"])
    tokens[valid] = np.concatenate(sentences)
    print(f"{len(tokens)} sentences of {lengths.tolist()} tokens, padded to {lengths.max()}.\n")

    in_bfloat16 = functools.partial(encode, config, jnp.bfloat16)
    print(jax_na.explain(in_bfloat16, weights, tokens, valid), end="\n\n")
    print(jax_na.compare(in_bfloat16, weights, tokens, valid), end="\n\n")

    with jax.default_matmul_precision("highest"):
        states = np.asarray(
            jax.jit(functools.partial(encode, config, jnp.float32))(weights, tokens, valid)
        )
    print(f"Hidden states {states.shape} in float32; the first begins {states[0, 0, :4]}.")
    if args.check:
        difference = np.abs(states - hugging_face_states(args.model, tokens, valid))[valid].max()
        print(
            f"Largest difference from transformers: {difference:.1e}, "
            f"in values up to {np.abs(states).max():.2f}."
        )
    if args.steps > 0 and lengths.max() > 1:
        print(f"\nFine-tuning with a dropout of {config['dropout_rate']}:")
        losses = fine_tune(config, weights, tokens, valid, args.steps)
        print("Losses:", ", ".join(f"{x:.3f}" for x in losses))


if __name__ == "__main__":
    main()
