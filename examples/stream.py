"""Streams a clip through causal video layers, a few frames at a time, against a cache.

Prints how far the streamed result lies from that of one call on the whole clip.
"""

import argparse

import jax
import jax.numpy as jnp
from flax import nnx

import jax_na
import jax_na.nnx

Array = jax.Array

FEATURES, HEADS, WINDOW = 128, 4, (4, 7, 7)


def rotate(query: Array, key: Array, offset: int | tuple[int, ...] = 0) -> tuple[Array, Array]:
    return jax_na.axial_rope(query, offset=offset), jax_na.axial_rope(key, offset=offset)


class Video(nnx.Module):
    """Residual attention on `[batch, frames, height, width, features]`, causal in time."""

    def __init__(self, depth: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            jax_na.nnx.NeighborhoodAttention(
                HEADS,
                FEATURES,
                WINDOW,
                is_causal=(True, False, False),
                qk_transform=rotate,
                precision="highest",
                rngs=rngs,
            )
            for _ in range(depth)
        )

    def __call__(self, x: Array, decode: bool) -> Array:
        for layer in self.layers:
            x += layer(x, decode=decode)
        return x


def stream(model: Video, clip: Array, frames: int) -> Array:
    """One compiled step serves every position."""
    for layer in model.layers:
        layer.init_cache(clip.shape)
    step = nnx.jit(lambda model, x: model(x, decode=True), donate_argnums=0)
    starts = range(0, clip.shape[1], frames)
    return jnp.concatenate([step(model, clip[:, n : n + frames]) for n in starts], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=12, help="in the clip")
    parser.add_argument("--step", type=int, default=3, help="frames at a time")
    args = parser.parse_args()
    if min(args.frames, args.step) < 1:
        parser.error("--frames and --step must be at least 1")
    model = Video(2, nnx.Rngs(0))
    clip = jax.random.normal(jax.random.key(1), (1, args.frames, 16, 24, FEATURES))
    whole = nnx.jit(lambda model, x: model(x, decode=False))(model, clip)
    difference = jnp.abs(stream(model, clip, args.step) - whole).max()
    print(
        f"{args.frames} frames, {args.step} at a time: the largest difference from one call is "
        f"{difference:.1e}, in values up to {jnp.abs(whole).max():.1f}."
    )


if __name__ == "__main__":
    main()
