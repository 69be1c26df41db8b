"""Draws the manual's pictures: windows, other grids, functions, and a trained model's attention."""

import argparse
import inspect
import pathlib
import re
from typing import Any

import denoise
import jax
import jax.numpy as jnp
import numpy as np
import photographs
from flax import nnx
from PIL import Image, ImageDraw

import jax_na

GRID = 12
TOKENS = 64  # in the guide to functions
TILE = 192  # pixels
WINDOWS: dict[str, dict[str, Any]] = {
    "shift": {},
    "truncate": {"boundary": "truncate"},
    "circular": {"boundary": "circular"},
    "shift, circular": {"boundary": ("shift", "circular")},
    "even size": {"kernel_size": 4},
    "dilation 2": {"kernel_size": 3, "dilation": 2},
    "stride 4": {"kernel_size": 4, "stride": 4},
    "causal": {"is_causal": True},
}
QUERIES = {(1, 10): (0.1, 0.4, 0.8), (8, 3): (0.9, 0.45, 0.05)}  # and their colours
# The queries' grid, and the arguments that place it on the keys'.
PLACES: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
    "crop at (5, 4)": ((4, 6), {"query_offset": (5, 4)}),
    "2 causal rows at 6": ((2, GRID), {"query_offset": (6, 0), "is_causal": (True, False)}),
    "4 x 4 queries per key": ((4 * GRID, 4 * GRID), {"queries_per_key": 4}),
}
SPOTS = [(114, 155), (100, 185), (128, 300), (245, 250), (60, 60)]  # on the cat


def sheet(panels: list[tuple[str, Any]], columns: int) -> Image.Image:
    """Draws RGB arrays in [0, 1] as labelled squares."""
    width, height = TILE + 12, TILE + 32
    picture = Image.new("RGB", (columns * width, len(panels) // columns * height), "white")
    for number, (label, colours) in enumerate(panels):
        left, top = number % columns * width + 6, number // columns * height
        panel = Image.fromarray((255 * np.asarray(colours)).round().astype(np.uint8))
        picture.paste(panel.resize((TILE, TILE), Image.Resampling.NEAREST), (left, top + 26))
        ImageDraw.Draw(picture).text((left, top + 6), label, "black", font_size=14)
    return picture


def window_panel(options: dict[str, Any]) -> Any:
    keys = np.asarray(jax_na.neighbor_indices((GRID, GRID), **{"kernel_size": 5, **options}))
    cells = np.full((GRID, GRID, 3), 0.92)
    for query, colour in QUERIES.items():
        cells.reshape(-1, 3)[keys[query][keys[query] >= 0]] = 0.6 + 0.4 * np.array(colour)
        cells[query] = colour
    return with_lines(cells)


def with_lines(cells: Any) -> Any:
    side = TILE // len(cells)
    pixels = np.kron(cells, np.ones((side, side, 1)))
    pixels[::side] = pixels[:, ::side] = 1
    return pixels


def placed_panels(label: str, grid: tuple[int, int], options: dict[str, Any]) -> Any:
    """Shows the queries with one marked, the keys that any sees, and those that this one sees."""
    one_hot = np.eye(GRID**2, dtype="float32").reshape(1, GRID, GRID, 1, -1)
    queries = np.zeros((1, *grid, 1, GRID**2), "float32")
    weights = np.asarray(jax_na.na2d(queries, one_hot, one_hot, 5, **options))[0, :, :, 0]
    marked, colour = (grid[0] // 3, grid[1] // 3), np.array(QUERIES[1, 10])
    keys = np.full((GRID**2, 3), 0.92)
    keys[weights.any((0, 1))], keys[weights[marked] > 0] = 0.75, 0.5 + 0.5 * colour
    cells = np.full((max(GRID, *grid),) * 2 + (3,), 0.92)
    top, left = options.get("query_offset", (0, 0))
    block = cells[top : top + grid[0], left : left + grid[1]]
    block[:], block[marked] = 0.75, colour
    return (label, with_lines(cells)), ("keys", with_lines(keys.reshape(GRID, GRID, 3)))


def attention_weights(model: denoise.Denoiser, image: jax.Array) -> jax.Array:
    """Returns the first block's weights, as [y, x, heads, 5, 5]."""
    block: Any = model.blocks.layers[0]
    layer, x = block.attention, block.attention_norm(model.embed(4 * (image[None] - 0.5)))
    query, key, _ = jnp.split(layer.qkv(x).reshape(*x.shape[:-1], 6, -1), 3, axis=-2)
    logits = jax_na.neighborhood_logits(query, key, layer.kernel_size, rpb=layer.rpb[...])
    return jax.nn.softmax(logits, axis=(-2, -1))[0]


def attention_panels(steps: int | None) -> list[tuple[str, Any]]:
    *training, clean = photographs.bundled()
    model, rng = denoise.Denoiser(jnp.float32, nnx.Rngs(0)), np.random.default_rng(0)
    denoise.train(model, training, steps, 25, rng)
    weights = np.asarray(attention_weights(model, jnp.asarray(denoise.add_noise(clean, 25, rng))))
    panels = [(f"around {y}, {x}", clean[y - 24 : y + 25, x - 24 : x + 25]) for y, x in SPOTS]
    panels += [("its window", clean[y - 2 : y + 3, x - 2 : x + 3]) for y, x in SPOTS]
    for head in range(2):
        maps = (weights[y, x, head] for y, x in SPOTS)
        panels += [
            (f"head {head}, up to {w.max():.2f}", np.dstack([w / w.max()] * 3)) for w in maps
        ]
    return panels


def function_panels(guide: pathlib.Path) -> dict[str, Any]:
    """Runs the guide's samples, and shows each function that has a picture there."""
    text, names = guide.read_text(), {"__name__": "sample"}
    for sample in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        exec(sample, names)
    zeros, one_hot = np.zeros((1, TOKENS, 1, 8), "float32"), np.eye(TOKENS, dtype="float32")
    panels = {}
    for name in re.findall(r"pictures/functions/(\w+)\.png", text):
        function: Any = names[name]
        is_mask = len(inspect.signature(function).parameters) == 4
        given: Any = {"mask_mod" if is_mask else "score_mod": function}
        out, lse = jax_na.dot_product_attention(
            zeros, zeros, one_hot[None, :, None], return_lse=True, **given
        )
        shade = np.asarray(out[0, :, 0] > 0 if is_mask else jnp.log(out[0, :, 0]) + lse[0], float)
        shade = ((shade - shade.min()) / np.ptp(shade))[..., None]
        panels[name] = 0.92 * (1 - shade) + shade * QUERIES[1, 10]
    return panels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="of training; as in denoise.py")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("docs/pictures"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    windows = [(label, window_panel(options)) for label, options in WINDOWS.items()]
    sheet(windows, 4).save(args.output / "windows.png", optimize=True)
    queries, keys = zip(*(placed_panels(n, *place) for n, place in PLACES.items()), strict=True)
    sheet([*queries, *keys], len(PLACES)).save(args.output / "grids.png", optimize=True)
    (args.output / "functions").mkdir(exist_ok=True)
    guide = pathlib.Path(__file__).parents[1] / "docs" / "functions.md"
    for name, colours in function_panels(guide).items():
        pixels = (255 * np.kron(colours, np.ones((2, 2, 1)))).round().astype(np.uint8)
        Image.fromarray(pixels).save(args.output / "functions" / f"{name}.png", optimize=True)
    sheet(attention_panels(args.steps), len(SPOTS)).save(
        args.output / "attention.png", optimize=True
    )


if __name__ == "__main__":
    main()
