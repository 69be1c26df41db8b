"""The cases that every route must pass, and the comparison with the oracle."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_na
from jax_na._attention import dropout
from tests import oracle, trained

ROUTES = [
    pytest.param("xla", "float32", id="xla-float32"),
    pytest.param("fused", "float32", id="cpu-float32", marks=pytest.mark.cpu),
    pytest.param("fused", "bfloat16", id="cpu-bfloat16", marks=pytest.mark.cpu),
    pytest.param("fused", "bfloat16", id="fused-bfloat16", marks=pytest.mark.gpu),
    pytest.param("fused", "float16", id="fused-float16", marks=pytest.mark.gpu),
    pytest.param("fused", "float32", id="fused-float32", marks=pytest.mark.gpu),
]


@dataclasses.dataclass(frozen=True)
class Case:
    grid: tuple
    kernel_size: tuple | int
    stride: tuple | int = 1
    dilation: tuple | int = 1
    is_causal: tuple | bool = False
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 32
    value_dim: int | None = None
    additional: int = 0
    table: bool = True
    scale: float | None = None
    seed: int = 0
    boundary: tuple | str = "shift"
    key_mask: str | None = None  # "random", or "padding" at the end of each axis
    # Which axes these have at full size: Batch, Grid, First grid axis alone, Heads, Slots.
    mask: str | None = None
    bias: str | None = None
    bias_dtype: str | None = None  # the query's by default
    dropout: float = 0.0
    cap: float | None = None
    sinks: bool = False
    additional_mask: bool = False  # which hides all of the first item's
    packed: bool = False  # if the value's head size is the query's
    trained: bool = False  # see `trained.like_a_model`
    block_offset: tuple | int = 0
    lengths: tuple | None = None  # of each batch item along each axis; they are traced

    @property
    def window(self):
        names = ("kernel_size", "stride", "dilation", "is_causal", "boundary")
        names += ("block_offset",) * bool(self.block_offset)
        values = (getattr(self, name) for name in names)
        return {
            name: value if isinstance(value, tuple) else (value,) * len(self.grid)
            for name, value in zip(names, values, strict=True)
        }

    @property
    def shapes(self):
        kv_heads, value_dim = self.kv_heads or self.heads, self.value_dim or self.dim
        shapes = {
            "query": (self.batch, *self.grid, self.heads, self.dim),
            "key": (self.batch, *self.grid, kv_heads, self.dim),
            "value": (self.batch, *self.grid, kv_heads, value_dim),
        }
        if self.additional:
            shapes["additional_keys"] = (self.batch, self.additional, kv_heads, self.dim)
            shapes["additional_values"] = (self.batch, self.additional, kv_heads, value_dim)
        if self.table:
            shapes["rpb"] = (self.heads, *(2 * k - 1 for k in self.window["kernel_size"]))
        if self.bias is not None:
            shapes["bias"] = self.slot_shape(self.bias)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        return shapes

    def slot_shape(self, axes):
        grid = (n if "G" in axes or ("F" in axes and not a) else 1 for a, n in enumerate(self.grid))
        slots = (k if "S" in axes else 1 for k in self.window["kernel_size"])
        return (self.batch if "B" in axes else 1, *grid, self.heads if "H" in axes else 1, *slots)

    @property
    def masks(self):
        rng, masks = np.random.default_rng(self.seed + 2), {}
        if self.key_mask == "random":
            masks["key_mask"] = rng.random((self.batch, *self.grid)) < 0.7
        if self.key_mask == "padding":
            masks["key_mask"] = np.zeros((self.batch, *self.grid), bool)
            for item in masks["key_mask"]:
                item[tuple(slice(rng.integers(n // 2, n) + 1) for n in self.grid)] = True
        if self.mask is not None:
            masks["mask"] = rng.random(self.slot_shape(self.mask)) < 0.6
        if self.additional and self.additional_mask:
            masks["additional_key_mask"] = rng.random((self.batch, self.additional)) < 0.6
            masks["additional_key_mask"][0] &= self.batch == 1
        if self.lengths:
            masks["grid_lengths"] = np.array(self.lengths, np.int32)
        return masks

    def kept(self):
        """[batch, heads, queries, keys]: what dropout multiplies the weights by."""
        if not self.dropout:
            return 1.0
        shapes = {name: np.empty(shape) for name, shape in self.shapes.items()}
        queries, *keys = dropout.draw_seeds(jax.random.key(self.seed), shapes, ()).values()
        queries = np.reshape(queries, (self.batch, -1, self.heads, 1)).swapaxes(1, 2)
        keys = np.concatenate([np.reshape(x, (self.batch, 1, 1, -1)) for x in keys], -1)
        return dropout.keeps(np.asarray(queries), keys, self.dropout) / (1 - self.dropout)

    def inputs(self, dtype):
        rng = np.random.default_rng(self.seed)
        dtypes = {"rpb": "float32", "sinks": "float32", "bias": self.bias_dtype or dtype}
        drawn = {name: rng.standard_normal(shape) for name, shape in self.shapes.items()}
        drawn = trained.like_a_model(drawn) if self.trained else drawn
        return {name: x.astype(jnp.dtype(dtypes.get(name, dtype))) for name, x in drawn.items()}

    def cotangents(self, dtype):
        rng = np.random.default_rng(self.seed + 1)
        rows = self.shapes["query"][:-1]
        d_out = rng.standard_normal((*rows, self.value_dim or self.dim)).astype(jnp.dtype(dtype))
        return d_out, rng.standard_normal(rows).astype(np.float32)

    def attend(self, inputs, implementation, **options):
        options = {"scale": self.scale, "precision": "highest"} | self.masks | options
        options = {"logits_soft_cap": self.cap} | options
        if self.lengths:
            options["grid_lengths"] = jax.lax.optimization_barrier(options["grid_lengths"])
        if self.dropout:
            options |= {"dropout_rate": self.dropout, "dropout_rng": jax.random.key(self.seed)}
        options |= {**inputs, **self.window, "implementation": implementation}
        if not self.packed or self.value_dim not in (None, self.dim):
            return jax_na.neighborhood_attention(**options)
        qkv = jnp.concatenate([options.pop(name) for name in ("query", "key", "value")], -2)
        return jax_na.packed_neighborhood_attention(qkv, num_kv_heads=self.kv_heads, **options)

    def results(self, inputs, cotangents, implementation, **options):
        """out, lse and every input's gradient, by the oracle's names."""
        (out, lse), pull_back = jax.vjp(
            lambda x: self.attend(x, implementation, return_lse=True, **options), inputs
        )
        (gradients,) = pull_back(cotangents)
        return {"out": out, "lse": lse} | {f"d_{name}": g for name, g in gradients.items()}

    def expected(self, inputs, cotangents, tangents=None):
        scale = self.dim**-0.5 if self.scale is None else self.scale
        options = {"kept": self.kept(), "cap": self.cap, "tangents": tangents}
        return oracle.attention(inputs, self.window, scale, *cotangents, **self.masks, **options)


CASES = {
    "1d": Case((83,), 7, batch=3),
    "1d_single_token": Case((1,), 1),
    "1d_even_strided": Case((103,), 12, stride=5),
    "1d_causal_dilated": Case((275,), 34, stride=6, dilation=3, is_causal=True),
    "1d_whole_axis": Case((130,), 130, dim=64),
    "1d_large_causal": Case((1500,), 700, is_causal=True, dim=128, heads=1),
    "1d_audio": Case((1100,), 5, dilation=200, dim=12),
    "2d": Case((21, 30), 7, batch=2),
    "2d_no_table": Case((21, 30), 7, batch=2, table=False),
    "2d_many_small_images": Case((14, 14), 7, batch=40),
    "2d_window_of_one": Case((5, 9), 1),
    "2d_window_fills_dilated_grid": Case((21, 14), 7, dilation=(3, 2), batch=2),
    "2d_uneven_groups": Case((15, 19), (5, 4), stride=(3, 2), dilation=(3, 2)),
    "2d_blocks": Case((12, 15), (4, 5), stride=(4, 5)),
    "2d_causal_rows": Case((11, 13), (5, 7), is_causal=(True, False), dim=24, value_dim=40),
    "2d_13": Case((33, 37), 13),
    "2d_dim_64": Case((18, 23), 7, dim=64),
    "2d_large": Case((36, 41), (24, 31), dim=128, heads=1),
    "2d_grouped_heads": Case((10, 13), (3, 5), heads=6, kv_heads=2, batch=2),
    "2d_additional": Case((9, 11), 5, heads=4, kv_heads=2, additional=7, batch=2),
    "2d_many_additional": Case((30, 40), 3, additional=150, dim=72, table=False),
    "2d_registers": Case((21, 30), 7, batch=3, additional=4, additional_mask=True, packed=True),
    "2d_odd_head_sizes": Case((8, 9), 3, dim=5, value_dim=19),
    "2d_narrow_value": Case((8, 9), 3, dim=96, value_dim=8),
    "2d_zero_scale": Case((8, 9), 3, scale=0.0),
    "2d_negative_scale": Case((8, 9), 3, scale=-0.3),
    "3d": Case((7, 12, 13), (5, 7, 7)),
    "3d_small": Case((5, 6, 7), 3, batch=2, dim=16),
    "3d_11": Case((11, 12, 13), 11, dim=64, heads=1),
    "3d_everything": Case(
        (7, 9, 10), (3, 4, 3), (1, 2, 3), (2, 2, 3), (False, True, False), 2, 4, 1, additional=3
    ),
    "1d_truncated": Case((103,), 12, stride=5, dilation=2, boundary="truncate", bias="BGHS"),
    "1d_circular_whole": Case((37,), 37, stride=3, boundary="circular"),
    "1d_circular_large": Case(
        (1300,), 600, boundary="circular", dim=64, heads=1, key_mask="padding"
    ),
    "2d_truncated_whole": Case((14, 15), (14, 15), boundary="truncate", table=False),
    "2d_circular": Case((21, 30), (7, 4), dilation=(1, 3), boundary="circular", batch=2),
    "2d_circular_large": Case((40, 45), (21, 27), boundary="circular", dim=128, heads=1),
    "2d_whole_circles": Case((12, 7), (6, 7), dilation=(2, 1), boundary="circular"),
    "3d_weather": Case((6, 10, 24), (5, 7, 7), boundary=("shift", "truncate", "circular")),
    "2d_padded": Case((21, 30), 7, batch=5, key_mask="padding"),
    "2d_key_mask": Case((24, 33), (13, 20), batch=2, dim=128, key_mask="random", additional=2),
    "2d_mask": Case((13, 18), 5, batch=6, mask="BGHS"),
    "2d_bias": Case((21, 30), 7, batch=3, bias="BGHS", table=False),
    "2d_shared_bias": Case((9, 12), (3, 4), batch=2, dim=64, bias="FS", bias_dtype="float32"),
    "2d_dropout": Case((17, 40), 5, batch=4, dropout=0.3, additional=20),
    "3d_every_mask": Case(
        (7, 8, 10),
        (3, 4, 3),
        (2, 3, 1),
        (1, 2, 3),
        (True, False, False),
        2,
        4,
        2,
        additional=3,
        boundary=("shift", "circular", "truncate"),
        key_mask="random",
        mask="GS",
        bias="BHS",
        dropout=0.2,
    ),
    "2d_capped": Case((17, 20), 7, batch=2, heads=4, kv_heads=2, additional=3, cap=1.5),
    "1d_capped_causal": Case((700,), 300, is_causal=True, dim=128, heads=1, table=False, cap=2.0),
    "2d_capped_with_masks": Case(
        (9, 12), 5, dim=64, scale=-0.5, key_mask="random", bias="GHS", dropout=0.2, cap=5.0
    ),
    "2d_sinks": Case((9, 14), 3, batch=3, heads=6, kv_heads=2, key_mask="padding", sinks=True),
    "1d_sinks_and_cap": Case(
        (300,), 9, dim=64, value_dim=136, additional=2, dropout=0.2, cap=2.0, sinks=True
    ),
    "2d_packed": Case((15, 19), (5, 4), dilation=(3, 2), batch=2, heads=3, packed=True),
    "1d_packed_groups": Case(
        (400,), 150, dilation=2, heads=4, kv_heads=1, dim=128, key_mask="random", packed=True
    ),
    "2d_packed_with_text": Case(
        (9, 11),
        5,
        batch=3,
        heads=4,
        kv_heads=2,
        dim=20,
        additional=21,
        additional_mask=True,
        dropout=0.2,
        sinks=True,
        packed=True,
    ),
    "2d_dim_256": Case((11, 13), 5, dim=256, value_dim=384),
    "2d_dim_160": Case((9, 20), (3, 9), dim=160, value_dim=24, key_mask="random", table=False),
    "2d_wide_value": Case((9, 11), 3, value_dim=384, bias="BGHS", additional=2),
    "1d_atoms": Case((200,), 128, 32, batch=7, table=False, bias="GHS"),
    "2d_bias_of_all": Case(
        (13, 18),
        (5, 4),
        (1, 2),
        (2, 1),
        batch=5,
        heads=4,
        kv_heads=2,
        boundary=("shift", "circular"),
        bias="FS",
        bias_dtype="float32",
        additional=9,
    ),
    "3d_mask_of_all": Case(
        (5, 6, 7),
        3,
        batch=4,
        dim=64,
        is_causal=(True, False, False),
        mask="GHS",
        key_mask="random",
        dropout=0.2,
    ),
    "2d_shifted_blocks": Case((14, 21), 7, 7, boundary=("truncate", "circular"), block_offset=3),
    "3d_chunks": Case(
        (10, 5, 9),
        (6, 3, 5),
        (3, 1, 1),
        is_causal=("block", False, False),
        block_offset=(2, 0, 0),
        bias="FS",
    ),
}

SIZED = {
    "images": Case((37, 45), 7, batch=4, lengths=((37, 45), (19, 34), (33, 7), (5, 17))),
    "atoms": Case(
        (300,), 128, 32, batch=3, table=False, bias="GHS", lengths=((300,), (201,), (70,))
    ),
    "images_and_clips": Case(
        (5, 9, 12),
        (3, 5, 5),
        batch=3,
        dim=64,
        is_causal=(True, False, False),
        packed=True,
        lengths=((1, 9, 12), (5, 6, 7), (0, 9, 12)),
    ),
    "dilated": Case(
        (23, 26),
        (4, 5),
        (3, 1),
        (2, 3),
        batch=3,
        heads=4,
        kv_heads=2,
        block_offset=(1, 0),
        dropout=0.2,
        lengths=((22, 25), (9, 16), (3, 2)),
    ),
    "globes": Case(
        (11, 30),
        (5, 7),
        (1, 3),
        (1, 2),
        batch=4,
        boundary=("truncate", "circular"),
        mask="BGHS",
        lengths=((11, 30), (7, 23), (2, 9), (10, 1)),
    ),
    "with_text": Case(
        (18, 20),
        5,
        batch=2,
        additional=5,
        sinks=True,
        key_mask="random",
        lengths=((18, 11), (4, 19)),
    ),
    "chunks": Case(
        (400,), 150, 50, is_causal="block", batch=2, dim=128, heads=1, lengths=((329,), (50,))
    ),
}

LONG_WINDOWS = {
    "prompt": Case((5,), 40, is_causal=True, bias="GHS"),
    "first_frame": Case((1, 6, 7), (4, 3, 3), dilation=(2, 1, 2), is_causal=(True, False, False)),
    "first_chunks": Case((5,), 60, 3, is_causal="block", block_offset=1, bias="GHS"),
    "truncated": Case((4, 9), (7, 12), (2, 1), (6, 2), boundary="truncate", mask="GS"),
}


@st.composite
def axes(draw, longest):
    """(length, kernel_size, stride, dilation, is_causal, boundary)."""
    length = draw(st.integers(1, longest) | st.integers(longest // 2, longest))
    kernel_size = draw(st.integers(1, length))
    stride = draw(st.just(1) | st.integers(1, kernel_size))
    dilation, is_causal = draw(st.integers(1, length // kernel_size)), draw(st.booleans())
    boundary = draw(st.sampled_from(["shift", "truncate"] + ["circular"] * 2 * (not is_causal)))
    if boundary == "circular":
        length -= length % dilation
    return length, kernel_size, stride, dilation, is_causal, boundary


@st.composite
def cases(draw):
    rank = draw(st.integers(1, 3))
    slot_axes = st.none() | st.sampled_from([None, "BGHS", "S", "BFS", "GH", "HS"])
    *geometry, boundary = zip(
        *(draw(axes(math.floor(700 ** (1 / rank)))) for _ in range(rank)), strict=True
    )
    kv_heads, dim = (
        draw(st.integers(1, 2)),
        draw(st.sampled_from([8, 32, 64, 128]) | st.integers(1, 128) | st.integers(1, 256)),
    )
    return Case(
        *geometry,
        batch=draw(st.integers(1, 3)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        dim=dim,
        value_dim=draw(st.just(dim) | st.integers(1, 128) | st.integers(1, 384)),
        additional=draw(st.just(0) | st.integers(1, 40)),
        table=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
        boundary=boundary,
        key_mask=draw(st.sampled_from([None, "random", "padding"])),
        mask=draw(slot_axes),
        bias=draw(slot_axes),
        bias_dtype=draw(st.sampled_from([None, "float32"])),
        dropout=draw(st.sampled_from([0.0, 0.0, 0.4])),
        cap=draw(st.sampled_from([None, None, None, 2.0])),
        sinks=draw(st.booleans()),
        additional_mask=draw(st.booleans()),
        packed=draw(st.booleans()),
    )
