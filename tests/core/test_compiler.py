"""Kernels are compiled for their calls, once, and kept on disk. None of this needs a GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
from jax_na._runtime.cuda import cache, compiler, nvrtc, records
from jax_na._runtime.cuda.source import Kernel
from jax_na._tools import timing
from tests.programs import launches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")

SOURCE = """
extern "C" __device__ const int jax_na_shared_bytes = 3 * 1024;
extern "C" __global__ __launch_bounds__(96) void jax_na_test(int* x) { *x = 1; }
"""
KERNEL = Kernel("jax_na_test", SOURCE)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The default folder, which does not exist yet."""
    monkeypatch.delenv("JAX_NA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jax_na"


def compiles(kernel=KERNEL, capability=(8, 0)):
    """Whether a new process would have to compile this kernel."""
    nvrtc.build()
    with (
        mock.patch.object(compiler, "_started", {}),
        mock.patch.object(nvrtc, "compile_text", wraps=nvrtc.compile_text) as spy,
    ):
        binary = compiler.start(kernel, capability).result()
    assert binary.cubin.startswith(b"\x7fELF") and b"jax_na_test" in binary.cubin
    assert (binary.threads, binary.shared_bytes) == (96, 3072)
    return spy.called


def test_a_binary_is_kept_under_everything_that_affects_it(folder, monkeypatch):
    assert compiles() and not compiles()
    assert compiles(capability=(9, 0))
    assert compiles(KERNEL._replace(source=SOURCE.replace("= 1", "= 2")))
    with mock.patch.object(nvrtc, "build", lambda: "13.99.1"):
        assert compiles()
    with mock.patch.object(compiler, "_digest_of_headers", lambda: "other headers"):
        assert compiles()
    assert not compiles()


def test_the_digest_follows_every_header(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "HEADERS", tmp_path)
    (tmp_path / "deep").mkdir()
    digests = set()
    for name, text in [("a.cuh", "1"), ("a.cuh", "2"), ("deep/cmath", "1"), ("deep/cmath", "")]:
        (tmp_path / name).write_text(text)
        digests.add(compiler._digest_of_headers.__wrapped__())
    assert len(digests) == 4


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:200] + bytes([x[200] ^ 1]) + x[201:]]
)
def test_a_damaged_entry_is_compiled_again(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles()


def test_an_entry_under_another_name_is_not_taken(folder):
    cache.write("a", b"one")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert cache.read("b") is None


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_NA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiles() and compiles()


def test_only_the_user_may_put_code_into_the_default_folder(folder, monkeypatch):
    earlier = os.umask(0)
    try:
        compiles()
    finally:
        os.umask(earlier)
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o620)
    assert compiles() and not compiles()
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert compiles()
    monkeypatch.setenv("JAX_NA_CACHE_DIR", str(folder))  # which the user has chosen to trust
    assert not compiles()


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for time, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (time, time))
    (folder / "notes.txt").write_bytes(bytes(9000))
    assert cache.read("a")
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_readers_never_see_a_part_of_an_entry(folder):
    contents = [bytes([n]) * 300_000 for n in range(4)]
    cache.write("key", contents[0])

    def use(n):
        cache.write("key", contents[n % 4])
        return cache.read("key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(use, range(200))) <= set(contents)
    assert [path.name for path in folder.iterdir()] == ["key.kernel"]


LOWERING = """
import hashlib, jax, jax_na
from jax_na._runtime import device
from jax_na._runtime.cards import H100
x = jax.ShapeDtypeStruct((1, 9, 9, 2, 32), "bfloat16")
with device.assume_card(H100):
    traced = jax.jit(lambda x: jax_na.na2d(x, x, x, 3)).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
assert "ELF" in text
print(hashlib.sha256(text.encode()).hexdigest())
"""


def test_processes_that_fill_one_folder_at_once_get_the_same_program(tmp_path):
    settings = os.environ | {"JAX_NA_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}

    def lowered(_):
        return subprocess.check_output([sys.executable, "-c", LOWERING], env=settings)

    with ThreadPoolExecutor(2) as pool:
        assert len({*pool.map(lowered, range(2)), lowered(2)}) == 1
    assert len(list(tmp_path.iterdir())) == 1


def test_a_kernel_that_does_not_compile_is_an_error_with_the_compilers_words(folder, monkeypatch):
    monkeypatch.setattr(compiler, "HEADERS", folder)
    monkeypatch.setattr(compiler, "_started", {})
    x = jax.ShapeDtypeStruct((1, 9, 2, 32), "bfloat16")
    with device.assume_card(H100), pytest.raises(nvrtc.CompileError, match=r"open .*types\.cuh"):
        jax.jit(lambda x: jax_na.na1d(x, x, x, 3)).trace(x).lower(lowering_platforms=("cuda",))


CALLS = {
    "window": lambda x: jax_na.na1d(x, x, x, 1500),
    "causal": lambda x: jax_na.dot_product_attention(x, x, x, is_causal=True),
    "bias": lambda x: jax_na.dot_product_attention(x, x, x, x[0, :, :, 0].T[None, :, None]),
    "rule": lambda x: jax_na.gated_delta_rule(x, x, x, x[..., 0], x[..., 0])[0],
    "norm": jax_na.l2norm,
}


@pytest.mark.parametrize("name", CALLS)
def test_another_batch_or_length_needs_no_other_kernel(name):
    def kernels(batch, length):
        x = jax.ShapeDtypeStruct((batch, length, 4, 64), jnp.bfloat16)
        with device.assume_card(H100):
            return {launch.kernel for launch in launches(timing.training_step(CALLS[name]), x, [x])}

    assert kernels(16, 2048) == kernels(19, 2048) == kernels(16, 3001) != set()


def test_each_term_is_compiled_in_only_if_the_call_has_it():
    x, mask = jax.ShapeDtypeStruct((8, 30, 30, 2, 32), "float16"), jnp.ones((8, 30, 30), bool)
    terms = {
        "kCapped": {"logits_soft_cap": 3.0},
        "kHidesKeys": {"key_mask": mask},
        "kDrops": {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    }
    for names in [[], *([name] for name in terms), list(terms)]:
        options = {key: value for name in names for key, value in terms[name].items()}
        with device.assume_card(H100):
            *_, launch = launches(lambda x, given=options: jax_na.na2d(x, x, x, 7, **given), x)
        assert [name for name in terms if f"{name} = true" in launch.kernel.source] == names


def with_subclasses(kind):
    return [found for each in kind.__subclasses__() for found in (each, *with_subclasses(each))]


def test_the_compiler_puts_every_field_where_python_does():
    """A record's size is asserted in every kernel, and its offsets here."""
    kinds = {records.cpp_name(kind): kind for kind in with_subclasses(records.Record)}
    # Those that others point to come first.
    first = [kinds[name] for name in kinds if name.endswith(("Statistics", "Bounds", "StoredTile"))]
    headers = "common/types.cuh", "attention/ranges.h", "attention/row_summary.h"
    source = "".join(f'#include "{name}"\n' for name in headers)
    source += records.declarations((*first, *kinds.values()))
    for name, kind in kinds.items():
        for field in records.layout(kind).fields:
            source += (
                f"static_assert(__INTADDR__(&(({name}*)0)->{field.name}) == {field.offset});\n"
            )
    assert source.count("__INTADDR__") > 300
    compiler.compile_kernel(Kernel("layouts", source), (9, 0))
    with pytest.raises(nvrtc.CompileError, match="static assertion"):
        compiler.compile_kernel(Kernel("layouts", source.replace("== 8);", "== 12);")), (9, 0))


def test_a_number_that_its_field_cannot_hold_is_refused():
    from jax_na._delta.records import Packing

    with pytest.raises(ValueError, match=r"Packing\.length is 2147483648, which is no int32_t"):
        records.Packed([Packing(1, 2**31, 1, 1, None)])
