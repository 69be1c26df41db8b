"""use_implementation and compare."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_na
import jax_na.nnx
from jax_na._attention import engine
from jax_na._attention.backends.cudnn import band as cudnn
from jax_na._runtime import device
from jax_na._runtime.cards import H100

X = jnp.asarray(np.random.default_rng(0).standard_normal((2, 12, 2, 8)), jnp.bfloat16)


def attend(x, implementation=None):
    return jax_na.dot_product_attention(x, x, x, implementation=implementation)


def routes(*args):
    return [call.route for call in jax_na.explain(*args)]


def test_use_implementation_sets_the_default_and_nests():
    with device.assume_card(H100), jax_na.use_implementation("xla"):
        assert routes(attend, X) == ["xla"]
        assert routes(attend, X, "cudnn") == ["cudnn"]
        with jax_na.use_implementation(None):
            assert routes(attend, X) == ["fused"]
        assert routes(attend, X) == ["xla"]
    with (
        pytest.raises(ValueError, match="implementation is 'fast'"),
        jax_na.use_implementation("fast"),
    ):
        pass


def test_use_implementation_is_strict_and_keys_the_jit_cache():
    compiled, x = jax.jit(attend), X.astype("float32")
    compiled(x)
    with jax_na.use_implementation("cudnn"), pytest.raises(NotImplementedError, match="cudnn"):
        compiled(x)
    compiled(x)


class Model(nnx.Module):
    def __init__(self):
        rngs, dtype = nnx.Rngs(0), jnp.bfloat16
        self.local = jax_na.nnx.NeighborhoodAttention(
            2, 16, (3,), dropout_rate=0.1, dtype=dtype, rngs=rngs
        )
        self.dense = nnx.MultiHeadAttention(
            2, 16, decode=False, attention_fn=jax_na.nnx.attention_fn, dtype=dtype, rngs=rngs
        )

    def __call__(self, x):
        return self.dense(self.local(x))


def test_a_whole_model_is_explained_and_compared_without_being_changed():
    model, x = Model(), X.reshape(2, 12, 16)
    operations = [call.operation for call in jax_na.explain(model, x)]
    assert operations == ["neighborhood_attention", "dot_product_attention"]
    comparison = jax_na.compare(model, x)
    assert comparison.ok, comparison
    assert comparison.calls == (
        {"fused": 2, "cudnn": 1, "xla": 2} if device.cuda_devices() else {"fused": 2, "xla": 2}
    )
    arrays = {error.array for error in comparison.errors}
    assert {"output", "gradient of args.0", "gradient of fn.local.rpb.value"} <= arrays
    assert model.local.dropout.rngs.count[...] == 0


@pytest.mark.gpu
def test_compare_passes_every_real_route():
    comparison = jax_na.compare(attend, X)
    assert comparison.ok, comparison
    assert comparison.calls == {"fused": 1, "cudnn": 1, "xla": 1}


@pytest.mark.gpu
def test_compare_raises_no_false_alarm_on_a_deep_model_with_sharp_attention():
    def deep(weights, x):
        for w in weights:
            q, k, v = jnp.einsum("bthd,nde->nbthe", x, w).astype(jnp.bfloat16)
            x += jax_na.dot_product_attention(q, k, v, scale=0.5).astype(x.dtype)
        return x

    rng = np.random.default_rng(0)
    weights, x = (np.float32(rng.standard_normal(s)) for s in ((6, 3, 32, 32), (2, 50, 2, 32)))
    comparison = jax_na.compare(deep, weights / 6, x)
    assert comparison.ok, comparison
    assert comparison.calls == {"fused": 6, "cudnn": 6, "xla": 6}


def scale_gradient(x, factor):
    return x + (factor - 1) * (x - jax.lax.stop_gradient(x))


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda out: out, set()),
        (lambda out: scale_gradient(out, 1.25), {"gradient of args.0"}),
        (lambda out: out.at[1, -1, 0, 0].add(1), {"output"}),
        (lambda out: out.at[0, 0, 0, 0].add(jnp.nan), {"output"}),
    ],
)
def test_compare_flags_a_route_that_is_wrong_on_purpose(spoil, wrong, monkeypatch):
    def spoiled(operation, operands, *_):
        out, lse = operation.reference(operands)
        return spoil(out) if operation.route == "cudnn" else out, lse

    monkeypatch.setattr(cudnn.Cudnn, "why_not", lambda *_: None)
    monkeypatch.setattr(device, "why_not_on_gpu", lambda *_: None)
    monkeypatch.setattr(engine, "execute", spoiled)
    comparison = jax_na.compare(attend, X, implementation="xla")
    assert {(e.route, e.array) for e in comparison.errors if not e.ok} == {
        ("cudnn", w) for w in wrong
    }
    assert comparison.ok == ("WRONG" not in str(comparison)) == (not wrong)


@pytest.mark.cpu
def test_compare_under_an_explicit_mesh():
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        comparison = jax_na.compare(attend, jax.device_put(X, jax.P("data")))
    assert comparison.ok and comparison.calls == {"fused": 1, "xla": 1}


def test_compare_without_attention():
    assert str(jax_na.compare(jnp.sin, X)) == "No jax_na attention calls."
