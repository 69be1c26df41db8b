"""The routing table and the custom calls for CUDA, on any machine."""

import dataclasses
import json
import re

import jax
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import A100, H100, RTX_4090, T4
from tests.closeness import assert_close
from tests.dense.cases import Case
from tests.programs import lowered_text


@pytest.mark.parametrize(
    ("card", "case", "dtype", "route", "reason"),
    [
        (H100, Case(queries=512), "bfloat16", "fused", None),
        (H100, Case(queries=1, keys=4096, dim=128), "bfloat16", "cudnn", None),
        (H100, Case(queries=1, keys=4096, key_mask="B"), "bfloat16", "fused", None),
        (H100, Case(queries=8, keys=4096, dim=128), "bfloat16", "fused", None),
        (H100, Case(queries=4096, keys=77, dim=128), "float16", "cudnn", None),
        (H100, Case(queries=512, is_causal=True), "float16", "fused", None),
        (H100, Case(queries=512, bias="1HTS"), "bfloat16", "fused", None),
        (H100, Case(queries=512, mask="11TS", cap=5.0, dim=256), "bfloat16", "fused", None),
        (H100, Case(bias="1HTS", dim=136), "float32", "fused", None),
        (H100, Case(dim=520), "bfloat16", "xla", "1 to 512"),
        (H100, Case(70_000, 1, 3, heads=1, dim=8), "bfloat16", "fused", "up to 65535"),
        (A100, Case(), "bfloat16", "fused", None),
        (A100, Case(queries=512), "bfloat16", "cudnn", None),
        (A100, Case(queries=512, is_causal=True), "float16", "cudnn", None),
        (A100, Case(queries=4096, window=(1024, 0)), "bfloat16", "cudnn", None),
        (A100, Case(queries=4096, window=(16, 0)), "bfloat16", "fused", None),
        (A100, Case(queries=4096, window=(256, 256)), "bfloat16", "fused", None),
        (A100, Case(queries=256, bias="1HTS", is_causal=True), "bfloat16", "fused", None),
        (A100, Case(128, 197, heads=1, bias="BHTS"), "bfloat16", "fused", None),
        (A100, Case(128, 197, heads=1, bias="1HTS"), "bfloat16", "fused", None),
        (A100, Case(queries=256, bias="1HTS", window=(8, 0)), "bfloat16", "fused", None),
        (A100, Case(queries=512, mask="11TS"), "bfloat16", "fused", None),
        (A100, Case(queries=512, segments="runs"), "bfloat16", "fused", None),
        # cuDNN would need a cleared copy of each of these caches.
        (A100, Case(queries=1, keys=512, key_lengths=(1, 2)), "bfloat16", "fused", None),
        (A100, Case(queries=1, keys=512, key_mask="B"), "bfloat16", "fused", None),
        (A100, Case(queries=200, keys=512, is_causal=True), "bfloat16", "fused", None),
        (A100, Case(queries=1, keys=1), "bfloat16", "fused", "single key"),
        (A100, Case(queries=512), "float32", "fused", "inputs are float32"),
        (A100, Case(queries=512, dim=256), "bfloat16", "fused", "at most 128"),
        (RTX_4090, Case(bias="1HTS", dim=128), "float32", "fused", None),
        (RTX_4090, Case(bias="1HTS", dim=256), "float32", "xla", "lacks the shared memory"),
        (T4, Case(), "float16", "xla", "capability 7.5"),
    ],
)
def test_routing_table(card, case, dtype, route, reason):
    with device.assume_card(card):
        (call,) = jax_na.explain(case.attend, case.inputs(dtype), None)
    assert call.route == route
    assert re.search(reason, str(call.refusals)) if reason else not call.refusals


def fmha_calls(attend, inputs, varied):
    """Each cuDNN call of a training step, as (target, configuration, types and layouts)."""

    def step(inputs):
        def loss(some):
            return attend(inputs | some).astype("float32").sum()

        return jax.value_and_grad(loss)({name: inputs[name] for name in varied})

    with device.assume_card(H100):
        text = lowered_text(step, inputs)
    return parse_calls(text)


def parse_calls(text):
    calls = []
    for target, rest in re.findall(r'custom_call @"?__cudnn\$(\w+)"?\(.*?\)(.*)', text):
        configuration = re.search(r'backend_config = "(.*?)"', rest)[1].replace(r"\22", '"')
        layouts = re.search(r"result_layouts = (.*?>\])", rest)[1]
        calls.append((target, json.loads(configuration), (rest.rsplit(" : ", 1)[1], layouts)))
    return calls


def results_of(call):
    return call[2][0].split("->")[1].count("tensor")


@pytest.mark.parametrize(
    ("case", "variant", "mask_type", "window"),
    [
        (Case(), "fmhaSoftmax", "NO_MASK", 0),
        (Case(is_causal=True), "fmhaSoftmax", "CAUSAL", 0),
        (Case(key_lengths=(1, 2)), "fmhaSoftmax", "PADDING", 0),
        (Case(window=(40, 0)), "fmhaSoftmax", "CAUSAL", 41),
        (Case(window=(40, 9)), "fmhaScaleBiasSoftmax", "NO_MASK", 0),
        (Case(mask="B11S"), "fmhaScaleBiasSoftmax", "NO_MASK", 0),
        (
            Case(bias="1HTS", is_causal=True, query_lengths=(1, 2)),
            "fmhaScaleBiasSoftmax",
            "PADDING_CAUSAL",
            0,
        ),
    ],
)
def test_variant_and_mask_type(case, variant, mask_type, window):
    case = dataclasses.replace(case, queries=128)
    calls = fmha_calls(lambda x: case.attend(x, "cudnn"), case.inputs("bfloat16"), ["query"])
    assert [call[0] for call in calls] == [variant, variant + "Backward"]
    for _, configuration, _ in calls:
        assert configuration["cudnn_fmha_backend_config"]["mask_type"] == mask_type
        assert configuration["cudnn_fmha_backend_config"]["sliding_window_length"] == window


@pytest.mark.parametrize(("varied", "results"), [(["query"], 4), (["query", "bias"], 5)])
def test_bias_gradient_is_requested_only_when_needed(varied, results):
    case = Case(bias="1HTS")
    _, backward = fmha_calls(lambda x: case.attend(x, "cudnn"), case.inputs("bfloat16"), varied)
    assert results_of(backward) == results


def without_defaults(value):
    """The JSON form of a protobuf, in which a default value means the same as none."""
    if isinstance(value, dict):
        fields = {name: without_defaults(x) for name, x in value.items() if name != "seed"}
        return {n: x for n, x in fields.items() if x not in (0, [], {}, "PRIMITIVE_TYPE_INVALID")}
    if isinstance(value, list):
        return [without_defaults(x) for x in value]
    return int(value) if isinstance(value, str) and value.isdigit() else value


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "case",
    [
        Case(keys=128, kv_heads=2),
        Case(queries=128, bias="1HTS", is_causal=True),
        Case(bias="1HTS", query_lengths=(5, 64), key_lengths=(9, 7)),
        Case(queries=128, window=(40, 0), is_causal=True),
    ],
)
def test_custom_calls_match_those_of_jax(case, dtype, monkeypatch):
    # The configuration is internal to XLA, so JAX's own is the only record of it. Lowering that
    # without a GPU means answering its checks for one.
    from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(jax_cudnn, "is_cuda_compute_capability_equal", lambda _: False)

    def through_jax(x):
        return jax.nn.dot_product_attention(**x, **case.masks, scale=0.3, implementation="cudnn")

    inputs = case.inputs(dtype)
    ours = fmha_calls(lambda x: case.attend(x, "cudnn", scale=0.3), inputs, list(inputs))
    theirs = fmha_calls(through_jax, inputs, list(inputs))
    assert len(ours) == 2
    assert [(t, without_defaults(c), types) for t, c, types in ours] == [
        (t, without_defaults(c), types) for t, c, types in theirs
    ]


@pytest.mark.parametrize(
    "case", [Case(bias="1HTS", mask="B11S"), Case(window=(3, 4), with_lse=True)]
)
def test_call_routed_for_a_gpu_but_compiled_for_a_cpu(case):
    inputs, cotangents = case.inputs("bfloat16"), case.cotangents("bfloat16")
    with device.assume_card(H100), jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(lambda *x: case.results(*x, None))(inputs, cotangents)
    assert_close(found, case.expected(inputs, cotangents), "bfloat16")
