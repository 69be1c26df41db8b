"""Dense cases, and their comparison with the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests import oracle, trained

XLA = pytest.param("xla", "float32", id="xla-float32")
CUDNN = [
    pytest.param("cudnn", dtype, id=f"cudnn-{dtype}", marks=pytest.mark.gpu)
    for dtype in ("bfloat16", "float16")
]
SM80 = [
    pytest.param("fused", dtype, id=f"sm80-{dtype}", marks=[pytest.mark.gpu, pytest.mark.sm80])
    for dtype in ("bfloat16", "float16", "float32")
]
SM90 = [
    pytest.param("fused", dtype, id=f"sm90-{dtype}", marks=[pytest.mark.gpu, pytest.mark.sm90])
    for dtype in ("bfloat16", "float16")
]
ROUTES = [XLA, *CUDNN, *SM80, *SM90]
ONE_DTYPE = [XLA, CUDNN[0], SM80[0], SM90[0]]


def _runs(rng, length, mean):
    return np.cumsum(rng.random(length) < 1 / mean)


# Each gives the ids of one batch item.
SEGMENTS = {
    "runs": lambda rng, n: _runs(rng, n, n / 4),
    "short_runs": lambda rng, n: _runs(rng, n, 3),
    "hashes": lambda rng, n: rng.integers(-(2**31), 2**31, n + 1)[_runs(rng, n, n / 6)],
    "returning": lambda rng, n: _runs(rng, n, n / 8) % 3 - 1,
    "scattered": lambda rng, n: rng.choice([-(2**31), 0, 7, 2**31 - 1], n),
    # In both of the kernels' hash tables.
    "colliding": lambda rng, n: _runs(rng, n, n / 5) * (2 * n + 1) * (2 * n + 2),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`bias` and `mask` spell shapes: a letter of "BHTS" for a full axis, "1" for a shared one."""

    batch: int = 2
    queries: int = 64
    keys: int | None = None
    heads: int = 4
    kv_heads: int | None = None
    dim: int = 32
    value_dim: int | None = None
    bias: str | None = None
    bias_dtype: str | None = None
    mask: str | None = None
    key_mask: str | None = None  # "B" or "1", for its batch axis
    is_causal: bool = False
    window: tuple | None = None
    query_lengths: tuple | None = None
    key_lengths: tuple | None = None
    scale: float | tuple | None = None  # a tuple has one for each head
    with_lse: bool = False
    cap: float | None = None
    sinks: bool = False
    offset: int | tuple | None = None  # a tuple has one for each batch item, and is an array
    traces_window: bool = False
    segments: str | None = None  # a key of SEGMENTS
    dropout: float = 0.0
    trained: bool = False  # see `trained.like_a_model`

    def shape(self, spelling):
        full = self.batch, self.heads, self.queries, self.keys or self.queries
        return tuple(
            1 if letter == "1" else size for letter, size in zip(spelling, full, strict=True)
        )

    def inputs(self, dtype):
        rng = np.random.default_rng(0)
        batch, heads, queries, keys = self.shape("BHTS")
        shapes = {
            "query": (batch, queries, heads, self.dim),
            "key": (batch, keys, self.kv_heads or heads, self.dim),
            "value": (batch, keys, self.kv_heads or heads, self.value_dim or self.dim),
        }
        drawn = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        drawn = trained.like_a_model(drawn) if self.trained else drawn
        inputs = {name: x.astype(jnp.dtype(dtype)) for name, x in drawn.items()}
        if self.bias:
            bias = rng.standard_normal(self.shape(self.bias))
            inputs["bias"] = bias.astype(jnp.dtype(self.bias_dtype or dtype))
        if self.sinks:
            inputs["sinks"] = np.float32(2 + rng.standard_normal(heads))
        return inputs

    @property
    def masks(self):
        masks = {"is_causal": self.is_causal, "local_window_size": self.window}
        if self.mask:
            mask = np.random.default_rng(1).random(self.shape(self.mask)) < 0.7
            mask[:, :, 3:5] = False  # rows with no visible key, if the mask has rows
            masks["mask"] = mask
        if self.key_mask:
            shape = self.shape(self.key_mask + "11S")[::3]
            masks["key_mask"] = np.random.default_rng(4).random(shape) < 0.7
            masks["key_mask"][0, : shape[1] // 3] = False  # as with left padding
            masks["key_mask"][2:] = False
        for name, lengths in (("query", self.query_lengths), ("key_value", self.key_lengths)):
            if lengths is not None:
                masks[f"{name}_seq_lengths"] = np.int32(lengths)
        if self.traces_window:
            masks["local_window_size"] = tuple(map(jnp.int32, self.window))
        if (offset := self.offset) is not None:
            masks["query_offset"] = offset if type(offset) is int else np.int32(offset)
        if self.segments:
            rng, keys = np.random.default_rng(3), self.keys or self.queries
            length = max(keys, self.queries)
            ids = np.int32([SEGMENTS[self.segments](rng, length) for _ in range(self.batch)])
            masks["segment_ids"] = ids[:, -self.queries :]
            if keys != self.queries:
                masks["key_segment_ids"] = ids[:, :keys]
        return masks

    def cotangents(self, dtype):
        rng, rows = np.random.default_rng(2), (self.batch, self.queries, self.heads)
        d_out = rng.standard_normal((*rows, self.value_dim or self.dim)).astype(jnp.dtype(dtype))
        return d_out, np.float32(rng.standard_normal(rows) * self.with_lse)

    def attend(self, inputs, implementation, **options):
        scale = np.float32(self.scale) if isinstance(self.scale, tuple) else self.scale
        options = self.masks | {"scale": scale, "precision": "highest"} | options
        options = {"logits_soft_cap": self.cap} | options
        if self.dropout:
            options |= {"dropout_rate": self.dropout, "dropout_rng": jax.random.key(5)}
        return jax_na.dot_product_attention(**inputs, **options, implementation=implementation)

    def results(self, inputs, cotangents, implementation):
        def attend(inputs):
            out, lse = self.attend(inputs, implementation, return_lse=True)
            return ((out, lse) if self.with_lse else (out,)), lse

        (out, *_), pull_back, lse = jax.vjp(attend, inputs, has_aux=True)
        (gradients,) = pull_back(tuple(cotangents[: 1 + self.with_lse]))
        return {"out": out, "lse": lse} | {f"d_{name}": g for name, g in gradients.items()}

    def expected(self, inputs, cotangents, tangents=None):
        scale = self.dim**-0.5 if self.scale is None else np.reshape(self.scale, (-1, 1, 1))
        options = self.masks | {"cap": self.cap, "tangents": tangents, "kept": self.kept()}
        return oracle.dense_attention(inputs, scale, *cotangents, **options)

    def kept(self):
        """Dropout's factor of each pair: equal weights over one-hot values show it."""
        if not self.dropout:
            return 1.0
        batch, heads, queries, keys = self.shape("BHTS")
        inputs = {"query": np.zeros((batch, queries, heads, 1), "float32")}
        inputs["key"] = np.zeros((batch, keys, 1, 1), "float32")
        inputs["value"] = np.tile(np.eye(keys, dtype="float32")[:, None], (batch, 1, 1, 1))
        weights = Case(dropout=self.dropout).attend(inputs, "xla")
        return (np.asarray(weights).swapaxes(1, 2) > 0) / (1 - self.dropout)


CASES = {
    "plain": Case(),
    "causal_with_lse": Case(queries=130, is_causal=True, with_lse=True),
    "bias_causal": Case(queries=200, bias="1HTS", is_causal=True),
    "bias_lengths": Case(
        3, 160, 200, bias="1HTS", query_lengths=(160, 33, 90), key_lengths=(7, 200, 0)
    ),
    "bias_mask_with_lse": Case(bias="1HTS", mask="B1TS", with_lse=True),
    "bias_grouped_cross": Case(queries=40, keys=150, kv_heads=2, bias="BHTS"),
    "float32_bias": Case(8, 128, bias="1HTS", bias_dtype="float32"),
    "mask_with_empty_rows": Case(mask="BHTS"),
    "sinks": Case(queries=130, kv_heads=2, window=(20, 0), sinks=True, with_lse=True),
    "sinks_empty_rows": Case(
        3,
        40,
        70,
        bias="1HTS",
        mask="B1TS",
        query_lengths=(40, 9, 40),
        key_lengths=(7, 70, 0),
        sinks=True,
    ),
    "odd_49": Case(queries=49, bias="1HTS"),
    "dim_72": Case(dim=72, bias="1HTS"),
}

# These exercise the same code in either half precision.
MORE_CASES = {
    "odd_197": Case(queries=197, bias="1HTS"),
    "odd_1024_77": Case(1, 1024, 77, bias="1HTS"),
    "dim_256": Case(dim=256, bias="1HTS", is_causal=True),
    "dim_12": Case(dim=12, with_lse=True),
    "other_value_dim": Case(dim=20, value_dim=43, kv_heads=1),
    "padding_mask": Case(4, 32, dim=16, mask="B11S"),
    "key_mask_beside_a_mask": Case(3, 40, 70, mask="1HTS", key_mask="B", bias="1HTS", sinks=True),
    "two_key_masks": Case(mask="B11S", key_mask="1", is_causal=True),
    "item_mask": Case(8, 20, mask="B111"),
    "query_mask": Case(mask="B1T1"),
    "shared_mask_causal": Case(mask="11TS", is_causal=True),
    "causal_more_queries": Case(queries=150, keys=40, is_causal=True),
    "causal_more_keys": Case(queries=40, keys=300, is_causal=True, bias="BHTS"),
    "causal_lengths": Case(
        3, 140, is_causal=True, query_lengths=(0, 140, 99), key_lengths=(9, 50, 999)
    ),
    "key_lengths_with_lse": Case(key_lengths=(0, 17), bias="BHTS", with_lse=True),
    "query_lengths": Case(queries=300, query_lengths=(1, 129), kv_heads=2),
    "one_query": Case(queries=1, keys=77, mask="B11S", kv_heads=2),
    "window_left": Case(queries=300, window=(3, 0)),
    "window_causal": Case(queries=300, keys=400, window=(140, 9), is_causal=True),
    "window_both_sides": Case(queries=150, window=(20, 7)),
    "window_past_the_keys": Case(queries=150, keys=40, window=(5, 0)),
    "window_bias_lengths": Case(window=(9, 0), bias="1HTS", key_lengths=(20, 64)),
    "float32_padding_bias": Case(bias="B11S", bias_dtype="float32"),
    "zero_scale": Case(scale=0.0, bias="1HTS"),
    "negative_scale": Case(scale=-0.3, is_causal=True),
}

# Bands for the fused kernels, most with ranges that are worked out at run time.
BANDS = {
    "documents": Case(queries=400, is_causal=True, segments="runs", kv_heads=2, with_lse=True),
    "short_documents": Case(queries=150, segments="short_runs", dim=64),
    "hashed_ids": Case(1, 520, segments="hashes", heads=2, dim=128),
    "ids_that_return": Case(queries=300, segments="returning", is_causal=True, heads=2),
    "scattered_ids": Case(queries=140, keys=270, segments="scattered", heads=2, kv_heads=1),
    "colliding_ids": Case(1, 290, segments="colliding", heads=2),
    "ids_without_keys": Case(queries=300, keys=100, segments="runs", heads=1, sinks=True),
    "static_offset": Case(queries=130, keys=330, is_causal=True, offset=170, heads=2),
    "offsets": Case(4, 70, 270, is_causal=True, offset=(200, 3, -40, 900), heads=2),
    "traced_window": Case(queries=300, window=(150, 20), traces_window=True, heads=2, dim=20),
    "negative_left": Case(queries=200, window=(-3, 60), traces_window=True, heads=1),
    "negative_right": Case(queries=200, window=(140, -1), heads=1, value_dim=48),
    "nothing_visible": Case(queries=40, window=(-5, 2), heads=1),
    "lengths": MORE_CASES["causal_lengths"],
    "more_queries": MORE_CASES["causal_more_queries"],
    "cross": Case(queries=150, keys=210, kv_heads=2),
    "decoding": Case(3, 1, 1100, heads=8, kv_heads=2, is_causal=True, offset=(1099, 0, 517)),
    "full_cache": Case(1, 1, 4500, kv_heads=1, dim=128, with_lse=True),
    "drafts": Case(2, 5, 700, 6, 2, 64, window=(300, 0), offset=(600, 77), sinks=True),
    "chunk": Case(1, 140, 900, kv_heads=2, is_causal=True, offset=(700,), segments="returning"),
    "everything": Case(
        queries=200,
        keys=330,
        kv_heads=2,
        is_causal=True,
        window=(170, 9),
        traces_window=True,
        query_lengths=(200, 131),
        key_lengths=(300, 330),
        offset=(130, 60),
        segments="runs",
        cap=5.0,
        sinks=True,
        with_lse=True,
    ),
}

WITH_A_BIAS = {
    "t5": Case(3, 200, heads=2, dim=64, bias="1HTS", mask="B11S", dropout=0.1),
    "swin": Case(21, 49, heads=3, bias="1HTS", bias_dtype="float32"),
    "heads_of_48": Case(5, 130, heads=2, dim=48, bias="1HTS", bias_dtype="float32"),
    "heads_of_128": Case(3, 150, 70, 2, 1, 128, bias="1HTS", bias_dtype="float32", with_lse=True),
    "heads_of_80": Case(2, 70, 150, 2, dim=80, bias="1HTS", mask="B11S", dropout=0.2),
    "grouped_heads": Case(3, 150, 70, 4, 2, bias="1HTS", mask="B11S"),
    "grouped_heads_of_64": Case(3, 150, 70, 4, 1, 64, bias="11TS"),
    "one_query_without_bounds": Case(3, 1, 300, 2, bias="1HTS"),
    "narrow_values": Case(2, 70, 200, 2, dim=104, value_dim=24, bias="B1TS", is_causal=True),
    "mask_of_each_head": Case(2, 90, 140, 4, 2, bias="1H1S", mask="BH1S"),
    "shared_by_tiles": Case(2, 200, 140, 2, bias="B11S", is_causal=True, with_lse=True),
    "shared_by_keys": Case(2, 70, 200, 2, bias="1HT1", with_lse=True, sinks=True),
    "dropout_alone": Case(2, 130, 70, 4, 2, dropout=0.3, is_causal=True, with_lse=True),
    "one_query": Case(3, 1, 300, 2, bias="1HTS", is_causal=True, offset=(299, 0, 130)),
    "gemma": Case(2, 300, heads=2, kv_heads=1, dim=256, mask="B1TS", is_causal=True, cap=3.0),
    "capped": Case(3, 200, 90, 2, dim=48, bias="B11S", key_mask="B", is_causal=True, cap=3.0),
    "a_scale_for_each_head": Case(
        2, 140, heads=4, kv_heads=2, bias="1HTS", scale=(0.1, -0.2, 0.3, 0)
    ),
    "everything": dataclasses.replace(
        BANDS["everything"], key_mask="B", bias="1HTS", mask="B1TS", dropout=0.2
    ),
}
