"""Trains a small class-conditioned mean-flow model (Geng et al., 2025) on crops of photographs.

    python examples/mean_flow.py [--steps 300]

The model learns the average velocity between two times of a flow from images to noise, so that one
step turns noise into an image. Its loss takes a `jax.jvp` through the attention. The class is the
photograph that a crop came from, and it reaches each pixel as an additional key, beside registers.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import photographs
from flax import nnx
from jax.typing import DTypeLike
from photographs import Photograph

import jax_na
from jax_na.nnx import NeighborhoodAttention

Array = jax.Array
CROP, FEATURES, REGISTERS = 16, 64, 4


def rotate(query: Array, key: Array) -> tuple[Array, Array]:
    return jax_na.axial_rope(query, base=100), jax_na.axial_rope(key, base=100)


class Block(nnx.Module):
    """A diffusion transformer's block: the times shift and scale what its two halves take."""

    def __init__(self, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(FEATURES, use_bias=False, use_scale=False, dtype=dtype, rngs=rngs)
        self.modulate = nnx.Linear(FEATURES, 4 * FEATURES, dtype=dtype, rngs=rngs)
        self.attention = NeighborhoodAttention(
            num_heads=2,
            in_features=FEATURES,
            kernel_size=(7, 7),
            normalize_qk=True,
            qk_transform=rotate,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp = nnx.Sequential(
            nnx.Linear(FEATURES, 2 * FEATURES, dtype=dtype, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * FEATURES, FEATURES, dtype=dtype, rngs=rngs),
        )

    def __call__(self, x: Array, times: Array, context: Array) -> Array:
        scale, shift, mlp_scale, mlp_shift = jnp.split(self.modulate(times)[:, None, None], 4, -1)
        x += self.attention(self.norm(x) * (1 + scale) + shift, context=context)
        return x + self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class MeanFlow(nnx.Module):
    def __init__(self, classes: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(3, FEATURES, dtype=dtype, rngs=rngs)
        self.embed_times = nnx.Linear(2, FEATURES, dtype=dtype, rngs=rngs)
        self.classes = nnx.Param(jax.random.normal(rngs.params(), (classes, 1, FEATURES)))
        self.registers = nnx.Param(jax.random.normal(rngs.params(), (1, REGISTERS, FEATURES)))
        self.block = Block(dtype, rngs)
        self.velocity = nnx.Linear(FEATURES, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, z: Array, start: Array, end: Array, labels: Array) -> Array:
        """Returns the average velocity from `start` to `end`, at `z`, which lies at `end`."""
        times = nnx.silu(self.embed_times(jnp.stack([end, end - start], -1)))
        registers = self.registers[...].repeat(len(z), 0)
        context = jnp.concatenate([self.classes[...][labels], registers], 1)
        return self.velocity(self.block(self.embed(z), times, context))


def loss(model: MeanFlow, images: Array, labels: Array, key: Array) -> Array:
    """The average velocity is the velocity at the end, less the span times its own derivative."""
    for_noise, for_times, for_spans = jax.random.split(key, 3)
    noise = jax.random.normal(for_noise, images.shape)
    start, end = jax.random.uniform(for_times, (2, len(images))).sort(0)
    start = jnp.where(jax.random.bernoulli(for_spans, 0.25, end.shape), start, end)
    velocity = noise - images
    z = images + end[:, None, None, None] * velocity
    average, derivative = jax.jvp(
        lambda z, end: model(z, start, end, labels), (z, end), (velocity, jnp.ones_like(end))
    )
    target = velocity - (end - start)[:, None, None, None] * derivative
    return jnp.mean((average - jax.lax.stop_gradient(target)) ** 2)


@nnx.jit
def train_step(
    model: MeanFlow, optimizer: nnx.Optimizer, images: Array, labels: Array, key: Array
) -> Array:
    value, gradients = nnx.value_and_grad(loss)(model, images, labels, key)
    optimizer.update(model, gradients)
    return value


@nnx.jit
def sample(model: MeanFlow, labels: Array, key: Array) -> Array:
    noise = jax.random.normal(key, (len(labels), CROP, CROP, 3))
    return noise - model(noise, jnp.zeros(len(labels)), jnp.ones(len(labels)), labels)


def crops(sources: list[Photograph], count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Returns crops in [-1, 1], and the photograph that each came from."""
    labels = rng.integers(len(sources), size=count, dtype=np.int32)
    found = [photographs.random_crop(sources[label], CROP, rng) for label in labels]
    return jnp.asarray(2 * np.stack(found) - 1), jnp.asarray(labels)


def main(arguments: list[str] | None = None) -> tuple[Any, list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args(arguments)
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    sources, rng, rngs = photographs.bundled(), np.random.default_rng(0), nnx.Rngs(0)
    dtype = jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    model = MeanFlow(len(sources), dtype, rngs)
    schedule = optax.cosine_decay_schedule(3e-3, args.steps)
    update = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    optimizer = nnx.Optimizer(model, update, wrt=nnx.Param)
    routes = jax_na.explain(nnx.grad(loss), model, *crops(sources, args.batch, rng), rngs())
    print(routes, flush=True)

    losses = []
    for step in range(args.steps):
        losses.append(float(train_step(model, optimizer, *crops(sources, args.batch, rng), rngs())))
        if step % 50 == 0 or step == args.steps - 1:
            print(f"step {step:4}  loss {np.mean(losses[-20:]):.3f}", flush=True)

    print("Mean RGB of each photograph, and of crops that are sampled in one step:")
    for label, source in enumerate(sources):
        sampled = (np.asarray(sample(model, jnp.full(32, label), rngs())) + 1) / 2
        print(label, source.mean((0, 1)).round(2), sampled.mean((0, 1, 2)).round(2))
    return routes, losses


if __name__ == "__main__":
    main()
