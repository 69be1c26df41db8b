"""What a function lowers and compiles to."""

import contextlib
import hashlib
import re
from concurrent.futures import Future
from unittest import mock

import jax

from jax_na._runtime.cuda import compiler, launch


@contextlib.contextmanager
def without_compiling():
    """Gives each kernel a stand-in for its binary, and yields the `Program`s that are lowered."""
    programs, attributes = [], launch.Program.attributes

    def start(kernel, _):
        done = Future()
        done.set_result(compiler.Binary(hashlib.sha256(kernel.source.encode()).digest(), 0, 0))
        return done

    def recorded(program):
        programs.append(program)
        return attributes(program)

    with (
        mock.patch.object(compiler, "start", start),
        mock.patch.object(launch.Program, "attributes", recorded),
    ):
        yield programs


def lowered_text(function, *args, platform="cuda"):
    """Works whether or not this machine could run the program, and compiles no kernel.

    The function is wrapped, or JAX would keep this lowering for a later call that runs.
    """
    with without_compiling():
        traced = jax.jit(lambda *x: function(*x)).trace(*args)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def custom_calls(function, *args, platform="cuda"):
    """The names of the kernels' calls. Those of the launcher are in an attribute."""
    text = lowered_text(function, *args, platform=platform)
    calls = r'custom_call @(jax_na_cpu_\w+|__cudnn[\w$]+)|\}, name = "(jax_na_\w+)", sizes'
    return ["".join(groups) for groups in re.findall(calls, text)]


def launches(function, *args):
    """The launches of CUDA kernels in a function, in order."""
    with without_compiling() as programs:
        jax.jit(lambda *x: function(*x)).trace(*args).lower(lowering_platforms=("cuda",))
    return [each for program in programs for each in program.launches]


def has_one_pass(found):
    """Whether launches include a backward in one pass, which ends in this kernel."""
    return any(each.kernel.name == "jax_na_flash_query_results" for each in found)


def collectives(compiled):
    """[(kind, the shapes of its results)]."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [(kind, re.findall(r"\[([\d,]*)\]", results)) for results, kind in found]
