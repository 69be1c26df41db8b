"""Trains a small language model of delta and dense layers on packed text, and then serves it.

The documents are the paragraphs of this library's manual, as bytes. In training, each row holds
several, and its length is split over a mesh. In serving, the dense layer has a pool of pages and
the delta layer a pool of states. Without accelerators, four devices are simulated.
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na.nnx import GatedDeltaNet

MANUAL = pathlib.Path(__file__).parents[1] / "docs"
FEATURES, HEADS, DIM = 64, 2, 32
BATCH, LENGTH = 2, 512
DRAFT, PAGE = 3, 16  # tokens of a decoding step, and of a page

Array = jax.Array


class Hybrid(nnx.Module):
    """The two mixers are arguments, so training and serving share everything else."""

    def __init__(self, dtype: Any, rngs: nnx.Rngs) -> None:
        options = {"dtype": dtype, "rngs": rngs}
        self.embed = nnx.Linear(256, FEATURES, **options)
        self.norms = nnx.List([nnx.RMSNorm(FEATURES, **options) for _ in range(3)])
        self.delta = GatedDeltaNet(FEATURES, HEADS, HEADS, DIM, DIM, variant="kimi", **options)
        self.qkv = nnx.LinearGeneral(FEATURES, (3, HEADS, DIM), **options)
        self.out = nnx.LinearGeneral((HEADS, DIM), FEATURES, axis=(-2, -1), **options)
        self.predict = nnx.Linear(FEATURES, 256, **options)

    def logits(self, tokens: Array, delta: Callable[..., Any], dense: Callable[..., Any]) -> Array:
        x = self.embed(jax.nn.one_hot(tokens, 256))
        x += delta(self.norms[0](x))
        x += self.out(dense(*jnp.unstack(self.qkv(self.norms[1](x)), axis=2)))
        return self.predict(self.norms[2](x)).astype(jnp.float32)

    def __call__(self, tokens: Array, documents: Array) -> Array:
        delta = functools.partial(self.delta, segment_ids=documents)
        dense = functools.partial(
            jax_na.dot_product_attention, is_causal=True, segment_ids=documents
        )
        return self.logits(tokens, delta, dense)

    def resume(
        self, tokens: Array, caches: Any, table: Any, position: Array, mix: Callable[..., Any]
    ) -> tuple[Array, Any]:
        """`mix` takes the delta layer's input and cache. Each row goes on from its `position`."""
        caches = dict(caches)

        def delta(x: Array) -> Array:
            y, caches["delta"] = mix(x, caches["delta"])
            return jnp.asarray(y)

        def dense(query: Array, *new: Array) -> Any:
            where = table, position + tokens.shape[1]
            caches["dense"] = keys, values = [
                jax_na.write_pages(x, y, *where) for x, y in zip(caches["dense"], new, strict=True)
            ]
            return jax_na.paged_attention(query, keys, values, *where)

        return self.logits(tokens, delta, dense), caches


def paragraphs() -> list[bytes]:
    text = b"\n\n".join(page.read_bytes() for page in sorted(MANUAL.glob("*.md")))
    return [piece for piece in text.split(b"\n\n") if 40 < len(piece) < 160 and piece[:1].isalpha()]


def packed(documents: list[bytes], rng: np.random.Generator) -> tuple[Any, ...]:
    """Returns rows of tokens and each token's document. A row's last document is cut short."""
    chosen = [documents[n] for n in rng.integers(len(documents), size=BATCH * LENGTH // 40)]
    tokens = np.frombuffer(b"".join(chosen), np.uint8).astype(np.int32)
    numbers = np.repeat(np.arange(len(chosen)), [len(document) for document in chosen])
    return tuple(x[: BATCH * LENGTH].reshape(BATCH, LENGTH) for x in (tokens, numbers))


def train(model: Hybrid, steps: int) -> tuple[Hybrid, Any, Any, Any]:
    """Returns the trained model, and a last batch with its logits."""
    (graph, params), optimizer = nnx.split(model), optax.adam(5e-3)
    documents, rng = paragraphs(), np.random.default_rng(0)

    def loss(params: Any, tokens: Array, numbers: Array, targets: Array, counts: Array) -> Any:
        logits = nnx.merge(graph, params)(tokens, numbers)
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, 256))
        return losses.mean(where=counts), logits

    @jax.jit
    def step(params: Any, moments: Any, *batch: Array) -> Any:
        found, gradients = jax.value_and_grad(loss, has_aux=True)(params, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, *found

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("length",))):
        after = jax.device_put(params, P())
        moments = jax.device_put(optimizer.init(params), P())
        for n in range(steps + 1):
            tokens, numbers = packed(documents, rng)
            batch = tokens, numbers, np.roll(tokens, -1, 1), np.roll(numbers, -1, 1) == numbers
            params = after
            after, moments, value, logits = step(
                params, moments, *jax.device_put(batch, P(None, "length"))
            )
            value.block_until_ready()
            if n % 20 == 0 or n == steps:
                print(f"Step {n}: {value / np.log(2):.2f} bits for each byte.")
    return nnx.merge(graph, jax.device_get(params)), tokens, numbers, np.asarray(logits)


def serve(model: Hybrid, documents: list[Any], steps: int) -> list[Any]:
    """Returns each document's logits, from one padded prefill and then from `steps` drafts."""
    count, longest = len(documents), max(map(len, documents))
    rows = np.stack([np.pad(document, (0, longest - len(document))) for document in documents])
    lengths = np.array([len(document) - steps * DRAFT for document in documents])
    slots = np.arange(count * DRAFT).reshape(count, DRAFT)  # for the state after each token
    table = np.arange(count * -(-longest // PAGE)).reshape(count, -1)  # of the dense layer's pages
    keys = jnp.zeros((table.size, PAGE, HEADS, DIM), model.delta.dtype)
    caches = {"delta": model.delta.init_cache(slots.size), "dense": [keys, keys]}

    @jax.jit
    def prefill(model: Hybrid, caches: Any) -> Any:
        mix = functools.partial(model.delta.prefill, slots=slots[:, -1], lengths=lengths)
        return model.resume(jnp.asarray(rows), caches, table, jnp.zeros(count, int), mix)

    @jax.jit
    def decode(model: Hybrid, caches: Any, tokens: Array, position: Array) -> Any:
        # Every draft is accepted here. After a rejection, go on from an earlier column of slots.
        mix = functools.partial(model.delta.decode, slots=slots, initial_slots=slots[:, -1])
        return model.resume(tokens, caches, table, position, mix)

    first, caches = prefill(model, caches)
    logits = np.array(first)
    for position in lengths + DRAFT * np.arange(steps)[:, None]:
        places = np.arange(count)[:, None], position[:, None] + np.arange(DRAFT)
        logits[places], caches = decode(model, caches, rows[places], position)
    return [row[: len(document)] for row, document in zip(logits, documents, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}; it must be at least 1")
    jax.config.update("jax_num_cpu_devices", 4)
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model, tokens, numbers, logits = train(Hybrid(dtype, nnx.Rngs(0)), steps)
    cuts = np.flatnonzero(np.diff(numbers[0])) + 1
    documents, expected = (np.split(x[0], cuts)[:-1] for x in (tokens, logits))
    found = serve(model, documents, steps=8)
    error = np.abs(np.concatenate(found) - np.concatenate(expected)).max()
    print(f"Served, {len(found)} documents get the training pass's logits within {error:.0e}.")


if __name__ == "__main__":
    main()
