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


def test_the_native_module_is_built_and_suits_this_jax():
    native = extension.native()
    assert "jax_na_cpu_forward" in extension.targets()
    if native.cuda_version:
        assert extension.why_no_cuda() is None
        assert "jax_na_patch_forward" in native.cuda_handlers()
    else:
        assert "no CUDA kernels" in extension.why_no_cuda()


def test_importing_starts_no_backend_and_imports_no_flax():
    code = (
        "import sys, jax, jax_na; assert 'flax' not in sys.modules; "
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def fail_to_describe(ordinal):
    raise RuntimeError("CUDA driver version is insufficient")


def module(**changes):
    made = types.ModuleType("native")
    vars(made).update(cuda_version=13000, jaxlib_version="0.10.2", cuda_targets="sm_89 sm_90")
    vars(made).update({"cpu_handlers": dict, "cuda_handlers": dict} | changes)
    return made


@pytest.mark.parametrize(
    ("loaded", "message"),
    [
        (ImportError("no such module"), r"did not load \(no such module\).*pip install"),
        (
            module(cuda_version=0, why_no_cuda="nvcc failed."),
            "no CUDA kernels.*nvcc failed.*JAX_NA_CUDA=ON",
        ),
        (module(jaxlib_version="99.0.0"), "jaxlib 99.0.0.*Upgrade jax"),
        (module(describe_card=fail_to_describe), "insufficient.*CUDACXX"),
        (module(describe_card=lambda _: (7, 5, 40, 65536)), "capability 7.5.*Ampere"),
        (module(describe_card=lambda _: (8, 6, 40, 65536)), "sm_89, sm_90.*is sm_86.*=native"),
        (
            module(
                cuda_targets="sm_90 compute_80",
                describe_card=lambda _: (11, 0, 20, 65536),
                driver_version=lambda: 12080,
            ),
            r"only PTX of CUDA 13\.0.*driver is that of CUDA 12\.8",
        ),
    ],
)
def test_unserved_gpu_warns_once_with_the_remedy(loaded, message, monkeypatch, request):
    def forget():
        device._present_card.cache_clear()

    forget()
    request.addfinalizer(forget)
    gpu = types.SimpleNamespace(
        device_kind="Some GPU", local_hardware_id=0, compute_capability="9.0"
    )
    monkeypatch.setattr(device, "cuda_devices", lambda: [gpu])
    monkeypatch.setattr(extension, "_load", lambda: loaded)
    x = jnp.ones((1, 8, 1, 8), jnp.bfloat16)

    with pytest.warns(RuntimeWarning, match=message):
        assert jnp.array_equal(jax_na.na1d(x, x, x, 3), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jax.eval_shape(lambda x: jax_na.na1d(x, x, x, 5), x)
        with pytest.raises(NotImplementedError, match=message):
            jax_na.na1d(x, x, x, 3, implementation="fused")


@pytest.mark.parametrize("order", [1, -1])
def test_mixed_cards_get_kernels_that_run_on_both(order, monkeypatch):
    cards = [(9, 0, 132, 232448), (10, 0, 148, 232448)][::order]
    gpus = [
        types.SimpleNamespace(
            device_kind="GPU", local_hardware_id=n, compute_capability=f"{x[0]}.0"
        )
        for n, x in enumerate(cards)
    ]
    loaded = module(cuda_targets="sm_90 sm_100", describe_card=cards.__getitem__)
    monkeypatch.setattr(extension, "_load", lambda: loaded)
    monkeypatch.setattr(device, "cuda_devices", lambda: gpus)
    assert not device._least_capable(gpus).is_hopper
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
