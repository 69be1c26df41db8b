import contextlib
import gc
import os

# Before JAX starts: eight CPU devices for the sharding tests, and a GPU that workers can share.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests keep their kernels apart from the user's.
os.environ.setdefault("JAX_NA_CACHE_DIR", os.path.abspath(".build/kernels"))
# Tests run each program about once, so compiling is most of their time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
# XLA's older code generators for CPUs compile sooner, and one thread suits many workers.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_extra_options="
    "xla_cpu_disable_new_fusion_emitters=true,xla_cpu_disable_tiled_emitter=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0 "
) + os.environ.get("XLA_FLAGS", "")

import hypothesis
import jax
import pytest

from jax_na._runtime import device

# Users may turn these on, so the package must not lean on implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

gc.set_threshold(50_000, 20, 100)  # tracing makes many objects that live on in caches

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _on_the_cpu_if_marked(request):
    on_cpu = request.node.get_closest_marker("cpu")
    with jax.default_device(jax.devices("cpu")[0]) if on_cpu else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _on_the_marked_generation(request):
    if request.node.get_closest_marker("sm90"):
        request.getfixturevalue("hopper")
    with (
        device.as_if_sm80() if request.node.get_closest_marker("sm80") else contextlib.nullcontext()
    ):
        yield


@pytest.fixture
def hopper():
    card = device.kernel_card()
    if not card.is_hopper:
        pytest.skip("needs a Hopper GPU")
    return card


def pytest_runtest_setup(item):
    # Only a missing GPU skips. With a GPU and a broken extension, these tests fail.
    if item.get_closest_marker("gpu") and not device.cuda_devices():
        pytest.skip("needs an NVIDIA GPU")
