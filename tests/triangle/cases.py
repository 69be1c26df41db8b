"""The triangle cases that every route must pass, and the comparison with the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests import oracle, trained
from tests.closeness import assert_close, assert_close_overall
from tests.dense.cases import SM80, SM90

ROUTES = [
    pytest.param("xla", "float32", id="xla-float32"),
    *SM80,
    *SM90,
    pytest.param("cudnn", "float16", id="cudnn-float16", marks=pytest.mark.gpu),
]


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    rows: int
    tokens: int
    heads: int = 2
    dim: int = 32
    value_dim: int | None = None
    mask: str | None = "random"  # or "padding", "all", or "first half"
    bias_dtype: str | None = "float32"  # None: the query's
    trained: bool = False  # see `trained.like_a_model`

    @property
    def shapes(self):
        vectors = self.batch, self.rows, self.tokens, self.heads
        shapes = {"query": (*vectors, self.dim), "key": (*vectors, self.dim)}
        shapes["value"] = (*vectors, self.value_dim or self.dim)
        return shapes | {"bias": (self.batch, 1, self.heads, self.tokens, self.tokens)}

    @property
    def key_mask(self):
        """With "random" and "padding", some rows are hidden whole."""
        _, row, token = np.indices((self.batch, self.rows, self.tokens))
        masks = {
            "random": (np.random.default_rng(2).random(row.shape) < 0.7) & (row % 5 != 1),
            "padding": (row <= self.rows * 0.8) & (token <= self.tokens * 0.8),
            "all": token < 0,
            "first half": token >= self.tokens // 2,
        }
        return masks.get(self.mask)

    def inputs(self, dtype):
        rng, dtypes = np.random.default_rng(0), {"bias": self.bias_dtype or dtype}
        drawn = {
            name: rng.standard_normal(shape, np.float32) for name, shape in self.shapes.items()
        }
        drawn = trained.like_a_model(drawn) if self.trained else drawn
        return {name: x.astype(jnp.dtype(dtypes.get(name, dtype))) for name, x in drawn.items()}

    def cotangent(self, dtype):
        return (
            np.random.default_rng(1).standard_normal(self.shapes["value"]).astype(jnp.dtype(dtype))
        )

    def attend(self, inputs, implementation, **options):
        options = {"mask": self.key_mask, "precision": "highest"} | options
        return jax_na.triangle_attention(**inputs, implementation=implementation, **options)

    def results(self, inputs, d_out, implementation, **options):
        out, pull_back = jax.vjp(lambda x: self.attend(x, implementation, **options), inputs)
        return {"out": out} | {f"d_{name}": g for name, g in pull_back(d_out)[0].items()}

    def expected(self, inputs, d_out):
        return oracle.triangle_attention(inputs, self.key_mask, self.dim**-0.5, d_out)


CASES = {
    "a_bias_for_each_item": Case(2, 5, 37),
    "two_tokens": Case(1, 1, 2, mask=None),
    "two_tiles": Case(1, 7, 128, mask="padding", bias_dtype=None),
    "first_half_hidden": Case(1, 2, 256, 4, mask="first half"),
    "uneven": Case(2, 13, 193, 3),
    "dim_16": Case(3, 6, 64, 4, 16),
    "dim_64": Case(1, 5, 150, dim=64),
    "dim_96": Case(1, 3, 140, dim=96, bias_dtype=None),
    "odd_head_sizes": Case(1, 3, 20, dim=5, value_dim=43),
}


def check(case, implementation, dtype, **replaced):
    inputs, d_out = case.inputs(dtype) | replaced, case.cotangent(dtype)
    found = jax.jit(lambda *x: case.results(*x, implementation))(inputs, d_out)
    assert found["out"].dtype == dtype
    assert all(found[f"d_{name}"].dtype == x.dtype for name, x in inputs.items())
    expected = case.expected(inputs, d_out)
    assert_close(found, expected, dtype)
    if not replaced:
        assert_close_overall(found, expected, dtype)
    return found
