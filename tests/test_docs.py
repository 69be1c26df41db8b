"""The README and the manual."""

import pathlib
import re

import jax
import pytest

import jax_na.linen
import jax_na.nnx
from bench import pages

ROOT = pathlib.Path(__file__).parents[1]
SAMPLES = {
    str(path.relative_to(ROOT)): samples
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (samples := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.S | re.M))
}


@pytest.mark.parametrize("page", SAMPLES)
def test_samples_run_in_order(page):
    names = {"__name__": "sample"}
    # The recipes use Flax's own layers, which promote dtypes.
    with jax.numpy_dtype_promotion("standard" if "recipes" in page else "strict"):
        for number, sample in enumerate(SAMPLES[page], 1):
            exec(compile(sample, f"{page}, sample {number}", "exec"), names)
    assert {"jax_na", "router"} & names.keys()


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"jax_na\.[\w.]*\w", (ROOT / "docs/api.md").read_text()))
    modules = jax_na, jax_na.nnx, jax_na.linen
    assert listed == {f"{module.__name__}.{name}" for module in modules for name in module.__all__}


def test_benchmark_pages_show_the_saved_results():
    made = pages.pages()
    assert set(made) == set(pages.FOLDER.glob("*.md"))
    for path, text in made.items():
        assert path.read_text() == text, "run python -m bench.pages"
