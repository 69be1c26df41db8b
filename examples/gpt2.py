"""Scores packed documents with GPT-2, and generates from prompts of different lengths with a cache.

Downloads openai-community/gpt2 (548 MB) from Hugging Face. Needs `pip install -e ".[pretrained]"`.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pretrained
from pretrained import Weights

import jax_na

Array = jax.Array
Tokens = Sequence[Sequence[int]]
Cache = list[Array]  # for each layer, keys and values: [2, batch, positions, heads, dim]

MODEL = "openai-community/gpt2"
DOCUMENTS = [
    "The river rose all night, and by morning the lower fields were under water.",
    "To make bread, mix flour, water, salt and yeast. Let the dough rise for two hours, shape it, "
    "and bake it in a hot oven until the crust is brown.",
    "One, two, three, four, five, six, seven.",
]
PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there", "Water"]


@dataclasses.dataclass(frozen=True)
class Gpt2:
    layers: int
    heads: int
    epsilon: float = 1e-5
    dtype: str = "float32"  # of attention and the cache; the rest is float32

    def logits(
        self, weights: Weights, tokens: Array, positions: Array, attend: Callable[..., Array]
    ) -> Array:
        """attend(layer, query, key, value) decides which keys each token sees."""

        def normalize(x: Array, name: str) -> Array:
            x = jax.nn.standardize(x, epsilon=self.epsilon)
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def linear(x: Array, name: str) -> Array:
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
        for layer in range(self.layers):
            y = linear(normalize(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            y = y.reshape(*tokens.shape, 3, self.heads, -1).astype(self.dtype)
            y = attend(layer, *jnp.unstack(y, axis=2))
            x += linear(y.reshape(x.shape), f"h.{layer}.attn.c_proj")
            y = linear(normalize(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x += linear(jax.nn.gelu(y), f"h.{layer}.mlp.c_proj")
        return normalize(x, "ln_f") @ weights["wte.weight"].T

    @functools.partial(jax.jit, static_argnums=0)
    def packed(self, weights: Weights, tokens: Array, positions: Array, segments: Array) -> Array:
        def attend(_: int, *vectors: Any) -> Any:
            return jax_na.dot_product_attention(*vectors, is_causal=True, segment_ids=segments)

        return self.logits(weights, tokens, positions, attend)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def extend(
        self, weights: Weights, cache: Cache, tokens: Array, offsets: Array
    ) -> tuple[Array, Cache]:
        """Each row of `tokens` goes into the cache from its own offset on."""
        positions = offsets[:, None] + jnp.arange(tokens.shape[1])
        rows, cache = jnp.arange(len(tokens))[:, None], list(cache)

        def attend(layer: int, query: Array, key: Array, value: Array) -> Any:
            cache[layer] = cache[layer].at[:, rows, positions].set(jnp.stack([key, value]))
            return jax_na.dot_product_attention(
                query, *cache[layer], is_causal=True, query_offset=offsets
            )

        return self.logits(weights, tokens, positions, attend), cache


def pack(documents: Tokens) -> list[Array]:
    """Returns one row's tokens, their positions in their documents, and the documents' numbers."""
    each = [(i, place, n) for n, tokens in enumerate(documents) for place, i in enumerate(tokens)]
    return list(jnp.array(each).T[:, None])


def score(model: Gpt2, weights: Weights, documents: Tokens) -> tuple[list[float], list[Any]]:
    """Returns each document's mean loss and its logits, from one packed row."""
    ends = np.cumsum([len(tokens) for tokens in documents])
    each = np.split(np.asarray(model.packed(weights, *pack(documents))[0]), ends[:-1])
    losses = [
        -float(np.asarray(jax.nn.log_softmax(logits))[range(len(tokens) - 1), tokens[1:]].mean())
        for logits, tokens in zip(each, documents, strict=True)
    ]
    return losses, each


def generate(model: Gpt2, weights: Weights, prompts: Tokens, steps: int) -> tuple[Any, Any]:
    """Returns the likeliest tokens [batch, steps] and their logits, from one compiled step."""
    lengths = np.array([len(tokens) for tokens in prompts])
    padded = np.array([[*tokens, *[0] * (lengths.max() - len(tokens))] for tokens in prompts])
    positions, width = weights["wpe.weight"].shape
    shape = 2, len(prompts), positions, model.heads, width // model.heads
    # Nothing past a row's offset is read, so the cache needs no mask and no clearing.
    cache = [jnp.full(shape, jnp.nan, model.dtype) for _ in range(model.layers)]
    logits, cache = model.extend(weights, cache, padded, 0 * lengths)
    found = [logits[np.arange(len(prompts)), lengths - 1]]
    for step in range(steps - 1):
        logits, cache = model.extend(weights, cache, found[-1].argmax(1)[:, None], lengths + step)
        found.append(logits[:, 0])
    stacked = np.stack(found, 1)
    return stacked.argmax(2), stacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=16, help="tokens to generate")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--check", action="store_true", help="compare with transformers' own model")
    args = parser.parse_args()
    config, stored, tokenizer = pretrained.load(args.model)
    if config.get("model_type") != "gpt2":
        raise SystemExit(f"{args.model} is not a GPT-2, such as {MODEL}.")
    weights = {name.removeprefix("transformer."): x for name, x in stored.items()}
    model = Gpt2(config["n_layer"], config["n_head"], config["layer_norm_epsilon"], args.dtype)
    documents, prompts = (
        [list(tokenizer.encode(text).ids) for text in texts] for texts in (DOCUMENTS, args.prompts)
    )
    room = config["n_positions"] - max(map(len, prompts))
    if not all(prompts) or not 1 <= args.steps <= room:
        raise SystemExit(f"No prompt may be empty, and --steps must be from 1 to {room}.")

    print(jax_na.explain(model.packed, weights, *pack(documents)), end="\n\n")
    losses, logits = score(model, weights, documents)
    for tokens, loss in zip(documents, losses, strict=True):
        alone = score(model, weights, [tokens])[0][0]
        print(f"A document of {len(tokens):2} tokens: loss {loss:.5f} packed, {alone:.5f} alone.")

    continued, decoded = generate(model, weights, prompts, args.steps)
    texts = [[*a, *b] for a, b in zip(prompts, continued.tolist(), strict=True)]
    print("", *(repr(tokenizer.decode(tokens)) for tokens in texts), "", sep="\n")
    if args.check:
        given = [*documents, *(tokens[:-1] for tokens in texts)]
        pretrained.check(args.model, given, [*logits, *decoded], args.dtype)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):
        main()
