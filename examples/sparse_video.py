"""Trains a small video denoiser whose attention picks its top blocks at run time.

    python examples/sparse_video.py [--steps 300]

Each clip pans over a photograph. Every cube of 4 x 4 x 4 tokens attends to the few cubes whose mean
key best matches its mean query, as in VSA (Zhang et al., 2025). Attention between those means is
added to the result, which is how the choice gets a gradient.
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

Array = jax.Array

FRAMES, SIDE, PATCH, CUBE = 8, 32, 2, 4  # a patch of pixels is a token
CUBES = FRAMES // CUBE, SIDE // PATCH // CUBE, SIDE // PATCH // CUBE
FEATURES, HEADS, CHOSEN, NOISE = 64, 2, 4, 0.2


def pooled(x: Array) -> Array:
    """Returns each cube's mean: [batch, cubes, heads, dim]."""
    cut = x.reshape(len(x), *(n for count in CUBES for n in (count, CUBE)), *x.shape[4:])
    return cut.mean((2, 4, 6)).reshape(len(x), -1, *x.shape[4:])


def spread(x: Array) -> Array:
    """Gives each token its cube's entry."""
    x = x.reshape(len(x), *CUBES, *x.shape[2:])
    return x.repeat(CUBE, 1).repeat(CUBE, 2).repeat(CUBE, 3)


class Block(nnx.Module):
    def __init__(self, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(FEATURES, dtype=dtype, rngs=rngs)
        self.qkv = nnx.LinearGeneral(
            FEATURES, (3, HEADS, FEATURES // HEADS), dtype=dtype, rngs=rngs
        )
        self.out = nnx.Linear(FEATURES, FEATURES, dtype=dtype, rngs=rngs)
        self.locality = nnx.Param(jnp.linspace(0.05, 0.5, HEADS))

    def __call__(self, x: Array) -> Array:
        query, key, value = jnp.unstack(self.qkv(self.norm(x)), axis=-3)
        likeness = jnp.einsum("bqhd,bkhd->bhqk", pooled(query), pooled(key)) * key.shape[-1] ** -0.5
        coarse = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(likeness), pooled(value))
        _, chosen = jax.lax.top_k(
            jnp.where(jnp.eye(likeness.shape[-1], dtype=bool), jnp.inf, likeness), CHOSEN
        )
        locality = self.locality[...]

        def prefer_near(s: Array, b: Array, h: Array, q: Any, k: Any) -> Array:
            return s - locality[h] * ((q[1] - k[1]) ** 2 + (q[2] - k[2]) ** 2)

        fine = jax_na.block_sparse_attention(query, key, value, chosen, CUBE, score_mod=prefer_near)
        return x + self.out(nnx.gelu(fine + spread(coarse)).reshape(x.shape))


class Denoiser(nnx.Module):
    def __init__(self, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(3 * PATCH**2, FEATURES, dtype=dtype, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(dtype, rngs) for _ in range(2)))
        self.head = nnx.Linear(
            FEATURES, 3 * PATCH**2, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, noisy: Array) -> Array:
        return noisy + self.head(self.blocks(self.embed(4 * (noisy - 0.5))))


def draw_clip(images: list[Photograph], rng: np.random.Generator) -> Any:
    """Returns [frames, y, x, the colours of a patch]."""
    image, speed = images[rng.integers(len(images))], rng.integers(-1, 2, 2)
    corner = rng.integers(FRAMES, np.array(image.shape[:2]) - SIDE - FRAMES)
    corners = corner + speed * np.arange(FRAMES)[:, None]
    clip = np.stack([image[y : y + SIDE, x : x + SIDE] for y, x in corners])
    patches = clip.reshape(FRAMES, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH, 3).swapaxes(2, 3)
    return patches.reshape(*patches.shape[:3], -1)


@nnx.jit
def train_step(model: Denoiser, optimizer: nnx.Optimizer, noisy: Any, clean: Any) -> Array:
    loss, gradients = nnx.value_and_grad(lambda own: jnp.mean((own(noisy) - clean) ** 2))(model)
    optimizer.update(model, gradients)
    return jnp.asarray(loss)


def main(arguments: list[str] | None = None) -> tuple[Any, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=4)
    args = parser.parse_args(arguments)
    images, rng = photographs.bundled(), np.random.default_rng(0)
    model = Denoiser(jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32, nnx.Rngs(0))
    optimizer, losses = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param), []
    routes = jax_na.explain(model, np.float32(draw_clip(images, rng))[None])
    print(routes, end="\n\n")
    for step in range(args.steps):
        clean = np.float32([draw_clip(images, rng) for _ in range(args.batch)])
        noisy = clean + NOISE * rng.standard_normal(clean.shape, np.float32)
        losses.append(float(train_step(model, optimizer, noisy, clean)))
        if step % 50 == 0 or step == args.steps - 1:
            print(f"step {step:4}: {-10 * np.log10(losses[-1]):.1f} dB")
    return routes, losses


if __name__ == "__main__":
    main()
