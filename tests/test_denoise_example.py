"""The denoising example, run as a user would."""

import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from skimage import data

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "denoise.py"


def run(*arguments):
    return subprocess.run(
        [sys.executable, SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )


def test_learns_from_a_folder_of_mixed_files(tmp_path):
    Image.fromarray(data.camera()).save(tmp_path / "a_grey.png")
    Image.fromarray(data.astronaut()).convert("RGBA").save(tmp_path / "b_alpha.png")
    Image.fromarray(data.coffee()).convert("P").save(tmp_path / "c_palette.gif")
    Image.fromarray(data.coins().astype(np.uint16) * 257).save(tmp_path / "d_16_bits.png")
    Image.new("RGB", (8, 90)).save(tmp_path / "e_narrow.png")
    (tmp_path / "f_notes.txt").write_text("not an image")
    (tmp_path / "g_cut.png").write_bytes((tmp_path / "a_grey.png").read_bytes()[:2000])
    Image.fromarray(data.chelsea()[:70, :101]).save(tmp_path / "h_held_out.jpg")

    result = run("--images", tmp_path, "--steps", 60, "--output", tmp_path / "out.png")
    assert result.returncode == 0, result.stderr
    assert "of 4 photographs" in result.stdout
    assert re.findall(r"Skipping (\S+):", result.stderr) == [
        "e_narrow.png",
        "f_notes.txt",
        "g_cut.png",
    ]
    before, after = map(
        float, re.search(r"([\d.]+) dB before.* ([\d.]+) dB", result.stdout).groups()
    )
    assert after > before + 3
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.width == 3 * 101


@pytest.mark.parametrize(
    ("folder", "message"), [(".", "0 usable images"), ("nowhere", "not a folder")]
)
def test_says_why_it_cannot_use_a_folder(tmp_path, folder, message):
    result = run("--images", tmp_path / folder)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_pictures_are_drawn(tmp_path):
    command = [
        sys.executable,
        SCRIPT.with_name("pictures.py"),
        "--steps",
        "2",
        "--output",
        tmp_path,
    ]
    subprocess.run(command, check=True)
    for name in ("windows.png", "attention.png"):
        with Image.open(tmp_path / name) as picture:
            assert len(np.unique(picture)) > 3


def test_learns_on_a_mesh():
    command = [sys.executable, SCRIPT.with_name("sharded.py"), "--steps", "60"]
    text = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    first, *_, last = map(float, re.findall(r"([\d.]+) dB", text))
    assert "'batch': 2, 'rows': 4" in text
    assert "all-gather" not in text
    assert last > first + 3
