"""Paged attention gives each sequence what it would get alone, from a contiguous cache."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.dense.cases import SM80, SM90, XLA
from tests.paged.cases import CASES, FLOAT8, Case
from tests.programs import collectives, launches, lowered_text

CPU = pytest.param("fused", "float32", id="cpu-float32", marks=pytest.mark.cpu)
ROUTES = [XLA, CPU, SM90[0], SM80[0]]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_cases(name, route, dtype):
    refuses = CASES[name].mask and route == "fused" and device.expects_cpu()
    with (
        pytest.raises(NotImplementedError, match="mask_mod")
        if refuses
        else contextlib.nullcontext()
    ):
        CASES[name].check(route, dtype)


@pytest.mark.parametrize(("route", "dtype"), [*SM90, *SM80])
@pytest.mark.parametrize("seed", range(4))
def test_random_cases(seed, route, dtype):
    """A card with few multiprocessors makes several rounds of tiles."""
    rng = np.random.default_rng([seed, len(dtype), ord(dtype[-1])])
    card = dataclasses.replace(device.kernel_card(), processors=[4, 132][seed % 2])

    def pick(*values):
        return values[rng.integers(len(values))]

    for _ in range(3):
        lengths = tuple(pick(0, 9, 64, 300, 1027, 2500) for _ in range(pick(1, 4, 9)))
        dim, is_latent = pick(16, 48, 64, 112, 128, 160, 256, 320), pick(False, False, True)
        case = Case(
            (*lengths, 700),
            pick(1, 3, 50, tuple(pick(0, 1, 7, 90) for _ in range(len(lengths) + 1))),
            *pick((1, 1), (3, 1), (4, 2), (10, 2)),
            dim=dim,
            value_dim=min(pick(16, 80, dim), dim) if is_latent else pick(dim, dim, 32, 192),
            is_latent=is_latent,
            page=pick(16, 32, 256),
            is_float8=pick(False, True),
            window=pick(None, None, 0, 600),
            cap=pick(None, 1.0),
            sinks=pick(False, True),
        )
        with device.assume_card(card):
            case.check(route, dtype)


@pytest.mark.parametrize("name", ["one_long", "float8_mixed"])
@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        ("xla", "bfloat16"),
        *(
            pytest.param("fused", x, id=f"cpu-{x}", marks=pytest.mark.cpu)
            for x in ("bfloat16", "float16")
        ),
        SM90[1],
        SM80[2],
    ],
)
def test_other_dtypes(name, route, dtype):
    CASES[name].check(route, dtype)


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_every_float8_number_is_read_exactly(route, dtype):
    numbers = np.arange(256, dtype="uint8").view(FLOAT8)
    numbers[np.isnan(numbers)] = 0
    values = np.broadcast_to(numbers.reshape(2, 1, 1, 128), (2, 16, 1, 128))
    query, table = jnp.zeros((2, 1, 1, 128), dtype), np.int32([[0], [1]])
    out = jax_na.paged_attention(query, values, values, table, [1, 1], implementation=route)
    np.testing.assert_array_equal(np.float32(out).ravel(), np.float32(numbers))


@pytest.mark.parametrize("name", ["mixed", "float8_mixed", "latent_float8"])
@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_a_nan_reaches_only_the_queries_that_see_it(name, route, dtype):
    case = CASES[name]
    inputs, pool = case.inputs(dtype), "key_pages" if case.is_latent else "value_pages"
    attend = jax.jit(functools.partial(case.attend, implementation=route))
    clean = np.float32(attend(inputs)[0][0])
    inputs[pool] = inputs[pool].copy()
    inputs[pool][inputs["page_table"][-1, 100 // 16], 100 % 16, :, 5] = np.nan
    found, token = np.float32(attend(inputs)[0][0]), np.arange(len(clean))
    sees = (token >= sum(case.counts) - 50) & (token < sum(case.counts))
    np.testing.assert_array_equal(found[~sees], clean[~sees])
    assert np.isnan(found[sees]).any(-1).all()


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_traced_tables_and_lengths_of_any_value_stay_in_bounds(route, dtype):
    """A page that does not exist reads as zeros, and no entry of the pool does."""
    pool, query = jnp.ones((3, 16, 1, 32), dtype), jnp.zeros((1, 6, 2, 32), dtype)
    table = np.int32([[0, 3], [-1, -(2**31)], [2**31 - 1, 2], [1, 1], [1, 1]])
    lengths, offsets = np.int32([32, 32, 2**31 - 1, -(2**31), 99]), np.int32([1, 2, 3, 4, 5, -9])

    @jax.jit
    def attend(table, lengths, offsets):
        options = {"cu_seqlens": offsets, "implementation": route}
        return jax_na.paged_attention(query, pool, pool, table, lengths, **options)

    found = np.float32(attend(table, lengths, offsets))
    np.testing.assert_allclose(found[0, :, 1, 7], [0, 0.5, 0, 0.5, 0, 0], atol=1e-6)


@pytest.mark.parametrize(("route", "dtype"), ROUTES)
def test_batch_invariant_bits_depend_neither_on_the_batch_nor_on_the_pages(route, dtype):
    def of_first(case, **layout):
        attend = functools.partial(case.attend, implementation=route, batch_invariant=True)
        return case.each(jax.jit(attend)(case.inputs(dtype, **layout)))[0]

    alone = of_first(Case((1500,), 2))
    for other, layout in [
        (Case((1500, 4000, 0, 70), 2), {"seed": 1}),
        (Case((1500, 300), (2, 300), page=64), {"spare_pages": 90}),
    ]:
        jax.tree.map(np.testing.assert_array_equal, of_first(other, **layout), alone)


@pytest.mark.parametrize(("route", "dtype"), [XLA, CPU, SM90[0]])
def test_a_traced_window_a_scale_for_each_head_and_vmap(route, dtype):
    case, scales = Case((600, 70), 3, window=90), np.float32([[1, 1, 1, 1], [1, 0.5, 2, 0]]) / 8
    inputs = case.inputs(dtype)

    def attend(scale, window):
        return case.attend(inputs, route, scale=scale, local_window_size=window)[0]

    found = jax.jit(jax.vmap(attend, (0, None)))(scales, 90)
    for own, scale in zip(found, scales, strict=True):
        query = (np.float32(inputs["query"]) * 8 * scale[:, None]).astype(own.dtype)
        expected = case.attend(inputs | {"query": query}, route, scale=0.125)[0]
        np.testing.assert_allclose(np.float32(own), np.float32(expected), atol=0.01)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["float8", "latent_of_all_channels", "packed_functions"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_heads_shard_without_moving_the_pool(name, kind):
    mesh = jax.make_mesh((2,), ("heads",), (kind,), devices=jax.devices("cpu")[:2])

    def run(attend):
        def sharded(inputs):
            def place(x):
                spec = jax.P(None, None, "heads") if x.ndim == 4 else jax.P()
                return jax.device_put(x, jax.NamedSharding(mesh, spec))

            with jax.set_mesh(mesh):
                inputs = jax.tree.map(place, inputs)
                compiled = jax.jit(attend).lower(inputs).compile()
                assert not collectives(compiled)
                return compiled(inputs)

        return sharded

    CASES[name].check("xla", "float32", run)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", FLOAT8])
def test_a_cpu_reads_the_pool_in_place(dtype):
    query, pool, _, *table = _step(2, 8, 4000)
    query, pool = (x.update(dtype=to) for x, to in [(query, "float16"), (pool, dtype)])
    query = query.update(dtype=dtype) if dtype != FLOAT8 else query
    compiled = jax.jit(jax_na.paged_attention).lower(query, pool, pool, *table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.size / 50


@pytest.mark.cpu
def test_a_cpu_reads_every_float16_number_exactly():
    numbers = np.arange(2**16, dtype="uint16").view("float16")
    values = np.broadcast_to(numbers.reshape(1, 1, 1024, 64), (1, 16, 1024, 64))
    query = np.zeros((1, 1, 1024, 64), "float16")
    out = jax_na.paged_attention(
        query, 0 * query.repeat(16, 1), values, [[0]], [1], implementation="fused"
    )
    np.testing.assert_array_equal(np.ravel(out), numbers)


def test_kernels_get_their_own_heads_of_the_pool():
    mesh = jax.make_mesh((2,), ("heads",), devices=jax.devices("cpu")[:2])
    case, by_heads = CASES["float8"], jax.NamedSharding(mesh, jax.P(None, None, "heads"))
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=by_heads if x.ndim == 4 else None
        ),
        case.inputs("bfloat16"),
    )
    with device.assume_card(H100), jax.set_mesh(mesh):
        text = lowered_text(lambda x: case.attend(x, "fused"), inputs)
    (call,) = (line for line in text.splitlines() if "jax_na_flash_step" in line)
    assert "x16x1x128xf8E4M3FN>" in call


def _step(batch, most_pages, pages):
    pool = jax.ShapeDtypeStruct((pages, 16, 8, 128), "bfloat16")
    query = jax.ShapeDtypeStruct((batch, 1, 32, 128), "bfloat16")
    return query, pool, pool, np.zeros((batch, most_pages), "int32"), np.ones(batch, "int32")


def test_a_step_is_one_kernel_and_a_merge_that_serve_every_size():
    query, cache = jnp.zeros((2, 1, 32, 128), "bfloat16"), jnp.zeros((2, 900, 8, 128), "bfloat16")
    contiguous = functools.partial(jax_na.dot_product_attention, key_value_seq_lengths=[5, 800])
    with device.assume_card(H100):
        found = [
            launches(jax_na.paged_attention, *_step(3, 100, 400)),
            launches(jax_na.paged_attention, *_step(77, 999, 5000)),
            launches(contiguous, query, cache, cache),
        ]
        report = jax_na.explain(jax_na.paged_attention, *_step(3, 100, 400))
    kernels = [[launch.kernel for launch in each] for each in found]
    assert [x.name for x in kernels[0]] == ["jax_na_flash_forward", "jax_na_flash_merge"]
    assert kernels[0] == kernels[1] == kernels[2]
    assert [(x.kernels, x.copies) for x in report.passes] == [(("flash_step",), ())]


@pytest.mark.parametrize(
    ("card", "changes", "reason"),
    [
        ("L4", {"dim": 256}, None),
        ("A100", {"dim": 576, "value_dim": 512, "is_latent": True}, None),
        ("H100", {"dim": 24, "is_float8": True}, "multiples of 16"),
        ("L4", {"dim": 1024, "value_dim": 512}, "shared memory"),
    ],
)
def test_explain_says_why_the_kernels_refuse(card, changes, reason):
    case = dataclasses.replace(Case((20,)), **changes)
    (call,) = jax_na.explain(case.attend, case.inputs("bfloat16"), None, card=card)
    assert reason in call.refusals["fused"] if reason else call.route == "fused"


def test_there_is_no_gradient():
    case = Case((20,))
    inputs = case.inputs("float32")

    def loss(query, stop):
        return (case.attend(inputs | {"query": stop(query)}, None)[0] * query).sum()

    for stop, outcome in [
        (jax.lax.stop_gradient, contextlib.nullcontext()),
        (lambda x: x, pytest.raises(NotImplementedError, match="no gradient")),
    ]:
        with outcome:
            found = jax.grad(loss)(inputs["query"], stop)
            np.testing.assert_array_equal(found, case.attend(inputs, None)[0])


def test_compare_checks_the_results():
    case = CASES["float8"]
    assert "xla" in str(jax_na.compare(case.attend, case.inputs("bfloat16"), None))


@pytest.mark.cpu
def test_float64():
    with jax.enable_x64():
        CASES["mixed"].check("xla", "float32")
        pool = jax_na.write_pages(np.zeros((2, 16, 1, 8)), np.ones((1, 3, 1, 8)) / 3, [[1]], [3])
        out = jax_na.paged_attention(np.ones((1, 1, 2, 8)), pool, pool, [[1]], [3])
    np.testing.assert_allclose(out, 1 / 3, rtol=1e-7)


def test_no_queries():
    inputs = Case((20,), 0).inputs("float32")
    assert jax_na.paged_attention(**inputs).shape == (1, 0, 4, 32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.zeros((2, 4, 32), "f4")}, ValueError, "query has shape"),
        ({"query": np.zeros((2, 1, 3, 32), "f4")}, ValueError, "heads must divide"),
        ({"query": np.zeros((2, 1, 4, 32), "f2")}, TypeError, "its dtype or float8"),
        ({"key_pages": np.zeros((8, 24, 2, 32), "f4")}, ValueError, "power of two"),
        ({"key_pages": np.zeros((8, 16, 2, 32), jnp.float8_e5m2)}, TypeError, "float8_e4m3fn"),
        ({"value_pages": np.zeros((7, 16, 2, 32), "f4")}, ValueError, "must be equal"),
        ({"value_pages": None}, ValueError, "value_dim is None"),
        ({"value_pages": None, "value_dim": 33}, ValueError, "32 channels"),
        ({"value_dim": 16}, ValueError, "both given"),
        ({"page_table": np.zeros((3, 4), int)}, ValueError, r"\[2, at least 1\]"),
        ({"page_table": np.zeros((2, 4))}, TypeError, "pass integers"),
        ({"page_table": [[0, 1, 9, 9], [2, 3, 8, 9]]}, ValueError, r"page_table\[1, 2\] is 8"),
        ({"lengths": [20, 65]}, ValueError, "from 0 to the 64 tokens"),
        ({"lengths": [-1, 2]}, ValueError, "from 0 to"),
        ({"cu_seqlens": [0, 1, 2]}, ValueError, "pack all sequences"),
        ({"key_scale": np.ones(3, "f4")}, ValueError, r"\[kv_heads\]"),
        ({"value_scale": 0.0}, ValueError, "positive"),
    ],
)
def test_wrong_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        jax_na.paged_attention(**Case((20, 40)).inputs("float32") | changes)
