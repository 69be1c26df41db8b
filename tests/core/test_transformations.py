"""Every transformation, on every route of every operation, against the decomposed route."""

import dataclasses
import os
import re
import subprocess
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_na
from jax_na._attention.machine import force_kernel
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from tests.programs import collectives, custom_calls, lowered_text


@dataclasses.dataclass(frozen=True)
class Subject:
    """`function` takes query, key, value and a shared "term": a table, a bias or a scale."""

    function: Callable
    tokens: tuple
    term: tuple
    route: str
    dtype: str
    kernel: str | None = None

    @property
    def platform(self):
        return "cpu" if self.dtype == "float32" else "cuda"

    def inputs(self, *leading, seed=0):
        rng = np.random.default_rng(seed)
        shape = (*leading, 2, *self.tokens, 2, 16)
        arrays = {name: jnp.asarray(rng.standard_normal(shape), self.dtype) for name in "qkv"}
        return arrays | {"term": jnp.asarray(rng.uniform(-1, 1, leading + self.term), "float32")}

    def on(self, route):
        def attend(x):
            with force_kernel(self.kernel):
                out, lse = self.function(**x, return_lse=True, implementation=route)
            return out.astype("float32") + lse[..., None].astype("float32") / 4

        return attend

    def assert_same(self, transform, *args):
        """`transform(attend)` is a function of `args`."""
        found = jax.jit(transform(self.on(self.route)))(*args)
        wide = jax.tree.map(lambda x: x.astype("float32"), args)
        with jax.default_matmul_precision("highest"):
            expected = jax.jit(transform(self.on("xla")))(*wide)
        # Far below what a wrong transformation would give. The routes' own tests are tighter.
        allowed = 1e-4 if self.dtype == "float32" else 2e-2
        for got, want in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            got, want = np.float32(got), np.float32(want)
            error = np.linalg.norm((got - want).ravel()) / np.linalg.norm(want.ravel())
            assert got.shape == want.shape
            assert error < allowed


def neighborhood(q, k, v, term, **options):
    extra = {"additional_keys": k[:, 0, :2], "additional_values": v[:, 0, :2]}
    return jax_na.na2d(q, k, v, 3, rpb=term, **extra, **options)


def packed(q, k, v, term, **options):
    qkv = jnp.concatenate([q, k[..., :1, :], v[..., :1, :]], -2)
    return jax_na.packed_neighborhood_attention(qkv, 3, num_kv_heads=1, rpb=term, **options)


def masked(q, k, v, term, **options):
    """The masks come from the inputs, so that they are mapped with them."""
    masks = {"key_mask": v[..., 0, 0] < 1, "mask": k[..., :3, None] < 9, "bias": term}
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    return jax_na.na2d(q, k, v, 3, boundary="circular", **masks, **dropout, **options)


def unfused(q, k, v, term, return_lse, **options):
    logits = jax_na.neighborhood_logits(q, k, 3, rpb=term, boundary="truncate", **options)
    weights = jax.nn.softmax(logits, -1)
    out = jax_na.neighborhood_apply(weights, v, 3, boundary="truncate", **options)
    return out, jax.nn.logsumexp(logits, -1)


def triangle(q, k, v, term, return_lse, **options):
    out = jax_na.triangle_attention(q, k, v, term, v[..., 0, 0] < 0.5, **options)
    return out, out[..., 0]


def whole_grid(q, k, v, term, **options):
    return jax_na.na1d(q, k, v, 9, rpb=term, **options)


def dense(q, k, v, term, **options):
    return jax_na.dot_product_attention(q, k, v, term, is_causal=True, **options)


def local(q, k, v, term, **options):
    return jax_na.dot_product_attention(q, k, v, scale=term, local_window_size=2, **options)


def subject(name, mark, *fields):
    return pytest.param(Subject(*fields), id=name, marks=getattr(pytest.mark, mark))


ON_CPU = Subject(neighborhood, (4, 5), (2, 5, 5), "fused", "float32")
SUBJECTS = [
    pytest.param(ON_CPU, id="cpu", marks=pytest.mark.cpu),
    subject("cpu-local", "cpu", local, (9,), (), "fused", "float32"),
    subject("cpu-masked", "cpu", masked, (4, 5), (5, 2, 3, 3), "fused", "float32"),
    subject("cpu-unfused", "cpu", unfused, (9,), (2, 5), "fused", "float32"),
    subject("cpu-packed", "cpu", packed, (9,), (2, 5), "fused", "float32"),
    subject("packed", "gpu", packed, (9,), (2, 5), "fused", "float16", "patch"),
    subject("masked", "gpu", masked, (4, 5), (5, 2, 3, 3), "fused", "float16"),
    subject("unfused", "gpu", unfused, (9,), (2, 5), "fused", "float16"),
    subject("triangle", "gpu", triangle, (3, 5), (2, 1, 2, 5, 5), "fused", "float16", "patch"),
    subject("patch", "gpu", neighborhood, (4, 5), (2, 5, 5), "fused", "float16", "patch"),
    subject("flash", "gpu", neighborhood, (4, 5), (2, 5, 5), "fused", "float16", "flash"),
    subject("patch-local", "gpu", local, (9,), (), "fused", "float16", "patch"),
    subject("flash-local", "gpu", local, (9,), (), "fused", "float16", "flash"),
    subject("cudnn", "gpu", dense, (9,), (1, 2, 9, 9), "cudnn", "float16"),
    subject("cudnn-whole-grid", "gpu", whole_grid, (9,), (2, 17), "cudnn", "float16"),
]
every_route = pytest.mark.parametrize("subject", SUBJECTS)


def loss(attend):
    # Positive terms, because errors are relative, and a sum of sines can come out near zero.
    return lambda x: jnp.sum(1 + jnp.sin(attend(x)))


def gradient(attend):
    return jax.value_and_grad(loss(attend))


def looped(function, x, axes):
    """What vmap should mean."""
    size = next(x[name].shape[axis] for name, axis in axes.items() if axis is not None)
    items = (
        {n: a if axes[n] is None else jnp.take(a, i, axes[n]) for n, a in x.items()}
        for i in range(size)
    )
    return jax.tree.map(lambda *results: jnp.stack(results), *map(function, items))


MAPPED = {
    "all": {"q": 0, "k": 0, "v": 0, "term": 0},
    "shared_term": {"q": 1, "k": 2, "v": 0, "term": None},
    "query_alone": {"q": 0, "k": None, "v": None, "term": None},
    "term_alone": {"q": None, "k": None, "v": None, "term": 0},
}


def mapped_inputs(subject, axes):
    stacked = subject.inputs(3).items()
    return {n: x[0] if axes[n] is None else jnp.moveaxis(x, 0, axes[n]) for n, x in stacked}


@every_route
@pytest.mark.parametrize("name", MAPPED)
def test_vmap(name, subject):
    axes = MAPPED[name]

    def both_orders(attend):
        per_example = jax.vmap(gradient(attend), (axes,))
        return lambda x: (per_example(x), gradient(jax.vmap(attend, (axes,)))(x))

    subject.assert_same(both_orders, mapped_inputs(subject, axes))


@pytest.mark.parametrize("function", [neighborhood, dense])
def test_vmap_of_the_decomposed_route_is_a_loop(function):
    shapes = ((4, 5), (2, 5, 5)) if function is neighborhood else ((9,), (1, 2, 9, 9))
    subject, axes = Subject(function, *shapes, "xla", "float32"), MAPPED["shared_term"]
    step, x = jax.jit(gradient(subject.on("xla"))), mapped_inputs(subject, axes)
    with jax.default_matmul_precision("highest"):
        found, expected = jax.vmap(step, (axes,))(x), looped(step, x, axes)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@every_route
def test_nested_vmap(subject):
    def nested(attend):
        inner = jax.vmap(attend, (MAPPED["query_alone"],))
        return jax.vmap(gradient(inner), (MAPPED["term_alone"],))

    x = mapped_inputs(subject, {"q": 0, "k": None, "v": None, "term": 0})
    subject.assert_same(nested, x)


@pytest.mark.parametrize("name", MAPPED)
@pytest.mark.parametrize("subject", [pytest.param(s.values[0], id=s.id) for s in SUBJECTS])
def test_vmap_adds_no_kernel_call_and_no_loop(subject, name):
    step = gradient(subject.on(subject.route))
    subject, platform = dataclasses.replace(subject, dtype="float16"), subject.platform
    mapped, x = jax.vmap(step, (MAPPED[name],)), mapped_inputs(subject, MAPPED[name])
    with device.assume_card(H100):
        alone = custom_calls(step, subject.inputs(), platform=platform)
        assert len(alone) >= 2
        assert custom_calls(mapped, x, platform=platform) == alone
        programs = (mapped, x), (step, subject.inputs())
        loops = (lowered_text(*program, platform=platform).count("while") for program in programs)
        assert len(set(loops)) == 1  # drawing seeds on a CPU has some


def test_vmap_past_a_limit_of_the_batch_takes_turns():
    x = jax.ShapeDtypeStruct((2, 40_000, 8, 1, 8), "bfloat16")
    with device.assume_card(H100):
        attend = jax.vmap(lambda x: jax_na.dot_product_attention(x, x, x, implementation="cudnn"))
        text = lowered_text(attend, x)
    assert "while" in text
    assert "cudnn$fmha" in text


def in_scan(attend):
    def layers(x):
        def layer(q, _):
            return attend(x | {"q": q}).astype(q.dtype), None

        return jax.lax.scan(layer, x["q"], length=2)[0].astype("float32")

    return layers


def of_term(attend):
    return lambda term, x: attend(x | {"term": term})[0, 0, ..., 0]


def along_inputs(function):
    return lambda x: jax.jvp(function, (x,), (jax.tree.map(jnp.cos, x),))


def squared_gradient(attend):
    return lambda x: sum(
        jnp.sum(g.astype("float32") ** 2) for g in jax.grad(loss(attend))(x).values()
    )


TRANSFORMS = {
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(in_scan(f)),
    "scan_of_checkpoint": lambda f: gradient(in_scan(jax.checkpoint(f))),
    "jacrev": lambda f: lambda x: jax.jacrev(of_term(f))(x["term"], x),
    "jacfwd": lambda f: lambda x: jax.jacfwd(of_term(f))(x["term"], x),
    "jvp": along_inputs,
    "jvp_of_jvp": lambda f: along_inputs(along_inputs(f)),
    "grad_of_jvp": lambda f: gradient(lambda x: sum(along_inputs(f)(x))),
    "hessian_vector_product": lambda f: along_inputs(jax.grad(loss(f))),
    "grad_of_grad": lambda f: jax.grad(squared_gradient(f)),
    "grad_of_grad_of_scan": lambda f: jax.grad(squared_gradient(in_scan(f))),
}


@every_route
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation(name, subject):
    subject.assert_same(TRANSFORMS[name], subject.inputs())


@pytest.mark.cpu
def test_without_jit():
    attend, x = ON_CPU.on("fused"), ON_CPU.inputs()
    expected = jax.jit(gradient(attend))(x)
    with jax.disable_jit():
        found = gradient(attend)(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_decomposed_route_has_the_derivatives_of_finite_differences():
    with jax.enable_x64():
        x = jax.tree.map(lambda x: x.astype("float64"), ON_CPU.inputs())
        check_grads(lambda x: neighborhood(**x, implementation="xla"), (x,), order=2)


@every_route
def test_a_checkpoint_policy_can_spare_the_second_forward(subject):
    def forwards(policy):
        step = gradient(jax.checkpoint(subject.on(subject.route), policy=policy))
        # Before compiling, because XLA may merge the two runs by itself on so small a program.
        calls = " ".join(custom_calls(step, subject.inputs(), platform=subject.platform))
        return len(re.findall(r"(_forward|_products|_sum_for_\w+|Softmax)\b", calls))

    policy = jax.checkpoint_policies.save_only_these_names(jax_na.RESIDUAL_NAME)
    assert forwards(None) > forwards(policy) > 0


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("route", ["fused", "xla"])
def test_dense_attention_splits_batch_and_heads(route, axis_type):
    subject = Subject(
        local if route == "fused" else dense,
        (9,),
        () if route == "fused" else (1, 2, 9, 9),
        route,
        "float32",
    )
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    x, step = subject.inputs(), jax.jit(gradient(subject.on(route)))
    specs = dict.fromkeys("qkv", P("a", None, "b")) | {
        "term": P(None, "b") if subject.term else P()
    }
    placed = {name: jax.device_put(x[name], NamedSharding(mesh, specs[name])) for name in x}
    with jax.set_mesh(mesh):
        compiled = step.lower(placed).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), compiled(placed), step(x)
    )


@every_route
def test_export(subject):
    step, x = jax.jit(gradient(subject.on(subject.route))), subject.inputs()
    checks = jax_na.export_checks()
    exported = jax.export.export(step, platforms=[subject.platform], disabled_checks=checks)(x)
    assert "custom_call @" in exported.mlir_module()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-2), exported.call(x), step(x)
    )


@pytest.mark.cpu
def test_an_automatic_route_exports_for_a_cpu_without_custom_calls():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = ON_CPU.inputs()
    x["q"] = jax.device_put(x["q"], NamedSharding(mesh, P("a")))
    step = jax.jit(gradient(ON_CPU.on(None)))
    exported = jax.export.export(step, platforms=["cpu"])(x)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), exported.call(x), step(x)
    )


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda,cpu", marks=pytest.mark.gpu)])
def test_a_second_process_finds_the_program_in_the_persistent_cache(platform, tmp_path):
    code = """
import jax, jax.numpy as jnp, jax_na
x = jnp.arange(2048, dtype="bfloat16").reshape(1, 8, 8, 2, 16) / 2048
def step(x):
    return jax.grad(lambda x: jax_na.na2d(x, x, x, 3, implementation="fused").sum())(x).sum()
print(jax.jit(step)(x))
"""
    settings = os.environ | {
        "JAX_PLATFORMS": platform,
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code], env=settings, capture_output=True, text=True, check=True
        )
        for _ in range(2)
    )
    hit = "cache hit for 'jit_step'"
    assert (hit in first.stderr, hit in second.stderr) == (False, True)
    assert first.stdout == second.stdout


def rule_step(x):
    gates = jnp.full((1, 3), -0.1), jnp.full((1, 3), 0.5)
    token, pool = x[0, :1, :, 0], x.astype("float32")[:, 0]
    return jax_na.gated_delta_rule_step(token, token, token, *gates, pool, jnp.array([2]))


def conv_step(x):
    return jax_na.causal_conv1d_step(
        x[0, :, 0, 0], x[0, 0, 0, :, :4], x[:, 0, :, 0], jnp.array([2])
    )


def logits(x):
    return jnp.exp(jax_na.neighborhood_logits(x[:, 0], x[:, 0], 3, boundary="truncate") / 8)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [rule_step, conv_step, logits])
def test_kernels_that_update_in_place_run_in_a_scan(function):
    """While XLA records a CUDA graph, it gives an aliased operand and result different buffers."""

    def both(x):
        out, pull_back = jax.vjp(lambda x: jax.lax.map(function, x), x)
        return out, pull_back(out)

    x = np.random.default_rng(0).standard_normal((2, 4, 1, 3, 8, 8)).astype("float16")
    assert custom_calls(both, x)
    found = jax.jit(both)(x)
    with jax_na.use_implementation("xla"):
        expected = jax.jit(both)(x)
    for got, want in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(got, want, 0, 0.01 * np.abs(want).max(), equal_nan=False)
