"""Calls of indexed attention that every route must pass."""

import dataclasses

import jax
import numpy as np

import jax_na
from tests import oracle
from tests.neighborhood import cases as neighborhood


@dataclasses.dataclass(frozen=True)
class Case(neighborhood.Case):
    """Its grid has the queries, and its kernel size is a list's length."""

    keys: int | None = None
    table: bool = False
    # "random" has repeats and entries that are no key, "hub" names key 0 in half of its entries,
    # and "near" has no repeats and is known while tracing.
    lists: str = "random"
    shares_lists: bool = False

    @property
    def shapes(self):
        keys = self.grid[0] if self.keys is None else self.keys
        own = super().shapes
        return own | {name: (self.batch, keys, *own[name][2:]) for name in ("key", "value")}

    @property
    def neighbors(self):
        rng, keys = np.random.default_rng(self.seed + 3), self.shapes["key"][1]
        shape = (
            1 if self.shares_lists or self.lists == "near" else self.batch,
            *self.grid,
            self.kernel_size,
        )
        if self.lists == "near":
            offsets = rng.random((*shape[:2], 2 * shape[2])).argsort(2)[..., : shape[2]] - shape[2]
            return np.arange(shape[1])[:, None] * keys // shape[1] + offsets
        found = rng.integers(-2, keys + 2, shape, np.int32)
        found[:, 1::17] = -1
        return found * (rng.random(shape) < 0.5) if self.lists == "hub" else found

    def attend(self, inputs, implementation, **options):
        options = {
            "scale": self.scale,
            "precision": "highest",
            "logits_soft_cap": self.cap,
        } | options
        if self.dropout:
            options |= {"dropout_rate": self.dropout, "dropout_rng": jax.random.key(self.seed)}
        lists = (
            self.neighbors if self.lists == "near" else jax.lax.optimization_barrier(self.neighbors)
        )
        options = {"neighbors": lists} | self.masks | inputs | options
        return jax_na.indexed_attention(**options, implementation=implementation)

    def expected(self, inputs, cotangents):
        scale = self.dim**-0.5 if self.scale is None else self.scale
        options = {"kept": self.kept(), "cap": self.cap} | self.masks
        return oracle.indexed_attention(inputs, self.neighbors, scale, *cotangents, **options)


GATHERED = {
    "plain": Case((150,), 16, batch=2, heads=4),
    "one_entry": Case((9,), 1, keys=3, dim=5, value_dim=19),
    "bias": Case((70,), 13, batch=3, keys=101, bias="BGHS", dim=64),
    "shared": Case((70,), 9, batch=3, shares_lists=True, bias="GS", bias_dtype="float32", dim=24),
    "hub": Case((300,), 7, batch=2, lists="hub", heads=4, kv_heads=2, bias="BGHS", dim=16),
    "long": Case((5,), 1100, keys=40, heads=1, dim=8, cap=2.0),
    "wide": Case((33,), 6, dim=320, value_dim=136, heads=1, sinks=True),
    "everything": Case(
        (45,),
        10,
        batch=2,
        heads=6,
        kv_heads=2,
        bias="HS",
        dropout=0.3,
        cap=1.5,
        sinks=True,
        scale=-0.4,
        additional=5,
        additional_mask=True,
    ),
}
ON_TILES = {
    "mesh": Case((700,), 90, lists="near", dim=128, heads=1),
    "coarser": Case(
        (900,), 40, keys=333, lists="near", batch=3, heads=4, kv_heads=2, dropout=0.2, sinks=True
    ),
    "wide": Case((520,), 64, lists="near", dim=256, heads=1, cap=3.0),
}
