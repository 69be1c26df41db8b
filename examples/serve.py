"""Serves prompts of unequal length from a small gated delta model with random weights.

Prompts are prefilled in pieces and then decoded together, while others join and leave. At the end,
each is compared with one pass over the whole sequence.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_na import GatedDeltaCache
from jax_na.nnx import GatedDeltaNet

VOCABULARY, FEATURES = 100, 64
SLOTS = 3
PIECE = 16  # tokens of a prompt at a time


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, FEATURES, rngs=rngs)
        self.mix = GatedDeltaNet(FEATURES, 2, 4, key_dim=16, value_dim=16, rngs=rngs)
        self.predict = nnx.Linear(FEATURES, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        return self.predict(x + self.mix(x))

    def resume(
        self, mix: Callable[..., Any], tokens: jax.Array, *given: Any, **options: Any
    ) -> Any:
        x = self.embed(tokens)
        y, cache = mix(x, *given, **options)
        return self.predict(x + y), cache


# Both have fixed shapes, so each is compiled once, and both update the cache in place.
@functools.partial(jax.jit, donate_argnames="cache")
def prefill(
    model: Model, cache: GatedDeltaCache, tokens: Any, length: int, slot: int, started: bool
) -> Any:
    options = {"has_initial_state": jnp.array([started]), "cu_seqlens": jnp.array([0, length])}
    return model.resume(model.mix.prefill, tokens[None], cache, jnp.array([slot]), **options)


@functools.partial(jax.jit, donate_argnames="cache")
def decode(model: Model, cache: GatedDeltaCache, tokens: Any, slots: Any) -> Any:
    return model.resume(model.mix.decode, tokens, cache, slots)


@dataclasses.dataclass
class Request:
    tokens: list[int]
    prompt_length: int
    final_length: int
    logits: list[Any] = dataclasses.field(default_factory=list)  # of each token that has been read

    def record(self, logits: Any) -> None:
        self.logits.extend(np.asarray(logits))
        if len(self.logits) == len(self.tokens):
            self.tokens.append(int(self.logits[-1].argmax()))


def serve(model: Model, requests: list[Request]) -> None:
    cache, waiting = model.mix.init_cache(SLOTS), list(requests)
    active: dict[int, Request] = {}
    while waiting or active:
        for slot in range(SLOTS):
            if slot not in active and waiting:
                active[slot] = waiting.pop(0)
        tokens, slots = np.zeros(SLOTS, np.int32), np.full(SLOTS, -1)  # -1 is padding
        for slot, request in active.items():
            read = len(request.logits)
            if piece := request.tokens[read : min(read + PIECE, request.prompt_length)]:
                padded = np.pad(piece, (0, PIECE - len(piece)))
                logits, cache = prefill(model, cache, padded, len(piece), slot, read > 0)
                request.record(logits[0, : len(piece)])
            else:
                tokens[slot], slots[slot] = request.tokens[-1], slot
        logits, cache = decode(model, cache, tokens, slots)
        for slot in np.flatnonzero(slots >= 0).tolist():
            active[slot].record(logits[slot : slot + 1])
        active = {slot: r for slot, r in active.items() if len(r.tokens) < r.final_length}


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    model, rng = Model(nnx.Rngs(0)), np.random.default_rng(0)
    requests = [
        Request(rng.integers(VOCABULARY, size=prompt).tolist(), prompt, prompt + new)
        for prompt, new in ((40, 6), (3, 12), (17, 4), (70, 9), (1, 5))
    ]
    serve(model, requests)
    one_pass = jax.jit(Model.__call__)
    for request in requests:
        expected = np.asarray(one_pass(model, jnp.array([request.tokens[:-1]]))[0])
        new = request.tokens[request.prompt_length :]
        same = expected[request.prompt_length - 1 :].argmax(-1).tolist() == new
        print(
            f"A prompt of {request.prompt_length:2} and {len(new):2} new tokens: one pass gives "
            f"{'the same' if same else 'OTHER'} tokens, and logits within "
            f"{np.abs(expected - request.logits).max():.0e}."
        )


if __name__ == "__main__":
    main()
