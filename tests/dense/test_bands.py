"""Segments, offsets and traced windows, on every family of kernels."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention import ring
from jax_na._attention.backends.cpu import Cpu
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.machine import force_kernel, present_machine
from jax_na._attention.native import ranges
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.sequence import moved
from jax_na._attention.row_sums import with_corrected_query
from jax_na._attention.score import Score
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090
from jax_na._transform.operation import KernelPair
from tests.closeness import assert_close, check
from tests.dense.cases import BANDS, SEGMENTS, Case
from tests.programs import lowered_text

CPU = pytest.param(("fused", "float32", None), id="cpu", marks=pytest.mark.cpu)
XLA = pytest.param(("xla", "float32", None), id="xla")
GPU = {
    f"{kernel or route}-{dtype}": pytest.param(
        (route, dtype, kernel), id=f"{kernel or route}-{dtype}", marks=pytest.mark.gpu
    )
    for route, dtype, kernel in [
        ("fused", "bfloat16", "box"),
        ("fused", "bfloat16", "patch"),
        ("cudnn", "bfloat16", None),
        ("fused", "float16", "box"),
        ("fused", "float32", "patch"),
    ]
}
BOX = GPU["box-bfloat16"]
FAMILIES = [CPU, BOX, GPU["patch-bfloat16"]]
ROUTES = [XLA, *FAMILIES, GPU["cudnn-bfloat16"]]


@pytest.fixture
def way(request):
    """The implementation and the dtype, with the kernel forced."""
    route, dtype, kernel = request.param
    if kernel == "box":
        request.getfixturevalue("hopper")
    with force_kernel(kernel):
        yield route, dtype


def on(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True)


def for_route(case, route):
    return dataclasses.replace(case, cap=None) if route == "cudnn" else case


@on(*ROUTES)
@pytest.mark.parametrize("name", BANDS)
def test_band(name, way):
    check(for_route(BANDS[name], way[0]), *way)


@on(GPU["box-float16"], GPU["patch-float32"])
@pytest.mark.parametrize("name", ["documents", "scattered_ids", "offsets", "decoding", "drafts"])
def test_other_dtypes(name, way):
    check(BANDS[name], *way)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_head_size_256(dtype):
    check(dataclasses.replace(BANDS["everything"], dim=256, heads=2), "fused", dtype)


@on(XLA, GPU["cudnn-bfloat16"])
def test_beside_a_bias_and_a_mask(way):
    check(dataclasses.replace(BANDS["everything"], cap=None, bias="1HTS", mask="B11S"), *way)


PADDED = {
    "cache": Case(3, 1, 700, kv_heads=2, is_causal=True, offset=(0, 300, 698)),
    "chunk": Case(queries=150, keys=420, window=(200, 5), offset=(10, 200), heads=2),
    "static": Case(queries=70, keys=200, is_causal=True, heads=2),
    "lengths": dataclasses.replace(BANDS["everything"], key_lengths=(250, 330)),
}


@on(*ROUTES)
@pytest.mark.parametrize("name", PADDED)
def test_padding_and_the_rest_of_a_cache_may_hold_anything(name, way):
    case, (route, dtype) = for_route(PADDED[name], way[0]), way
    clean, dirty, cotangents = case.inputs(dtype), case.inputs(dtype), case.cotangents(dtype)
    for b in range(case.batch):
        queries = case.query_lengths[b] if case.query_lengths else case.queries
        last = queries + (case.offset[b] if case.offset else 0)
        last += 0 if case.is_causal else case.window[1]
        keys = min(last, case.key_lengths[b]) if case.key_lengths else last
        dirty["query"][b, queries:] = dirty["key"][b, keys:] = dirty["value"][b, keys:] = np.nan
    assert np.isnan(np.float32(dirty["value"])).any()
    found = jax.jit(lambda *x: case.results(*x, route))(dirty, cotangents)
    assert_close(found, case.expected(clean, cotangents), dtype)
    for array in ("query", "key", "value"):
        assert not np.asarray(found[f"d_{array}"])[np.isnan(np.float32(dirty[array]))].any()


@on(XLA, *FAMILIES)
def test_one_program_serves_any_traced_values(way):
    (route, dtype), most = way, 2**31 - 1
    case = Case(queries=40, keys=300, heads=2, kv_heads=1)
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)

    @jax.jit
    def run(offset, left, right, lengths):
        given = {"local_window_size": (left, right), "key_value_seq_lengths": lengths}
        out, pull_back = jax.vjp(
            lambda x: case.attend(x, route, query_offset=offset, **given), inputs
        )
        return {"out": out} | {f"d_{n}": g for n, g in pull_back(cotangents[0])[0].items()}

    for offset, window, lengths in [
        ((100, 260), (30, 0), (300, 280)),
        ((most, -most), (most, most), (most, 0)),
        ((most - 5, 2**30), (most - 100, most), (200, most)),
        ((-most, 7), (-most, most), (300, 300)),
        ((-most - 1, most), (5, -most - 1), (300, 1)),
    ]:
        found = run(np.int32(offset), *np.int32(window), np.int32(lengths))
        same = dataclasses.replace(case, offset=offset, window=window, key_lengths=lengths)
        assert_close(found, same.expected(inputs, cotangents), dtype)
    assert run._cache_size() == 1


@on(XLA, *FAMILIES)
@pytest.mark.parametrize("name", ["documents", "drafts"])
def test_vmap_with_ids_offsets_and_a_scale_for_each(name, way):
    route, dtype = way
    one = dataclasses.replace(BANDS[name], scale=0.3)
    other = dataclasses.replace(one, scale=0.1, offset=one.offset and (5, 690))
    other = dataclasses.replace(other, segments=one.segments and "hashes")
    inputs, cotangents = one.inputs(dtype), one.cotangents(dtype)
    varied = "query_offset" if one.offset else "segment_ids"

    def results(scale, given):
        attend = lambda x: one.attend(x, route, scale=scale, return_lse=True, **{varied: given})  # noqa: E731
        (out, lse), pull_back = jax.vjp(attend, inputs)
        return {"out": out, "lse": lse} | {f"d_{n}": g for n, g in pull_back(cotangents)[0].items()}

    stacked = np.stack([case.masks[varied] for case in (one, other)])
    found = jax.jit(jax.vmap(results))(np.float32([0.3, 0.1]), stacked)
    for n, case in enumerate((one, other)):
        assert_close({k: x[n] for k, x in found.items()}, case.expected(inputs, cotangents), dtype)


@on(XLA, GPU["box-bfloat16"], GPU["patch-bfloat16"])
@pytest.mark.parametrize("name", ["everything", "scattered_ids", "decoding"])
def test_tangents(name, way):
    case, (route, dtype) = BANDS[name], way
    inputs = case.inputs(dtype)
    tangents = {name: x[::-1].copy() for name, x in inputs.items()}

    def push(inputs, tangents):
        return jax.jvp(lambda x: case.attend(x, route, return_lse=True), (inputs,), (tangents,))[1]

    if route == "fused":
        assert [t.route for t in jax_na.explain(push, inputs, tangents).tangents] == ["fused"]
    found = dict(zip(("t_out", "t_lse"), jax.jit(push)(inputs, tangents), strict=True))
    assert_close(found, case.expected(inputs, case.cotangents(dtype), tangents), dtype)


@on(XLA, CPU)
def test_ids_of_64_bits_differ_in_any_bit(way):
    case = Case(queries=60, segments="returning", heads=1)
    inputs = case.inputs("float32")
    with jax.enable_x64():
        found = case.attend(inputs, way[0], segment_ids=np.int64(case.masks["segment_ids"]) << 32)
    assert_close({"out": found}, case.expected(inputs, case.cotangents("float32")), "float32")


@pytest.mark.parametrize("kind", SEGMENTS)
def test_ranges_of_runs_are_exact_and_others_are_marked(kind):
    ids = Case(queries=200, segments=kind).masks["segment_ids"]
    x = np.zeros((2, 200, 1, 1))
    operands = {"query": x, "key": x, "query_segments": ids, "key_segments": ids}
    found = jax.jit(lambda x: ranges.of_rows(x, Band(), False))(operands)["ranges"]
    start, end, segment, is_mixed = np.moveaxis(np.asarray(found), -1, 0)
    inside = (start[..., None] <= np.arange(200)) & (np.arange(200) < end[..., None])
    same = ids[:, :, None] == ids[:, None]
    np.testing.assert_array_equal(segment, ids)
    np.testing.assert_array_equal(inside & (same | (is_mixed[..., None] == 0)), same)
    assert is_mixed.any() == (kind in ("returning", "scattered", "colliding"))


@on(*FAMILIES)
@pytest.mark.parametrize("wanted", [["query", "key", "value"], ["key"]], ids=len)
def test_a_ring_of_shards_on_one_device(wanted, way):
    """`vmap` stands in for four devices, whose kernels run in turn."""
    dtype, case = way[1], Case(1, 600, is_causal=True, segments="runs", heads=2, with_lse=True)
    kind = Cpu if dtype == "float32" else Cuda
    backend = kind(Band(), Score(case.dim**-0.5), present_machine())
    in_turn = jax.custom_batching.sequential_vmap
    in_a_ring = ring.kernels_round(
        ("shards",),
        KernelPair(
            lambda own, _: in_turn(lambda x: backend.forward(x, ["aux"]))(own),
            lambda *given: in_turn(lambda *x: backend.backward(*x, given[-1]))(*given[:-1]),
        ),
    )
    kernels = with_corrected_query(in_a_ring, backend.score.scale)

    def on_shard(operands, cotangents):
        causal = {"window_right": jnp.zeros(1, "int32")}
        operands = moved(operands | causal, 150 * jax.lax.axis_index("shards"), 0)
        out, lse = kernels.forward(operands, ["aux"])[:2]
        gradients = kernels.backward(operands, out, lse, *cotangents, wanted)
        return {"out": out, "lse": lse} | {f"d_{name}": x for name, x in gradients.items()}

    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    ids = dict.fromkeys(("query_segments", "key_segments"), case.masks["segment_ids"])
    split = jax.tree.map(lambda x: x.reshape(4, 1, 150, *x.shape[2:]), (inputs | ids, cotangents))
    found = jax.jit(jax.vmap(on_shard, axis_name="shards"))(*split)
    found = {name: x.reshape(1, 600, *x.shape[3:]) for name, x in found.items()}
    assert_close(found, case.expected(inputs, cotangents), dtype)


@pytest.mark.parametrize(
    ("card", "dtype", "dim", "family"),
    [
        (H100, "bfloat16", 128, "box"),
        (H100, "float32", 128, "patch"),
        (A100, "bfloat16", 128, "patch"),
        (RTX_4090, "float32", 256, "patch"),
    ],
)
def test_no_array_has_an_entry_for_each_pair(card, dtype, dim, family):
    def step(x, ids, offset):
        def loss(x):
            band = {"segment_ids": ids, "query_offset": offset, "local_window_size": offset[0]}
            return jax_na.dot_product_attention(x, x, x, **band).sum()

        return jax.value_and_grad(loss)(x)

    shapes = ((1, 5001, 2, dim), dtype), ((1, 5001), "int32"), ((1,), "int32")
    with device.assume_card(card):
        text = lowered_text(step, *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert text.count(f'}}, name = "jax_na_{family}_') == 3
    assert "x5001x2x" in text
    assert "5001x5001" not in text


@pytest.mark.parametrize(
    ("way", "spoil", "message"),
    [
        pytest.param(*BOX.values, lambda x: x[:, 1:], "got int32.* in place of", marks=BOX.marks),
        pytest.param(*CPU.values, lambda x: x[:, 1:], "ranges has .* elements", marks=CPU.marks),
        pytest.param(*CPU.values, lambda x: x + 1, "leaves the columns", marks=CPU.marks),
    ],
    indirect=["way"],
)
def test_handlers_refuse_wrong_ranges(way, spoil, message, monkeypatch):
    right = ranges.of_rows
    monkeypatch.setattr(ranges, "of_rows", lambda *x: {"ranges": spoil(right(*x)["ranges"])})
    case = Case(queries=23 + len(message), is_causal=True, offset=(0, 1))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jax_na.*{message}"):
        jax.block_until_ready(case.attend(case.inputs(way[1]), "fused"))


@st.composite
def random_bands(draw):
    queries, keys = draw(st.sampled_from([1, 3, 17, 130, 260])), draw(st.integers(1, 600))

    def perhaps(values):
        return draw(st.none() | values)

    def pair(least, most):
        return st.tuples(*[st.integers(least, most)] * 2)

    window = perhaps(pair(-20, 300))
    return Case(
        queries=queries,
        keys=keys,
        kv_heads=draw(st.sampled_from([1, 4])),
        dim=draw(st.sampled_from([32, 64])),
        is_causal=draw(st.booleans()),
        window=window,
        traces_window=bool(window) and (draw(st.booleans()) or -1 in window),
        query_lengths=perhaps(pair(0, queries)),
        key_lengths=perhaps(pair(0, keys)),
        offset=perhaps(st.integers(-9, keys) | pair(-9, keys)),
        segments=perhaps(st.sampled_from(list(SEGMENTS))),
        sinks=draw(st.booleans()),
        with_lse=True,
    )


@on(*FAMILIES)
@hypothesis.settings(max_examples=12)
@hypothesis.given(random_bands())
def test_random_combinations(way, case):
    check(case, *way)
