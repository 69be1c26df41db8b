"""`python -m jax_na`."""

import re
import subprocess
import sys

import jax
import pytest

import jax_na
from jax_na import __main__ as command
from jax_na._runtime import device
from jax_na._runtime.cards import A100, B200, H100, RTX_4090
from jax_na._runtime.cuda import compiler
from jax_na._runtime.router import try_route
from jax_na._tools import samples, timing
from tests.kernel_matrix import launches_on

CHECKED = samples.QUICK | samples.THOROUGH
SMALL = {"small": samples.QUICK["dense, local window"]}


def test_it_passes_and_names_the_installation():
    result = subprocess.run([sys.executable, "-m", "jax_na"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in (f"jax {jax.__version__}", "built against jaxlib", "Self-check passed"):
        assert expected in result.stdout
    assert ("needs an NVIDIA GPU" in result.stdout) == (not device.cuda_devices())


def test_versions_are_those_of_the_imported_packages(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "1.2.3")
    assert "jax 1.2.3," in dict(command.installation())["packages"]


def test_a_call_that_raises_fails_the_report_and_the_rest_still_runs(monkeypatch, capsys):
    broken = SMALL["small"]._replace(function=lambda *_: 1 / 0)
    monkeypatch.setattr(samples, "QUICK", {"broken": broken})
    monkeypatch.setattr(samples, "THOROUGH", SMALL)
    monkeypatch.setattr(samples, "TIMED", {})
    assert command.main(["--report"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "broken FAILED: ZeroDivisionError" in printed and "small fused ok" in printed
    assert printed.endswith("Self-check FAILED.")


@pytest.mark.cpu
def test_timings_name_each_route_that_takes_the_call():
    rows = list(timing.on_each_route(SMALL["small"].function, *SMALL["small"].arrays()))
    assert [route for route, *_ in rows] == ["automatic: fused", "fused", "xla"]


def test_the_checks_reach_every_kernel():
    called = {kernel.name for card in (H100, RTX_4090) for kernel in launches_on(card, CHECKED)}
    headers = "".join(path.read_text() for path in compiler.HEADERS.rglob("*.cuh"))
    assert called >= set(re.findall(r"\b(jax_na_\w+)\(", headers))


@pytest.mark.parametrize("card", [A100, RTX_4090, B200], ids=lambda card: card.name)
def test_other_cards_run_every_call_on_the_kernels(card):
    with device.assume_card(card), try_route("fused"):
        for name, sample in [*CHECKED.items(), *samples.TIMED.items()]:
            found = jax_na.explain(sample.function, *sample.types())
            is_too_wide = sample.vectors[-1] >= 512 and card.shared_bytes < H100.shared_bytes
            routes = {call.route for call in (*found, *found.helpers)}
            assert routes == {"fused"} or is_too_wide, name


@pytest.mark.gpu
@pytest.mark.parametrize("name", samples.THOROUGH)
def test_the_thorough_checks_pass(name):
    comparison = jax_na.compare(CHECKED[name].function, *CHECKED[name].arrays())
    wrong = {(e.route, e.array.split()[0]) for e in comparison.errors if not e.ok}
    assert wrong <= {("cudnn", "gradient")}, comparison  # which runs only if it is named
    assert "fused" in comparison.calls
