"""Trains a small neighborhood attention denoiser on crops of photographs, then runs it on a whole
photograph that it has not seen."""

import argparse
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import photographs
from flax import nnx
from jax.typing import DTypeLike
from photographs import Photograph
from PIL import Image, ImageDraw
from tqdm import tqdm

import jax_na
from jax_na.nnx import NeighborhoodAttention

CROP = 32
FEATURES = 32


class Block(nnx.Module):
    def __init__(self, dilation: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(FEATURES, dtype=dtype, rngs=rngs)
        self.attention = NeighborhoodAttention(
            num_heads=2,
            in_features=FEATURES,
            kernel_size=(5, 5),
            dilation=dilation,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(FEATURES, dtype=dtype, rngs=rngs),
            nnx.Linear(FEATURES, 2 * FEATURES, dtype=dtype, rngs=rngs),
            nnx.relu,
            nnx.Linear(2 * FEATURES, FEATURES, dtype=dtype, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.mlp(x)


class Denoiser(nnx.Module):
    """Predicts a correction, starting from none. Attention is all that mixes distant pixels."""

    def __init__(self, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Conv(3, FEATURES, (3, 3), padding="REFLECT", dtype=dtype, rngs=rngs)
        self.blocks = nnx.Sequential(Block(1, dtype, rngs), Block(2, dtype, rngs))
        self.correct = nnx.Linear(FEATURES, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy: jax.Array) -> jax.Array:
        return noisy + self.correct(self.blocks(self.embed(4 * (noisy - 0.5)))) / 8


@nnx.jit
def train_step(
    model: Denoiser, optimizer: nnx.Optimizer, noisy: Photograph, clean: Photograph
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(noisy) - clean) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def denoise(model: Denoiser, noisy: Photograph) -> jax.Array:
    return model(jnp.asarray(noisy[None]))[0].clip(0, 1)


def random_crops(images: list[Photograph], count: int, rng: np.random.Generator) -> Photograph:
    crops = []
    for index in rng.integers(len(images), size=count):
        crop = photographs.random_crop(images[index], CROP, rng)
        crops.append(np.rot90(crop, int(rng.integers(4)))[..., rng.permutation(3)])
    return np.stack(crops)


def add_noise(clean: Photograph, sigma: float, rng: np.random.Generator) -> Photograph:
    noise = rng.standard_normal(clean.shape, np.float32)
    return np.clip(clean + noise * np.float32(sigma / 255), 0, 1)


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def train(
    model: Denoiser,
    images: list[Photograph],
    steps: int | None,
    sigma: float,
    rng: np.random.Generator,
) -> None:
    steps, batch = steps or (2000 if on_gpu() else 400), 64 if on_gpu() else 4
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps)
    update = optax.chain(optax.clip_by_global_norm(1e-2), optax.adam(schedule, b2=0.99))
    optimizer = nnx.Optimizer(model, update, wrt=nnx.Param)
    with tqdm(range(steps), "training", unit="step", mininterval=0.5) as progress:
        for step in progress:
            crops = random_crops(images, batch, rng)
            loss = train_step(model, optimizer, add_noise(crops, sigma, rng), crops)
            if step % 20 == 0:
                progress.set_postfix_str(f"{-10 * np.log10(float(loss)):.1f} dB", refresh=False)


def psnr(image: Photograph, clean: Photograph) -> float:
    return float(-10 * np.log10(np.mean((image - clean) ** 2)))


def save_side_by_side(panels: dict[str, Photograph], path: pathlib.Path) -> None:
    row = np.pad(np.concatenate(list(panels.values()), 1), [(24, 0), (0, 0), (0, 0)])
    picture = Image.fromarray((255 * row).round().astype(np.uint8))
    for number, label in enumerate(panels):
        left = number * picture.width // len(panels)
        ImageDraw.Draw(picture).text((left + 6, 4), label, "white", font_size=14)
    picture.save(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=pathlib.Path, help="a folder; the last image is held out")
    parser.add_argument("--steps", type=int, help="default: 400 on a CPU, 2000 on a GPU")
    parser.add_argument("--sigma", type=float, default=25, help="noise, out of 255 (default: 25)")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("denoised.png"))
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}; it must be at least 1")
    if not 0 < args.sigma <= 255:
        parser.error(f"--sigma is {args.sigma}; it must be above 0 and at most 255")
    if not args.output.parent.is_dir():
        parser.error(f"--output is in {args.output.parent}, which is not a folder")
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg") or args.output.is_dir():
        parser.error(f"--output is {args.output}; name a .png or .jpg file")
    return args


def main() -> None:
    started = time.perf_counter()
    args = parse_arguments()
    images = photographs.from_folder(args.images, CROP) if args.images else photographs.bundled()
    *training, clean = images
    rng = np.random.default_rng(0)
    noisy = add_noise(clean, args.sigma, rng)
    model = Denoiser(jnp.bfloat16 if on_gpu() else jnp.float32, nnx.Rngs(0))

    print(f"Training on {CROP} x {CROP} crops of {len(training)} photographs, on the ", end="")
    print(f"{jax.devices()[0].device_kind}. Attention routes:")
    print(jax_na.explain(model, jnp.zeros((1, CROP, CROP, 3))), flush=True)
    before = psnr(np.asarray(denoise(model, noisy)), clean)
    train(model, training, args.steps, args.sigma, rng)

    denoised = np.asarray(denoise(model, noisy))
    after = psnr(denoised, clean)
    print(f"Held-out {clean.shape[1]} x {clean.shape[0]} photograph: ", end="")
    print(f"PSNR {before:.2f} dB before training, {after:.2f} dB after.")
    labels = f"noisy, {psnr(noisy, clean):.1f} dB", f"denoised, {after:.1f} dB", "clean"
    save_side_by_side(dict(zip(labels, (noisy, denoised, clean), strict=True)), args.output)
    print(f"Saved {args.output} after {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
