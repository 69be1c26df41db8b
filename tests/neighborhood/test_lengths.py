"""Batch items with lengths of their own get the results that they get alone."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_na
from tests import backends, closeness
from tests.neighborhood.cases import ROUTES, SIZED, Case, cases
from tests.neighborhood.test_kernels import check_tiled
from tests.neighborhood.tilings import random_tiling

ON_BACKENDS = [
    pytest.param(name, backend.dtypes[0], id=name, marks=backend.marks)
    for name, backend in backends.BACKENDS.items()
    if name != "cudnn"
]


@pytest.mark.parametrize(("backend", "dtype"), ON_BACKENDS)
@pytest.mark.parametrize("name", SIZED)
def test_against_the_oracle(name, backend, dtype):
    backends.check(backends.within_reach(SIZED[name], backend), backend, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1, 4])
@pytest.mark.parametrize("name", SIZED)
def test_any_tiling(name, seed, monkeypatch):
    dtype = "float16" if seed else "bfloat16"
    case = dataclasses.replace(SIZED[name], table=True)
    check_tiled(case, dtype, lambda p: random_tiling(p, seed), f"sized {seed}", monkeypatch)


@st.composite
def sized_cases(draw):
    case = draw(cases())
    offsets = (
        0 if boundary == "circular" else draw(st.integers(0, stride - 1))
        for stride, boundary in zip(case.stride, case.boundary, strict=True)
    )
    is_causal = (x and draw(st.sampled_from([True, "block"])) for x in case.is_causal)
    item = st.tuples(*(st.integers(0, n) | st.integers(n // 2, n) for n in case.grid))
    lengths = tuple(draw(item) for _ in range(case.batch))
    return dataclasses.replace(
        case, lengths=lengths, block_offset=tuple(offsets), is_causal=tuple(is_causal)
    )


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("seed", range(2))
def test_random_cases(seed, implementation, dtype):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
    @hypothesis.given(sized_cases())
    def holds(case):
        closeness.check(case, implementation, dtype)

    holds()


@pytest.mark.cpu
@hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
@hypothesis.given(cases(), st.data())
def test_a_padded_item_equals_the_item_alone(alone, data):
    alone = dataclasses.replace(alone, dropout=0.0, mask=None, key_mask=None, bias=None)
    more = [d * data.draw(st.integers(0, 3)) for d in alone.dilation]
    widths = [(0, 0), *((0, n) for n in more), (0, 0), (0, 0)]
    inputs, cotangents = alone.inputs("float32"), alone.cotangents("float32")
    expected = jax.jit(lambda *x: alone.results(*x, "fused"))(inputs, cotangents)
    inputs |= {
        n: np.pad(inputs[n], widths, constant_values=np.nan) for n in ("query", "key", "value")
    }
    cotangents = [np.pad(x, widths[: x.ndim], constant_values=1) for x in cotangents]
    run = jax.jit(lambda *x, n: alone.results(*x, "fused", grid_lengths=n))
    for name, x in run(inputs, tuple(cotangents), n=np.array([alone.grid])).items():
        want = expected[name]
        if name in ("out", "lse", "d_query", "d_key", "d_value"):
            want = np.pad(want, widths[: x.ndim], constant_values=-np.inf if name == "lse" else 0)
        np.testing.assert_allclose(x, want, 1e-4, 1e-4, equal_nan=False, err_msg=name)


@pytest.mark.parametrize(("backend", "dtype"), ON_BACKENDS)
@pytest.mark.parametrize("name", ["images", "globes", "with_text"])
def test_tokens_outside_may_hold_anything(name, backend, dtype):
    case, (route, kernels, *_) = (
        backends.within_reach(SIZED[name], backend),
        backends.BACKENDS[backend],
    )
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    inside = np.stack([(n > np.indices(case.grid).T).all(-1).T for n in case.lengths])
    spoiled = {
        name: np.where(inside[..., None, None], inputs[name], x).astype(dtype)
        for name, x in (("query", np.nan), ("key", np.inf), ("value", np.nan))
    }
    with backends.force_kernel(kernels if kernels in ("patch", "flash") else None):
        found = jax.jit(lambda *x: case.results(*x, route))(inputs | spoiled, cotangents)
    closeness.assert_close(found, case.expected(inputs, cotangents), dtype)
    assert not any(
        np.asarray(found[n])[~inside].any() for n in ("out", "d_query", "d_key", "d_value")
    )


def vectors(*shape):
    return np.random.default_rng(0).standard_normal((3, *shape), "float32")


PLACED = {
    "crop": ({"kernel_size": 5, "boundary": ("shift", "circular")}, (9, 2)),
    "finer": ({"kernel_size": 3, "queries_per_key": (2, 3)}, (11, 0)),
    "frames": ({"kernel_size": (4, 3), "is_causal": (True, False)}, (np.array(7), 0)),
    "chunks": (
        {"kernel_size": (6, 3), "stride": (3, 1), "is_causal": ("block", False)},
        (np.array(6), 0),
    ),
}


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[:2] + ROUTES[-1:])
@pytest.mark.parametrize("name", PLACED)
def test_queries_on_another_grid(name, implementation, dtype):
    (options, offset), lengths = PLACED[name], np.array([[20, 9], [11, 6], [8, 8]])
    query, key, value = vectors(3, 20, 9, 2, 8)
    for a, ratio in enumerate(options.get("queries_per_key", ())):
        query = query.repeat(ratio, 1 + a) * np.linspace(1, 2, 8, dtype="float32")
    options = options | {"precision": "highest", "implementation": implementation}
    block = slice(None), *(slice(int(x), int(x) + 6) for x in offset)

    def of_block(query, key, value):
        return jax_na.na2d(
            query[block],
            key,
            value,
            **options,
            query_offset=[jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in offset],
            grid_lengths=jnp.asarray(lengths),
        )

    def each_alone(query, key, value):
        ratios, outs = options.get("queries_per_key", (1, 1)), []
        for item, (height, width) in enumerate(lengths):
            own = query[item, None, : height * ratios[0], : width * ratios[1]]
            out = jax_na.na2d(
                own, *(x[item, None, :height, :width] for x in (key, value)), **options
            )
            outs.append(
                jnp.pad(out, [(0, a - b) for a, b in zip(query[:1].shape, out.shape, strict=True)])
            )
        return jnp.concatenate(outs)[block]

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2)))(
            query, key, value
        )
        for f in (of_block, each_alone)
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-4), found, expected)


@pytest.mark.parametrize("boundary", ["shift", "circular"])
@pytest.mark.parametrize("size", [3, 15])
def test_functions_see_the_items_own_keys(size, boundary):
    query, key, value = vectors(1, 20, 22, 2, 8)
    options = {"kernel_size": size, "boundary": boundary, "precision": "highest"}
    options["mask_mod"] = lambda b, h, q, k: (k[0] * k[1]) % 3 > 0
    options["score_mod"] = lambda s, b, h, q, k: (
        s + (k[1] - 2 * jnp.abs(q[0] - k[0])).astype(s.dtype) / 9
    )
    found = jax.jit(lambda n: jax_na.na2d(query, key, value, **options, grid_lengths=n))(
        np.array([[16, 19]])
    )
    alone = jax_na.na2d(*(x[:, :16, :19] for x in (query, key, value)), **options)
    np.testing.assert_allclose(found[:, :16, :19], alone, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES[:2] + ROUTES[-1:])
def test_under_vmap(implementation, dtype):
    case = Case((9, 12), 3, batch=2)
    lengths, inputs = np.array([[[9, 4], [2, 12]], [[5, 5], [8, 1]]]), case.inputs(dtype)
    run = jax.jit(
        lambda n: case.results(inputs, case.cotangents(dtype), implementation, grid_lengths=n)
    )
    expected = jax.tree.map(lambda *x: np.stack(x), *map(run, lengths))
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, 1e-5, 1e-5), jax.vmap(run)(lengths), expected
    )


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("implementation", ["xla", "fused"])
def test_a_grid_that_does_not_divide_is_padded_and_split(implementation, kind):
    """The last shard is empty, and the one before has fewer rows than its windows."""
    alone, types = (
        vectors(2, 13, 7, 2, 8),
        (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),),
    )
    mesh = jax.make_mesh((4,), ("rows",), types, devices=jax.devices("cpu")[:4])
    options = {
        "kernel_size": 5,
        "rpb": vectors(2, 9, 9)[0],
        "sinks": np.ones(2, "float32"),
        "implementation": implementation,
    }

    def attend(*x):
        names = ("rows", None) if kind == "Manual" else None
        return jax_na.na2d(*x, **options, grid_lengths=[[13, 7]], grid_axis_names=names)

    def results(attend, x):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(attend(*x)).sum()))(tuple(x))

    loss, expected = results(lambda *x: jax_na.na2d(*x, **options), alone)
    spec, widths = jax.P(None, "rows"), [(0, 0), (0, 11), (0, 0), (0, 0), (0, 0)]
    with jax.set_mesh(mesh):
        padded = [jax.device_put(np.pad(x, widths, constant_values=np.nan), spec) for x in alone]
        split = jax.shard_map(attend, in_specs=spec, out_specs=spec) if kind == "Manual" else attend
        found = results(split, padded)
    np.testing.assert_allclose(found[0], loss, 1e-5)
    for x, y in zip(found[1], expected, strict=True):
        np.testing.assert_allclose(x, np.pad(y, widths), atol=1e-4, equal_nan=False)


def test_traced_lengths_stay_within_the_grid():
    attend = jax.jit(lambda n: jax_na.na1d(*vectors(2, 9, 1, 8), 3, grid_lengths=n))
    np.testing.assert_array_equal(attend(np.array([-4, 2**31 - 1])), attend(np.array([0, 9])))


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([[4, 5], [4, 6]], ValueError, "has 6 for batch item 1 on grid axis 1, whose length is 5"),
        ([[-1, 5]], ValueError, "has -1 for batch item 0 on grid axis 0"),
        ([4, 5], ValueError, r"shape \(2,\); it must be \[batch, axes\], here \(2, 2\)"),
        ([[4.0, 5.0]], TypeError, "grid_lengths has dtype float32"),
    ],
)
def test_wrong_lengths(lengths, error, message):
    with pytest.raises(error, match=message):
        jax_na.na2d(*vectors(2, 4, 5, 1, 8), 3, grid_lengths=lengths)
