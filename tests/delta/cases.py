"""Inputs for the gated delta rule, and the rule and its gradients in float64 NumPy."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from tests.closeness import assert_like_a_plain_run
from tests.oracle import Expected, exact

both_families = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sm80", "sm90")]
)


@dataclasses.dataclass(frozen=True)
class Case:
    length: int
    batch: int = 1
    key_heads: int = 1
    heads: int = 2
    key_dim: int = 16
    value_dim: int = 24
    offsets: tuple | None = None
    gates: tuple | None = None  # repeated along the sequence; random by default
    has_state: bool = True
    channels: bool = False  # each has a gate, and `gates` then repeats along a diagonal
    documents: tuple | None = None  # lengths, repeated through all rows

    @property
    def sequences(self):
        """(batch item, first token, end)."""
        if self.offsets is None:
            return [(item, 0, self.length) for item in range(self.batch)]
        return [(0, *pair) for pair in itertools.pairwise(self.offsets)]

    @property
    def state_shape(self):
        return len(self.sequences), self.heads, self.key_dim, self.value_dim

    @property
    def segment_ids(self):
        """Two ids in turn, so that a document's id is not its own alone."""
        if self.documents is None:
            return None
        ids = np.repeat(np.arange(2 * len(self.documents)) % 2, 2 * self.documents)
        return np.resize(ids, (self.batch, self.length))

    def inputs(self, dtype="float32"):
        rng, tokens = np.random.default_rng(0), (self.batch, self.length)
        query, key = rng.standard_normal((2, *tokens, self.key_heads, self.key_dim))
        vectors = {"query": query, "key": key / np.linalg.norm(key, axis=-1, keepdims=True)}
        vectors["value"] = rng.standard_normal((*tokens, self.heads, self.value_dim))
        wide = {"g": -rng.exponential(0.1, (*tokens, self.heads))}
        wide["beta"] = rng.uniform(0, 2, wide["g"].shape)
        if self.channels:
            wide["g"] = -rng.exponential(0.1, (*tokens, self.heads, self.key_dim))
        if self.gates and self.channels:
            place = np.add.outer(np.arange(self.length) // 3, np.arange(self.key_dim))
            wide["g"][:] = np.take(self.gates, place, mode="wrap")[:, None]
        elif self.gates:
            wide["g"][:] = np.resize(self.gates, self.length)[:, None]
        if self.has_state:
            wide["initial_state"] = rng.standard_normal(self.state_shape)
        return {n: x.astype(jnp.dtype(dtype)) for n, x in vectors.items()} | jax.tree.map(
            np.float32, wide
        )

    def cotangents(self, dtype="float32"):
        rng = np.random.default_rng(1)
        d_out = rng.standard_normal((self.batch, self.length, self.heads, self.value_dim))
        return d_out.astype(jnp.dtype(dtype)), np.float32(rng.standard_normal(self.state_shape))

    def run(self, inputs, **options):
        packing = {"cu_seqlens": self.offsets, "segment_ids": self.segment_ids}
        return jax_na.gated_delta_rule(**inputs, **packing | options)

    def results(self, inputs, cotangents, **options):
        (out, final), pull_back = jax.vjp(lambda x: self.run(x, **options), inputs)
        return {"out": out, "final": final} | {
            f"d_{n}": x for n, x in pull_back(cotangents)[0].items()
        }

    def expected(self, inputs, cotangents, rounded=exact):
        """`rounded` is applied to what a matrix product reads. Sums stay exact."""
        x, (d_out, d_final) = jax.tree.map(
            lambda a: np.asarray(a).astype(np.float64), (inputs, cotangents)
        )
        x.setdefault("initial_state", np.zeros(self.state_shape))
        kept = np.exp(x["g"]).reshape(self.batch, self.length, self.heads, -1, 1)
        if self.documents:
            kept[:, 1:][np.diff(self.segment_ids) != 0] = 0
        found = {f"d_{name}": np.zeros_like(a) for name, a in x.items()}
        found |= {"out": np.zeros_like(d_out), "final": np.zeros_like(d_final)}
        for (n, (item, first, end)), h in itertools.product(
            enumerate(self.sequences), range(self.heads)
        ):
            places = [
                ((item, t, h // (self.heads // self.key_heads)), (item, t, h))
                for t in range(first, end)
            ]
            states = [x["initial_state"][n, h]]
            for shared, own in places:
                states.append(self._token(x, shared, own, kept[own] * states[-1], rounded)[-1])
                found["out"][own] = x["query"][shared] @ rounded(states[-1]) / self.key_dim**0.5
            found["final"][n, h], d_state = states.pop(), d_final[n, h]
            for shared, own in reversed(places):
                decayed = kept[own] * states.pop()
                error, state = self._token(x, shared, own, decayed, rounded)
                key, beta, d_read = x["key"][shared], x["beta"][own], d_out[own] / self.key_dim**0.5
                found["d_query"][shared] += rounded(state) @ d_read
                d_state = d_state + np.outer(x["query"][shared], d_read)
                d_update = rounded(key @ rounded(d_state))
                found["d_beta"][own], found["d_value"][own] = d_update @ error, beta * d_update
                found["d_key"][shared] += beta * rounded(d_state) @ error
                found["d_key"][shared] -= rounded(decayed) @ found["d_value"][own]
                d_state = d_state - np.outer(key, found["d_value"][own])
                found["d_g"][own] = (rounded(d_state) * rounded(decayed)).sum(
                    1 if self.channels else None
                )
                d_state = d_state * kept[own]
            found["d_initial_state"][n, h] = d_state
        return jax.tree.map(rounded, found)

    @staticmethod
    def _token(x, shared, own, decayed, rounded):
        error = rounded(x["value"][own] - x["key"][shared] @ rounded(decayed))
        return error, decayed + np.outer(x["key"][shared], x["beta"][own] * error)


CASES = {
    "one_token": Case(1),
    "whole_chunks": Case(128, batch=2, has_state=False),
    "grouped_heads": Case(70, key_heads=2, heads=6, key_dim=5, value_dim=3),
    "packed": Case(210, offsets=(0, 0, 64, 65, 65, 200)),
    "documents": Case(128, offsets=(0, 37, 88, 128), gates=(-0.01,), has_state=False),
    "strong_decay": Case(130, key_dim=64, gates=(-27.6,)),
    "no_decay": Case(130, key_dim=64, gates=(0,)),
    "alternating_decay": Case(130, key_dim=64, gates=(0, -1)),
    "weak_decay_after_strong": Case(64, gates=(-3e4,) + (-0.01,) * 40),
    "resets": Case(100, gates=(-0.1,) * 9 + (-np.inf,)),
    "segments": Case(150, batch=2, documents=(64, 1, 2, 90, 30), gates=(-0.01,)),
    "short_segments": Case(130, documents=(1, 2, 1, 3)),
    "channels": Case(140, batch=2, key_heads=2, heads=4, channels=True),
    "channels_packed": Case(150, offsets=(0, 0, 65, 66, 140), channels=True),
    "channels_in_segments": Case(150, batch=2, documents=(64, 1, 2, 90, 30), channels=True),
    "channels_strong_beside_none": Case(130, key_dim=64, channels=True, gates=(-30, 0, 0, 0)),
    "channels_that_reset": Case(70, channels=True, gates=(-0.01,) * 9 + (-np.inf, -3e4)),
}


def assert_close(found, expected, dtype="float32", roundings=1):
    """Relative to each whole array: a few roundings of float32, or so many of a 16-bit type."""
    share = max(2e-5, roundings * float(jnp.finfo(dtype).eps))
    for name, array in found.items():
        allowed = share * np.abs(expected[name]).max(initial=0) + max(
            1e-30, float(jnp.finfo(dtype).smallest_subnormal)
        )
        np.testing.assert_allclose(
            np.asarray(array).astype(np.float64), expected[name], 0, allowed, False, name
        )


def assert_right(found, case, given, dtype, roundings=1):
    """`given` holds the inputs and the cotangents."""
    values = case.expected(*given)
    assert_close(found, values, dtype, roundings)
    # Long sums in float32 make the terms of a result a few times as large as the result.
    sizes = {name: 3 * np.abs(x) + 1e-25 for name, x in values.items()}
    expected = Expected(values, sizes, lambda rounded: case.expected(*given, rounded))
    assert_like_a_plain_run(found, expected, dtype)
