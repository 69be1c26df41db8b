"""What a function lowers and compiles to."""

import re

import jax


def custom_calls(function, *args, platform="cuda"):
    """The kernels that the program calls, whether or not this machine could run them."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"custom_call @(jax_na_\w+|__cudnn[\w$]+)", text)


def collectives(compiled):
    """[(kind, the shapes of its results)]."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [(kind, re.findall(r"\[([\d,]*)\]", results)) for results, kind in found]
