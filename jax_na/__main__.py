"""`python -m jax_na`: what is installed, which routes work here, and whether they are right."""

import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_na
from jax_na._runtime import device, extension
from jax_na._tools.explain import format_table

_PACKAGES = ("jax", "jaxlib", "numpy", "flax")


def installation() -> list[tuple[str, str]]:
    found = {
        d.name.lower().replace("_", "-"): d.version
        for d in importlib.metadata.distributions()
        if d.name
    }
    related = sorted(
        n for n in found if n in _PACKAGES or n.startswith(("jax-cuda", "nvidia-cudnn"))
    )
    backend = " ".join(jax.devices()[0].client.platform_version.split())
    rows = [
        ("jax_na", f"{jax_na.__version__} in {jax_na.__path__[0]}"),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ("packages", ", ".join(f"{name} {found[name]}" for name in related)),
        ("native module", extension.describe()),
        ("backend", f"{backend} ({jax.default_backend()})"),
        ("devices", f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"),
    ]
    if isinstance(card := device.kernel_card(), device.Card):
        major, minor = card.capability
        facts = (
            f"{card.processors} multiprocessors, {card.shared_bytes // 1024} KB of shared memory"
        )
        rows.append(("card", f"compute capability {major}.{minor}, {facts}"))
    return rows


def samples() -> dict[str, tuple[Callable[..., Any], list[jax.Array]]]:
    rng = np.random.default_rng(0)

    def arrays(grid: tuple[int, ...], *last: tuple[int, ...]) -> list[jax.Array]:
        vectors = [jnp.asarray(rng.standard_normal((2, *grid, 2, 32)), jnp.bfloat16) for _ in "qkv"]
        return vectors + [jnp.asarray(rng.standard_normal(shape), jnp.float32) for shape in last]

    def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        gates = -jax.nn.softplus(g) / 8, jax.nn.sigmoid(beta)
        return jax_na.gated_delta_rule(q, k, v, *gates, qk_l2norm=True)

    dense = jax_na.dot_product_attention
    return {
        "neighborhood, with an rpb": (
            lambda q, k, v, rpb: jax_na.na2d(q, k, v, 5, rpb=rpb),
            arrays((13, 18), (2, 9, 9)),
        ),
        "dense, causal with a bias": (
            functools.partial(dense, is_causal=True),
            arrays((75,), (1, 2, 75, 75)),
        ),
        "dense, local window": (functools.partial(dense, local_window_size=(9, 0)), arrays((75,))),
        "triangle": (jax_na.triangle_attention, arrays((3, 37), (2, 1, 2, 37, 37))),
        "gated delta rule": (delta_rule, arrays((75,), (2, 75, 2), (2, 75, 2))),
    }


def self_check() -> tuple[list[tuple[str, str, str]], bool]:
    rows, all_right = [("call in bfloat16", "route", "outputs and gradients")], True
    for name, (function, arrays) in samples().items():
        try:
            comparison = jax_na.compare(function, *arrays)
        except Exception as error:  # a bug report needs the rest all the same
            rows.append((name, "", f"FAILED: {type(error).__name__}: {error}"))
            all_right = False
            continue
        for route in comparison.calls:
            errors = [error for error in comparison.errors if error.route == route]
            verdict = "ok" if all(error.ok for error in errors) else "WRONG"
            rows.append((name, route, f"{verdict}, error {max(e.overall for e in errors):.1e}"))
        rows += [(name, route, f"not used: {why}") for route, why in comparison.refusals.items()]
        all_right &= comparison.ok
    return rows, all_right


def main() -> int:
    print(format_table(installation()), end="\n\n", flush=True)
    rows, all_right = self_check()
    print(format_table(rows))
    print(f"\nSelf-check {'passed' if all_right else 'FAILED'}.")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
