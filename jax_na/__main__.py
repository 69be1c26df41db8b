"""Says what is installed, which routes work here, and whether they are right."""

import argparse
import importlib.util
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

import jax_na
from jax_na._attention.backends.cudnn import versions
from jax_na._runtime import device, extension
from jax_na._runtime.cuda import compiler
from jax_na._tools import samples, timing
from jax_na._tools.explain import format_table
from jax_na._tools.samples import Sample

_PACKAGES = ("jax", "jaxlib", "numpy", "flax")


class Finding(NamedTuple):
    route: str
    text: str
    ok: bool = True


def installation() -> list[tuple[str, str]]:
    present = (importlib.import_module(n) for n in _PACKAGES if importlib.util.find_spec(n))
    packages = [f"{module.__name__} {module.__version__}" for module in present]
    if cudnn := versions.loaded():
        packages.append(f"cuDNN {'.'.join(map(str, cudnn))}")
    backend = " ".join(jax.devices()[0].client.platform_version.split())
    rows = [
        ("jax_na", f"{jax_na.__version__} in {jax_na.__path__[0]}"),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ("packages", ", ".join(packages)),
        ("native module", extension.describe()),
        ("CUDA compiler", compiler.describe()),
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


def _checked(sample: Sample) -> Iterator[Finding]:
    comparison = jax_na.compare(sample.function, *sample.arrays())
    for route in comparison.calls:
        errors = [error for error in comparison.errors if error.route == route]
        wrong = ", ".join(error.array for error in errors if not error.ok)
        verdict = f"WRONG in {wrong}" if wrong else "ok"
        # cuDNN's backward is no default, because of these very errors.
        is_known = route == "cudnn" and all(e.ok for e in errors if e.array.startswith("output"))
        if wrong and is_known:
            verdict = "ok forward; its gradients, which run only if named, are inexact"
        worst = max(error.overall for error in errors)
        yield Finding(route, f"{verdict}, error {worst:.1e}", is_known or not wrong)
    for route, why in comparison.refusals.items():
        yield Finding(route, f"not used: {why}")


def _timed(sample: Sample) -> Iterator[Finding]:
    for route, forward, training in timing.on_each_route(sample.function, *sample.arrays()):
        yield Finding(route, f"{forward:.3g} / {training:.3g} on {list(sample.vectors)}")


def print_table(
    title: str, calls: Mapping[str, Sample], examine: Callable[[Sample], Iterator[Finding]]
) -> bool:
    """Prints each row at once, so that a crash leaves the rows before it. True if all is well."""

    def show(name: str, route: str, text: str) -> None:
        print(f"{name:{max(map(len, calls), default=0)}}  {route:16}  {text}", flush=True)

    print()
    show("call", "route", title)
    all_right = True
    for name, sample in calls.items():
        try:
            for route, text, ok in examine(sample):
                show(name, route, text)
                all_right &= ok
        except Exception as error:  # a bug report needs the rest all the same
            show(name, "", f"FAILED: {type(error).__name__}: {error}")
            all_right = False
    return all_right


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jax_na", description=__doc__)
    parser.add_argument(
        "--report", action="store_true", help="check many more calls, and time some on a GPU"
    )
    is_thorough = parser.parse_args(arguments).report
    print(format_table(installation()))
    calls = samples.QUICK | (samples.THOROUGH if is_thorough else {})
    all_right = print_table("outputs and gradients, in bfloat16 unless named", calls, _checked)
    if is_thorough and device.cuda_devices():
        all_right &= print_table("milliseconds forward / in training", samples.TIMED, _timed)
    elif is_thorough:
        print("\nNothing was timed, because JAX has no NVIDIA GPU here.")
    print(f"\nSelf-check {'passed' if all_right else 'FAILED'}.")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
