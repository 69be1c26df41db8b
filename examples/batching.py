"""Serves SmolLM2 with continuous batching, from a paged cache.

Requests come and go, and one compiled step mixes their prompts with their decoding. They share the
pages of a system prompt. Each gets the tokens that it gets alone.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (269 MB) from Hugging Face. Needs
`pip install -e ".[pretrained]"`.
"""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pretrained
from pretrained import Weights

import jax_na

Array = jax.Array

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a helpful assistant. You answer every question in one short sentence, in plain "
    "words, and you say so if you do not know the answer."
)
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name three kinds of fruit.",
    "Which planet is the largest?",
    "What do bees make?",
]
PAGE, MOST_PAGES = 16, 32  # tokens of a page, and pages of a request
SEQUENCES, TOKENS = 3, 32  # of a step


class Batch(NamedTuple):
    tokens: Any  # [TOKENS], like their positions
    positions: Any
    cu_seqlens: Any
    page_table: Any
    lengths: Any


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int
    kv_heads: int
    dim: int
    theta: float
    epsilon: float

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def step(self, weights: Weights, pools: list[Any], batch: Batch) -> tuple[Array, list[Any]]:
        """Returns the logits after each sequence's last token. Each layer has two pools."""

        def normalize(x: Array, name: str) -> Array:
            mean_square = jnp.square(x).mean(-1, keepdims=True)
            return x * jax.lax.rsqrt(mean_square + self.epsilon) * weights[f"{name}.weight"]

        def linear(x: Array, name: str) -> Array:
            return x @ weights[f"{name}.weight"].T

        def rotate(x: Array) -> Array:
            rates = self.theta ** -jnp.linspace(0, 1, self.dim // 2, endpoint=False)
            angles, (a, b) = batch.positions[:, None, None] * rates, jnp.split(x, 2, -1)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        where = {name: getattr(batch, name) for name in ("page_table", "lengths", "cu_seqlens")}
        x, pools = weights["embed_tokens.weight"][batch.tokens][None], list(pools)
        for n in range(self.layers):
            y = normalize(x, f"layers.{n}.input_layernorm")
            query, key, value = (
                linear(y, f"layers.{n}.self_attn.{name}_proj").reshape(*y.shape[:2], -1, self.dim)
                for name in "qkv"
            )
            keys = jax_na.write_pages(pools[n][0], rotate(key), **where)
            values = jax_na.write_pages(pools[n][1], value, **where)
            pools[n], query = (keys, values), rotate(query).astype(keys.dtype)
            y = jax_na.paged_attention(query, keys, values, **where, batch_invariant=True)
            x += linear(y.reshape(*x.shape[:2], -1), f"layers.{n}.self_attn.o_proj")
            y = normalize(x, f"layers.{n}.post_attention_layernorm")
            gate, up = (linear(y, f"layers.{n}.mlp.{name}_proj") for name in ("gate", "up"))
            x += linear(jax.nn.silu(gate) * up, f"layers.{n}.mlp.down_proj")
        return linear(normalize(x[0, batch.cu_seqlens[1:] - 1], "norm"), "embed_tokens"), pools


@dataclasses.dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer
    most_tokens: int
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # of its tokens
    logits: list[Any] = dataclasses.field(default_factory=list)  # of each token of the answer


class Server:
    """A page is free once its last user has left. Until then, its tokens find it again."""

    def __init__(self, model: Llama, weights: Weights, end: int, dtype: str = "float32") -> None:
        self.model, self.weights, self.end = model, weights, end
        shape = SEQUENCES * MOST_PAGES, PAGE, model.kv_heads, model.dim
        # Nothing outside a sequence is used, so pages need no clearing.
        self.pools = [
            tuple(jnp.full(shape, jnp.nan, dtype) for _ in "kv") for _ in range(model.layers)
        ]
        self.running: list[Request] = []
        self.full_pages: dict[tuple[int, ...], int] = {}  # by all tokens up to their ends
        self.shared_tokens = 0

    def serve(self, prompts: Sequence[Sequence[int]], steps: int) -> list[Request]:
        """A request arrives at each step, and waits until there is room."""
        requests = [Request([*prompt], len(prompt) + steps) for prompt in prompts]
        waiting = collections.deque(requests)
        while waiting or self.running:
            if waiting and len(self.running) < SEQUENCES:
                self.admit(waiting.popleft())
            self.step()
        return requests

    def admit(self, request: Request) -> None:
        for end in range(PAGE, len(request.tokens), PAGE):
            if (page := self.full_pages.get(tuple(request.tokens[:end]))) is None:
                break
            request.pages.append(page)
            request.cached = end
        self.shared_tokens += request.cached
        self.running.append(request)

    def pages_in_use(self) -> set[int]:
        return {page for request in self.running for page in request.pages}

    def schedule(self) -> tuple[Batch, list[int]]:
        """Older requests come first, and a long prompt takes several steps."""
        tokens, positions = np.zeros((2, TOKENS), np.int32)
        table, lengths = np.zeros((SEQUENCES, MOST_PAGES), np.int32), np.zeros(SEQUENCES, np.int32)
        free, counts = set(range(table.size)) - self.pages_in_use(), [0] * SEQUENCES
        for n, request in enumerate(self.running):
            first, new = sum(counts), request.tokens[request.cached :][: TOKENS - sum(counts)]
            counts[n], lengths[n] = len(new), request.cached + len(new)
            tokens[first : first + len(new)] = new
            positions[first : first + len(new)] = range(request.cached, lengths[n])
            while len(request.pages) * PAGE < lengths[n]:
                request.pages.append(free.pop())
            table[n, : len(request.pages)] = request.pages
        return Batch(
            tokens, positions, np.cumsum([0, *counts], dtype=np.int32), table, lengths
        ), counts

    def step(self) -> None:
        batch, counts = self.schedule()
        logits, self.pools = self.model.step(self.weights, self.pools, batch)
        for request, count, own in zip([*self.running], counts, np.asarray(logits), strict=False):
            request.cached += count
            for n, page in enumerate(request.pages[: request.cached // PAGE], 1):
                self.full_pages[tuple(request.tokens[: n * PAGE])] = page
            if request.cached == len(request.tokens):
                request.tokens.append(int(own.argmax()))
                request.logits.append(own)
                if request.tokens[-1] == self.end or len(request.tokens) == request.most_tokens:
                    self.running = [other for other in self.running if other is not request]
        used = self.pages_in_use()
        self.full_pages = {tokens: page for tokens, page in self.full_pages.items() if page in used}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=24, help="the most tokens of an answer")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="of the cache"
    )
    parser.add_argument("--check", action="store_true", help="compare with transformers' own model")
    args = parser.parse_args()
    config, stored, tokenizer = pretrained.load(args.model)
    if (
        config.get("model_type") != "llama"
        or not config.get("tie_word_embeddings")
        or config.get("rope_scaling")
    ):
        raise SystemExit(f"{args.model} is not built like {MODEL}.")
    weights = {name.removeprefix("model."): x.astype(jnp.float32) for name, x in stored.items()}
    sizes = config["num_key_value_heads"], config["hidden_size"] // config["num_attention_heads"]
    model = Llama(config["num_hidden_layers"], *sizes, config["rope_theta"], config["rms_norm_eps"])
    chat = (
        "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    )
    prompts = [list(tokenizer.encode(chat.format(SYSTEM, text)).ids) for text in args.questions]
    if not 1 <= args.steps <= (room := PAGE * MOST_PAGES - max(map(len, prompts))):
        raise SystemExit(
            f"--steps is {args.steps}, and these questions leave room for 1 to {room}."
        )

    server = Server(model, weights, config["eos_token_id"], args.dtype)
    served = server.serve(prompts, args.steps)
    print(
        f"{server.shared_tokens} of {sum(map(len, prompts))} prompt tokens came from shared pages."
    )
    for question, prompt, request in zip(args.questions, prompts, served, strict=True):
        print(question, repr(tokenizer.decode(request.tokens[len(prompt) :])))
        if server.serve([prompt], args.steps)[0].tokens != request.tokens:
            raise SystemExit("Alone, that request gets other tokens.")
    print("Each request got the tokens that it gets alone.")
    if args.check:
        texts = [x.tokens[:-1] for x in served]
        pretrained.check(args.model, texts, [np.stack(x.logits) for x in served], args.dtype)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):
        main()
