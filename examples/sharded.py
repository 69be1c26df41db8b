"""Trains the denoiser of denoise.py with the batch and the images' rows split over a mesh.

Without accelerators it simulates eight devices on the CPU.
"""

import argparse
import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import photographs
from denoise import CROP, Denoiser, add_noise, random_crops
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}; it must be at least 1")
    jax.config.update("jax_num_cpu_devices", 8)
    row_shards = int(np.gcd(jax.device_count(), 4))
    batch_shards = jax.device_count() // row_shards
    mesh = jax.make_mesh((batch_shards, row_shards), ("batch", "rows"), (AxisType.Auto,) * 2)

    dtype = jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    graph, parameters = nnx.split(Denoiser(dtype, nnx.Rngs(0)))
    optimizer = optax.chain(optax.clip_by_global_norm(1e-2), optax.adam(5e-3, b2=0.99))
    state = jax.device_put((parameters, optimizer.init(parameters)), NamedSharding(mesh, P()))

    def train_step(state: tuple, noisy: jax.Array, clean: jax.Array) -> tuple[tuple, jax.Array]:
        def error(parameters: nnx.State) -> jax.Array:
            return jnp.mean((nnx.merge(graph, parameters)(noisy) - clean) ** 2)

        loss, gradients = jax.value_and_grad(error)(state[0])
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    images, rng = photographs.bundled(), np.random.default_rng(0)

    def batch() -> tuple[jax.Array, ...]:
        clean = random_crops(images, 2 * batch_shards, rng)
        pair = add_noise(clean, 25, rng), clean
        return tuple(jax.device_put(pair, NamedSharding(mesh, P("batch", "rows"))))

    shardings = NamedSharding(mesh, P())
    step = jax.jit(train_step, out_shardings=shardings).lower(state, *batch()).compile()
    used = re.findall(r" (all-\w+|collective-permute)(?:-start)?\(", step.as_text() or "")
    print(f"Mesh {dict(mesh.shape)}; a device holds {CROP // row_shards} rows of 2 images.")
    print(f"Collectives in a step: {dict(collections.Counter(used))}")
    losses = []
    for number in range(1, steps + 1):
        state, loss = step(state, *batch())
        losses.append(float(loss))
        if number in (1, steps) or number % 20 == 0:
            print(f"step {number}: {-10 * np.log10(np.mean(losses[-10:])):.2f} dB", flush=True)


if __name__ == "__main__":
    main()
