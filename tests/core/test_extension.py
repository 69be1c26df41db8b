"""The native module loads anywhere, and a GPU that it cannot serve gets one warning."""

import os
import subprocess
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import pytest

import jax_na
from jax_na._runtime import device, extension
from jax_na._runtime.cuda import driver, nvrtc


def test_the_native_module_is_built_and_suits_this_jax():
    assert {"jax_na_cpu_forward", "jax_na_launch"} <= set(extension.targets())


def test_importing_starts_no_backend_and_imports_no_optional_package():
    code = (
        "import sys, jax, jax_na; assert not {'flax', 'cuda.bindings'} & set(sys.modules); "
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def raising(error):
    def fail(*_):
        raise error

    return fail


def module(**changes):
    made = types.ModuleType("native")
    vars(made).update({"jaxlib_version": "0.10.2", "cpu_handlers": dict} | changes)
    return made


def gpu(capability, number=0):
    return types.SimpleNamespace(
        device_kind=f"GPU {capability}", local_hardware_id=number, compute_capability=capability
    )


needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")


@needs_nvrtc
@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "message"),
    [
        (
            extension,
            "_load",
            lambda: ImportError("no such"),
            r"did not load \(no such\).*pip install",
        ),
        (extension, "_load", lambda: module(jaxlib_version="99.0.0"), "jaxlib 99.0.0.*Upgrade jax"),
        (device, "cuda_devices", lambda: [gpu("7.5")], "capability 7.5.*Ampere"),
        (device, "cuda_devices", lambda: [gpu("19.0")], "does not know sm_190.*--upgrade"),
        (nvrtc, "_api", raising(ImportError("No module named cuda")), "named cuda.*`cuda13` extra"),
        (nvrtc, "version", raising(RuntimeError("no libnvrtc\nmore")), r"no libnvrtc\).*`cuda13`"),
        (nvrtc, "version", lambda: (13, 2), "13.2 may miscompile.*`cuda13` extra"),
        (nvrtc, "version", lambda: (12, 8), "12.8 may miscompile.*`cuda12`"),
        (driver, "describe", raising(RuntimeError("TOO_OLD")), "TOO_OLD. Update the driver"),
        (
            driver,
            "describe",
            lambda _: driver.Facts((9, 0), 1, 1, 11),
            "CUDA 11.*Update the driver",
        ),
    ],
)
def test_unserved_gpu_warns_once_with_the_remedy(
    owner, name, stand_in, message, monkeypatch, request
):
    device._present_card.cache_clear()
    request.addfinalizer(device._present_card.cache_clear)
    monkeypatch.setattr(device, "cuda_devices", lambda: [gpu("9.0")])
    monkeypatch.setattr(owner, name, stand_in)
    x = jnp.ones((1, 8, 1, 8), jnp.bfloat16)

    with pytest.warns(RuntimeWarning, match=message):
        assert jnp.array_equal(jax_na.na1d(x, x, x, 3), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jax.eval_shape(lambda x: jax_na.na1d(x, x, x, 5), x)
        with pytest.raises(NotImplementedError, match=message):
            jax_na.na1d(x, x, x, 3, implementation="fused")


@needs_nvrtc
@pytest.mark.parametrize("order", [1, -1])
def test_mixed_cards_get_kernels_that_run_on_both(order, monkeypatch):
    cards = [driver.Facts((major, 0), 132, 232448, 13) for major in (9, 10)][::order]
    gpus = [gpu(f"{x.capability[0]}.0", n) for n, x in enumerate(cards)]
    monkeypatch.setattr(driver, "describe", cards.__getitem__)
    monkeypatch.setattr(device, "cuda_devices", lambda: gpus)
    card = device._least_capable(gpus)
    assert not card.is_hopper and card.targets == ((9, 0), (10, 0))
    assert device.capabilities() == ((9, 0), (10, 0))


def test_handlers_that_xla_refuses_give_a_warning_and_the_decomposed_route(monkeypatch, request):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: XLA FFI handler's API version")

    device._present_card.cache_clear()
    request.addfinalizer(device._present_card.cache_clear)
    loaded = module(cpu_handlers=extension.native().cpu_handlers)
    monkeypatch.setattr(extension, "_load", lambda: loaded)
    monkeypatch.setattr(extension._jax, "register_custom_call_target", refuse)
    x = jnp.ones((1, 8, 1, 8))
    with pytest.warns(RuntimeWarning, match="refuses the native module.*API version.*rebuild"):
        assert [call.route for call in jax_na.explain(jax_na.na1d, x, x, x, 3)] == ["xla"]


@pytest.mark.gpu
def test_kernels_run_where_jax_has_only_the_cuda_platform():
    code = (
        "import jax_na, jax.numpy as jnp; x = jnp.ones((1, 8, 2, 32), 'bfloat16'); "
        "assert (jax_na.na1d(x, x, x, 3, implementation='fused') == 1).all()"
    )
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"JAX_PLATFORMS": "cuda"}
    )
