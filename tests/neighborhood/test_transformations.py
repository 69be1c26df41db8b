"""jit, grad, scan, checkpoint, vmap and shard_map on every route."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from jax_na._core import device
from tests.cards import H100
from tests.closeness import assert_close
from tests.neighborhood.cases import ROUTES, Case

CASE = Case((6, 7), 3, batch=2, additional=2)


def gradients_of(attend, inputs, cotangents):
    (out, _), pull_back = jax.vjp(attend, inputs)
    return {"out": out} | {f"d_{name}": g for name, g in pull_back(cotangents)[0].items()}


def check_wrapped(wrap, implementation, dtype, case=CASE):
    """`wrap` transforms the attention function into one that should mean the same."""
    inputs, cotangents = case.inputs(dtype), case.cotangents(dtype)
    attend = wrap(lambda x: case.attend(x, implementation, return_lse=True))
    found = jax.jit(lambda *x: gradients_of(attend, *x))(inputs, cotangents)
    assert_close(found, *case.expected(inputs, cotangents), dtype)


def each_item(mapper):
    def wrap(attend):
        def mapped(inputs):
            items = {name: x[:, None] for name, x in inputs.items() if name != "rpb"}
            results = mapper(lambda item: attend(item | {"rpb": inputs["rpb"]}), items)
            return tuple(x[:, 0] for x in results)

        return mapped

    return wrap


def split_over_devices(devices):
    def wrap(attend):
        mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
        specs = {name: P() if name == "rpb" else P("batch") for name in CASE.shapes}
        return jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=P("batch"))

    return wrap


WRAPS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": each_item(jax.lax.map),
    "scan_of_checkpoint": each_item(lambda f, x: jax.lax.map(jax.checkpoint(f), x)),
    "vmap": each_item(lambda f, x: jax.vmap(f)(x)),
    "shard_map": lambda attend: split_over_devices(jax.devices()[:2])(attend),
}


@pytest.mark.parametrize(("implementation", "dtype"), ROUTES)
@pytest.mark.parametrize("name", WRAPS)
def test_transformation(name, implementation, dtype):
    check_wrapped(WRAPS[name], implementation, dtype)


@pytest.mark.parametrize("name", WRAPS)
def test_transformation_of_a_call_routed_for_a_gpu_but_compiled_for_a_cpu(name):
    wrap = split_over_devices(jax.devices("cpu")) if name == "shard_map" else WRAPS[name]
    with device.assume_card(H100), jax.default_device(jax.devices("cpu")[0]):
        check_wrapped(wrap, None, "bfloat16")


def test_decomposed_route_has_higher_derivatives():
    case = dataclasses.replace(CASE, dim=4, batch=1)
    with jax.enable_x64():
        inputs = {name: jnp.asarray(x, "float64") for name, x in case.inputs("float64").items()}
        check_grads(lambda x: case.attend(x, "xla"), (inputs,), order=2)
