"""NAT and DiNAT, the Neighborhood Attention Transformers of Hassani et al., in Flax.

    python examples/nat.py [--dilated] [--size tiny --side 224]

Trains briefly on the fused and the decomposed route, from the same start, and prints both losses.
The task is to tell which photograph a crop came from, and how it was turned.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import photographs
from flax import nnx

import jax_na.nnx

Array = jax.Array
WINDOW = 7


@dataclasses.dataclass(frozen=True)
class Size:
    depths: tuple[int, ...]  # blocks at each level; the next has half the side
    features: int = 64  # at the first level; the next has twice as many
    head_dim: int = 32
    mlp_ratio: int = 3


SIZES = {"toy": Size((2, 1), 32), "mini": Size((3, 4, 6, 5)), "tiny": Size((3, 4, 18, 5))}


class Block(nnx.Module):
    def __init__(self, features: int, size: Size, dilation: int, **common: Any) -> None:
        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(features, **common) for _ in range(2))
        self.attention = jax_na.nnx.NeighborhoodAttention(
            features // size.head_dim,
            features,
            WINDOW,
            dilation=dilation,
            rank=2,
            pad_input=True,
            **common,
        )
        self.widen = nnx.Linear(features, size.mlp_ratio * features, **common)
        self.narrow = nnx.Linear(size.mlp_ratio * features, features, **common)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.attention_norm(x))
        return x + self.narrow(nnx.gelu(self.widen(self.mlp_norm(x))))


class NAT(nnx.Module):
    """Images `[batch, side, side, 3]` to logits. There is no stochastic depth.

    `dilated` makes it DiNAT: every other block spreads its window over the whole grid.
    """

    def __init__(self, size: Size, side: int, classes: int, dilated: bool, **common: Any) -> None:
        def halve(given: int, features: int, **options: Any) -> nnx.Conv:
            return nnx.Conv(given, features, (3, 3), 2, padding=1, **options, **common)

        features = size.features
        layers: list[Any] = [halve(3, features // 2), halve(features // 2, features)]
        for level, depth in enumerate(size.depths):
            if level:
                layers.append(halve(features, 2 * features, use_bias=False))
                features *= 2
            layers.append(nnx.LayerNorm(features, **common))
            widest = max(side // (4 << level) // WINDOW, 1) if dilated else 1
            layers += [
                Block(features, size, widest if n % 2 else 1, **common) for n in range(depth)
            ]
        self.body = nnx.Sequential(*layers, nnx.LayerNorm(features, **common))
        self.head = nnx.Linear(features, classes, **common)

    def __call__(self, images: Array) -> Array:
        return self.head(self.body(images).mean((1, 2)))


def batches(size: int, side: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields crops and their labels, which are below 20."""
    rng, sources = np.random.default_rng(0), photographs.bundled()

    def crop(label: int) -> np.ndarray:
        return np.rot90(photographs.random_crop(sources[label // 4], side, rng), label % 4)

    while True:
        labels = rng.integers(4 * len(sources), size=size, dtype=np.int32)
        yield 2 * np.stack([crop(label) for label in labels.tolist()]) - 1, labels


def trainer(model: NAT, route: Any) -> tuple[Callable[..., Any], Any]:
    """Returns a step (state, images, labels) -> (state, loss), and the first state."""
    structure, parameters = nnx.split(model)
    optimizer = optax.adamw(optax.linear_schedule(0, 1e-4, 20))

    def loss(parameters: Any, images: Array, labels: Array) -> Array:
        with jax_na.use_implementation(route):
            logits = nnx.merge(structure, parameters)(images).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, images: Array, labels: Array) -> tuple[Any, Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, images, labels)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    return step, (parameters, optimizer.init(parameters))


def losses(step: Callable[..., Any], state: Any, steps: int, batch: int, side: int) -> list[float]:
    found = []
    for _, (images, labels) in zip(range(steps), batches(batch, side), strict=False):
        state, loss = step(state, images, labels)
        found.append(loss)
    return [float(loss) for loss in found]


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="toy")
    parser.add_argument("--dilated", action="store_true")
    parser.add_argument("--side", type=int, default=56, help="of the crops, 4 to 300")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(arguments)
    if not 4 <= args.side <= 300 or min(args.batch, args.steps) < 1:
        parser.error("--side must be 4 to 300, and --batch and --steps at least 1")
    model = NAT(SIZES[args.size], args.side, 20, args.dilated, rngs=nnx.Rngs(0))
    curves = {}
    for route in ("fused", "xla"):
        step, state = trainer(model, route)
        curves[route] = losses(jax.jit(step), state, args.steps, args.batch, args.side)
    print("step   fused     xla")
    for number, pair in enumerate(zip(*curves.values(), strict=True)):
        print(f"{number:4} {pair[0]:7.4f} {pair[1]:7.4f}")
    return curves


if __name__ == "__main__":
    main()
