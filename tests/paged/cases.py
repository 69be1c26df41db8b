"""Paged cases, and their comparison with the oracle, one sequence at a time."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from jax_na._runtime import device
from tests import closeness, oracle, trained
from tests.programs import custom_calls

FLOAT8 = jnp.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple
    new: int | tuple = 1  # a tuple has each sequence's count, and packs them
    heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    value_dim: int | None = None
    is_latent: bool = False
    page: int = 16
    is_float8: bool = False
    window: int | None = None
    cap: float | None = None
    sinks: bool = False
    mask: Callable | None = None  # each takes NumPy or jnp first
    bias: Callable | None = None
    trained: bool = False

    @property
    def counts(self):
        return self.new if isinstance(self.new, tuple) else (self.new,) * len(self.lengths)

    @property
    def scales(self):
        """Powers of two keep the oracle's inputs exact."""
        of_keys = 2.0 ** -np.arange(3, 3 + self.kv_heads, dtype="float32")
        return {"key_scale": of_keys, "value_scale": np.float32(0.25)} if self.is_float8 else {}

    def sequences(self, dtype):
        """Each one's query, and its keys and values as they are stored."""
        found = []
        for length, count in zip(self.lengths, self.counts, strict=True):
            rng = np.random.default_rng([length, count])
            shapes = {
                "query": (1, count, self.heads, self.dim),
                "key": (1, length, self.kv_heads, self.dim),
                "value": (1, length, self.kv_heads, self.value_dim or self.dim),
            }
            x = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
            x = trained.like_a_model(x) if self.trained else x
            stored = (8 * x[n] if self.is_float8 else x[n] for n in ("key", "value"))
            key, value = (y.astype(FLOAT8 if self.is_float8 else jnp.dtype(dtype)) for y in stored)
            value = key[..., : self.value_dim] if self.is_latent else value
            found.append((x["query"].astype(jnp.dtype(dtype))[0], key[0], value[0]))
        return found

    def inputs(self, dtype, seed=0, spare_pages=1):
        """Whatever the call must not use holds NaN, or is a page outside the pool."""
        sequences, page = self.sequences(dtype), self.page
        most = -(-max(self.lengths) // page) + spare_pages
        table = np.random.default_rng(seed).permutation(len(sequences) * most).reshape(-1, most)
        pools = [
            np.full((table.size, page, *x.shape[1:]), np.nan, x.dtype) for x in sequences[0][1:]
        ]
        for row, (query, *cached) in zip(table, sequences, strict=True):
            length = len(cached[0])
            start = 0 if self.window is None else max(length - len(query) - self.window, 0)
            at = np.arange(start, length)
            for pool, x in zip(pools, cached, strict=True):
                pool[row[at // page], at % page] = x[start:]
            row[: start // page], row[-(-length // page) :] = -7, 2**30
        queries = [query for query, *_ in sequences]
        found = {"page_table": np.int32(table), "lengths": np.int32(self.lengths)}
        if isinstance(self.new, tuple):
            unused = np.full((3, self.heads, self.dim), np.nan, queries[0].dtype)
            queries = [np.concatenate([*queries, unused])]
            found["cu_seqlens"] = np.cumsum([0, *self.new], dtype="int32")
        found |= {"key_pages": pools[0], "value_pages": None if self.is_latent else pools[1]}
        if self.sinks:
            found["sinks"] = np.linspace(0, 6, self.heads, dtype="float32")
        return found | {"query": np.stack(queries)} | self.scales

    def attend(self, inputs, implementation, **options):
        given = {"local_window_size": self.window, "logits_soft_cap": self.cap}
        given["value_dim"] = self.value_dim if self.is_latent else None
        given["mask_mod"] = self.mask and functools.partial(self.mask, jnp)
        given["score_mod"] = self.bias and (lambda s, *at: s + self.bias(jnp, *at))
        given |= {"precision": "highest", "return_lse": True, "implementation": implementation}
        return jax_na.paged_attention(**inputs, **given | options)

    def each(self, results):
        """Cuts the results into those of each sequence, and then those of no sequence."""
        ends = np.cumsum(self.counts)
        parts = (np.split(np.asarray(x).reshape(-1, *x.shape[2:]), ends) for x in results)
        return [{"out": out[None], "lse": lse[None]} for out, lse in zip(*parts, strict=True)]

    def expected(self, number, sequence, sinks):
        query, key, value = (np.float64(x)[None] for x in sequence)
        key = key * np.reshape(self.scales.get("key_scale", 1), (-1, 1))
        inputs = {"query": query, "key": key, "value": value * self.scales.get("value_scale", 1)}
        (count, length), options = (query.shape[1], key.shape[1]), {}
        at = number, *np.ix_(range(self.heads), np.arange(length - count, length), range(length))
        shape = 1, self.heads, count, length
        if self.mask:
            options["mask"] = np.broadcast_to(self.mask(np, *at), shape)
        if self.bias:
            inputs["bias"] = np.broadcast_to(self.bias(np, *at), shape)
        if self.sinks:
            inputs["sinks"] = sinks
        options |= {"is_causal": True, "query_offset": length - count, "cap": self.cap}
        options["local_window_size"] = None if self.window is None else (self.window, 0)
        zeros = np.zeros((*query.shape[:3], value.shape[3])), np.zeros(query.shape[:3])
        return oracle.dense_attention(inputs, self.dim**-0.5, *zeros, **options)

    def check(self, implementation, dtype, run=jax.jit):
        inputs = self.inputs(dtype)
        attend = functools.partial(self.attend, implementation=implementation)
        if implementation == "fused":
            on = ("cpu", "cpu_forward") if device.expects_cpu() else ("cuda", "flash_step")
            assert custom_calls(attend, inputs, platform=on[0]) == [f"jax_na_{on[1]}"]
        closeness.poison_free_memory()
        sequences, found = [*self.sequences(dtype), ((), (), ())], self.each(run(attend)(inputs))
        for number, (sequence, own) in enumerate(zip(sequences, found, strict=True)):
            if len(sequence[0]) and len(sequence[1]):
                expected = self.expected(number, sequence, inputs.get("sinks"))
                if self.trained and dtype == "float32":  # whose logits' rounding outweighs the rest
                    trained.assert_accurate(own, expected.values, dtype)
                else:
                    closeness.assert_close(own, expected, dtype)
            else:
                np.testing.assert_array_equal(np.float32(own["out"]), 0)
                lse = np.broadcast_to(inputs.get("sinks", -np.inf), own["lse"].shape)
                np.testing.assert_allclose(own["lse"], lse, atol=1e-6)


_DRAFTED = np.int32([700, 40, 333])
_PARENTS = [0, 0, 0, 1, 1, 2]
_ANCESTORS = np.linalg.matrix_power(np.eye(6) + np.eye(6)[_PARENTS], 6) > 0
_IMAGES = np.random.default_rng(0).integers(0, 3, (4, 1024), "int32")


def tree(xp, b, h, q, k):
    first = xp.asarray(_DRAFTED)[b] - 6
    return (k < first) | xp.asarray(_ANCESTORS)[q - first, xp.maximum(k - first, 0)]


def alibi(xp, b, h, q, k):
    return xp.asarray(np.float32([0.25, 0.0625, 0.03125, 0]))[h] * (k - q).astype("float32")


def by_kinds(xp, b, h, q, k):
    return (xp.asarray(_IMAGES)[b, k] != (h + q) % 3) | (k == q)


def of_keys(xp, b, h, q, k):
    return ((k * (h + 1) + b) % 5).astype("float32")


_MIXED = (300, 0, 900, 150), (1, 2, 70, 150)
CASES = {
    "decoding": Case((1, 0, 517, 64, 1100), dim=128, heads=8),
    "one_long": Case((40, 9000, 3), dim=64, heads=3, kv_heads=1, sinks=True, page=128),
    "many": Case((*range(0, 1400, 20), 2600), kv_heads=4, page=32),
    "trained": Case((2000, 90), 2, dim=64, trained=True),
    "prefill": Case((200, 30, 777), 100, heads=6, dim=80, value_dim=48, window=150),
    "mixed": Case((300, 0, 5, 900, 150), (1, 2, 0, 70, 150), dim=128, sinks=True, cap=1.0),
    "window": Case((3000, 20, 1029), 3, window=1000, dim=256, kv_heads=1),
    "wide_prefill": Case(*_MIXED, heads=2, kv_heads=1, dim=192, value_dim=128),
    "float8": Case((1, 1500, 0, 77), dim=128, is_float8=True),
    "float8_mixed": Case(*_MIXED, dim=48, is_float8=True, window=200),
    "latent": Case((700, 0, 33), 2, 16, 1, 576, 512, is_latent=True, page=64),
    "wide_latent_float8": Case(*_MIXED, 2, 1, 576, 512, is_latent=True, is_float8=True, cap=1.0),
    "latent_float8": Case(*_MIXED, 2, 1, 96, 64, is_latent=True, is_float8=True),
    "latent_of_all_channels": Case((600, 9), dim=64, value_dim=56, is_latent=True),
    "tree": Case(tuple(_DRAFTED), 6, mask=tree),
    "packed_functions": Case(*_MIXED, mask=by_kinds, bias=alibi),
    "values_of_each_head": Case((600, 50), 2, mask=by_kinds, bias=of_keys),
}
