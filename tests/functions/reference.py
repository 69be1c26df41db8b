"""A call with functions, and the same attention from `jax.vmap` of them over all pairs."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from tests import oracle
from tests.backends import BACKENDS
from tests.programs import custom_calls

# Of the largest error, beside the size of a result.
LIMITS = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
VECTORS = ("query", "key", "value")


def standard(function):
    """The tests forbid implicit promotion, but users' functions may rely on it."""

    def promoting(*arguments):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    return promoting


@dataclasses.dataclass(frozen=True)
class Case:
    """Each function takes the arrays first. `window` and `block_size` choose the operation."""

    mask: Callable | None = None
    score: Callable | None = None
    # By name: a shape for random floats, a (shape, dtype) likewise, or an array.
    arrays: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    grid: tuple = (300,)
    keys: tuple | None = None
    batch: int = 2
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 32
    window: dict | None = None
    block_size: int | tuple | None = None
    listed: tuple = (2, 2, 3)  # batch items, heads and blocks of the lists
    additional: int = 0
    tame: Callable | None = None  # equal to `score` on the visible pairs, and finite on the others
    kernels: str = "flash"  # that a GPU takes

    @property
    def key_grid(self):
        return self.keys or self.grid

    @property
    def is_dense(self):
        return not (self.window or self.block_size)

    @property
    def has_only_lists(self):
        return bool(self.block_size) and not (self.mask or self.score)

    def inputs(self, dtype, seed=0):
        """The floats, all of which get gradients."""
        rng, kv = np.random.default_rng(seed), (self.kv_heads or self.heads, self.dim)
        shapes = {"query": ((self.batch, *self.grid, self.heads, self.dim), dtype)}
        shapes |= dict.fromkeys(VECTORS[1:], ((self.batch, *self.key_grid, *kv), dtype))
        for name in ("additional_keys", "additional_values") * bool(self.additional):
            shapes[name] = (self.batch, self.additional, *kv), dtype
        for name, x in self.arrays.items():
            if isinstance(x, tuple):
                shapes[name] = x if x and isinstance(x[0], tuple) else (x, "float32")
        return {
            name: np.asarray(rng.standard_normal(shape)).astype(jnp.dtype(own or dtype))
            for name, (shape, own) in shapes.items()
        }

    def functions(self, inputs, score=None):
        fixed = {n: x for n, x in self.arrays.items() if not isinstance(x, tuple)}
        arrays = jax.tree.map(jnp.asarray, fixed | inputs)
        given = {"mask_mod": self.mask, "score_mod": score or self.score}
        return {n: standard(functools.partial(f, arrays)) for n, f in given.items() if f}

    @functools.cached_property
    def block_numbers(self):
        """For the queries and for the keys: each token's block."""
        size = np.broadcast_to(self.block_size, len(self.grid))[:, None]
        return [
            np.ravel_multi_index(
                np.indices(x).reshape(len(x), -1) // size, -(-np.array(x) // size[:, 0])
            )
            for x in (self.grid, self.key_grid)
        ]

    @functools.cached_property
    def lists(self):
        """With repeated and impossible entries."""
        rows, columns = (x.max() + 1 for x in self.block_numbers)
        shape = (*self.listed[:2], rows, self.listed[2])
        return np.random.default_rng(1).integers(-1, columns + 1, shape, np.int32)

    def attend(self, inputs, implementation=None, **options):
        own = (*VECTORS, "additional_keys", "additional_values", "bias", "rpb", "sinks")
        options = {n: x for n, x in inputs.items() if n in own} | self.functions(inputs) | options
        options = self.options | options | {"precision": "highest", "return_lse": True}
        if self.window:
            function = functools.partial(jax_na.neighborhood_attention, **self.window)
        elif self.block_size:
            lists = {"block_indices": self.lists, "block_size": self.block_size}
            function = functools.partial(jax_na.block_sparse_attention, **lists)
        else:
            function = jax_na.dot_product_attention
        return function(**options, implementation=implementation)

    def positions(self):
        """[batch, queries, axes] and [keys, axes]."""
        queries, keys = (np.indices(x).reshape(len(x), -1).T for x in (self.grid, self.key_grid))
        offset = self.options.get("query_offset", 0)
        offset = np.reshape(offset, (-1, 1, 1) if len(self.grid) == 1 else (1, 1, -1))
        return np.int32(np.broadcast_to(queries + offset, (self.batch, *queries.shape))), np.int32(
            keys
        )

    def rpb_index(self):
        """[batch, queries, keys], and -1 outside the window."""
        defaults = {"stride": 1, "dilation": 1, "is_causal": False, "boundary": "shift"}
        rank = len(self.grid)
        window = {n: np.broadcast_to(x, rank).tolist() for n, x in (defaults | self.window).items()}
        queries = self.positions()[0] // np.array(self.options.get("queries_per_key", 1))
        tokens = np.ravel_multi_index(np.moveaxis(queries, 2, 0), self.key_grid)
        return oracle.table_indices(self.key_grid, **window)[tokens]

    def visible(self):
        """[batch, heads, queries, keys], before the mask function."""
        (queries, keys), options = self.positions(), self.options
        ahead = (keys[:, 0] - queries[..., :1])[:, None]
        seen = np.ones((self.batch, self.heads, *ahead.shape[2:]), bool) & options.get("mask", True)
        left, right = options.get("local_window_size", (math.inf, math.inf))
        seen &= (-left <= ahead) & (ahead <= (0 if options.get("is_causal") else right))
        if "key_mask" in options:
            seen &= options["key_mask"].reshape(self.batch, 1, 1, -1)
        if "segment_ids" in options:
            seen &= (options["segment_ids"][..., None] == options["segment_ids"][:, None])[:, None]
        if self.window:
            seen &= self.rpb_index()[:, None] >= 0
        if self.block_size:
            rows, columns = self.block_numbers
            lists = self.lists.repeat(self.heads // self.listed[1], 1)
            seen &= (lists[:, :, rows, None] == columns[:, None]).any(-1)
        return seen

    def on_all_pairs(self, function, *scores):
        def of_pair(*arguments):
            *rest, q, k = arguments
            return function(*rest, *((q[0], k[0]) if self.is_dense else (tuple(q), tuple(k))))

        mapped = (0,) * len(scores)
        for axes in (
            (None, None, None, 0),
            (None, None, 0, None),
            (None, 0, None, None),
            (0, None, 0, None),
        ):
            of_pair = jax.vmap(of_pair, (*mapped, *axes))
        items, heads = (np.arange(n, dtype=np.int32) for n in (self.batch, self.heads))
        return of_pair(*scores, items, heads, *self.positions())

    def reference(self, inputs, signs=None):
        """`signs` multiply the logits' gradients, which shows how large their sums may be."""
        x = {name: jnp.asarray(array, jnp.float32) for name, array in inputs.items()}
        functions, seen = self.functions(x, self.tame), self.visible()

        def flat(name):
            own = x[name].reshape(self.batch, -1, *x[name].shape[-2:])
            return own.repeat(self.heads // own.shape[2], 2)

        def logits_of(name):
            found = jnp.einsum("bqhd,bkhd->bhqk", flat("query"), flat(name), precision="highest")
            cap, found = self.options.get("logits_soft_cap"), found * self.dim**-0.5
            return cap * jnp.tanh(found / cap) if cap else found

        logits, values = logits_of("key") + x.get("bias", 0), flat("value")
        if "rpb" in x:
            logits += x["rpb"].reshape(self.heads, -1)[:, self.rpb_index()].swapaxes(0, 1)
        if self.score:
            logits = self.on_all_pairs(functions["score_mod"], logits).astype(jnp.float32)
        if signs is not None:
            logits = jax.lax.stop_gradient(logits) + signs * jnp.nan_to_num(
                logits - jax.lax.stop_gradient(logits)
            )
        if self.mask:
            seen = self.on_all_pairs(functions["mask_mod"]) & seen
        parts = [jnp.where(seen, logits, -jnp.inf)]
        if self.additional:
            parts.append(logits_of("additional_keys"))
            values = jnp.concatenate([values, flat("additional_values")], 1)
        if "sinks" in x:
            parts.append(jnp.broadcast_to(x["sinks"][:, None, None], (*logits.shape[:3], 1)))
        logits = jnp.concatenate(parts, -1)
        is_empty = (logits == -jnp.inf).all(-1, keepdims=True)
        lse = jax.nn.logsumexp(jnp.where(is_empty, 0, logits), -1, keepdims=True)
        weights = jnp.exp(logits - lse)[..., : values.shape[1]]
        out = jnp.einsum("bhqk,bkhd->bqhd", weights, values, precision="highest")
        lse = jnp.where(is_empty, -jnp.inf, lse)[..., 0].swapaxes(1, 2)
        return out.reshape(x["query"].shape), lse.reshape(x["query"].shape[:-1])


def derivatives(attend, inputs, changes, with_tangents=True):
    """`changes` are like the inputs. They serve as tangents, and their query as the cotangent."""

    def finite(inputs):
        out, lse = attend(inputs)
        return out.astype(jnp.float32), jnp.where(lse == -jnp.inf, 0, lse)

    (out, lse), pull_back = jax.vjp(finite, inputs)
    d_out = changes["query"].astype(jnp.float32)
    found = {"out": out, "lse": lse} | {
        f"d_{n}": x for n, x in pull_back((d_out, d_out[..., 0]))[0].items()
    }
    if with_tangents:
        found["t_out"], found["t_lse"] = jax.jvp(finite, (inputs,), (changes,))[1]
    return found


def expected(case, inputs, changes, with_tangents=True):
    """Returns the results, and the size of each."""
    wide = jax.tree.map(np.float32, (inputs, changes))
    shape = case.batch, case.heads, math.prod(case.grid), math.prod(case.key_grid)
    signs = np.float32(np.random.default_rng(2).choice([-1, 1], (3, *shape)))
    signs[0] = 1

    def run(signs, wide):
        return derivatives(functools.partial(case.reference, signs=signs), *wide, with_tangents)

    with jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(run)
        found = [jax.device_get(run(x, wide)) for x in signs]
    return found[0], {name: max(np.abs(x[name]).max() for x in found) for name in found[0]}


def assert_close(found, wanted, sizes, dtype):
    for name, x in wanted.items():
        assert np.isfinite(x).all(), name
        limit = LIMITS["bfloat16" if found[name].dtype == "bfloat16" else dtype] * max(
            sizes[name], 0.1
        )
        np.testing.assert_allclose(np.float32(found[name]), x, rtol=0, atol=limit, err_msg=name)


def check(case, backend, dtype, with_tangents=True):
    """Holds a backend to the reference, and makes sure that its kernels are the ones that run."""
    route, inputs, changes = BACKENDS[backend].route, case.inputs(dtype), case.inputs(dtype, 1)

    def run(inputs, changes):
        return derivatives(lambda x: case.attend(x, route), inputs, changes, with_tangents)

    if BACKENDS[backend].kernels == "flash" and case.kernels:
        passes = ["forward", "key_gradient", *["tangent"] * with_tangents]
        assert {f"jax_na_{case.kernels}_{x}" for x in passes} <= set(
            custom_calls(run, inputs, changes)
        )
    if backend == "cpu":
        assert "jax_na_cpu_key_gradient" in custom_calls(run, inputs, changes, platform="cpu")
    assert_close(
        jax.jit(run)(inputs, changes), *expected(case, inputs, changes, with_tangents), dtype
    )
