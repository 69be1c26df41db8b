"""The engine's contract with its backends."""

import pytest

from jax_na._attention import routing
from jax_na._attention.backends.cpu import Cpu
from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.backends.cudnn.window import Cudnn
from jax_na._attention.patterns.window import Window
from tests.closeness import check
from tests.neighborhood.cases import Case


def restricted(backend, direction, used):
    class Restricted(backend):
        def why_not(self, operands, wanted):
            if direction != ("backward" if wanted else "forward"):
                return f"it has only a {direction}"
            return super().why_not(operands, wanted)

        def forward(self, *given):
            used.append((direction, "forward"))
            return super().forward(*given)

        def backward(self, *given):
            used.append((direction, "backward"))
            return super().backward(*given)

    return Restricted


@pytest.mark.parametrize(
    ("first", "second", "length"),
    [
        pytest.param(Cpu, Cpu, 37, marks=pytest.mark.cpu),
        pytest.param(Cudnn, Cuda, 38, marks=pytest.mark.gpu),
        pytest.param(Cuda, Cudnn, 39, marks=pytest.mark.gpu),
    ],
)
def test_the_backward_of_one_backend_follows_the_forward_of_another(
    first, second, length, monkeypatch
):
    """Each case has a length of its own, so that jit reuses no other's program."""
    used = []
    kinds = restricted(first, "forward", used), restricted(second, "backward", used)
    monkeypatch.setitem(routing.BACKENDS[Window], "fused", kinds)
    check(Case((length,), length), "fused", "bfloat16")
    assert set(used) == {("forward", "forward"), ("backward", "backward")}


@pytest.mark.cpu
def test_a_route_must_have_both_directions(monkeypatch):
    monkeypatch.setitem(routing.BACKENDS[Window], "fused", [restricted(Cpu, "forward", [])])
    case = Case((36,), 5)
    with pytest.raises(NotImplementedError, match="it has only a forward"):
        case.attend(case.inputs("float32"), "fused")


@pytest.mark.cpu
def test_a_backend_is_not_given_a_term_that_it_does_not_list(monkeypatch):
    monkeypatch.setattr(Cpu, "terms", Cpu.terms - {"rpb"})
    case = Case((36,), 5)
    with pytest.raises(NotImplementedError, match="kernels take no rpb"):
        case.attend(case.inputs("float32"), "fused")
