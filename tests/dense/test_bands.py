"""Segments, offsets and traced windows, on every family of kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_na
from jax_na._attention import ring
from jax_na._attention.backends.cpu.backend import Cpu
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.machine import force_kernel, present_machine
from jax_na._attention.native import ranges, scattered
from jax_na._attention.patterns.band import Band
from jax_na._attention.patterns.sequence import Ring, moved
from jax_na._attention.row_sums import with_corrected_query
from jax_na._attention.score import Score
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090
from jax_na._transform.operation import RESULTS, KernelPair
from tests.closeness import assert_close, check
from tests.dense.cases import BANDS, SEGMENTS, Case
from tests.programs import lowered_text

CPU = pytest.param(("fused", "float32", None), id="cpu", marks=pytest.mark.cpu)
XLA = pytest.param(("xla", "float32", None), id="xla")
GPU = {
    name: pytest.param((route, "bfloat16", kernel), id=name, marks=[pytest.mark.gpu, *marks])
    for name, route, kernel, marks in [
        ("sm90", "fused", "flash", [pytest.mark.sm90]),
        ("sm80", "fused", "flash", [pytest.mark.sm80]),
        ("cudnn", "cudnn", None, []),
    ]
}
FAMILIES = [CPU, GPU["sm90"], GPU["sm80"]]
ROUTES = [XLA, *FAMILIES, GPU["cudnn"]]


@pytest.fixture
def way(request):
    """The implementation and the dtype, with the kernel forced."""
    route, dtype, kernel = request.param
    with force_kernel(kernel):
        yield route, dtype


def on(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True)


def for_route(case, route):
    return dataclasses.replace(case, cap=None) if route == "cudnn" else case


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_head_size_256(dtype):
    check(dataclasses.replace(BANDS["everything"], dim=256, heads=2), "fused", dtype)


@on(XLA, GPU["cudnn"])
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


@on(XLA, GPU["sm90"], GPU["sm80"])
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
@pytest.mark.parametrize(
    "case",
    [
        Case(2, 270, heads=2, segments="scattered", is_causal=True, key_mask="1", with_lse=True),
        Case(2, 140, 270, 2, 1, segments="returning", dropout=0.2, sinks=True, cap=3.0),
        Case(2, 271, heads=1, segments="runs"),
    ],
    ids=lambda case: case.segments,
)
def test_scattered_segments_are_sorted(case, way, monkeypatch):
    monkeypatch.setattr(scattered, "_LEAST_LENGTH", 100)
    monkeypatch.setattr(scattered, "_KEYS_FOR_A_SORT", 50)
    given = case.inputs(way[1]), case.cotangents(way[1])
    platform = "cpu" if way[1] == "float32" else "cuda"
    assert "stablehlo.sort" in lowered_text(
        lambda *x: case.results(*x, "fused"), *given, platform=platform
    )
    check(case, *way)


def test_only_ids_that_lie_apart_make_detours():
    token = np.arange(2**17)
    hashes = np.repeat(np.random.default_rng(0).choice(2**31, 2**11, replace=False), 64)
    for ids, longest in (
        (token // 64, 0),
        (hashes, 0),
        (np.where(token % 64, token // 64, -1), 2**17 - 63),
    ):
        assert ranges.longest_detours(*[np.int32(ids)[None]] * 2).max() == longest


@on(*FAMILIES)
@pytest.mark.parametrize("wanted", [["query", "key", "value"], ["key"]], ids=len)
def test_a_ring_of_shards_on_one_device(wanted, way):
    """`vmap` stands in for four devices, whose kernels run in turn."""
    dtype, case = way[1], Case(1, 600, is_causal=True, segments="runs", heads=2, with_lse=True)
    kind = Cpu if dtype == "float32" else Cuda
    backend = kind(Band(), Score(case.dim**-0.5), present_machine())
    results = RESULTS[: 3 if dtype == "float32" else 4]
    in_turn = jax.custom_batching.sequential_vmap
    in_a_ring = ring.kernels_round(
        Ring(("shards",), is_causal=True),
        KernelPair(
            lambda own, _: in_turn(lambda x: backend.forward(x, results))(own),
            lambda *given: in_turn(lambda *x: backend.backward(*x, given[-1]))(*given[:-1]),
        ),
    )
    kernels = with_corrected_query(in_a_ring, backend.score.scale)

    def on_shard(operands, cotangents):
        causal = {"window_right": jnp.zeros(1, "int32")}
        operands = moved(operands | causal, 150 * jax.lax.axis_index("shards"), 0)
        out, lse, *remainders = kernels.forward(operands, results)
        operands |= dict(zip(results[2:], remainders, strict=False))
        gradients = kernels.backward(operands, out, lse, *cotangents, wanted)
        return {"out": out, "lse": lse} | {f"d_{name}": x for name, x in gradients.items()}

    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    ids = dict.fromkeys(("query_segments", "key_segments"), case.masks["segment_ids"])
    split = jax.tree.map(lambda x: x.reshape(4, 1, 150, *x.shape[2:]), (inputs | ids, cotangents))
    found = jax.jit(jax.vmap(on_shard, axis_name="shards"))(*split)
    found = {name: x.reshape(1, 600, *x.shape[3:]) for name, x in found.items()}
    assert_close(found, case.expected(inputs, cotangents), dtype)


@pytest.mark.gpu
def test_the_tangent_of_such_a_ring():
    case, in_turn = Case(1, 600, is_causal=True, heads=2), jax.custom_batching.sequential_vmap
    backend = Cuda(Band(), Score(case.dim**-0.5), present_machine())
    kernel = ring.tangent_round(
        Ring(("shards",), is_causal=True),
        lambda own, results: in_turn(lambda x: backend.forward(x, results))(own),
        in_turn(backend.tangent),
    )

    def on_shard(operands, out, lse, tangents):
        causal = {"window_right": jnp.full(1, 150) * jax.lax.axis_index("shards")}
        return kernel(operands | causal, out, lse, tangents)

    inputs = case.inputs("float16")
    tangents = {name: x[:, ::-1].copy() for name, x in inputs.items()}
    given = inputs, *case.attend(inputs, "fused", return_lse=True), tangents
    split = jax.tree.map(lambda x: x.reshape(4, 1, 150, *x.shape[2:]), given)
    found = jax.jit(jax.vmap(on_shard, axis_name="shards"))(*split)
    t_out, t_lse = (x.reshape(1, 600, *x.shape[3:]) for x in found)
    expected = case.expected(inputs, case.cotangents("float16"), tangents)
    assert_close({"t_out": t_out, "t_lse": t_lse}, expected, "float16")


@pytest.mark.parametrize(
    ("card", "dtype", "dim"),
    [
        (H100, "bfloat16", 128),
        (H100, "float32", 128),
        (A100, "bfloat16", 128),
        (RTX_4090, "float32", 128),
    ],
)
def test_no_array_has_an_entry_for_each_pair(card, dtype, dim):
    def step(x, ids, offset):
        def loss(x):
            band = {"segment_ids": ids, "query_offset": offset, "local_window_size": offset[0]}
            return jax_na.dot_product_attention(x, x, x, key_mask=ids > 0, **band).sum()

        return jax.value_and_grad(loss)(x)

    shapes = ((1, 5001, 2, dim), dtype), ((1, 5001), "int32"), ((1,), "int32")
    with device.assume_card(card):
        text = lowered_text(step, *(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert text.count('}, name = "jax_na_flash_') == 3
    assert "x5001x2x" in text
    assert "5001x5001" not in text


@pytest.mark.parametrize(
    ("way", "spoil", "message"),
    [
        pytest.param(
            *GPU["sm90"].values,
            lambda x: x[:, 1:],
            "got int32.* in place of",
            marks=GPU["sm90"].marks,
        ),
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
