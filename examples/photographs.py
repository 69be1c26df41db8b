"""Loads the photographs for the examples as RGB floats in [0, 1]."""

import pathlib
import sys

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps

Photograph = npt.NDArray[np.float32]

LONGEST_SIDE = 512


def bundled() -> list[Photograph]:
    """Returns scikit-image's photographs. The last, a cat, is the one to hold out."""
    from skimage import data

    arrays = [data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    return [_prepare(Image.fromarray(array)) for array in [*arrays, data.chelsea()]]


def from_folder(folder: pathlib.Path, shortest_side: int, most: int = 200) -> list[Photograph]:
    """Returns the folder's usable images in order of name, and says why it skips a file."""
    if not folder.is_dir():
        raise SystemExit(f"{folder} is not a folder.")
    photographs: list[Photograph] = []
    for path in sorted(p for p in folder.rglob("*") if p.is_file() and not p.name.startswith(".")):
        if len(photographs) == most:
            print(f"Using the first {most} images.", file=sys.stderr)
            break
        try:
            with Image.open(path) as image:
                photograph = _prepare(ImageOps.exif_transpose(image))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"Skipping {path.name}: not a readable image ({error}).", file=sys.stderr)
            continue
        if min(photograph.shape[:2]) < shortest_side:
            print(f"Skipping {path.name}: a side is under {shortest_side} pixels.", file=sys.stderr)
        else:
            photographs.append(photograph)
    if len(photographs) < 2:
        raise SystemExit(
            f"{folder} has {len(photographs)} usable images. At least 2 are needed, one to train "
            "on and one to hold out. Leave out --images to use the bundled photographs."
        )
    return photographs


def random_crop(photograph: Photograph, side: int, rng: np.random.Generator) -> Photograph:
    y, x = (rng.integers(extent - side + 1) for extent in photograph.shape[:2])
    return photograph[y : y + side, x : x + side]


def _prepare(image: Image.Image) -> Photograph:
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip these at 255
        grey = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        image = Image.fromarray((255 * grey / grey.max(initial=1e-6)).round().astype(np.uint8))
    image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    return (np.asarray(image) / 255).astype(np.float32)
