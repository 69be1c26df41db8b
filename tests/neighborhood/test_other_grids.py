"""Queries that are a block of the keys' grid, or finer than it, against the whole call."""

import dataclasses
import functools
import math
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_na
from jax_na._attention import dropout, placed
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests import oracle
from tests.closeness import assert_close, check
from tests.neighborhood.cases import LONG_WINDOWS, ROUTES, Case, cases
from tests.neighborhood.test_sharding import mesh_for
from tests.programs import collectives, custom_calls, lowered_text

XLA, CPU, _, GPU, *_ = ROUTES


@dataclasses.dataclass(frozen=True)
class Placed:
    """`whole` is the call on the keys' grid. An offset that is a tuple has one for each item."""

    whole: Case
    queries: tuple
    offset: tuple | None = None
    ratio: tuple | None = None

    @property
    def ratios(self):
        return self.ratio or (1,) * len(self.queries)

    @property
    def own(self):
        return dataclasses.replace(self.whole, grid=self.queries, packed=False)

    @property
    def masks(self):
        masks = self.own.masks
        return masks | {name: x for name, x in self.whole.masks.items() if name == "key_mask"}

    def inputs(self, dtype):
        keys = self.whole.inputs(dtype)
        return self.own.inputs(dtype) | {name: keys[name] for name in ("key", "value")}

    def cotangents(self, dtype):
        return self.own.cotangents(dtype)

    def options(self):
        offset = self.offset and [np.int32(x) if type(x) is tuple else x for x in self.offset]
        return self.masks | {"query_offset": offset, "queries_per_key": self.ratio}

    def results(self, inputs, cotangents, implementation):
        return self.own.results(inputs, cotangents, implementation, **self.options())

    def positions(self):
        """[rank, batch, queries]: where each query lies on the whole grid of queries."""
        batch, rank = self.whole.batch, len(self.queries)
        first = np.array([np.broadcast_to(x, batch) for x in self.offset or [0] * rank])
        return first[..., None] + np.indices(self.queries).reshape(rank, 1, -1)

    def kept(self):
        case, positions = self.whole, self.positions()
        if not case.dropout:
            return 1.0
        fine = np.multiply(case.grid, self.ratios).tolist()
        shapes = {name: np.empty(shape) for name, shape in case.shapes.items()}
        shapes["query"] = np.empty((case.batch, *fine, case.heads, 0))
        queries, *keys = dropout.draw_seeds(jax.random.key(case.seed), shapes).values()
        queries = np.asarray(queries)[np.arange(case.batch)[:, None], *positions]
        keys = np.concatenate([np.reshape(x, (case.batch, 1, 1, -1)) for x in keys], -1)
        kept = dropout.keeps(queries.swapaxes(1, 2)[..., None], keys, case.dropout)
        return kept / (1 - case.dropout)

    def expected(self, inputs, cotangents):
        case = self.whole
        coarse = self.positions() // np.reshape(self.ratios, (-1, 1, 1))
        options = {"kept": self.kept(), "cap": case.cap}
        options["positions"] = np.ravel_multi_index(coarse, case.grid)
        scale = case.dim**-0.5 if case.scale is None else case.scale
        return oracle.attention(inputs, case.window, scale, *cotangents, **self.masks, **options)


VIDEO = Case((9, 6, 10), (3, 3, 5), is_causal=(True, False, False), batch=3, kv_heads=1)
CASES = {
    "crop": Placed(Case((21, 30), 7, batch=2, additional=3), (9, 12), (0, 13)),
    "strided_crop": Placed(Case((50,), 6, stride=4, dilation=3, mask="GS"), (11,), (17,)),
    "one_dilated_token": Placed(Case((50,), 5, dilation=7, is_causal=True), (1,), (33,)),
    "around_the_seam": Placed(Case((8, 20), (3, 9), boundary="circular"), (8, 6), (0, 14)),
    "frames": Placed(VIDEO, (3, 6, 10), ((0, 1, 6), 0, 0)),
    "frames_with_slots": Placed(
        dataclasses.replace(VIDEO, dilation=(2, 1, 1), bias="HS", mask="BGHS", dropout=0.2),
        (2, 4, 10),
        ((3, 0, 7), 2, 0),
    ),
    "chunks": Placed(
        Case((12, 7), (6, 3), (3, 1), is_causal=("block", False), batch=2), (3, 7), ((9, 3), 0)
    ),
    "decoding": Placed(
        Case((300,), 130, is_causal=True, batch=2, key_mask="random", sinks=True), (1,), ((299, 4),)
    ),
    "short_cache": Placed(
        Case((9,), 45, dilation=2, is_causal=True, batch=2, bias="HS", additional=2),
        (2,),
        ((7, 0),),
    ),
    "upsampling": Placed(Case((9, 11), 5, table=False, dim=64), (36, 66), None, (4, 6)),
    "upsampling_with_masks": Placed(
        Case(
            (7, 8),
            3,
            (2, 1),
            batch=2,
            table=False,
            boundary=("truncate", "circular"),
            key_mask="random",
            dropout=0.2,
            additional=2,
            kv_heads=1,
        ),
        (21, 16),
        None,
        (3, 2),
    ),
    "upsampling_with_an_rpb": Placed(Case((6, 7), 3, heads=1, sinks=True), (48, 56), None, (8, 8)),
    "odd_upsampling_with_an_rpb": Placed(Case((9, 7), 5, batch=2), (27, 35), None, (3, 5)),
    "dilated_upsampling": Placed(Case((20,), 3, dilation=3, bias="GS"), (60,), None, (3,)),
    "upsampled_crop": Placed(Case((6, 9), 3, table=False), (7, 20), (2, 5), (2, 4)),
    "upsampled_frames": Placed(VIDEO, (2, 12, 30), ((7, 0, 3), 0, 0), (1, 2, 3)),
}


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, CPU, *ROUTES[3:]])
@pytest.mark.parametrize("name", [*CASES, *LONG_WINDOWS])
def test_case(name, implementation, dtype):
    with force_kernel("patch"):
        check((CASES | LONG_WINDOWS)[name], implementation, dtype)


@pytest.mark.parametrize("offsets", [[3, 20], [49, 53], [60, 9]])
def test_a_long_window_ends_where_it_should_past_a_short_cache(offsets):
    inputs = Case((6,), 50, is_causal=True, batch=2).inputs("float32")
    longer = {n: np.pad(inputs[n], [(0, 0), (0, 64), (0, 0), (0, 0)]) for n in ("key", "value")}
    options = {"is_causal": True, "query_offset": np.int32(offsets), "precision": "highest"}
    found = jax_na.na1d(**inputs, kernel_size=50, **options)
    exists = np.tile(np.arange(70) < 6, (2, 1))
    expected = jax_na.na1d(**inputs | longer, kernel_size=50, key_mask=exists, **options)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ((64,), {"kernel_size": 10**6, "is_causal": True, "query_offset": np.int32([5])}),
        ((8,), {"kernel_size": 2**31, "is_causal": True}),
        ((8,), {"kernel_size": 2**31, "boundary": "truncate"}),
        (
            (2048, 2048),
            {
                "kernel_size": 5,
                "query_offset": 8,
                "dropout_rate": 0.1,
                "dropout_rng": jax.random.key(0),
            },
        ),
    ],
)
def test_a_small_call_needs_little_memory(keys, options):
    query, key = (jax.ShapeDtypeStruct((1, *n, 8, 32), "float32") for n in ([8] * len(keys), keys))
    attend = jax.jit(lambda query, key: jax_na.neighborhood_attention(query, key, key, **options))
    assert attend.lower(query, key).compile().memory_analysis().temp_size_in_bytes < 5e6


def test_dropouts_seeds_are_jaxs_own_bits():
    x, rng = np.empty((2, 5, 7, 3, 8)), jax.random.key(4)
    for stream, seeds in enumerate(dropout.draw_seeds(rng, {"query": x, "key": x}).values()):
        expected = jax.random.bits(jax.random.fold_in(rng, stream), seeds.shape) | np.uint32(1)
        np.testing.assert_array_equal(seeds, expected)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, x, n: jax_na.dot_product_attention(q, x, x, is_causal=True, query_offset=n),
        lambda q, x, n: jax_na.na1d(q, x, x, 5, is_causal=True, query_offset=n),
        lambda q, x, n: jax_na.na1d(q, x, x, 5, query_offset=n),
        lambda q, x, n: jax_na.axial_rope(q, offset=n),
    ],
)
def test_an_eager_loop_over_offsets_compiles_once(attend, caplog):
    query, x = jnp.ones((1, 2, 2, 8)), jnp.ones((1, 40, 2, 8))
    attend(query, x, 10)
    with jax.log_compiles():
        for offset in range(11, 14):
            attend(query, x, offset)
    assert "Compiling" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CASES, *LONG_WINDOWS])
def test_on_the_flash_kernels(name, hopper, monkeypatch):
    monkeypatch.setattr(placed, "_LARGEST_FINE_WINDOW", 0)
    case = (CASES | LONG_WINDOWS)[name]
    plain = {"mask": None, "bias": None, "dropout": 0.0}  # which only the patch kernels take
    if isinstance(case, Placed):
        case = dataclasses.replace(case, whole=dataclasses.replace(case.whole, **plain))
    else:
        case = dataclasses.replace(case, **plain)
    given = case.inputs("bfloat16"), case.cotangents("bfloat16")
    with force_kernel("flash"):
        assert "jax_na_flash_forward" in custom_calls(lambda *x: case.results(*x, "fused"), *given)
        check(case, "fused", "bfloat16")


@st.composite
def placed_cases(draw):
    case = draw(cases().filter(lambda case: math.prod(case.grid) <= 300))
    sizes = (
        size + draw(st.integers(0, 4)) * (is_causal or boundary == "truncate")
        for size, is_causal, boundary in zip(
            case.kernel_size, case.is_causal, case.boundary, strict=True
        )
    )
    case = dataclasses.replace(
        case, kernel_size=tuple(sizes), dim=min(case.dim, 40), value_dim=None, packed=False
    )
    found = []
    for a, keys in enumerate(case.grid):
        ratio = draw(st.sampled_from([1, 1, 2, 3]))
        queries = draw(st.integers(1, keys * ratio))
        offsets = st.integers(0, keys * ratio - queries)
        if case.is_causal[a] and case.stride[a] == ratio == 1:
            offsets |= st.tuples(*[offsets] * case.batch)
        found.append((queries, draw(offsets), ratio))
    if draw(st.booleans()):  # for the form that reads the queries in place
        case = dataclasses.replace(case, table=False, mask=None, bias=None, dilation=1)
    return Placed(case, *zip(*found, strict=True))


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, CPU, GPU])
def test_random_blocks_and_ratios(implementation, dtype):
    @hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])
    @hypothesis.given(placed_cases())
    def holds(case):
        check(case, implementation, dtype)

    holds()


@pytest.mark.cpu
def test_a_block_is_that_of_the_whole_call_with_dropout_too():
    case = Case((12, 9), 3, is_causal=(True, False), batch=2, dropout=0.3, additional=2)
    inputs = case.inputs("float32")
    whole = case.attend(inputs, "fused")
    for first in (5, jnp.int32(5)):
        block = inputs | {"query": inputs["query"][:, 5:8, 2:]}
        found = case.attend(block, "fused", query_offset=(first, 2))
        np.testing.assert_allclose(found, whole[:, 5:8, 2:], atol=1e-5)


@pytest.mark.parametrize(("implementation", "dtype"), [XLA, CPU, GPU])
def test_one_program_serves_every_offset_and_later_keys_may_be_nan(implementation, dtype):
    case = Placed(Case((20,), 6, dilation=2, is_causal=True, batch=2), (3,))
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    step = jax.jit(lambda x, at: case.own.results(x, cotangents, implementation, query_offset=at))
    for first in (0, 4, 17):
        cache = {name: inputs[name].copy() for name in ("key", "value")}
        for x in cache.values():
            x[:, first + 3 :] = np.nan
        expected = dataclasses.replace(case, offset=(first,)).expected(inputs, cotangents)
        assert_close(step(inputs | cache, np.int32(first)), expected, dtype)
    assert step._cache_size() == 1


@pytest.mark.cpu
@pytest.mark.parametrize("implementation", ["xla", "fused"])
def test_positions_outside_the_cache_hold_no_key(implementation):
    query, value = np.zeros((4, 2, 1, 1), "float32"), np.float32(np.arange(1, 7))
    value = np.tile(value[:, None, None], (4, 1, 1, 1))
    offsets = np.array([-1, 5, 7, 2**31 - 1], "int32")
    options = {"is_causal": True, "query_offset": offsets, "implementation": implementation}
    found = jax_na.na1d(query, value, value, 3, **options)
    np.testing.assert_allclose(found[..., 0, 0], [[0, 1], [5, 5.5], [6, 0], [0, 0]], 1e-6)


@pytest.mark.cpu
def test_an_offset_inside_a_block_gives_its_item_nan():
    x = np.ones((2, 12, 1, 4), "float32")
    call = functools.partial(jax_na.na1d, x[:, :3], x, x, 6, 3, is_causal="block")
    found = jax.jit(lambda at: call(query_offset=at))(np.int32([3, 4]))
    np.testing.assert_allclose(found[:, 0, 0, 0], [1, np.nan], 1e-6)


def test_the_kernels_get_the_block_and_its_halo_or_the_coarse_keys():
    def keys_of(queries, keys, **options):
        query, key = (jax.ShapeDtypeStruct((1, *n, 2, 32), "bfloat16") for n in (queries, keys))

        def attend(query, key, at):
            moving = {"query_offset": (at, 0)} if "is_causal" in options else {}
            return jax_na.na2d(query, key, key, 5, **options, **moving)

        with device.assume_card(H100):
            text = lowered_text(attend, query, key, 0)
        (call,) = (line for line in text.splitlines() if "custom_call @jax_na" in line)
        return int(re.findall(r"tensor<(\d+)x2x32xbf16>", call)[1])

    assert keys_of((3, 16), (1000, 16), is_causal=(True, False)) == (3 + 4) * 16
    assert keys_of((8, 8), (100, 100), query_offset=40) == 12 * 12
    assert keys_of((64, 64), (8, 8), queries_per_key=8) == 8 * 8


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["frames", "upsampled_frames", "upsampling"])
def test_vmap_and_jvp(name):
    case = CASES[name]
    inputs = case.inputs("float32")
    both = jax.tree.map(lambda x: np.stack([x, x[..., ::-1]]), inputs)

    def push(implementation):
        attend = jax.vmap(lambda x: case.own.attend(x, implementation, **case.options()))
        return jax.jit(lambda x: jax.jvp(attend, (x,), (x,)))(both)

    (out, tangent), (_, expected) = push("fused"), push("xla")
    assert_close({"out": out[0]}, case.expected(inputs, case.cotangents("float32")), "float32")
    np.testing.assert_allclose(tangent, expected, atol=1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["explicit", "auto"])
@pytest.mark.parametrize("has_rpb", [False, True])
@pytest.mark.parametrize("ratio", [1, 2])
def test_sharded_batch_and_heads_need_no_traffic(has_rpb, ratio, mode):
    whole = dataclasses.replace(VIDEO, batch=2, heads=4, kv_heads=4, table=has_rpb, dim=8)
    case = Placed(whole, (3, 4, 10 * ratio), ((1, 6), 2, 0), (1, 1, ratio))
    mesh, inputs = mesh_for(mode, (2, 4)), case.inputs("float32")
    rows, cotangents = P("a", None, None, None, "b"), case.cotangents("float32")
    given = {
        n: jax.device_put(x, NamedSharding(mesh, P("b") if n == "rpb" else rows))
        for n, x in inputs.items()
    }
    forward = (
        jax.jit(lambda x: case.own.attend(x, "fused", **case.options())).lower(given).compile()
    )
    assert not collectives(forward)
    step = jax.jit(lambda *x: case.results(*x, "fused"))
    found = step(given, jax.device_put(cotangents, NamedSharding(mesh, rows)))
    assert_close(found, case.expected(inputs, cotangents), "float32")


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["explicit", "auto"])
def test_the_other_axes_may_stay_split(mode):
    case = Placed(dataclasses.replace(VIDEO, grid=(9, 8, 5), batch=1), (2, 8, 5), ((4,), 0, 0))
    sharding = NamedSharding(mesh_for(mode, (4,)), P(None, None, "a"))
    inputs, cotangents = case.inputs("float32"), case.cotangents("float32")
    given = {n: x if n == "rpb" else jax.device_put(x, sharding) for n, x in inputs.items()}
    both = given, jax.device_put(cotangents, sharding)
    step = jax.jit(lambda *x: case.results(*x, "fused")).lower(*both).compile()
    assert {kind for kind, _ in collectives(step)} == {"collective-permute", "all-reduce"}
    assert_close(step(*both), case.expected(inputs, cotangents), "float32")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"\(2, 8, 9, 1, 4\).*\(2, 4, 9, 1, 4\).*query_offset and queries_per_key"),
        ({"query_offset": (5, 0)}, ValueError, "axis 0 has 4 queries and 8 keys.*offset 5"),
        ({"query_offset": (-1, 0)}, ValueError, "axis 0 has 4 queries and 8 keys.*offset -1"),
        ({"query_offset": 1}, ValueError, "axis 1 has 9 queries and 9 keys"),
        ({"query_offset": (0, 0, 0)}, ValueError, "3 entries, but the grid has 2 axes"),
        ({"query_offset": (1.0, 0)}, TypeError, "query_offset"),
        (
            {"query_offset": (np.int32([1, 2]), 0)},
            ValueError,
            "4 queries and 8 keys.*Only a causal",
        ),
        ({"query_offset": (np.int32([1, 2, 3]), 0), "is_causal": True}, ValueError, r"here \(2,\)"),
        ({"queries_per_key": (2, 1)}, ValueError, "axis 0 has 4 queries and 8 keys.*needs 16"),
        ({"query_offset": 0, "stride": 2, "block_offset": 2}, ValueError, "block_offset.*2"),
        ({"queries_per_key": 0}, ValueError, "at least 1"),
        ({"query_offset": 0, "key_mask": np.ones((2, 4, 9), bool)}, ValueError, r"\(2, 8, 9\)"),
    ],
)
def test_wrong_arguments(options, error, message):
    query, key = jnp.ones((2, 4, 9, 1, 4)), jnp.ones((2, 8, 9, 1, 4))
    with pytest.raises(error, match=message):
        jax_na.na2d(query, key, key, 3, **options)


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "stride": 3}])
def test_a_traced_offset_needs_a_causal_axis_and_whole_blocks(options):
    query, key = jnp.ones((2, 4, 1, 4)), jnp.ones((2, 8, 1, 4))
    with pytest.raises(
        ValueError, match="axis 0 has 4 queries and 8 keys, and its query_offset is"
    ):
        jax.jit(lambda at: jax_na.na1d(query, key, key, 3, query_offset=at, **options))(2)
